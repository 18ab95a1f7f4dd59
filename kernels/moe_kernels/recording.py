"""Collects the launches of a call that takes several, so that `jit.replay` can make them again."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Recording:
    launches: list[tuple[Any, ...]] = field(default_factory=list)  # `Device.launch`'s arguments
    complete: bool = True  # the launches did all of the work, and only on memory that outlives the call


current: ContextVar[Recording | None] = ContextVar("recording", default=None)


@contextmanager
def record() -> Iterator[Recording]:
    token = current.set(recording := Recording())
    try:
        yield recording
    finally:
        current.reset(token)


def spoil() -> None:
    """Code that a recorded call can reach calls this when it allocates a tensor, or has PyTorch work on one."""
    if recording := current.get():
        recording.complete = False
