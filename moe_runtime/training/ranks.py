"""A `Trainer` in each of several Ray actors, called as one."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from moe_runtime.actors import Report, finish, started_ranks
from moe_runtime.rank import BaseRank
from moe_runtime.training.data import Sequence
from moe_runtime.training.settings import Settings
from moe_runtime.training.trainer import Trainer


class TrainingRank(BaseRank):
    def shard(self, settings: Settings) -> None:
        self._trainer = Trainer(self._model, settings, self._group, self._device)

    def call(self, method: str, *args: Any) -> Any:
        return getattr(self._trainer, method)(*args)


class RayTrainer:
    def __init__(self, actors: list[Any]) -> None:
        self._actors = actors

    def _call(self, stage: str, method: str, *args: Any) -> Any:
        return finish(stage, [actor.call.remote(method, *args) for actor in self._actors])[0]

    def step(self, batch: list[Sequence]) -> dict[str, Any]:
        import ray

        return self._call("Training", "step", ray.put(batch))

    def save(self, folder: Path) -> None:
        self._call("Saving", "save", folder)

    def load(self, folder: Path, step: int) -> None:
        self._call("Resuming", "load", folder, step)


@contextlib.contextmanager
def ray_trainer(folder: str, settings: Settings, ranks: int, report: Report) -> Iterator[RayTrainer]:
    with started_ranks(TrainingRank, ranks, folder, report) as actors:
        finish("Quantising the experts", [actor.shard.remote(settings) for actor in actors], report)
        yield RayTrainer(actors)
