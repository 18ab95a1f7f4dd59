"""One call of a layer: its checks, and its way through dispatch, the experts and combine."""

import itertools
from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from moe_dispatch.courier import Batch, Courier, Dispatched, Steps, complete
from moe_dispatch.fault import bad_id_error
from moe_kernels import recording
from moe_kernels.checks import check_tensor
from moe_kernels.formats import FLOATS, INTEGERS, GateUp, Quantized
from moe_kernels.gate import SWIGLU
from moe_runtime.autograd.operands import Weights
from moe_runtime.masters import Masters
from moe_runtime.weights import ExpertWeights
from moe_scheduling.arena import Arena
from moe_scheduling.config import LayerConfig
from moe_scheduling.workspace import Workspace


def check_batch(batch: Batch, courier: Courier, weights: ExpertWeights | Masters) -> None:
    config, device, x, ids = courier.config, courier.device, batch.x, batch.ids
    if missing := weights.missing.difference(weights.shared):
        raise ValueError(f"experts {sorted(missing)} have no weights; load them with load_weights or load_expert")
    if weights.missing:
        raise ValueError("the shared expert has no weights; load them with load_shared")
    check_tensor("x", x, FLOATS, ("T", config.hidden), device=device)
    check_tensor("expert_ids", ids, INTEGERS, (len(x), "k"), device=device)
    check_tensor("router_weights", batch.weights, FLOATS, ids.shape, device=device)
    if batch.shared_weights is not None:
        if not config.shared:
            raise ValueError("shared_weights is given; it must be None, as the layer has no shared expert")
        check_tensor("shared_weights", batch.shared_weights, FLOATS, (len(x),), device=device)
    if ids.shape[1] > config.top_k:
        raise ValueError(f"expert_ids has {ids.shape[1]} slots a token; top_k allows {config.top_k}")
    if not x.is_cuda and len(wrong := ids[(ids < -1) | (ids >= config.num_experts)]):
        raise bad_id_error(int(wrong[0]), config.num_experts)
    courier.check_size(batch)


def key_of(inputs: tuple[Any, ...], replay_key: Hashable, weights: ExpertWeights) -> Hashable:
    """All that a call's checks and launches depend on, but for the inputs' addresses; or None, as off a GPU."""
    try:
        if replay_key is None or not inputs[0].is_cuda:
            return None
        forms = [(tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device()) for tensor in inputs]
    except (AttributeError, RuntimeError):
        return None
    return replay_key, len(weights.missing), weights.places(), *forms


def replay(key: Hashable, inputs: tuple[Tensor, ...], device: torch.device, workspace: Workspace) -> Tensor | None:
    """The output of a call like one that `run` has remembered, or None."""
    if key is None:
        return None
    x = inputs[0]
    out = torch.empty_like(x) if x.is_contiguous() else x.new_empty(x.shape)  # the first is quicker
    return out if workspace._replay(key, device, [*map(Tensor.data_ptr, inputs), out.data_ptr()]) else None


@torch.no_grad()
def run(whole: Batch, courier: Courier, weights: Weights, workspace: Workspace, key: Hashable = None) -> Steps[Tensor]:
    """Runs a checked batch in chunks. With a `key`, a call of one chunk is remembered."""
    out = whole.x.new_empty(whole.x.shape)
    limit = courier.token_limit(whole.masked)
    compute = partial(_run_swiglu, weights.for_forward()) if courier.config.is_swiglu else partial(_run_gated, weights)
    for start in itertools.count(0, limit):
        batch, target = whole, out
        if start or len(out) > limit:
            x, ids, routed, target = (t[start : start + limit] for t in (whole.x, whole.ids, whole.weights, out))
            shared = None if whole.shared_weights is None else whole.shared_weights[start : start + limit]
            batch = replace(whole, x=x, ids=ids, weights=routed, shared_weights=shared, more=start + limit < len(out))
        with workspace._lease(courier.device) as arena:
            steps = courier.exchange(batch, arena, partial(compute, courier, arena), target)
            if key is None or batch is not whole:
                dispatched = yield from steps
            else:
                with recording.record() as recorded:
                    dispatched = complete(steps)
                tensors = batch.x, batch.ids, batch.weights, batch.shared_weights, out
                arena.remember(key, recorded, [tensor.data_ptr() for tensor in tensors if tensor is not None])
        if not dispatched.more:
            break
    return out


def _buffers(config: LayerConfig, arena: Arena, got: Dispatched) -> tuple[Tensor, Tensor, Quantized]:
    """For the output, the part of it that this rank's experts write, and their activations."""
    y = arena.rows((*got.shape, config.hidden), torch.bfloat16)
    own = y[: len(got.layout.counts)] if len(got.shape) == 2 else y
    return y, own, arena.quantized((*own.shape[:-1], config.intermediate))


def _run_swiglu(weights: tuple[GateUp, Quantized], courier: Courier, arena: Arena, got: Dispatched) -> Tensor:
    y, own, activations = _buffers(courier.config, arena, got)
    courier.kernels.run_experts(got.layout, weights, activations, own, courier.config.batch_invariant)
    return y


def _run_gated(weights: Weights, courier: Courier, arena: Arena, got: Dispatched) -> Tensor:
    """Two plain GEMMs, each followed by a pass over its rows."""
    config, kernels, (rows, counts, row_weights) = courier.config, courier.kernels, got.layout[:3]
    y, own, activations = _buffers(config, arena, got)
    gate_up = arena.rows((*own.shape[:-1], 2 * config.intermediate), torch.bfloat16)
    first_bias, second_bias = weights.biases or (None, None)
    kernels.grouped_gemm(rows, weights.gate_up[0], counts, gate_up, config.batch_invariant)
    kernels.gate_rows(gate_up, counts, first_bias, row_weights, config.gate or SWIGLU, activations)
    kernels.grouped_gemm(activations, weights.down, counts, own, config.batch_invariant)
    if second_bias is not None:
        kernels.add_bias(own, counts, second_bias, row_weights)
    return y
