"""Runs a layer's calls: checks them, cuts them into chunks, and sees that an error leaves no rank waiting."""

import itertools
import weakref
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from moe_dispatch.communicator import PeerError
from moe_kernels.backend import expert_kernels_for
from moe_kernels.checks import check_choice, check_tensor
from moe_kernels.formats import FLOATS
from moe_kernels.launch_cache import CachedCall, key_of
from moe_runtime.layer.group import GroupPipeline
from moe_runtime.layer.sharding import Sharding
from moe_runtime.layer.store import NO_MASTERS, MasterTensors, WeightStore
from moe_runtime.mlp import warm
from moe_runtime.mlp.backward import GradientTarget, WeightGradients
from moe_runtime.mlp.compute import Adapters, MlpWeights
from moe_runtime.mlp.pipeline import Batch, Pipeline, backward, check_routing, forward, forward_saving, recompute_saved
from moe_runtime.mlp.saved import SavedActivations
from moe_scheduling.config import LAYOUTS, LayerConfig
from moe_scheduling.workspace import Workspace

_runners: weakref.WeakValueDictionary[int, "Runner"] = weakref.WeakValueDictionary()
_numbers = itertools.count()
backward_pass_id = torch._C._current_graph_task_id  # -1 outside a backward pass. Checkpointing repeats calls inside.


def runner_of(handle: Tensor) -> "Runner":
    return _runners[int(handle)]


@dataclass
class Call:
    """A call that `Runner.admit` has checked."""

    pipeline: Pipeline
    batch: Batch  # after a refusal, one without tokens
    weights: MlpWeights
    out: Tensor
    error: Exception | None  # raised only after the exchange, for which the other ranks are waiting


class Runner:
    """One layer's. `masters` are always this rank's parameters as the call has found them, or `NO_MASTERS`."""

    def __init__(
        self, config: LayerConfig, sharding: Sharding, store: WeightStore, workspace: Workspace, layout: str
    ) -> None:
        self.config, self.sharding, self.store = config, sharding, store
        self.workspace, self.layout, self.gradient_scale = workspace, layout, 1.0
        self.current_pipeline: Pipeline | None = None
        self._register()

    def _register(self) -> None:
        """An operator takes no module, so it finds its layer by a handle.

        That is a tensor on the host: a number would make the compiler specialise a block's graph for each layer.
        """
        _runners[number := next(_numbers)] = self
        with torch.inference_mode(False):
            self.handle = torch.tensor(number, device="cpu")

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "current_pipeline": None}  # a copy needs pinned memory of its own

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._register()

    def pipeline(self, masters: MasterTensors = NO_MASTERS) -> Pipeline:
        """For the device that the weights are on. Over a group, all ranks make it together."""
        device, pipeline = self.store.device if masters[1] is None else masters[1].device, self.current_pipeline
        if pipeline is not None and pipeline.device == device:
            return pipeline
        if device.type == "meta":
            raise ValueError("the layer is on the meta device; load its weights with load_weights or load_expert")
        if self.store.trainable:
            expert_kernels_for(device, self.config.kind, training=True)  # compiles now, never inside an exchange
        with torch.inference_mode(False):
            self.current_pipeline = pipeline = self.sharding.new_pipeline(device)
        return pipeline

    def is_masked(self, layout: str | None) -> bool:
        layout = self.layout if layout is None else layout
        if layout not in LAYOUTS:  # without a call, for the time that it takes
            check_choice("layout", layout, LAYOUTS)
        return layout == "masked"

    def run(self, batch: Batch, masters: MasterTensors) -> tuple[Tensor, SavedActivations | None]:
        """A whole call: its output, and what it has saved if the batch asks for that."""
        batch.counted = backward_pass_id() < 0
        if (ep_group := self.sharding.ep_group) is None:
            return self._run(batch, masters)
        with ep_group.lock:
            return self._run(batch, masters)

    def _run(self, batch: Batch, masters: MasterTensors) -> tuple[Tensor, SavedActivations | None]:
        pipeline, out, cached, saved = self.pipeline(masters), None, None, None
        key = None if self.store.trainable or batch.saves else pipeline.replay_key(batch.masked)
        if key and isinstance(x := batch.x, Tensor):
            out = torch.empty_like(x) if x.is_contiguous() else x.new_empty(x.shape)  # the first is quicker
            inputs = [x, batch.ids, batch.weights]
            if batch.shared_weights is not None:
                inputs.append(batch.shared_weights)
            cached = CachedCall(key_of((key, self.store.replay_key(), batch.counted)), inputs, out)
            if warm.replay(cached, self.workspace, pipeline.device):
                return out, None

        call = self.admit(pipeline, batch, masters, out)
        try:
            if call.batch.saves:
                saved, more = forward_saving(pipeline, call.batch, call.weights, call.out)
                if more:
                    self.serve_other_ranks(call)
            else:
                self.serve(call, cached=None if call.error else cached)
        except PeerError:
            if not call.batch.refused:
                raise
        self.raise_errors(call)
        return call.out, saved

    def admit(self, pipeline: Pipeline, batch: Batch, masters: MasterTensors, out: Tensor | None = None) -> Call:
        """Checks a batch. If it is bad and other ranks are waiting, this rank joins them without tokens."""
        error: Exception | None
        try:
            self._check(pipeline, batch)
            error = pipeline.take_error()  # of an earlier call
        except (TypeError, ValueError) as refusal:
            if not self.sharding.ranks:
                raise
            manner = {name: getattr(batch, name) for name in ("masked", "overlapped", "counted")}
            batch = replace(self.no_tokens(), refused=True, **manner)
            error, out = refusal, None
        batch.expert_map, weights = self.sharding.expert_map, self.store.for_call(masters)
        weights = weights if batch.saves else weights.as_fp8(pipeline.kernels)
        weights = weights._replace(adapters=batch.adapters) if batch.adapters else weights
        return Call(pipeline, batch, weights, batch.x.new_empty(batch.x.shape) if out is None else out, error)

    def chunk(self, call: Call, index: int) -> tuple[Batch, Tensor]:
        """A part of the batch that one exchange takes, and of the output. It is empty past the batch's end."""
        whole, config = call.batch, self.config
        limit = config.max_decode_tokens if whole.masked else config.max_tokens
        limit = limit if self.sharding.ranks else max(config.max_tokens, config.max_decode_tokens)
        if whole.saves or (not index and len(call.out) <= limit):
            return whole, call.out
        part, more = slice(index * limit, (index + 1) * limit), (index + 1) * limit < len(call.out)
        shared = None if whole.shared_weights is None else whole.shared_weights[part]
        x, ids, weights = whole.x[part], whole.ids[part], whole.weights[part]
        return replace(whole, x=x, ids=ids, weights=weights, shared_weights=shared, more=more), call.out[part]

    @torch.no_grad()
    def serve(self, call: Call, first_chunk: int = 0, cached: CachedCall | None = None) -> None:
        """Runs chunks until no rank has more. A call of one chunk is recorded in `cached`."""
        for index in itertools.count(first_chunk):
            batch, out = self.chunk(call, index)
            with (
                self.workspace._lease(call.pipeline.device) as arena,
                cached.recording(arena) if cached and batch is call.batch else nullcontext(),
            ):
                if not forward(call.pipeline, batch, call.weights, arena, out).more:
                    return

    def serve_other_ranks(self, call: Call) -> None:
        """A batch that saves is one exchange, but a rank without gradients may have further chunks."""
        batch = replace(self.no_tokens(), counted=call.batch.counted)
        self.serve(Call(call.pipeline, batch, call.weights.as_fp8(call.pipeline.kernels), batch.x, None))

    @staticmethod
    def raise_errors(call: Call) -> None:
        """After the exchange. On a GPU this call's own errors are recorded later, and a later call raises them."""
        if error := call.error or (None if call.out.is_cuda else call.pipeline.take_error()):
            raise error

    def warm_up(self, masters: MasterTensors) -> None:
        with self.sharding.lock:
            pipeline, batch = self.pipeline(masters), replace(self.no_tokens(), masked=True)
            self.serve(Call(pipeline, batch, self.store.for_call(masters).as_fp8(pipeline.kernels), batch.x, None))

    def recompute_saved(self, batch: Batch) -> SavedActivations:
        """What an earlier call of a layer that is not trainable would have saved."""
        pipeline = self.pipeline()
        expert_kernels_for(pipeline.device, self.config.kind, training=True)
        batch = replace(batch, saves=True, expert_map=self.sharding.expert_map, counted=False, unanswered=True)
        with self.sharding.lock:
            return recompute_saved(pipeline, batch, self.store.for_call(NO_MASTERS))

    def backward(
        self,
        grad_output: Tensor,
        saved: SavedActivations,
        masters: MasterTensors = NO_MASTERS,
        wants_x: bool = True,
        wanted: Sequence[GradientTarget | None] = NO_MASTERS,
        adapters: Adapters | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The gradients of x and of the slots' weights. Those of the masters go to the targets in `wanted`."""
        gate_up, down, gate_up_bias, down_bias = wanted
        targets = WeightGradients(gate_up, down, self.gradient_scale, gate_up_bias, down_bias)
        pipeline, weights = self.pipeline(masters), self.store.for_call(masters)._replace(adapters=adapters)
        if (ep_group := self.sharding.ep_group) is None:
            return backward(pipeline, grad_output, saved, weights, targets, wants_x)
        with ep_group.lock:
            gradients = backward(pipeline, grad_output, saved, weights, targets, wants_x)
        if not grad_output.is_cuda and (error := pipeline.take_error()):
            raise error
        return gradients

    def no_tokens(self) -> Batch:
        x = torch.empty(0, self.config.hidden, dtype=torch.bfloat16, device=self.store.device)
        return Batch(x, x.new_empty(0, 1, dtype=torch.int32), x.new_empty(0, 1))

    def _check(self, pipeline: Pipeline, batch: Batch) -> None:
        config, store, device = self.config, self.store, pipeline.device
        if missing := store.missing.difference(store.shared):
            raise ValueError(
                f"experts {sorted(missing)} have no weights; load them with load_weights or load_expert, "
                "or repeat a sync_weights that failed"
            )
        if store.missing:
            raise ValueError("the shared expert has no weights; load them with load_shared")
        check_tensor("x", batch.x, FLOATS, ("T", config.hidden), device=device)
        check_routing(batch, config.num_experts, device)
        if batch.shared_weights is not None:
            if not config.shared:
                raise ValueError("shared_weights is given; it must be None, as the layer has no shared expert")
            check_tensor("shared_weights", batch.shared_weights, FLOATS, (len(batch.x),), device=device)
        if batch.ids.shape[1] > config.top_k:
            raise ValueError(f"expert_ids has {batch.ids.shape[1]} slots a token; top_k allows {config.top_k}")
        if isinstance(pipeline, GroupPipeline):
            pipeline.check_size(batch)
