"""Decides each step, and holds every accepted sequence, so that the ranks can be lost without losing one."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice

from moe_runtime.cluster.cluster import Cluster
from moe_runtime.cluster.watch import RankError
from moe_runtime.generation.decoding import NON_FINITE
from moe_runtime.serving.metrics import Metrics
from moe_runtime.serving.sampling import Sequence
from moe_runtime.serving.settings import ServerSettings

_log = logging.getLogger("moe_runtime")
_IDLE_SECONDS, _TIDY_SECONDS, _RETRY_SECONDS = 0.25, 2.0, 2.0
_STRIKES = 3  # a sequence that is in this many failed steps in a row is taken for their cause, and ends


class QueueFullError(Exception):
    pass


@dataclass(eq=False)
class Job:
    sequence: Sequence
    max_tokens: int
    deliver: Callable[[int | None, str | None], object]  # takes a token, and at the end the reason for it
    end_tokens: frozenset[int] = frozenset()
    cancelled: bool = False
    strikes: int = 0
    accepted: float = field(default_factory=time.monotonic)


class Engine:
    """`submit`, `stop` and `problem` are for any thread. One thread calls `run`."""

    def __init__(self, cluster: Cluster, settings: ServerSettings, metrics: Metrics) -> None:
        self._cluster, self._settings, self._metrics = cluster, settings, metrics
        self._changed = threading.Condition()
        self._waiting: deque[Job] = deque()
        self._running: list[dict[int, Job]] = [{} for _ in range(cluster.ranks)]
        self._stepping: list[Job] = []
        self._ended: set[int] = set()  # sequences whose end the ranks have not been told yet
        self._tidied = self._rebalanced = time.monotonic()
        self._is_untidy = self._was_prefill = self._is_stopped = self._has_warned = False
        self.problem: str | None = None  # during a recovery
        metrics.waiting.set_function(lambda: len(self._waiting))
        metrics.running.set_function(lambda: sum(map(len, self._running)))
        metrics.ranks.set_function(lambda: 0 if self.problem else len(self._running))

    def submit(self, jobs: list[Job]) -> None:
        """Accepts all or none."""
        with self._changed:
            self._waiting = deque(job for job in self._waiting if not job.cancelled)
            if len(self._waiting) + len(jobs) > self._settings.max_queue:
                raise QueueFullError
            self._waiting.extend(jobs)
            self._changed.notify()

    def stop(self) -> None:
        self._is_stopped = True

    def run(self) -> None:
        self._announce()
        while not self._is_stopped:
            try:
                self._turn()
            except RankError as error:
                self._recover(error)

    def _turn(self) -> None:
        for jobs in self._running:
            for job in [job for job in jobs.values() if job.cancelled]:
                self._ended.add(jobs.pop(job.sequence.id).sequence.id)
        newcomers = self._take_newcomers()
        is_busy = any(self._running)
        if is_busy:
            self._step(newcomers)
        if self._is_untidy and (not (is_busy or self._waiting) or time.monotonic() - self._tidied > _TIDY_SECONDS):
            self._tidy()
        if not is_busy:
            self._cluster.check()
            with self._changed:
                self._changed.wait_for(lambda: self._waiting, _IDLE_SECONDS)

    def _take_newcomers(self) -> dict[int, Job]:
        """A job for each rank whose batch is not full, the emptiest first. Prefill and decode steps alternate."""
        newcomers: dict[int, Job] = {}
        if self._was_prefill and any(self._running):
            return newcomers
        with self._changed:
            self._waiting = deque(job for job in self._waiting if not job.cancelled)
            for rank in sorted(range(len(self._running)), key=lambda rank: len(self._running[rank])):
                if newcomers and any(job.strikes for job in (*newcomers.values(), *islice(self._waiting, 1))):
                    break  # a job that was in a failed step runs alone, so that no other is blamed with it
                if self._waiting and len(self._running[rank]) < self._settings.max_batch:
                    job = newcomers[rank] = self._waiting.popleft()
                    self._running[rank][job.sequence.id] = job
        return newcomers

    def _step(self, newcomers: dict[int, Job]) -> None:
        self._was_prefill, self._is_untidy = bool(newcomers), True
        self._stepping = [*newcomers.values()] or [job for jobs in self._running for job in jobs.values()]
        sequences = {rank: job.sequence for rank, job in newcomers.items()}
        args = [(self._ended, self._was_prefill, sequences.get(rank)) for rank in range(len(self._running))]
        results = self._cluster.call_each("step", args, timeout=self._settings.step_timeout)
        self._ended, self._stepping = set(), []
        for jobs, tokens in zip(self._running, results, strict=True):
            for number, token in tokens.items():
                if self._advance(jobs[number], token):
                    self._ended.add(jobs.pop(number).sequence.id)

    def _advance(self, job: Job, token: int) -> bool:
        """Whether it has ended."""
        if token == NON_FINITE:
            self._fail_non_finite(job)
            return True
        new, age = job.sequence.new, time.monotonic() - job.accepted
        new.append(token)
        job.strikes = 0
        reason = "stop" if token in job.end_tokens else "length" if len(new) >= job.max_tokens else None
        self._metrics.tokens.inc()
        if len(new) == 1:
            self._metrics.first_token.observe(age)
        job.deliver(token, reason)
        return reason is not None

    def _fail_non_finite(self, job: Job) -> None:
        if not self._has_warned:  # once, or a client could fill the log
            _log.warning("a sequence's logits were NaN or infinite; moe_non_finite_sequences_total counts these")
        self._has_warned = True
        self._metrics.non_finite.inc()
        job.deliver(None, "non-finite")

    def _tidy(self) -> None:
        every, now = self._settings.rebalance_every, time.monotonic()
        rebalance = every is not None and now - self._rebalanced > every
        loads = self._cluster.call("tidy", self._ended, rebalance, timeout=self._settings.step_timeout)[0]
        self._metrics.count_load(loads)
        self._ended, self._tidied, self._is_untidy = set(), now, False
        if rebalance:
            self._rebalanced = now
            self._metrics.rebalances.inc()
            self._metrics.load_was_reset()

    def _recover(self, error: RankError) -> None:
        """A sequence goes on from the tokens that it has, so none of them is made twice."""
        self.problem = str(error)
        _log.warning("%s; starting the ranks anew", error)
        self._metrics.recoveries.inc()
        self._metrics.load_was_reset()
        for job in self._stepping:
            job.strikes += 1
            if job.strikes == _STRIKES:
                job.deliver(None, "error")
                job.cancelled = True
        with self._changed:
            interrupted = [job for jobs in self._running for job in jobs.values()]
            self._waiting.extendleft(sorted(interrupted, key=lambda job: -job.accepted))
            self._running, self._stepping, self._ended = [], [], set()
        while not self._is_stopped:
            try:
                self._cluster.reform(self._settings.min_ranks)
            except RuntimeError as failure:
                self.problem = str(failure)
                _log.warning("%s; trying again", failure)
                time.sleep(_RETRY_SECONDS)
            else:
                self._running, self.problem = [{} for _ in range(self._cluster.ranks)], None
                return self._announce()

    def _announce(self) -> None:
        _log.info("ranks: %s", ", ".join(f"pid {pid} on {node}" for node, pid in self._cluster.processes))
