"""The experts' computation on rows that are already dispatched."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from moe_kernels import checks
from moe_kernels.activations import Gate
from moe_kernels.backend import Kernels, expert_kernels_for
from moe_kernels.formats import INTEGERS, PROGRESS_WORDS, Operand, Quantized, WeightOperand
from moe_kernels.launch_cache import CachedCall, key_of, mark_not_replayable
from moe_kernels.records import PermutedRows
from moe_runtime.mlp import warm
from moe_runtime.mlp.arguments import check_mlp_weights, float_tensors, parts_of
from moe_runtime.mlp.compute import MlpWeights, run_experts
from moe_runtime.mlp.operators import differentiable_mlp
from moe_runtime.mlp.torch_guards import forward_only, not_compiled
from moe_scheduling.workspace import Arena, Workspace, check_apart, check_workspace, lease, mlp_bytes


def expert_mlp(
    rows: Operand,
    gate_up: WeightOperand | tuple[WeightOperand, WeightOperand],
    down: WeightOperand,
    counts: Tensor,
    row_weights: Tensor | None = None,
    out: Tensor | None = None,
    workspace: Workspace | None = None,
    *,
    expected_rows: int | None = None,
    activation: str | Gate = "swiglu",
    biases: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """`(activation(rows @ gate.T, rows @ up.T) * row_weights) @ down.T`, each row with its expert's weights, in FP8.

    Args:
        rows: A float tensor, or (values, scales) in 1x128 blocks. Either [R, H], sorted by expert with no gaps,
            or masked [E, capacity, H]. Rows past the counts may hold anything.
        gate_up: [E, 2I, H] with gate rows first, or (gate, up), each [E, I, H].
        down: [E, H, I]. All weights have one format: (values, scales) in FP8, with a scale for each 128x128 block or
            each row; an `Mxfp4`, `Int4` or `Nvfp4`; or float tensors, which each call quantises in blocks.
        counts: [E], int32 or int64, on the rows' device. On a GPU the host never reads it.
        row_weights: [R] or [E, capacity].
        out: BF16, shaped as the rows. A call with it has no backward pass.
        workspace: Holds the intermediate results, and grows as needed. Without one, and where a backward pass
            follows, torch's allocator does.
        expected_rows: An expert's likely rows, where most are padding. It picks the kernel, and changes no result.
        activation: "swiglu", "geglu", "geglu_tanh", a `Gate`, or "relu2", which has no gate: `gate_up` is [E, I, H].
        biases: Float tensors that the two GEMMs add, [E, 2I] and [E, H]. `row_weights` multiply the second too.

    Returns:
        BF16, shaped as the rows. Rows past the counts are not written, and get gradients of zero.
        It is differentiable in `row_weights` and in every operand that is a float tensor.
    """
    parts = parts_of(gate_up)
    if expected_rows is not None:
        checks.check_size("expected_rows", expected_rows, least=0)
    tracked = torch.is_grad_enabled() and checks.is_tracked(rows, row_weights, *float_tensors(parts, down, biases))
    if out is None and (tracked or (workspace is None and torch.compiler.is_compiling())):
        rows, weights = _check(rows, parts, down, activation, biases, workspace)
        values = checks.values_of(rows)
        checks.check_tensor("counts", counts, INTEGERS, (weights.down.shape[0],), device=values.device)
        checks.check_row_weights(row_weights, values)
        return differentiable_mlp(rows, weights, counts, row_weights)
    return _serve(rows, parts, down, counts, row_weights, out, workspace, expected_rows, activation, biases, tracked)


def _check(
    rows: Any, parts: tuple[Any, ...], down: Any, activation: Any, biases: Any, workspace: Any
) -> tuple[Operand, MlpWeights]:
    rows = checks.check_operand("rows", rows, ("R", "H"), ("E", "capacity", "H"))
    if workspace is not None:
        check_workspace(workspace)
    return rows, check_mlp_weights(checks.values_of(rows), parts, down, activation, biases)


@not_compiled
def _serve(
    rows: Any,
    parts: tuple[Any, ...],
    down: Any,
    counts: Any,
    row_weights: Any,
    out: Any,
    workspace: Any,
    expected_rows: int | None,
    activation: Any,
    biases: Any,
    tracked: bool,
) -> Tensor:
    call, result = None, out
    if isinstance(out, Tensor) and (workspace is None or isinstance(workspace, Workspace)):
        options = "expert_mlp", expected_rows, activation, workspace is None
        call = CachedCall(key_of(options, (rows, *parts, down, biases, counts, row_weights, out)))
    if call is None or not warm.replay(call, workspace, out.device):
        checked, weights = _check(rows, parts, down, activation, biases, workspace)
        result = _run(checked, weights, counts, row_weights, out, workspace, expected_rows, call)
    if tracked:
        return forward_only(result, "expert_mlp", rows, row_weights, *float_tensors(parts, down, biases))
    return result


def _run(
    rows: Operand,
    weights: MlpWeights,
    counts: Tensor,
    row_weights: Tensor | None,
    out: Tensor | None,
    workspace: Workspace | None,
    expected_rows: int | None,
    call: CachedCall | None,
) -> Tensor:
    values, (experts, hidden, intermediate) = checks.values_of(rows), weights.down.shape
    checks.check_size("hidden", hidden)
    checks.check_size("intermediate", intermediate)
    device, count = values.device, values.shape[:-1].numel()
    out = checks.check_out(out, values.shape, device)
    nbytes = mlp_bytes(count, hidden, intermediate)
    if workspace is not None:
        check_apart(workspace, rows=values, out=out)
        workspace.reserve(nbytes)
    kernels = expert_kernels_for(device, weights.kind)

    borrowed = call.scratch_bytes if call else 0
    with lease(workspace, device, borrowed) as arena, call.recording(arena) if call else nullcontext():
        counts, row_weights = (
            checks.check_counts(counts, values, experts),
            checks.check_row_weights(row_weights, values),
        )
        quantized = _quantized_rows(kernels, rows, counts, arena)
        in_place = any(_share_storage(out, tensor) for tensor in (*quantized, row_weights) if tensor is not None)
        progress = arena.dense((PROGRESS_WORDS,))
        permuted = PermutedRows(quantized, counts, row_weights, progress, expected_rows, in_place=in_place)
        run_experts(kernels, permuted, weights.as_fp8(kernels), arena, out.detach())
    return out


def _share_storage(a: Tensor, b: Tensor) -> bool:
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


def _quantized_rows(kernels: Kernels, rows: Operand, counts: Tensor, arena: Arena) -> Quantized:
    if not isinstance(rows, Tensor):
        return rows
    values, scales = arena.quantized(rows.shape)
    source, target = rows.flatten(0, -2), (values.flatten(0, -2), scales.flatten(0, -2))
    if source.data_ptr() != rows.data_ptr():
        mark_not_replayable()
    kernels.quantize_scatter(source, target, counts=counts if rows.dim() == 3 else None)
    return values, scales
