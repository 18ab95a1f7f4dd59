"""Finds and ends every process that a block of code started, however far down."""

import contextlib
import ctypes
from collections.abc import Iterator

import psutil

from moe_runtime.cluster.interrupts import on_interrupt

_PR_SET_CHILD_SUBREAPER = 36


def _adopt_orphans(adopt: bool) -> None:
    """Whether a descendant whose parent ends becomes a child of this process, and so can still be found."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (adopt, 0, 0, 0)))


@contextlib.contextmanager
def no_process_left() -> Iterator[None]:
    """Kills what the block started when it ends, or when the command is interrupted."""
    me = psutil.Process()
    earlier = set(me.children(recursive=True))

    def kill() -> None:
        killed: set[psutil.Process] = set()
        while found := set(me.children(recursive=True)) - earlier - killed:  # one may fork just before it dies
            for process in found:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            psutil.wait_procs(found, timeout=3)
            killed |= found

    _adopt_orphans(True)
    with on_interrupt(kill):
        try:
            yield
        finally:
            kill()
            _adopt_orphans(False)
