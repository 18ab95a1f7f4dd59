"""Ends the server so that each accepted request gets its answer or an error: on a signal, or when Ray is lost.

The cleanups of `cluster.interrupts` still end the process. This puts a drain before them, and keeps the main thread,
which is the engine's, running meanwhile.
"""

import contextlib
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from moe_runtime.cluster.interrupts import on_interrupt
from moe_runtime.serving.answer import Service
from moe_runtime.serving.connections import Connections

_log = logging.getLogger("moe_runtime")
_POLL_SECONDS, _FLUSH_SECONDS, _EXIT_SECONDS = 0.05, 2.0, 20.0


class Shutdown:
    def __init__(self, grace: float) -> None:
        self._grace = grace
        self._is_serving = self._is_asked = self._is_hurried = False  # no Event: a handler must take no lock
        self._failure: str | None = None

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Goes around the ranks' block, inside which no handler can be set."""
        handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
        ours: dict[int, Any] = {number: handler for number, handler in handlers.items() if callable(handler)}

        def handle(number: int, frame: Any) -> None:
            self._is_asked = self._is_serving
            if number != signal.SIGTERM or not self._is_serving:
                self._is_hurried = True
                ours[number](number, frame)

        for number in ours:
            signal.signal(number, handle)
        try:
            with on_interrupt(self._exit_if_failed):  # the outermost cleanup, so the last
                yield
        finally:
            for number, handler in ours.items():
                signal.signal(number, handler)

    def serve(self, service: Service, connections: Connections, ray_failure: Callable[[], str | None]) -> None:
        """Runs the engine in this thread, and returns only by its exception."""
        http = threading.Thread(target=connections.run, name="moe-http", daemon=True)

        def failure() -> str | None:
            return ray_failure() if http.is_alive() else "the HTTP server has failed"

        with on_interrupt(self._wait_for_drain):
            self._is_serving = True
            http.start()
            threading.Thread(target=self._watch, args=(service, connections, failure), daemon=True).start()
            try:
                service.engine.run()
            except Exception:
                if not (self._is_asked or self._failure or failure()):
                    self._is_serving = False
                    _end_answers(service, connections)
                    raise
                self._is_hurried = True
            threading.Event().wait()

    def _watch(self, service: Service, connections: Connections, failure: Callable[[], str | None]) -> None:
        while not self._is_asked and not (cause := failure()):
            time.sleep(_POLL_SECONDS)
        time.sleep(_POLL_SECONDS)  # a signal to the whole process group may have reached Ray first
        if not self._is_serving:
            return
        service.is_closed = True
        if self._is_asked:
            _log.info("stopping; accepted requests have %g s to finish", 0 if self._is_hurried else self._grace)
            _wait(lambda: connections.is_quiet() or self._is_hurried or bool(failure()), self._grace)
        else:
            self._failure = cause
        service.engine.stop()
        _end_answers(service, connections)
        self._is_serving = False
        os.kill(os.getpid(), signal.SIGTERM)  # holds the main thread, and starts the cleanups if nothing else has
        time.sleep(_EXIT_SECONDS)
        self._exit_if_failed()

    def _wait_for_drain(self) -> None:
        self._is_asked = True
        _wait(lambda: not self._is_serving, self._grace + _EXIT_SECONDS)

    def _exit_if_failed(self) -> None:
        if self._failure:
            print(f"error: {self._failure}", file=sys.stderr, flush=True)
            os._exit(1)


def _end_answers(service: Service, connections: Connections) -> None:
    service.end_answers()
    _wait(connections.is_quiet, _FLUSH_SECONDS)


def _wait(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
