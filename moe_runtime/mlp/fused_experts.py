"""The stateless layer for one rank: what a server's MoE layer calls."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_kernels import checks
from moe_kernels.activations import Gate, activation_of
from moe_kernels.backend import unsupported_reason
from moe_kernels.formats import FLOATS, INTEGERS, ROW_ALIGNMENT, Operand, WeightOperand
from moe_runtime.mlp import one_rank
from moe_runtime.mlp.arguments import check_mlp_weights, float_tensors, parts_of
from moe_runtime.mlp.compute import MlpWeights
from moe_runtime.mlp.pipeline import Batch
from moe_runtime.mlp.torch_guards import forward_only, not_compiled
from moe_scheduling.workspace import ALIGNMENT, Workspace, check_apart, check_workspace


def fused_experts(
    x: Operand,
    gate_up: WeightOperand | tuple[WeightOperand, WeightOperand],
    down: WeightOperand,
    expert_ids: Tensor,
    router_weights: Tensor,
    *,
    expert_map: Tensor | None = None,
    activation: str | Gate = "swiglu",
    biases: tuple[Tensor, Tensor] | None = None,
    out: Tensor | None = None,
    workspace: Workspace | None = None,
) -> Tensor:
    """Each token's weighted sum over its experts, on one rank. On a GPU the host never waits, so a call captures.

    Args:
        x: [T, H]: a float tensor, or (values, scales) in 1x128 blocks.
        gate_up: [E, 2I, H] with gate rows first, or (gate, up), each [E, I, H].
        down: [E, H, I]. All weights have one format: (values, scales) in FP8, with a scale for each 128x128 block or
            each row; an `Mxfp4`, `Int4` or `Nvfp4`; or float tensors, which each call quantises in blocks.
        expert_ids: [T, k], int32 or int64. -1 contributes nothing; a repeated id counts each time. Any other id that
            names no expert raises: on a GPU it counts as -1, and a later call on that device raises.
        router_weights: [T, k].
        expert_map: int32 [all experts]: each one's index in the weights, or -1 for one that is not on this rank.
        activation: "swiglu", "geglu", "geglu_tanh", a `Gate`, or "relu2", which has no gate: `gate_up` is [E, I, H].
        biases: Float tensors that the two GEMMs add, [E, 2I] and [E, H].
        out: A float tensor [T, H], which may be `x` itself. A call with it has no backward pass.
        workspace: Holds the intermediate results. Without one, and where a backward pass follows, torch's allocator
            does.

    Returns:
        [T, H], in x's dtype, or in BF16 for an FP8 pair. It is differentiable in `router_weights` and in every
        operand that is a float tensor.
    """
    parts, batch = parts_of(gate_up), Batch(x, expert_ids, router_weights, None, expert_map)
    tracked = torch.is_grad_enabled() and checks.is_tracked(x, router_weights, *float_tensors(parts, down, biases))
    if out is None and (tracked or (workspace is None and torch.compiler.is_compiling())):
        weights = _check(batch, parts, down, activation, biases, workspace)
        return (one_rank.differentiable if tracked else one_rank.as_operator)(batch, weights)
    return _serve(batch, parts, down, activation, biases, out, workspace, tracked)


def _check(batch: Batch, parts: tuple[Any, ...], down: Any, activation: Any, biases: Any, workspace: Any) -> MlpWeights:
    batch.x = checks.check_operand("x", batch.x, ("T", "H"))
    x = checks.values_of(batch.x)
    weights = check_mlp_weights(x, parts, down, activation, biases)
    checks.check_tensor("expert_ids", batch.ids, INTEGERS, (x.shape[0], "k"), device=x.device)
    checks.check_tensor("router_weights", batch.weights, FLOATS, batch.ids.shape, device=x.device)
    if batch.expert_map is not None:
        checks.check_tensor("expert_map", batch.expert_map, (torch.int32,), ("all experts",), device=x.device)
    if workspace is not None:
        check_workspace(workspace)
    return weights


@not_compiled
def _serve(
    batch: Batch,
    parts: tuple[Any, ...],
    down: Any,
    activation: Any,
    biases: Any,
    out: Any,
    workspace: Any,
    tracked: bool,
) -> Tensor:
    x = batch.x if isinstance(batch.x, Tensor) else checks.check_pair("x", batch.x)[0]
    if not isinstance(x, Tensor) or not (out is None or isinstance(out, Tensor)):
        _check(batch, parts, down, activation, biases, workspace)
        checks.check_out(out, x.shape, x.device, FLOATS)
    result = one_rank.new_output(x) if out is None else out
    if workspace is not None:
        check_apart(check_workspace(workspace), x=x, expert_ids=batch.ids, router_weights=batch.weights, out=result)
    call = one_rank.cached_call(batch, (*parts, down, biases), activation, result, out is None, workspace)
    if not one_rank.replay(call, workspace, x.device):
        weights = _check(batch, parts, down, activation, biases, workspace)
        one_rank.serve(batch, weights, checks.check_out(result, x.shape, x.device, FLOATS).detach(), workspace, call)
    if tracked:
        inputs = x, batch.weights, *float_tensors(parts, down, biases)
        return forward_only(result, "fused_experts", *inputs)
    return result


class Support(NamedTuple):
    """What `query_fused_experts` says of a configuration."""

    tuned: bool  # it runs on the tuned kernels
    reason: str | None  # why not. The result is right all the same.
    workspace_bytes: int  # enough for a call of up to that many tokens, in `Workspace.over` too


def query_fused_experts(
    tokens: int,
    top_k: int,
    experts: int,
    hidden: int,
    intermediate: int,
    *,
    activation: str | Gate = "swiglu",
    bias: bool = False,
    device: torch.device | str = "cuda",
) -> Support:
    """How `fused_experts` would run on `experts` local experts. It compiles and allocates nothing."""
    for name, size in (("tokens", tokens), ("top_k", top_k), ("experts", experts)):
        checks.check_size(name, size, least=0)
    checks.check_size("hidden", hidden)
    checks.check_size("intermediate", intermediate)
    checks.check_flag("bias", bias)
    activation_of(activation)
    device = torch.device(device)
    has_device = device.type != "cuda" or (device.index or 0) < torch.cuda.device_count()
    reasons = (
        unsupported_reason(device) if has_device else f"there is no device {device}",
        hidden % ROW_ALIGNMENT and f"hidden is {hidden}, no multiple of {ROW_ALIGNMENT}",
        intermediate % ROW_ALIGNMENT and f"intermediate is {intermediate}, no multiple of {ROW_ALIGNMENT}",
    )
    reason = next((text for text in reasons if isinstance(text, str)), None)
    nbytes = one_rank.scratch_bytes(tokens, top_k, experts, hidden, intermediate)
    return Support(reason is None, reason, nbytes + ALIGNMENT)  # the caller's memory may start anywhere
