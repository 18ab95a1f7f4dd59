"""Times each transport on a real group: dispatch alone, and dispatch with combine. No expert runs."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from moe_dispatch.ep_group import EPGroup
from moe_kernels import dequantize
from moe_kernels.formats import FP8, blocks
from moe_runtime.bench.model_inputs import TOP_K, mild_routing
from moe_runtime.bench.trial import relative_error
from moe_runtime.layer.sharding import Sharding
from moe_runtime.mlp.pipeline import Batch, Exchange
from moe_runtime.version import __version__
from moe_scheduling.config import LayerConfig
from moe_scheduling.workspace import Workspace

DEFAULT_TRANSPORTS = "collective", "peer", "deepep"
_SECONDS, _TIMEOUT, _STEPS_A_GRAPH = 0.3, 120.0, 4


class Shape(NamedTuple):
    model: str
    experts: int
    hidden: int
    intermediate: int
    tokens: int  # of each rank
    masked: bool

    @property
    def name(self) -> str:
        return f"{self.model}, {'masked' if self.masked else 'contiguous'}, {self.tokens} tokens"


def shapes(on_gpu: bool, only: str) -> list[Shape]:
    models = (
        [("deepseek-v3", 256, 7168, 2048), ("qwen3-30b-a3b", 128, 2048, 768)] if on_gpu else [("tiny", 16, 256, 128)]
    )
    batches = [(16, True), (128, True), (8192, False)] if on_gpu else [(16, True), (128, False)]
    every = [Shape(*model, *batch) for model in models for batch in batches]
    if chosen := [shape for shape in every if only in shape.name]:
        return chosen
    raise ValueError(f"--only is {only!r}; it must be part of one of: {'; '.join(shape.name for shape in every)}")


def _weighted_rows(exchange: Exchange) -> Tensor:
    """The outputs of identity experts: each row that has arrived, times its router weight."""
    (values, scales), permuted = exchange.rows.rows, exchange.rows
    shape = values.shape if permuted.row_to_token is None else (len(permuted.row_to_token), values.shape[-1])
    y = values.new_zeros(shape, dtype=torch.bfloat16)
    live = slice(len(permuted.counts) if values.dim() == 3 else int(permuted.counts.sum()))
    chosen = live if permuted.row_to_token is None else permuted.row_to_token[live]
    rows = dequantize((values.view(torch.uint8)[chosen].view(FP8), scales[chosen]))
    y[live] = rows if permuted.row_weights is None else rows * permuted.row_weights[live][..., None]
    return y


class _Case:
    def __init__(self, shape: Shape, transport: str, group: dist.ProcessGroup, device: torch.device) -> None:
        config = LayerConfig(*shape[1:4], TOP_K, shape.tokens, shape.tokens if shape.masked else 1, False)
        self._sharding = Sharding(config, group, transport, None, _TIMEOUT, trainable=False)
        self._sharding.join("auto", device)
        self._pipeline: Any = self._sharding.new_pipeline(device)
        self._communicator, self._device = EPGroup.of(group, _TIMEOUT).communicator, device
        self._workspace = Workspace(self._sharding.workspace_bytes)
        self._y: Tensor | None = None  # the experts' outputs, which are made once
        torch.manual_seed(0)
        routing = mild_routing(group.size() * shape.tokens, shape.experts, device)  # all ranks favour the same experts
        ids, weights = (part.chunk(group.size())[group.rank()] for part in routing)
        torch.manual_seed(1 + group.rank())
        x = torch.randn(shape.tokens, shape.hidden, dtype=torch.bfloat16, device=device)
        self._batch, self._out = Batch(x, ids, weights, masked=shape.masked), torch.empty_like(x)

    def _exchange(self, combines: bool) -> None:
        pipeline = self._pipeline
        with self._workspace._lease(self._device) as arena:
            self._batch.unanswered = not combines
            exchange = pipeline.start_dispatch(self._batch, arena)
            pipeline.finish_dispatch(exchange)
            if self._y is None:
                self._y = _weighted_rows(exchange)
                # After `ExpertRows` the combine reads `out_rows`. Only this first exchange's result is checked.
                if exchange.out_rows is not None:
                    exchange.out_rows.copy_(self._y)
            if combines:
                pipeline.start_combine(exchange, self._y)
                pipeline.finish_combine(exchange, self._out)
            pipeline.close(exchange)

    def _seconds(self, step: Callable[[], object], repeats: int) -> float:
        """The slowest rank's mean."""
        self._communicator.gather(None, self._device)
        start = time.perf_counter()
        for _ in range(repeats):
            step()
        if self._device.type == "cuda":
            torch.cuda.synchronize()
        return max(self._communicator.gather((time.perf_counter() - start) / repeats, self._device))

    def _microseconds(self, combines: bool, replayed: bool) -> float:
        def step() -> None:
            for _ in range(_STEPS_A_GRAPH):
                self._exchange(combines)

        run: Callable[[], object] = step
        if replayed:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
                step()
            run = graph.replay
        repeats = min(max(round(_SECONDS / self._seconds(run, 1)), 2), 500)
        return self._seconds(run, repeats) / _STEPS_A_GRAPH * 1e6

    def measure(self) -> dict[str, Any]:
        hidden, communicator = self._batch.x.shape[1], self._communicator
        self._exchange(combines=True)  # a token's weights add up to 1, so it comes back as it left
        errors = communicator.gather(relative_error(self._out, self._batch.x.float()), self._device)
        if not all(error < 0.04 for error in errors):
            raise RuntimeError(f"over {self._pipeline.name!r}, tokens come back off by {errors} (relative L2)")
        owners = torch.tensor([copies[0][0] for copies in self._sharding.placement.copies()], device=self._device)
        others = owners.new_tensor([rank for rank in range(communicator.size) if rank != communicator.rank])
        own = int((owners[self._batch.ids][:, :, None] == others).any(1).sum())
        messages = sum(communicator.gather(own, self._device)) / communicator.size
        replayed = self._device.type == "cuda" and self._batch.masked and not self._pipeline.waits(True)
        times = [self._microseconds(combines, replayed) for combines in (False, True)]
        if error := self._pipeline.take_error():
            raise error
        sent = messages * (hidden + 4 * blocks(hidden))
        return {
            "dispatch_us": times[0],
            "round_trip_us": times[1],
            "dispatch_bytes": sent,
            "round_trip_bytes": sent + messages * 2 * hidden,
            "replayed": replayed,
            "error": max(errors),
        }


@torch.no_grad()
def measure(group: dist.ProcessGroup, device: torch.device, transports: list[str], only: str) -> dict[str, Any]:
    """Every rank calls it, and gets the same results. A transport that cannot serve the group is left out."""
    ep_group, on_gpu, cases, skipped = EPGroup.of(group, _TIMEOUT), device.type == "cuda", [], {}
    for shape in shapes(on_gpu, only)[::-1]:  # the largest first, so that the others fit its shared memory
        for transport in transports:
            try:
                case = _Case(shape, transport, group, device)
            except (ImportError, ValueError) as reason:  # all ranks raise these together
                skipped[transport] = str(reason)
            else:
                cases.append({"name": shape.name, "transport": transport, **case.measure()})
    topology = ep_group.topology(device)
    return {
        "format": 1,
        "version": __version__,
        "device": torch.cuda.get_device_name(device) if on_gpu else "CPU",
        "ranks": group.size(),
        "nodes": max(topology.nodes) + 1,
        "ranks_share_a_gpu": topology.shares_a_gpu,
        "cases": cases[::-1],
        "skipped": skipped,
    }


class DispatchRank:
    """One rank of `bench dispatch` in Ray."""

    def __init__(self, group: Any, device: torch.device) -> None:
        self.measure = partial(measure, group, device)
