"""Captures decode steps in CUDA graphs, and finds out whether a step can be."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


def capture(step: Callable[[], object], pool: Any = None) -> torch.cuda.CUDAGraph:
    """Records a step without running it."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):  # NCCL's threads query events meanwhile
        step()
    return graph


@contextmanager
def no_host_waits() -> Iterator[None]:
    """Raises at a wait or a blocking copy. A capture would too, but may leave the process unable to go on."""
    with warnings.catch_warnings(action="ignore"):  # torch calls the mode a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def _frozen(value: Any) -> Any:
    """A copy that stays equal until Python changes `value`. A tensor counts by identity, not by its numbers."""
    if isinstance(value, Tensor):
        return id(value), value  # kept alive, so that its id is not reused
    if isinstance(value, dict):
        return {key: _frozen(item) for key, item in value.items()}
    return [_frozen(item) for item in value] if isinstance(value, list | tuple) else value


def check_replayable(step: Callable[[], object], parts: list[Any]) -> None:
    """Raises if the step waits for the device or changes an attribute of `parts`: a replay runs no Python."""
    step()  # may set things up once, as the step before each capture does
    before = _frozen(state := list(map(vars, parts)))
    with no_host_waits():
        step()
    if _frozen(state) != before:
        raise RuntimeError("a step changes the model's state in Python")


class Replay:
    """A captured step. Graphs that are captured `beside` each other share their memory, so use each result at once."""

    def __init__(self, step: Callable[[], Tensor], beside: "Replay | None") -> None:
        self._results = results = dict[int, Tensor]()
        self._graph: Any = capture(lambda: results.update({0: step()}), beside and beside._graph.pool())

    def __call__(self) -> Tensor:
        self._graph.replay()
        return self._results[0]

    def close(self) -> None:
        """Frees the graph, also while the traceback of a failed step still refers to this object."""
        self._graph = None
