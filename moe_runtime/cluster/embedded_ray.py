"""A private Ray instance that talks only over loopback and leaves nothing behind."""

import contextlib
import logging
import os
import secrets
import shutil
import site
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from moe_runtime.cluster.descendants import no_process_left
from moe_runtime.cluster.interrupts import handlers_kept, on_interrupt

_LOOPBACK_ONLY = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"  # 0 keeps the node at 127.0.0.1, on Linux too
# A shell or a pod that is set up for another cluster may have these. They would let its clients in, or reach out to it.
_OTHER_CLUSTERS = "RAY_AUTH_TOKEN_PATH", "RAY_ENABLE_K8S_TOKEN_AUTH", "RAY_REDIS_ADDRESS"
_MIN_OBJECT_STORE = 80 << 20  # Ray carries only control messages


@contextlib.contextmanager
def _environment(values: dict[str, str], without: tuple[str, ...] = ()) -> Iterator[None]:
    before = {name: os.environ.pop(name, None) for name in (*values, *without)}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def quiet_settings(home: Path) -> dict[str, str]:
    # Even with usage statistics off, Ray asks cloud metadata addresses where it runs, unless this file tells it.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return {
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),  # these two would otherwise move with HOME
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"),
        _LOOPBACK_ONLY: "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "file:///dev/null",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),  # Ray would make one too, and announce it on stderr
        "RAY_worker_niceness": "0",  # at Ray's 15, other work on the machine starves the ranks
        "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # it would take SIGTERM for a crash
        "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",  # actors see every GPU and are told which to use
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
    }


@contextlib.contextmanager
def embedded_ray() -> Iterator[Path]:
    """Runs Ray for the length of the block. Yields a scratch folder that its actors can share."""
    if "ray" in sys.modules and sys.modules["ray"]._private.ray_constants.ENABLE_RAY_CLUSTER:
        raise RuntimeError(f"ray is imported already, so it would leave loopback; set {_LOOPBACK_ONLY}=0 first")
    # Ray puts sockets here, and their paths may have only 107 bytes.
    parent = tempfile.gettempdir() if len(tempfile.gettempdir()) < 20 else "/tmp"
    with (
        tempfile.TemporaryDirectory(prefix="moe-", dir=parent) as folder,
        on_interrupt(lambda: shutil.rmtree(folder, ignore_errors=True)),
        no_process_left(),  # Ray waits neither for its agents nor for actors that are busy
        _environment(quiet_settings(Path(folder)), without=_OTHER_CLUSTERS),
        handlers_kept(),
    ):
        import ray

        if ray._raylet.get_authentication_mode() != ray._raylet.AuthenticationMode.TOKEN:
            raise RuntimeError("ray was imported with RAY_AUTH_MODE=disabled, so it would take any client; unset that")
        try:
            ray.init(
                address="local",
                num_cpus=0,  # the actors ask for none, and Ray then starts no idle workers
                num_gpus=0,
                object_store_memory=_MIN_OBJECT_STORE,
                include_dashboard=False,
                log_to_driver=False,
                logging_level=logging.ERROR,
                _temp_dir=f"{folder}/ray",  # Ray opens this one to every user, and ours around it stays closed
            )
            yield Path(folder)
        finally:
            ray.shutdown()
