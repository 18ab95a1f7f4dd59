"""Gives sequences to the ranks and collects their tokens. It holds every accepted one, so a lost rank loses none."""

import itertools
import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from moe_runtime.cluster.cluster import Cluster
from moe_runtime.cluster.watch import RankError
from moe_runtime.generation.sequence import Sequence, Token
from moe_runtime.serving.metrics import Metrics
from moe_runtime.serving.rank import Counts, Mail
from moe_runtime.serving.recovery import Recovery
from moe_runtime.serving.settings import ServerSettings

_log = logging.getLogger("moe_runtime")
_IDLE_SECONDS = 0.25
_STRIKES = 3  # a sequence whose rank fails this often, with no new token between, is taken for the cause and ends


class QueueFullError(Exception):
    pass


@dataclass(eq=False)
class Job:
    sequence: Sequence
    deliver: Callable[[Token | None, str | None], object]  # takes a token, and at the end the reason for it
    cancelled: bool = False
    strikes: int = 0
    accepted: float = field(default_factory=time.monotonic)

    @property
    def is_suspect(self) -> bool:
        """It gets its last try while no other sequence is new to a rank, so that none is blamed with it."""
        return self.strikes == _STRIKES - 1


@dataclass
class _Share:
    """What one rank's process has of ours."""

    jobs: dict[int, Job] = field(default_factory=dict)
    mail: Mail = field(default_factory=Mail)  # not sent yet
    received: int = 0  # of its news


class Engine:
    """`submit`, `stop` and `problem` are for any thread. One thread calls `run`."""

    def __init__(self, cluster: Cluster, recovery: Recovery, settings: ServerSettings, metrics: Metrics) -> None:
        self._cluster, self._recovery, self._settings, self._metrics = cluster, recovery, settings, metrics
        self._changed = threading.Condition()
        self._waiting: deque[Job] = deque()
        self._shares = {process: _Share() for process in cluster.processes}  # in the order of the ranks
        self._starting: set[Job] = set()  # on a rank, which has not given them a token yet
        self._numbers = itertools.count()
        self._steps = 0
        self._is_stopped = self._has_warned = False
        self.problem: str | None = None  # during a recovery
        metrics.waiting.set_function(lambda: len(self._waiting))
        metrics.running.set_function(lambda: sum(len(share.jobs) for share in self._shares.values()))
        metrics.ranks.set_function(lambda: 0 if self.problem else len(self._shares))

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
        self._follow_ranks()
        while not self._is_stopped:
            try:
                self._turn()
                if self._recovery.refill():
                    self._follow_ranks()
            except RankError as error:
                self._recover(error)

    def _turn(self) -> None:
        shares = list(self._shares.values())
        for share in shares:
            self._withdraw(share, [job for job in share.jobs.values() if job.cancelled])
        self._assign(shares)
        has_mail, is_busy = any(s.mail.new or s.mail.ended for s in shares), any(share.jobs for share in shares)
        args = [(s.mail if has_mail else None, s.received, self._steps if is_busy else None) for s in shares]
        for share in shares:  # a rank that survives a failed call has got its arguments
            share.mail = Mail()
        results = self._cluster.call_each("exchange", args, timeout=self._settings.step_timeout + 1)
        self._steps = min(steps for steps, _ in results)
        for share, (_, news) in zip(shares, results, strict=True):
            share.received += len(news)
            for item in news:
                if isinstance(item, Counts):
                    self._metrics.count(*item)
                elif job := share.jobs.get(item.sequence):
                    self._advance(share, job, item)
        if not is_busy:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting, _IDLE_SECONDS)

    def _assign(self, shares: list[_Share]) -> None:
        """Each waiting job goes to the rank that has fewest, until all are full."""
        with self._changed:
            self._waiting = deque(job for job in self._waiting if not job.cancelled)
            while (
                self._waiting and len((share := min(shares, key=lambda s: len(s.jobs))).jobs) < self._settings.max_batch
            ):
                if self._starting and any(job.is_suspect for job in (self._waiting[0], next(iter(self._starting)))):
                    break
                job = self._waiting.popleft()
                job.sequence.id = next(self._numbers)  # news of an earlier try then names no job
                share.jobs[job.sequence.id] = job
                share.mail.new.append(job.sequence)
                self._starting.add(job)

    def _withdraw(self, share: _Share, jobs: list[Job]) -> None:
        for job in jobs:
            share.mail.ended.add(share.jobs.pop(job.sequence.id).sequence.id)
            self._starting.discard(job)

    def _advance(self, share: _Share, job: Job, token: Token) -> None:
        sequence, job.strikes = job.sequence, 0
        sequence.new.append(token.token)
        self._starting.discard(job)
        if reason := sequence.end_reason:  # the rank has dropped it by the same rule
            del share.jobs[sequence.id]
        if reason == "non-finite":
            if not self._has_warned:  # once, or a client could fill the log
                _log.warning("a sequence's logits were NaN or infinite; moe_non_finite_sequences_total counts these")
            self._has_warned = True
            self._metrics.non_finite.inc()
        else:
            self._metrics.tokens.inc()
            if len(sequence.new) == 1:
                self._metrics.first_token.observe(time.monotonic() - job.accepted)
        job.deliver(token, reason)

    def _recover(self, error: RankError) -> None:
        self.problem = str(error)
        self._metrics.recoveries.inc()
        if not error.lost and (share := self._shares.get(self._cluster.processes[error.rank])):
            self._requeue([share])  # it may raise again on the same sequences
        if not self._recovery.in_place(error):
            self._metrics.restarts.inc()
            self._requeue(list(self._shares.values()))
            self._shares = {}
            while not self._is_stopped and not self._recovery.restart():
                pass
        self._follow_ranks()

    def _follow_ranks(self) -> None:
        """After any change of the group. Processes that are still there keep their sequences."""
        processes = self._cluster.processes
        self._requeue([share for process, share in self._shares.items() if process not in processes])
        self._shares = {process: self._shares.get(process) or _Share() for process in processes}
        self._steps, self.problem = 0, None
        _log.info("ranks: %s", ", ".join(f"pid {pid} on {node}" for node, pid in processes))

    def _requeue(self, shares: list[_Share]) -> None:
        """A sequence goes on from the tokens that it has, so none of them is made twice."""
        jobs = [job for share in shares for job in share.jobs.values()]
        for share in shares:
            self._withdraw(share, list(share.jobs.values()))
        for job in jobs:
            job.strikes += 1
            if job.strikes == _STRIKES:
                job.deliver(None, "error")
                job.cancelled = True
        with self._changed:
            self._waiting.extendleft(sorted(jobs, key=lambda job: -job.accepted))
