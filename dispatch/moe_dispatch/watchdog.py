"""Notices a stream that is stuck in an exchange.

NCCL's kernels wait for a peer without limit, and torch does not watch those that a CUDA graph replays. So the
stream itself counts the exchanges that it enters and leaves, in host memory, and a thread compares the counts.
"""

import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from moe_kernels.backend import kernels_for


class Watchdog:
    """Calls `on_stuck` once, if an exchange lasts over `timeout` seconds or `has_failed()` says that it will.

    The thread ends when the object that `on_stuck` is bound to is collected.
    """

    def __init__(
        self,
        device: torch.device,
        timeout: float,
        on_stuck: weakref.WeakMethod[Callable[[], None]],
        has_failed: Callable[[], bool],
    ) -> None:
        self._kernels = kernels_for(device)
        with torch.inference_mode(False):
            counts = torch.zeros(2, dtype=torch.int64, device=device)
            host_counts = torch.zeros(2, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
            self._entered, self._left = zip(counts.split(1), host_counts.split(1), strict=True)
        self._seen = host_counts.numpy()
        threading.Thread(
            target=self._watch, args=(timeout, on_stuck, has_failed), name="moe-watchdog", daemon=True
        ).start()

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._kernels.tick(*self._entered)
        try:
            yield
        finally:
            self._kernels.tick(*self._left)

    def _watch(
        self, timeout: float, on_stuck: weakref.WeakMethod[Callable[[], None]], has_failed: Callable[[], bool]
    ) -> None:
        last_left, since = 0, time.monotonic()
        while on_stuck() is not None:
            time.sleep(min(timeout / 10, 1))
            entered, left = self._seen.tolist()
            if entered <= left or left != last_left:
                last_left, since = left, time.monotonic()
            elif (time.monotonic() - since > timeout or has_failed()) and (callback := on_stuck()):
                return callback()
