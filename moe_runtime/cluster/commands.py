"""The ranks of a command: on the cluster at an address, or in a private Ray on this machine."""

import contextlib
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

import torch

from moe_runtime.cluster.actor import Worker
from moe_runtime.cluster.cluster import Cluster, Member
from moe_runtime.cluster.embedded_ray import embedded_ray
from moe_runtime.cluster.interrupts import handlers_kept
from moe_runtime.cluster.rank_warnings import WarningActor, WarningLog


class Report(Protocol):
    def __call__(self, stage: str, done: int, total: int, note: str = "") -> None:
        """Says how many of a stage's parts are done."""


class CommandCluster(Cluster):
    """Shows its progress and its ranks' warnings."""

    _actor_base = WarningActor

    def __init__(self, worker: Worker, ranks: int, address: str | None, report: Report, **options: Any) -> None:
        self._progress, self._warnings = report, WarningLog()
        super().__init__(worker, ranks, address, **options)

    def stage(self, stage: str, method: str, args: list[tuple[Any, ...]]) -> list[Any]:
        """`call_each`. A stage whose name starts with a capital shows its progress."""
        return self._call(stage, method, args)

    def _call(self, *args: Any, **options: Any) -> list[Any]:
        return [self._warnings.unwrap(rank, answer) for rank, answer in enumerate(super()._call(*args, **options))]


class _Private(CommandCluster):
    """On this machine. Its ranks reserve nothing, take the GPUs in turn and rendezvous through a file."""

    def __init__(self, scratch: Path, *args: Any, **options: Any) -> None:
        self._scratch = scratch
        super().__init__(*args, **options)

    def _reserve(self, least: int) -> list[dict[str, Any]]:
        return [{"num_cpus": 0}] * self._wanted

    def _join(self, members: list[Member]) -> list[Any]:
        gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
        group = len(members), str(self._scratch / uuid.uuid4().hex), gpus
        return [m.actor.join_here.remote(rank, *group, (m.seat, self._wanted)) for rank, m in enumerate(members)]


@contextlib.contextmanager
def started_ranks(
    worker: Worker, ranks: int, report: Report, address: str | None = None, **options: Any
) -> Iterator[CommandCluster]:
    """`options` are those of `Cluster`."""
    report("Starting the ranks", 0, ranks)
    if address is not None:
        with handlers_kept(), CommandCluster(worker, ranks, address, report, **options) as cluster:
            yield cluster
    else:
        with embedded_ray() as scratch, _Private(scratch, worker, ranks, None, report, **options) as cluster:
            yield cluster
