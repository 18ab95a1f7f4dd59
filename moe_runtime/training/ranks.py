"""A `Trainer` in each of several Ray actors, called as one."""

import contextlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.distributed import ProcessGroup

from moe_runtime.cluster.commands import CommandCluster, Report, started_ranks
from moe_runtime.loading.hollow import read_model
from moe_runtime.loading.waiting import loading_together
from moe_runtime.training.data import Sequence
from moe_runtime.training.manifest import Place
from moe_runtime.training.settings import Settings
from moe_runtime.training.trainer import Trainer


def _trainer(folder: str, settings: Settings, group: ProcessGroup | None, device: torch.device) -> Trainer:
    with loading_together(group, device):
        model = read_model(folder)
    return Trainer(model, settings, group, device)


class RayTrainer:
    def __init__(self, cluster: CommandCluster, min_ranks: int | None) -> None:
        self._cluster, self._min_ranks = cluster, min_ranks

    def _call(self, stage: str, method: str, *args: Any) -> list[Any]:
        return self._cluster.stage(stage, method, [args] * self._cluster.ranks)

    def step(self, batch: list[Sequence]) -> dict[str, Any]:
        import ray

        return self._call("training", "step", ray.put(batch))[0]

    def check(self, batch: list[Sequence]) -> None:
        import ray

        self._call("training", "check", ray.put(batch))

    def evaluate(self, sequences: list[Sequence]) -> float:
        import ray

        return self._call("evaluating", "evaluate", ray.put(sequences))[0]

    def save(self, folder: Path) -> dict[str, Place]:
        return {name: place for places in self._call("saving", "save", folder) for name, place in places.items()}

    def load(self, folder: Path, step: int) -> None:
        self._call("resuming", "load", folder, step)

    def start_anew(self) -> None:
        """With the weights that the run started from."""
        self._cluster.reform(self._min_ranks)


@contextlib.contextmanager
def ray_trainer(
    folder: str, settings: Settings, ranks: int, report: Report, min_ranks: int | None = None, **options: Any
) -> Iterator[RayTrainer]:
    """`options` are those of `started_ranks`."""
    with started_ranks(partial(_trainer, folder, settings), ranks, report, **options) as cluster:
        yield RayTrainer(cluster, min_ranks)
