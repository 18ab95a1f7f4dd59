"""A private Ray instance that talks only over loopback and leaves nothing behind."""

import contextlib
import logging
import os
import signal
import site
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

_LOOPBACK_ONLY = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"  # 0 keeps the node at 127.0.0.1, on Linux too
_MIN_OBJECT_STORE = 80 << 20  # Ray carries only control messages


@contextlib.contextmanager
def _environment(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


@contextlib.contextmanager
def _handling(number: int, handler: Any) -> Iterator[None]:
    """Sets a signal's handler for the block, and afterwards puts back the earlier one, whatever the block did."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    earlier = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, earlier)


def _quiet_settings(home: Path) -> dict[str, str]:
    # Even with usage statistics off, Ray asks cloud metadata addresses where it runs, unless this file tells it.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return {
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),  # these two would otherwise move with HOME
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"),
        _LOOPBACK_ONLY: "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "file:///dev/null",
        "RAY_BACKEND_LOG_LEVEL": "warning",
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
    me = psutil.Process()
    earlier = set(me.children(recursive=True))
    # Ray puts sockets here, and their paths may have only 107 bytes.
    parent = tempfile.gettempdir() if len(tempfile.gettempdir()) < 20 else "/tmp"
    with tempfile.TemporaryDirectory(prefix="moe-", dir=parent) as folder, _environment(_quiet_settings(Path(folder))):
        import ray

        try:
            with _handling(signal.SIGTERM, signal.getsignal(signal.SIGTERM)):  # Ray's own handler aborts
                ray.init(
                    address="local",
                    num_cpus=0,  # the actors ask for none, and Ray then starts no idle workers
                    num_gpus=0,
                    object_store_memory=_MIN_OBJECT_STORE,
                    include_dashboard=False,
                    log_to_driver=False,
                    logging_level=logging.ERROR,
                    _temp_dir=folder,
                )
            yield Path(folder)
        finally:
            with _handling(signal.SIGINT, signal.SIG_IGN):
                started = [process for process in me.children(recursive=True) if process not in earlier]
                try:
                    ray.shutdown()
                finally:  # Ray does not wait for its agents, nor for actors that are busy
                    for process in started:
                        with contextlib.suppress(psutil.NoSuchProcess):
                            process.kill()
                    psutil.wait_procs(started, timeout=3)
