"""Times each transport on a real group: dispatch alone, and dispatch with combine. No expert runs."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from moe_dispatch.courier import Batch, Courier, Dispatched, Forward, complete
from moe_dispatch.link import link_to
from moe_dispatch.topology import topology_of
from moe_kernels import dequantize
from moe_kernels.formats import FP8, blocks
from moe_runtime.bench.model_inputs import TOP_K, mild_routing
from moe_runtime.bench.trial import relative_error
from moe_runtime.transport import Transport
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


def _weighted_rows(got: Dispatched) -> Tensor:
    """The outputs of experts that change nothing."""
    (values, scales), layout = got.layout.rows, got.layout
    y = values.new_zeros((*got.shape, values.shape[-1]), dtype=torch.bfloat16)
    live = slice(len(layout.counts) if values.dim() == 3 else int(layout.counts.sum()))
    chosen = live if layout.sources is None else layout.sources[live]
    rows = dequantize((values.view(torch.uint8)[chosen].view(FP8), scales[chosen]))
    y[live] = rows if layout.row_weights is None else rows * layout.row_weights[live][..., None]
    return y


class _Case:
    def __init__(self, shape: Shape, transport: str, group: dist.ProcessGroup, device: torch.device) -> None:
        config = LayerConfig(*shape[1:4], TOP_K, shape.tokens, shape.tokens if shape.masked else 1, False)
        self._transport = Transport(config, group, transport, None, _TIMEOUT, trainable=False)
        self._transport.join("auto", device)
        self._courier: Courier = self._transport.on(device)
        self._link, self._device = link_to(group, _TIMEOUT), device
        self._workspace = Workspace(self._transport.workspace_bytes)
        torch.manual_seed(0)
        routing = mild_routing(group.size() * shape.tokens, shape.experts, device)  # all ranks favour the same experts
        ids, weights = (part.chunk(group.size())[group.rank()] for part in routing)
        torch.manual_seed(1 + group.rank())
        x = torch.randn(shape.tokens, shape.hidden, dtype=torch.bfloat16, device=device)
        self._batch, self._out = Batch(x, ids, weights, shape.masked), torch.empty_like(x)

    def _exchange(self, compute: Forward) -> None:
        with self._workspace._lease(self._device) as arena:
            complete(self._courier.exchange(self._batch, arena, compute, self._out))

    def _seconds(self, step: Callable[[], object], repeats: int) -> float:
        """The slowest rank's mean."""
        self._link.gather(None, self._device)
        start = time.perf_counter()
        for _ in range(repeats):
            step()
        if self._device.type == "cuda":
            torch.cuda.synchronize()
        return max(self._link.gather((time.perf_counter() - start) / repeats, self._device))

    def _microseconds(self, compute: Forward, replayed: bool) -> float:
        def step() -> None:
            for _ in range(_STEPS_A_GRAPH):
                self._exchange(compute)

        run: Callable[[], object] = step
        if replayed:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
                step()
            run = graph.replay
        repeats = min(max(round(_SECONDS / self._seconds(run, 1)), 2), 500)
        return self._seconds(run, repeats) / _STEPS_A_GRAPH * 1e6

    def measure(self) -> dict[str, Any]:
        hidden, link, outputs = self._batch.x.shape[1], self._link, []

        def first(got: Dispatched) -> Tensor:
            outputs.append(_weighted_rows(got))
            return outputs[0]

        self._exchange(first)
        errors = link.gather(relative_error(self._out, self._batch.x.float()), self._device)  # weights add up to 1
        if not all(error < 0.04 for error in errors):
            raise RuntimeError(f"over {self._courier.name!r}, tokens come back off by {errors} (relative L2)")
        owners = torch.tensor([copies[0][0] for copies in self._transport.placement.copies()], device=self._device)
        others = torch.tensor([rank for rank in range(link.size) if rank != link.rank], device=self._device)
        own = int((owners[self._batch.ids][:, :, None] == others).any(1).sum())
        messages = sum(link.gather(own, self._device)) / link.size
        replayed = self._device.type == "cuda" and self._batch.masked and not self._courier.waits(True)
        times = [self._microseconds(compute, replayed) for compute in (lambda _: None, lambda _: outputs[0])]
        if error := self._courier.take_error():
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
    link, on_gpu, cases, skipped = link_to(group, _TIMEOUT), device.type == "cuda", [], {}
    for shape in shapes(on_gpu, only)[::-1]:  # the largest first, so that the others fit its shared memory
        for transport in transports:
            try:
                case = _Case(shape, transport, group, device)
            except (ImportError, ValueError) as reason:  # all ranks raise these together
                skipped[transport] = str(reason)
            else:
                cases.append({"name": shape.name, "transport": transport, **case.measure()})
    topology = topology_of(link, device)
    return {
        "format": 1,
        "version": __version__,
        "device": torch.cuda.get_device_name(device) if on_gpu else "CPU",
        "ranks": link.size,
        "nodes": max(topology.nodes) + 1,
        "ranks_share_a_gpu": topology.shares_a_gpu,
        "cases": cases[::-1],
        "skipped": skipped,
    }


class DispatchRank:
    """One rank of `bench dispatch` in Ray."""

    def __init__(self, group: Any, device: torch.device) -> None:
        self.measure = partial(measure, group, device)
