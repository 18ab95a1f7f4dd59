"""A `Trainer` in each of several Ray actors, called as one."""

import contextlib
import warnings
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


class _RankTrainer(Trainer):
    def __init__(self, folder: str, settings: Settings, group: ProcessGroup | None, device: torch.device) -> None:
        with warnings.catch_warnings(record=True) as caught:
            with loading_together(group, device):
                model = read_model(folder)
            super().__init__(model, settings, group, device)
        self._warned = [str(each.message) for each in caught if each.category is UserWarning]

    def loading_warnings(self) -> list[str]:
        """For the command to show, since nobody sees what a rank prints."""
        return self._warned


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
    with started_ranks(partial(_RankTrainer, folder, settings), ranks, report, **options) as cluster:
        for message in dict.fromkeys(message for own in cluster.call("loading_warnings") for message in own):
            warnings.warn(message, stacklevel=1)
        yield RayTrainer(cluster, min_ranks)
