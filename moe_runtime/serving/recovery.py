"""Chooses how the server's ranks come back after a fault: in place, or all anew."""

import logging
import time
from pathlib import Path

from moe_runtime.cluster.actor import Worker
from moe_runtime.cluster.cluster import Cluster
from moe_runtime.cluster.watch import RankError

_log = logging.getLogger("moe_runtime")
_RETRY_SECONDS, _POLL_SECONDS = 2.0, 0.25
_CHANGED = "the model's files have changed since the ranks read them"


class Recovery:
    """`joiner` builds a rank that takes a lost one's place. Without it, all ranks always start anew."""

    def __init__(self, cluster: Cluster, joiner: Worker | None, model: str, min_ranks: int | None) -> None:
        self._cluster, self._joiner, self._model, self._min_ranks = cluster, joiner, model, min_ranks
        self._stamps = self._read_stamps()
        self._refill_at: float | None = None  # while ranks are missing

    def in_place(self, error: RankError) -> bool:
        """Whether the survivors have formed a group."""
        if self._joiner is None:
            _log.warning("%s; starting the ranks anew", error)
            return False
        _log.warning("%s; regrouping", error)
        try:
            if self._read_stamps() != self._stamps:
                raise RuntimeError(_CHANGED)
            self._cluster.recover(self._min_ranks or 1)
        except RuntimeError as failure:
            _log.warning("%s; starting the ranks anew", failure)
            return False
        self._refill_at = 0.0
        return True

    def restart(self) -> bool:
        """Whether it has worked."""
        self._stamps, self._refill_at = self._read_stamps(), None
        try:
            self._cluster.reform(self._min_ranks)
        except RuntimeError as failure:
            _log.warning("%s; trying again", failure)
            time.sleep(_RETRY_SECONDS)
            return False
        return True

    def refill(self) -> bool:
        """Whether a replacement has just joined. It waits for none."""
        if self._refill_at is None or time.monotonic() < self._refill_at:
            return False
        before = self._cluster.ranks
        if self._read_stamps() != self._stamps:  # a replacement would have other dense weights than the rest
            raise RankError(_CHANGED, 0, lost=True)
        try:
            if self._cluster.refill(self._joiner):
                self._refill_at = None
        except RankError:
            raise
        except RuntimeError as failure:  # the group is as it was
            _log.warning("%s; trying again", failure)
            self._refill_at = time.monotonic() + _RETRY_SECONDS
        if self._refill_at is not None:
            self._refill_at = max(self._refill_at, time.monotonic() + _POLL_SECONDS)
        return self._cluster.ranks > before

    def _read_stamps(self) -> object:
        try:
            states = {path: path.stat() for path in Path(self._model).glob("*.safetensors")}
        except OSError:  # one has just gone
            return object()
        return {path: (state.st_size, state.st_mtime_ns) for path, state in states.items()}
