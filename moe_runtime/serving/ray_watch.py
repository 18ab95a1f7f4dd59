"""Notices that this process has lost its own Ray node, after which no rank can ever start again."""

import contextlib
import threading
import time
from collections.abc import Callable

import psutil

_ASKING_SECONDS = 1.0


def _has_ended(process: psutil.Process) -> bool:
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class RayWatch:
    """A private Ray's processes are our children. Of a cluster's node, its head tells us, some seconds later."""

    def __init__(self, is_recovering: Callable[[], bool]) -> None:
        self._is_recovering, self._is_node_dead = is_recovering, False
        self._vital: dict[str, psutil.Process] = {}
        for child in psutil.Process().children():
            with contextlib.suppress(psutil.NoSuchProcess):
                if (name := child.name()) in ("raylet", "gcs_server"):
                    self._vital[name] = child
        if not self._vital:
            threading.Thread(target=self._ask_head, name="moe-ray-watch", daemon=True).start()

    def failure(self) -> str | None:
        """It never blocks."""
        ended = [name for name, process in self._vital.items() if _has_ended(process)]
        if ended or self._is_node_dead:
            return f"Ray's {min(ended, default='raylet')} on this machine has died; start the server again"
        return None

    def _ask_head(self) -> None:
        import ray

        ours = ray.get_runtime_context().get_node_id()
        while ray.is_initialized() and not self._is_node_dead:
            if self._is_recovering():
                with contextlib.suppress(ray.exceptions.RayError):
                    self._is_node_dead = any(node["NodeID"] == ours and not node["Alive"] for node in ray.nodes())
            time.sleep(_ASKING_SECONDS)
