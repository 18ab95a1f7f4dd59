"""Ends a command on Ctrl-C, SIGTERM or SIGHUP, without an exception.

Python drops an exception that a signal raises inside a fork hook, a finaliser or a weak reference's callback, and
runs no handler while the main thread waits in native code. Starting Ray does all of these. So a thread of our own
cleans up and ends the process, and the handler only holds the main thread still meanwhile.
"""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_CLEANUP_SECONDS = 15
_cleanups: list[Callable[[], object]] = []


def exit_on_signals() -> None:
    """From now on each signal runs the cleanups and exits with 128 plus its number. An ignored one stays ignored."""
    numbers = [number for number in _SIGNALS if signal.getsignal(number) is not signal.SIG_IGN]
    reading, writing = os.pipe()
    os.set_blocking(writing, False)

    def clean_up() -> None:
        while (number := os.read(reading, 1)[0]) not in numbers:
            pass
        for cleanup in _cleanups[::-1]:
            with contextlib.suppress(Exception):
                cleanup()
        os._exit(128 + number)

    def hold(number: int, _: object) -> None:
        os.write(writing, bytes([number]))  # an event loop may have taken the wake-up descriptor
        time.sleep(_CLEANUP_SECONDS)
        os._exit(128 + number)

    def leave_child_alone() -> None:
        signal.set_wakeup_fd(-1)
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)

    threading.Thread(target=clean_up, name="moe-interrupts", daemon=True).start()
    signal.set_wakeup_fd(writing)
    for number in numbers:
        signal.signal(number, hold)
    os.register_at_fork(after_in_child=leave_child_alone)


@contextlib.contextmanager
def on_interrupt(cleanup: Callable[[], object]) -> Iterator[None]:
    """Has a signal during the block call `cleanup`, on another thread. Inner blocks clean up first."""
    _cleanups.append(cleanup)
    try:
        yield
    finally:
        _cleanups.remove(cleanup)


@contextlib.contextmanager
def handlers_kept() -> Iterator[None]:
    """Keeps a library that the block calls from replacing the handlers of these signals, even for a moment."""
    install, command = signal.signal, os.getpid()

    def keep(number: int, handler: Any) -> Any:
        return signal.getsignal(number) if number in _SIGNALS and os.getpid() == command else install(number, handler)

    signal.signal = keep  # type: ignore[assignment]
    try:
        yield
    finally:
        signal.signal = install
