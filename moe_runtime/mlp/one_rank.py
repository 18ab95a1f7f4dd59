"""Runs `fused_experts` on checked arguments, in serving and as operators. It keeps a pipeline for each size."""

import functools
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from moe_kernels.activations import SWIGLU, Activation
from moe_kernels.backend import expert_kernels_for
from moe_kernels.checks import Fault, values_of
from moe_kernels.formats import ExpertKind, with_aligned_rows
from moe_kernels.launch_cache import CachedCall, key_of
from moe_kernels.operators import define, only_needed
from moe_runtime.mlp import operators, warm
from moe_runtime.mlp.compute import MlpWeights
from moe_runtime.mlp.pipeline import (
    Batch,
    LocalPipeline,
    backward,
    check_routing,
    experts_bytes,
    forward,
    forward_saving,
)
from moe_runtime.mlp.saved import SavedActivations, SavedSizes
from moe_scheduling.config import LayerConfig
from moe_scheduling.workspace import Workspace, dense_bytes, lease


@functools.cache
def fault_on(device: torch.device) -> Fault:
    """Gets an id that is out of range. Graphs and recorded launches hold its address, so it is never freed."""
    with torch.inference_mode(False):
        return Fault(device)


@functools.lru_cache(1024)
def _config(experts: int, hidden: int, intermediate: int, top_k: int, activation: Activation = SWIGLU) -> LayerConfig:
    """A call has no limits of its own. A rank may hold no expert, and a token may have no slot."""
    return LayerConfig(max(experts, 1), hidden, intermediate, max(top_k, 1), 1, 1, False, activation=activation)


@functools.lru_cache(1024)
def _pipeline(shape: tuple[int, ...], top_k: int, kind: ExpertKind, device: torch.device) -> LocalPipeline:
    return LocalPipeline(_config(*shape, top_k, kind.activation), shape[0], device, fault_on(device), kind=kind)


def _pipeline_for(weights: MlpWeights, top_k: int) -> LocalPipeline:
    return _pipeline(weights.down.shape, top_k, weights.kind, weights.down.device)


def scratch_bytes(tokens: int, top_k: int, experts: int, hidden: int, intermediate: int) -> int:
    """The most that a call takes, with or without an `expert_map`."""
    config = _config(experts, hidden, intermediate, top_k)
    return experts_bytes(tokens, tokens * top_k, config) + dense_bytes(tokens * top_k)


def _check_ids(batch: Batch, weights: MlpWeights) -> None:
    """On a GPU the kernels check the values, and a later call raises."""
    experts, device, table = weights.down.shape[0], weights.down.device, batch.expert_map
    check_routing(batch, experts if table is None else len(table), device)
    if table is not None and not table.is_cuda and len(wrong := table[(table < -1) | (table >= experts)]):
        raise ValueError(f"expert_map holds {int(wrong[0])}; each index must be -1 or from 0 to {experts - 1}")
    if value := fault_on(device).take():
        raise ValueError(
            f"expert_ids or expert_map held {value} in an earlier call; each must be -1 or name one of the experts"
        )


def _align(batch: Batch) -> None:
    if not isinstance(batch.x, Tensor):
        batch.x = with_aligned_rows(batch.x[0]), batch.x[1]


def new_output(x: Tensor) -> Tensor:
    """`x` is a float tensor, or the values of an FP8 pair."""
    if x.itemsize > 1 and x.is_contiguous():
        return torch.empty_like(x)  # which takes half the time
    return x.new_empty(x.shape, dtype=torch.bfloat16 if x.itemsize == 1 else x.dtype)


@torch.no_grad()
def serve(batch: Batch, weights: MlpWeights, out: Tensor, workspace: Workspace | None, call: CachedCall | None) -> None:
    (tokens, top_k), down = batch.ids.shape, weights.down
    pipeline, (experts, hidden, intermediate) = _pipeline_for(weights, top_k), down.shape
    _check_ids(batch, weights)
    nbytes = scratch_bytes(tokens, top_k, experts, hidden, intermediate)
    if workspace is not None:
        workspace.reserve(nbytes)
    with lease(workspace, down.device, nbytes) as arena, call.recording(arena) if call else nullcontext():
        _align(batch)
        forward(pipeline, batch, weights.as_fp8(pipeline.kernels), arena, out)


_TOKENS = "Tensor x, Tensor? x_scales, Tensor ids, Tensor router_weights, Tensor? expert_map"


def _batch(x: Tensor, scales: Tensor | None, ids: Tensor, router_weights: Tensor, expert_map: Tensor | None) -> Batch:
    return Batch(x if scales is None else (x, scales), ids, router_weights, expert_map=expert_map)


def _flat_batch(batch: Batch) -> tuple[Tensor | None, ...]:
    return *operators.values_and_scales(batch.x), batch.ids, batch.weights, batch.expert_map


def _train(
    x: Tensor, scales: Tensor | None, ids: Tensor, router_weights: Tensor, expert_map: Tensor | None, *flat: Any
) -> tuple[Tensor, Tensor]:
    """The output, and the block that the backward pass needs."""
    batch, weights, out = _batch(x, scales, ids, router_weights, expert_map), operators.unflatten(flat), new_output(x)
    expert_kernels_for(x.device, weights.kind, training=True)
    _check_ids(batch, weights)
    _align(batch)
    batch.saves = True
    return out, forward_saving(_pipeline_for(weights, ids.shape[1]), batch, weights, out)[0].block


def _saved_sizes(tokens: int, top_k: int, weights: MlpWeights) -> SavedSizes:
    experts, hidden, intermediate = weights.down.shape
    return SavedSizes(tokens, top_k, tokens * top_k, experts, hidden, intermediate, weights.activation.halves)


def _fake_train(
    x: Tensor, scales: Any, ids: Tensor, router_weights: Tensor, expert_map: Any, *flat: Any
) -> tuple[Tensor, Tensor]:
    sizes = _saved_sizes(ids.shape[0], ids.shape[1], operators.unflatten(flat))
    return new_output(x), x.new_empty(sizes.nbytes(), dtype=torch.uint8)


def _use_saved(grad_output: Tensor, block: Tensor, top_k: int, wanted: list[bool], *flat: Any) -> tuple[Tensor, ...]:
    """The gradients of x, the router weights, gate_up, down and the biases. `wanted` is for all but the second."""
    weights, (wants_x, *wants_weights) = operators.unflatten(flat), wanted
    saved = SavedActivations(_saved_sizes(len(grad_output), top_k, weights), block.device, block)
    grad_weights = operators.new_weight_gradients(weights, wants_weights)
    targets = operators.targets_of(grad_weights, wants_weights)
    return *backward(_pipeline_for(weights, top_k), grad_output, saved, weights, targets, wants_x), *grad_weights


def _fake_use_saved(grad_output: Tensor, block: Tensor, top_k: int, wanted: list[bool], *flat: Any) -> tuple[Any, ...]:
    grad_slots = grad_output.new_empty((grad_output.shape[0], top_k), dtype=torch.float32)
    grad_weights = operators.new_weight_gradients(operators.unflatten(flat), wanted[1:])
    return grad_output.new_empty(grad_output.shape), grad_slots, *grad_weights


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _x, _scales, ids, *_others = inputs
    operators.save_for_backward(ctx, inputs, output[1])
    ctx.top_k = ids.shape[1]


def _differentiate(ctx: Any, grad_output: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if grad_output is None:
        return (None,) * len(ctx.needs_input_grad)
    (block, flat), wanted = operators.saved_for_backward(ctx), [ctx.needs_input_grad[0], *operators.wanted_weights(ctx)]
    grad_x, grad_slots, *grad_weights = _backward_operator(grad_output, block, ctx.top_k, wanted, *flat)
    return only_needed(ctx, grad_x, None, None, grad_slots, None, *operators.flat_gradients(flat, grad_weights))


_training_operator = define(
    "trained_fused_experts",
    f"({_TOKENS}, {operators.WEIGHTS}) -> (Tensor, Tensor)",
    _train,
    _fake_train,
    (_save, _differentiate),
)
_backward_operator = define(
    "trained_fused_experts_backward",
    f"(Tensor gradient, Tensor block, SymInt top_k, bool[] wanted, {operators.WEIGHTS}) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    _use_saved,
    _fake_use_saved,
)


def differentiable(batch: Batch, weights: MlpWeights) -> Tensor:
    return _training_operator(*_flat_batch(batch), *operators.flatten(weights))[0]


def _serve_flat(
    x: Tensor, scales: Tensor | None, ids: Tensor, router_weights: Tensor, expert_map: Tensor | None, *flat: Any
) -> Tensor:
    weights = operators.unflatten(flat)
    batch, out = _batch(x, scales, ids, router_weights, expert_map), new_output(x)
    call = cached_call(batch, weights.tensors(), weights.activation, out, True, None)
    if not replay(call, None, x.device):
        serve(batch, weights, out, None, call)
    return out


_serving_operator = define(
    "fused_experts",
    f"({_TOKENS}, {operators.WEIGHTS}) -> Tensor",
    _serve_flat,
    lambda x, *others: new_output(x),
)


def as_operator(batch: Batch, weights: MlpWeights) -> Tensor:
    """For torch.compile, where no backward pass follows."""
    return _serving_operator(*_flat_batch(batch), *operators.flatten(weights))


def cached_call(
    batch: Batch, weights: tuple[Any, ...], activation: Any, out: Tensor, is_new: bool, workspace: Any
) -> CachedCall:
    """Nothing need be checked but that x is a tensor or a pair of them. `is_new` says that `new_output` made `out`."""
    x = batch.x
    if isinstance(x, Tensor):
        moving, misalignment = [x, batch.ids, batch.weights], None
    else:
        moving, misalignment = [*x, batch.ids, batch.weights], values_of(x).data_ptr() % 16
    if not is_new and out is not x:
        moving.append(out)
    options = "fused_experts", activation, workspace is None, is_new, misalignment
    return CachedCall(key_of(options, (*weights, batch.expert_map)), moving, out if is_new else None)


def replay(call: CachedCall, workspace: Workspace | None, device: torch.device) -> bool:
    """Not while the device has recorded an error: the full path raises that."""
    return call.match is not None and not fault_on(device) and warm.replay(call, workspace, device)
