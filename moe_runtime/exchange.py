"""One call of a layer: its checks, and its way through dispatch, the experts and combine."""

import itertools
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moe_dispatch.interface import Batch, Dispatcher, bad_id_error
from moe_kernels import recording
from moe_kernels.checks import check_tensor
from moe_kernels.formats import FLOATS, INTEGERS, GateUp, Quantized
from moe_runtime.autograd.operands import Weights
from moe_runtime.masters import Masters
from moe_runtime.weights import ExpertWeights
from moe_scheduling.arena import Arena
from moe_scheduling.workspace import Workspace


def check_batch(batch: Batch, dispatcher: Dispatcher, weights: ExpertWeights | Masters, has_peers: bool) -> None:
    config, device, x, ids = dispatcher.config, dispatcher.device, batch.x, batch.ids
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
    if not has_peers:
        return
    if batch.masked and len(x) > config.max_decode_tokens:
        raise ValueError(f"x has {len(x)} tokens; max_decode_tokens allows a masked call {config.max_decode_tokens}")
    if not batch.masked and x.is_cuda and torch.cuda.is_current_stream_capturing():
        if batch.keeps:
            raise RuntimeError(
                "gradients are on in a CUDA graph's capture; a trainable layer with a group waits for the host"
            )
        raise RuntimeError("layout is 'contiguous' in a CUDA graph's capture; with a group it must be 'masked'")


def key_of(inputs: tuple[Any, ...], dispatcher: Dispatcher, weights: ExpertWeights) -> Hashable:
    """All that one rank's checks and launches depend on, but for the inputs' addresses. None off a GPU."""
    try:
        if not inputs[0].is_cuda:
            return None
        forms = [(tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device()) for tensor in inputs]
    except (AttributeError, RuntimeError):
        return None
    return dispatcher.identity, len(weights.missing), weights.places(), *forms


def replay(key: Hashable, inputs: tuple[Tensor, ...], device: torch.device, workspace: Workspace) -> Tensor | None:
    """The output of a call like one that `run` has remembered, or None."""
    if key is None:
        return None
    x = inputs[0]
    out = torch.empty_like(x) if x.is_contiguous() else x.new_empty(x.shape)  # the first is quicker
    return out if workspace._replay(key, device, [*map(Tensor.data_ptr, inputs), out.data_ptr()]) else None


@torch.no_grad()
def run(whole: Batch, dispatcher: Dispatcher, weights: Weights, workspace: Workspace, key: Hashable = None) -> Tensor:
    """Runs a checked batch in chunks. With a `key`, a call of one chunk is remembered."""
    out = whole.x.new_empty(whole.x.shape)
    limit, operands = dispatcher.token_limit(whole.masked), weights.for_forward()
    for start in itertools.count(0, limit):
        batch, target = whole, out
        if start or len(out) > limit:
            x, ids, routed, target = (t[start : start + limit] for t in (whole.x, whole.ids, whole.weights, out))
            shared = None if whole.shared_weights is None else whole.shared_weights[start : start + limit]
            batch = replace(whole, x=x, ids=ids, weights=routed, shared_weights=shared, more=start + limit < len(out))
        with workspace._lease(dispatcher.device) as arena, recording.record() as recorded:
            more = _run_chunk(batch, target, dispatcher, operands, arena)
            if key is not None and batch is whole:
                tensors = batch.x, batch.ids, batch.weights, batch.shared_weights, out
                arena.remember(key, recorded, [tensor.data_ptr() for tensor in tensors if tensor is not None])
        if not more:
            break
    return out


def _run_chunk(
    batch: Batch, out: Tensor, dispatcher: Dispatcher, weights: tuple[GateUp, Quantized], arena: Arena
) -> bool:
    """Returns whether any rank has more."""
    config, got = dispatcher.config, dispatcher.dispatch(batch, arena)
    activations = arena.quantized((got.rows, config.intermediate))
    y = arena.rows((got.rows, config.hidden), torch.bfloat16)
    dispatcher.kernels.run_experts(got.layout, weights, activations, y, config.batch_invariant)
    dispatcher.combine(y, got, out, arena)
    return got.more
