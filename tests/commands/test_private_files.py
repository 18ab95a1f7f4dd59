"""What other users of the machine can do to the kernel cache and to the private Ray."""

import os
import subprocess
import sys

import pytest

from moe_kernels.jit import cache


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.delenv("MOE_RUNTIME_CACHE", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    before = os.umask(0o002)
    yield tmp_path / "cache/moe-runtime"
    os.umask(before)


def test_the_cache_is_private_whatever_the_umask(folder):
    cache.get_or_build("key", lambda: b"binary")
    assert [path.stat().st_mode & 0o777 for path in (folder.parent, folder, folder / "key.bin")] == [
        0o700,
        0o700,
        0o600,
    ]


def test_an_open_folder_is_closed_unless_the_user_chose_it(folder, monkeypatch, tmp_path):
    folder.mkdir(parents=True)
    cache.get_or_build("key", lambda: b"binary")
    monkeypatch.setenv("MOE_RUNTIME_CACHE", str(folder.parent))
    cache.get_or_build("key", lambda: b"binary")
    assert [path.stat().st_mode & 0o777 for path in (folder, folder.parent)] == [0o700, 0o775]


@pytest.mark.timeout(20)
@pytest.mark.parametrize("how", ["owned", "writable", "a pipe"])
def test_an_entry_that_another_user_may_have_written_is_not_loaded(folder, monkeypatch, how):
    cache.get_or_build("key", lambda: b"theirs")
    entry = folder / "key.bin"
    if how == "writable":
        entry.chmod(0o664)
    elif how == "a pipe":
        entry.unlink()
        os.mkfifo(entry)
    elif os.geteuid() == 0:
        os.chown(entry, 12345, 12345)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.warns(UserWarning, match="another user may have written"):
        assert cache.get_or_build("key", lambda: b"ours") == b"ours"
    monkeypatch.setattr(os, "geteuid", os.getuid)
    assert cache.get_or_build("key", pytest.fail) == b"ours"


def test_an_entry_under_another_key_is_not_loaded(folder):
    cache.get_or_build("one", lambda: b"first")
    (folder / "one.bin").rename(folder / "two.bin")
    assert cache.get_or_build("two", lambda: b"second") == b"second"


PRIVATE_RAY = """
import os, pathlib, psutil
from moe_runtime.cluster.embedded_ray import embedded_ray
with embedded_ray() as scratch:
    import ray
    assert pathlib.Path(ray._private.worker._global_node.get_session_dir_path()).is_relative_to(scratch)
    servers = [p for p in psutil.Process().children(recursive=True) if p.name() in ("gcs_server", "raylet")]
    print(oct(scratch.stat().st_mode & 0o777), ray._private.authentication.authentication_utils.is_token_auth_enabled())
    print([server.environ()["RAY_AUTH_MODE"] for server in servers])
print(os.environ["RAY_AUTH_MODE"])
"""


def test_the_private_ray_keeps_its_folder_closed_and_its_token_whatever_it_inherits():
    pytest.importorskip("ray")
    options = {"env": os.environ | {"RAY_AUTH_MODE": "disabled"}, "umask": 0o002, "capture_output": True, "text": True}
    done = subprocess.run([sys.executable, "-c", PRIVATE_RAY], timeout=240, **options)
    assert done.stdout == "0o700 True\n['token', 'token']\ndisabled\n", done.stdout + done.stderr
