"""Starts a command's ranks as Ray actors on this machine, and waits for their calls."""

import contextlib
from collections.abc import Iterator
from typing import Any, Protocol

import torch

from moe_runtime.embedded_ray import embedded_ray


class Report(Protocol):
    def __call__(self, stage: str, done: int, total: int, note: str = "") -> None:
        """Says how many of a stage's parts are done."""


def finish(stage: str, calls: list[Any], report: Report | None = None) -> list[Any]:
    """The ranks' results. The first failure is raised at once, since the others may be waiting for that rank."""
    import ray

    waiting = calls
    while waiting:
        if report:
            report(stage, len(calls) - len(waiting), len(calls))
        (done,), waiting = ray.wait(waiting)
        try:
            ray.get(done)
        except ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None) or error
            raise RuntimeError(f"rank {calls.index(done)} failed ({stage.lower()}): {cause}") from error
    if report:
        report(stage, len(calls), len(calls))
    return ray.get(calls)


@contextlib.contextmanager
def started_ranks(kind: type, ranks: int, folder: str | None, report: Report) -> Iterator[list[Any]]:
    """Yields actors of a `BaseRank` class that have joined one group and read the model in `folder`, if any."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    report("Starting the ranks", 0, ranks)
    with embedded_ray() as scratch:
        import ray

        actors = [ray.remote(num_cpus=0)(kind).remote() for _ in range(ranks)]
        calls = [actor.connect.remote(i, ranks, str(scratch / "rendezvous"), gpus) for i, actor in enumerate(actors)]
        finish("Starting the ranks", calls, report)
        if folder is not None:
            finish("Reading the weights", [actor.read.remote(folder) for actor in actors], report)
        yield actors
