"""Keeps work that makes no tokens from crowding out the engine, which shares this process's interpreter lock."""

import time
from collections.abc import Callable
from typing import TypeVar

_SHARE = 0.1
_BURST_SECONDS, _LONGEST_SECONDS = 4.0, 5.0

_Result = TypeVar("_Result")


def timed(work: Callable[[], _Result]) -> tuple[_Result, float]:
    """Its result, and its CPU time."""
    start = time.thread_time()
    return work(), time.thread_time() - start


class Pace:
    """Holds one kind of work to a tenth of one core. Work that comes now and then never waits."""

    def __init__(self) -> None:
        self._paid_at = 0.0

    def delay(self, cost: float) -> float:
        """The seconds to wait after work that took `cost` seconds of CPU time."""
        now = time.monotonic()
        self._paid_at = min(max(self._paid_at, now - _BURST_SECONDS) + cost / _SHARE, now + _LONGEST_SECONDS)
        return max(self._paid_at - now, 0.0)
