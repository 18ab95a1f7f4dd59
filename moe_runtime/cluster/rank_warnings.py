"""Brings the ranks' warnings to the command, since nobody sees what a rank prints.

They travel with the result of the rank's next call, so they take no round trip of their own.
"""

import logging
import warnings
from logging.handlers import QueueHandler
from queue import SimpleQueue
from typing import Any, NamedTuple

from moe_runtime.cluster.actor import RankActor

_log = logging.getLogger("moe_runtime")


class _Warned(NamedTuple):
    result: Any
    messages: list[str]


class WarningActor(RankActor):
    """Keeps its process's `UserWarning`s and the warnings that this package logs."""

    def __init__(self) -> None:
        super().__init__()
        self._records: SimpleQueue[logging.LogRecord] = SimpleQueue()  # a worker's own threads may warn too
        _log.addHandler(handler := QueueHandler(self._records))
        handler.setLevel(logging.WARNING)
        show = warnings.showwarning

        def log_or_show(message: Warning | str, category: type[Warning], *place: Any, **options: Any) -> None:
            if category is UserWarning:
                _log.warning("%s", message)
            else:
                show(message, category, *place, **options)

        warnings.showwarning = log_or_show

    def call(self, method: str, *args: Any) -> Any:
        result = super().call(method, *args)
        messages = [self._records.get().getMessage() for _ in range(self._records.qsize())]
        return _Warned(result, messages) if messages else result


class WarningLog:
    """Logs each message once, however many ranks or replacements send it."""

    def __init__(self) -> None:
        self._seen: set[str] = set()

    def unwrap(self, rank: int, answer: Any) -> Any:
        """The result in what a `WarningActor` has returned."""
        if not isinstance(answer, _Warned):
            return answer
        for message in answer.messages:
            if message not in self._seen:
                self._seen.add(message)
                _log.warning("warning from rank %d: %s", rank, message)
        return answer.result
