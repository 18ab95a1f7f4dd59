"""A token's way: dispatch, the experts, combine. `forward` is that way, and `backward` the gradient's.

A `Pipeline` supplies the steps around the experts. On one rank they are a permutation and a sum, which
`LocalPipeline` has. Over a group they also move tokens, which `layer.group.GroupPipeline` does.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moe_kernels import reference
from moe_kernels.backend import expert_kernels_for
from moe_kernels.checks import Fault, check_tensor, values_of
from moe_kernels.formats import FLOATS, INTEGERS, PROGRESS_WORDS, ExpertKind, Quantized
from moe_kernels.launch_cache import CachedCall, key_of
from moe_kernels.records import PermutedRows, Routing, SlotScratch
from moe_kernels.slot_plans import MOST_TOKENS, strips_of
from moe_runtime.mlp import warm
from moe_runtime.mlp.backward import ExpertsBackward, WeightGradients
from moe_runtime.mlp.compute import Adapters, MlpWeights, both_weights, first_gemm, run_experts
from moe_runtime.mlp.low_rank import AdaptedBackward, run_adapted
from moe_runtime.mlp.saved import SavedActivations, SavedSizes
from moe_scheduling.config import LayerConfig
from moe_scheduling.workspace import Arena, dense_bytes, mlp_bytes, rows_bytes


@dataclass(slots=True)
class Batch:
    """One rank's tokens, and how they travel."""

    x: Any  # [T, H]: a float tensor, or on one rank also an FP8 pair
    ids: Tensor  # [T, k]
    weights: Tensor  # [T, k]
    shared_weights: Tensor | None = None  # [T]
    expert_map: Tensor | None = None  # on one rank, int32 [all experts]: each one's index in the weights, or -1
    masked: bool = False
    more: bool = False  # this rank has further chunks
    refused: bool = False  # this rank's input was bad: it brings no tokens, and tells the others
    saves: bool = False  # a backward pass follows. Such a batch is never masked, and does not run in chunks.
    overlapped: bool = False  # the caller has other work between a start and its finish
    counted: bool = True  # its rows add to the load. Those of a call that is repeated for a backward pass do not.
    unanswered: bool = False  # it is dispatched only for what that saves, and no outputs come back
    adapters: Adapters | None = None  # only for a batch that saves


@dataclass(eq=False)
class Exchange:
    """The handle of one batch on its way. Each step of a pipeline fills in what the next ones need."""

    arena: Arena
    saved: SavedActivations | None = None
    rows: Any = None  # `PermutedRows`; in a backward pass, the quantised gradient of each token that is here
    slot_to_row: Any = None  # int32 [tokens that are here, slots], with -1 for a slot without a row
    out_rows: Tensor | None = None  # where the experts have to write, if the transport says
    replies: Any = None  # the rows and the slot values that `start_combine` was given
    more: bool = False  # some rank has further chunks


def forward(
    pipeline: "Pipeline",
    batch: Batch,
    weights: MlpWeights,
    arena: Arena,
    out: Tensor,
    saved: SavedActivations | None = None,
) -> Exchange:
    """Writes each token's weighted sum over its experts to `out` [T, H]."""
    if pipeline.run_by_slot(batch, weights, arena, out):
        return Exchange(arena, more=batch.more)
    exchange = pipeline.start_dispatch(batch, arena, saved)
    try:
        pipeline.finish_dispatch(exchange)
        y = compute(pipeline, exchange, weights)
        pipeline.start_combine(exchange, y)
        pipeline.finish_combine(exchange, out)
    finally:
        pipeline.close(exchange)
    return exchange


def compute(pipeline: "Pipeline", exchange: Exchange, weights: MlpWeights) -> Tensor:
    """The outputs of the rows that have arrived."""
    invariant = pipeline.config.batch_invariant
    if weights.adapters and exchange.saved:
        return run_adapted(pipeline.kernels, exchange.saved, weights, exchange.arena, exchange.out_rows, invariant)
    return run_experts(
        pipeline.kernels, exchange.rows, weights, exchange.arena, exchange.out_rows, invariant, exchange.saved
    )


def forward_saving(pipeline: "Pipeline", batch: Batch, weights: MlpWeights, out: Tensor) -> tuple[Any, bool]:
    """`forward` before a backward pass. Returns the `SavedActivations`, and whether some rank has further chunks."""
    saved, call = pipeline.allocate_saved(batch), None
    if saved and pipeline.has_warm_calls and not weights.adapters:
        inputs = [tensor for tensor in (batch.x, batch.ids, batch.weights, batch.shared_weights) if tensor is not None]
        fixed = saved.block, batch.expert_map, *weights.tensors()
        call = CachedCall(key_of((pipeline.identity, "forward", batch.counted), fixed), [*inputs, out])
        if warm.replay(call, None, pipeline.device):
            return saved, False
    arena = Arena(call.scratch_bytes if call else 0, pipeline.device)
    with call.recording(arena) if call else nullcontext():
        exchange = forward(pipeline, batch, weights, arena, out, saved)
    return exchange.saved, exchange.more


def recompute_saved(pipeline: "Pipeline", batch: Batch, weights: MlpWeights) -> SavedActivations:
    """What `forward_saving` would have saved. It takes the dispatch and the first GEMM."""
    exchange = pipeline.start_dispatch(batch, Arena(0, pipeline.device), pipeline.allocate_saved(batch))
    try:
        pipeline.finish_dispatch(exchange)
        invariant = pipeline.config.batch_invariant
        first_gemm(pipeline.kernels, exchange.rows, weights, exchange.arena, invariant, exchange.saved)
    finally:
        pipeline.close(exchange)
    assert exchange.saved is not None
    return exchange.saved


def backward(
    pipeline: "Pipeline",
    grad_output: Tensor,
    saved: SavedActivations,
    weights: MlpWeights,
    targets: WeightGradients,
    wants_x: bool,
) -> tuple[Tensor, Tensor]:
    """Writes the weights' gradients. Returns that of x, if it is wanted, and that of the slots' weights in FP32."""
    sizes, kernels, call = saved.sizes, pipeline.kernels, None
    wants_rows = wants_x or bool(saved.traffic.memo)  # another rank may want its tokens' gradients
    grad_x = grad_output.new_empty(grad_output.shape)
    grad_slots = grad_output.new_empty((sizes.tokens, sizes.slots), dtype=torch.float32)
    if pipeline.has_warm_calls and isinstance(pipeline, LocalPipeline) and not weights.adapters:
        wanted = targets.targets
        options = pipeline.identity, sizes, wants_x, targets.scale, *[target and target.accumulate for target in wanted]
        fixed = saved.block, *weights.tensors(), *[target and target.out for target in wanted]
        call = CachedCall(key_of(options, fixed), [grad_output, grad_x, grad_slots])
        if warm.replay(call, None, pipeline.device):
            return grad_x, grad_slots

    arena = Arena(call.scratch_bytes if call else 0, pipeline.device)
    with call.recording(arena) if call else nullcontext():
        exchange = pipeline.start_gradient_dispatch(grad_output, saved, arena)
        try:
            pipeline.finish_gradient_dispatch(exchange)
            experts = (AdaptedBackward if weights.adapters else ExpertsBackward)(kernels, saved, weights, arena)
            partial_sums = arena.dense(experts.partial_sums_shape, torch.float32)
            grad_gate_up = experts.through_first_gemm(exchange.rows, partial_sums, targets, wants_rows)
            kernels.sum_slots(partial_sums, saved.slot_to_row, grad_slots)
            if not wants_rows:
                return grad_x, grad_slots
            grad_rows = experts.grad_rows(grad_gate_up, arena.rows((sizes.rows, sizes.hidden), torch.bfloat16))
            del grad_gate_up
            pipeline.start_combine(exchange, grad_rows, grad_slots)
            return grad_x, pipeline.finish_combine(exchange, grad_x)
        finally:
            pipeline.close(exchange)


def bad_id_error(value: int, experts: int) -> ValueError:
    return ValueError(f"expert_ids held {value}; each id must be -1 or from 0 to {experts - 1}")


def check_routing(batch: Batch, experts: int, device: torch.device) -> None:
    """x is checked already. The ids' values are checked only on the CPU, where looking costs no wait."""
    ids = check_tensor("expert_ids", batch.ids, INTEGERS, (len(values_of(batch.x)), "k"), device=device)
    check_tensor("router_weights", batch.weights, FLOATS, ids.shape, device=device)
    if not ids.is_cuda and len(wrong := ids[(ids < -1) | (ids >= experts)]):
        raise bad_id_error(int(wrong[0]), experts)


def experts_bytes(tokens: int, rows: int, config: LayerConfig) -> int:
    """The scratch memory for the permutation of `tokens` into `rows`, and for the experts."""
    tables = tokens * config.slots, config.num_experts + config.shared, rows, rows
    mlp = mlp_bytes(rows, config.hidden, config.intermediate)
    few = min(tokens, MOST_TOKENS)  # these may run by slot instead
    by_slot = few * config.slots * config.activation.halves * config.intermediate, few * strips_of(config.hidden)
    steps = max(sum(map(dense_bytes, tables)) + mlp, sum(map(dense_bytes, by_slot)))
    return steps + rows_bytes(rows, config.hidden, torch.bfloat16)


class Pipeline(ABC):
    """The steps before and after one layer's experts, on one device."""

    name: str  # of the transport

    def __init__(
        self,
        config: LayerConfig,
        local_experts: int,
        device: torch.device,
        bad_id: Fault,
        load: Tensor | None = None,
        kind: ExpertKind | None = None,
    ) -> None:
        """`load` is int64, and counts each local expert's rows and then those of the shared expert's pieces.

        `kind` is the weights', if it is not `config.kind`.
        """
        self.config, self.device, self._experts = config, device, local_experts + config.shared
        self.identity = object()  # stands for this pipeline in the launch cache, without keeping its memory alive
        self.kernels = expert_kernels_for(device, kind or config.kind)  # compiles now, never inside an exchange
        self.has_warm_calls = self.kernels is not reference
        self._bad_id, self._load = bad_id, load

    @abstractmethod
    def start_dispatch(self, batch: Batch, arena: Arena, saved: SavedActivations | None = None) -> Exchange:
        """Sends the tokens on their way. `saved` is from `allocate_saved`."""

    @abstractmethod
    def finish_dispatch(self, exchange: Exchange) -> None:
        """Fills `exchange.rows`, sorted by expert, then by source rank, token and slot."""

    @abstractmethod
    def start_gradient_dispatch(self, grad_output: Tensor, saved: SavedActivations, arena: Arena) -> Exchange:
        """Sends the gradient of a batch's output the way that its tokens went."""

    @abstractmethod
    def finish_gradient_dispatch(self, exchange: Exchange) -> None:
        """Fills `exchange.rows`."""

    @abstractmethod
    def start_combine(self, exchange: Exchange, y: Tensor, slot_values: Tensor | None = None) -> None:
        """Sends the rows' BF16 outputs back. In a backward pass an FP32 value for each slot goes with them."""

    @abstractmethod
    def finish_combine(self, exchange: Exchange, out: Tensor) -> Any:
        """Writes the sum of each of this rank's tokens to `out`. Returns their slot values, if there were any."""

    def run_by_slot(self, batch: Batch, weights: MlpWeights, arena: Arena, out: Tensor) -> bool:
        """Takes the place of all steps, if the tokens stay here and are too few to be worth sorting. Else False."""
        return False

    def close(self, exchange: Exchange) -> None:  # noqa: B027
        """Ends every exchange, also one that has failed or has no combine."""

    def allocate_saved(self, batch: Batch) -> SavedActivations | None:
        """None if the sizes are known only when the tokens have arrived."""
        return None

    def replay_key(self, masked: bool) -> Hashable:
        """What the next call's launches depend on, beside its tensors. None if the call is more than launches.

        So it is while the device has recorded an error: the full path raises that.
        """
        return self.identity if self.has_warm_calls and not self._bad_id else None

    def take_error(self) -> Exception | None:
        """What the device has recorded so far, once."""
        value = self._bad_id.take()
        return bad_id_error(value, self.config.num_experts) if value else None

    def _gathers(self, rows: int, expected_rows: int | None) -> bool:
        sizes = self.config.hidden, self.config.intermediate, self.config.activation.halves
        return self.kernels.gathers(rows, self._experts, expected_rows, *sizes)

    def _new_rows(self, rows: int, tokens: Quantized | None, arena: Arena, expected: int | None) -> PermutedRows:
        """With `tokens` the rows only name them."""
        return PermutedRows(
            rows=tokens or arena.quantized((rows, self.config.hidden)),
            counts=arena.dense((self._experts,)),
            row_weights=arena.dense((rows,), torch.float32),
            progress=arena.dense((PROGRESS_WORDS,)),
            expected_rows=expected,
            cleared=True,
            row_to_token=arena.dense((rows,)) if tokens else None,
        )


class LocalPipeline(Pipeline):
    """No token travels, so each start does the whole step."""

    name = "local"

    def allocate_saved(self, batch: Batch) -> SavedActivations | None:
        if not batch.saves:
            return None
        config, (tokens, top_k) = self.config, batch.ids.shape
        slots = top_k + config.shared
        widths = config.hidden, config.intermediate, config.activation.halves
        return SavedActivations(SavedSizes(tokens, slots, tokens * slots, self._experts, *widths), self.device)

    def run_by_slot(self, batch: Batch, weights: MlpWeights, arena: Arena, out: Tensor) -> bool:
        routing = Routing(batch.ids, batch.weights, self.config.shared, batch.shared_weights)
        shape, halves = weights.down.shape, weights.activation.halves
        if batch.saves or not self.kernels.runs_by_slot(routing, batch.expert_map, shape, halves):
            return False
        (tokens, top_k), (_, hidden, intermediate) = batch.ids.shape, shape
        rows = tokens * (top_k + routing.shared)
        scratch = SlotScratch(
            sums=arena.dense((rows, halves * intermediate), torch.float32),
            rows=arena.rows((rows, hidden), torch.bfloat16),
            arrived=arena.dense((tokens, strips_of(hidden))),
        )
        both, load = both_weights(self.kernels, weights, arena), self._load if batch.counted else None
        self.kernels.experts_by_slot(batch.x, routing, batch.expert_map, both, scratch, out, self._bad_id.word, load)
        return True

    def start_dispatch(self, batch: Batch, arena: Arena, saved: SavedActivations | None = None) -> Exchange:
        ids, shared, expected = batch.ids, self.config.shared, None
        tokens, slots = ids.shape[0], ids.shape[1] + shared
        if batch.expert_map is not None:
            ids, expected = arena.dense(ids.shape), -(-tokens * slots // max(len(batch.expert_map), 1))
            self.kernels.look_up(batch.ids, batch.expert_map, ids, self._bad_id.word)
        if saved:
            rows, slot_to_row = saved.permuted_rows(arena), saved.slot_to_row
        else:
            gathers = tokens < tokens * slots and self._gathers(tokens * slots, expected)
            rows, slot_to_row = self._new_rows(tokens * slots, None, arena, expected), arena.dense((tokens, slots))
            if gathers:  # the tokens take the place of the first rows
                (room, scales), row_to_token = rows.rows, arena.dense((tokens * slots,))
                rows = rows._replace(rows=(room[:tokens], scales[:tokens]), row_to_token=row_to_token, room=room)
        routing = Routing(ids, batch.weights, shared, batch.shared_weights)
        load = self._load if batch.counted else None
        self.kernels.permute(batch.x, routing, rows, slot_to_row, self._bad_id.word, load)
        return Exchange(arena, saved, rows, slot_to_row, more=batch.more)

    def finish_dispatch(self, exchange: Exchange) -> None:
        pass

    def start_gradient_dispatch(self, grad_output: Tensor, saved: SavedActivations, arena: Arena) -> Exchange:
        quantized = arena.quantized(grad_output.shape)
        self.kernels.quantize_scatter(grad_output, quantized)
        return Exchange(arena, saved, quantized, saved.slot_to_row)

    def finish_gradient_dispatch(self, exchange: Exchange) -> None:
        pass

    def start_combine(self, exchange: Exchange, y: Tensor, slot_values: Tensor | None = None) -> None:
        exchange.replies = y, slot_values

    def finish_combine(self, exchange: Exchange, out: Tensor) -> Tensor | None:
        y, slot_values = exchange.replies
        self.kernels.combine_rows(y, exchange.slot_to_row, out)
        return slot_values
