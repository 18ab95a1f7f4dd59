"""The experts' computation on rows that are already dispatched."""

from collections.abc import Hashable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from moe_kernels import checks, recording, repeats
from moe_kernels.backend import kernels_for
from moe_kernels.formats import BLOCK, INTEGERS, PROGRESS_WORDS, Layout, Operand, Quantized
from moe_runtime.autograd.mlp_operators import differentiable_mlp
from moe_runtime.autograd.operands import Weights
from moe_runtime.torch_guards import forward_only, is_tracked, not_compiled
from moe_scheduling.arena import Arena
from moe_scheduling.workspace import Workspace, check_workspace


def expert_mlp(
    rows: Operand,
    gate_up: Operand | tuple[Operand, Operand],
    down: Operand,
    counts: Tensor,
    row_weights: Tensor | None = None,
    out: Tensor | None = None,
    workspace: Workspace | None = None,
    *,
    expected_rows: int | None = None,
) -> Tensor:
    """`(silu(rows @ gate.T) * (rows @ up.T) * row_weights) @ down.T`, each row with its expert's weights, in FP8.

    Args:
        rows: A float tensor, or (values, scales) in 1x128 blocks. Either [R, H], sorted by expert with no gaps,
            or masked [E, capacity, H]. Rows past the counts may hold anything.
        gate_up: [E, 2I, H] with gate rows first, or (gate, up), each [E, I, H].
        down: [E, H, I]. Weights are (values, scales) in 128x128 blocks, or float tensors, which each call quantises.
        counts: [E], int32 or int64, on the rows' device. On a GPU the host never reads it.
        row_weights: [R] or [E, capacity].
        out: BF16, shaped as the rows. A call with it has no backward pass.
        workspace: Holds the intermediate results, and grows as needed. Without one, and where a backward pass
            follows, torch's allocator does.
        expected_rows: An expert's likely rows, where most are padding. It picks the kernel, and changes no result.

    Returns:
        BF16, shaped as the rows. Rows past the counts are not written, and get gradients of zero.
        It is differentiable in `row_weights` and in every operand that is a float tensor.
    """
    parts = tuple(gate_up) if checks.is_separate(gate_up) else (gate_up,)
    if expected_rows is not None:
        checks.check_size("expected_rows", expected_rows, least=0)
    if out is None:
        compiled = workspace is None and torch.compiler.is_compiling()
        if compiled or is_tracked(rows, *parts, down, row_weights):
            rows, weights = _check_operands(rows, parts, down)
            values = checks.values_of(rows)
            checks.check_tensor(
                "counts", counts, INTEGERS, (len(checks.values_of(weights.down)),), device=values.device
            )
            checks.check_row_weights(row_weights, values)
            if workspace is not None:
                check_workspace(workspace)
            return differentiable_mlp(rows, weights, counts, row_weights)
    return _serve(rows, parts, down, counts, row_weights, out, workspace, expected_rows)


@not_compiled
def _serve(
    rows: Operand,
    parts: tuple[Any, ...],
    down: Operand,
    counts: Tensor,
    row_weights: Tensor | None,
    out: Tensor | None,
    workspace: Workspace | None,
    expected_rows: int | None,
) -> Tensor:
    key = None
    if isinstance(workspace, Workspace) and isinstance(out, Tensor) and out.is_cuda:
        optional = () if row_weights is None else (row_weights,)
        key = repeats.key_of(("expert_mlp", len(parts), expected_rows), rows, *parts, down, counts, out, *optional)
    if workspace is None or out is None or key is None or not workspace._replay(key, out.device):
        out = _check_and_run(rows, parts, down, counts, row_weights, out, workspace, expected_rows, key)
    return forward_only(out, rows, *parts, down, row_weights)


def _check_operands(rows: Any, gate_up: tuple[Any, ...], down: Any) -> tuple[Operand, Weights]:
    rows = checks.check_operand("rows", rows, ("R", "H"), ("E", "capacity", "H"))
    values = checks.values_of(rows)
    hidden, device = values.shape[-1], values.device
    down = checks.check_operand("down", down, ("E", hidden, "I"), block_rows=BLOCK, device=device)
    experts, _, intermediate = checks.values_of(down).shape
    names, height = (("gate", "up"), intermediate) if len(gate_up) == 2 else (("gate_up",), 2 * intermediate)
    parts = [
        checks.check_operand(name, part, (experts, height, hidden), block_rows=BLOCK, device=device)
        for name, part in zip(names, gate_up, strict=True)
    ]
    return rows, Weights(tuple(parts), down)


def _check_and_run(
    rows: Operand,
    gate_up: tuple[Any, ...],
    down: Operand,
    counts: Tensor,
    row_weights: Tensor | None,
    out: Tensor | None,
    workspace: Workspace | None,
    expected_rows: int | None,
    key: Hashable,
) -> Tensor:
    rows, operands = _check_operands(rows, gate_up, down)
    values, (experts, hidden, intermediate) = checks.values_of(rows), checks.values_of(operands.down).shape
    device = values.device
    nbytes = Workspace.bytes_for_rows(values.shape[:-1].numel(), hidden, intermediate)
    int32_counts = checks.check_counts(counts, values, experts)
    fp32_weights = checks.check_row_weights(row_weights, values)
    out = checks.check_out(out, values.shape, device)
    if workspace is not None:
        check_workspace(workspace).reserve(nbytes)

    lease = nullcontext(Arena(0, device)) if workspace is None else workspace._lease(device)
    with lease as arena, recording.record() as recorded:
        if int32_counts is not counts or (row_weights is not None and row_weights.dtype != torch.float32):
            recording.spoil()
        weights = operands.for_forward()
        quantized, progress = _quantized_rows(rows, int32_counts, arena), arena.dense((PROGRESS_WORDS,))
        in_place = any(_share_storage(out, tensor) for tensor in (*quantized, fp32_weights) if tensor is not None)
        layout = Layout(quantized, int32_counts, fp32_weights, progress, expected_rows, in_place=in_place)
        kernels_for(device).run_experts(layout, weights, arena.quantized((*out.shape[:-1], intermediate)), out.detach())
        arena.remember(key, recorded)
    return out


def _share_storage(a: Tensor, b: Tensor) -> bool:
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


def _quantized_rows(rows: Operand, counts: Tensor, arena: Arena) -> Quantized:
    if not isinstance(rows, Tensor):
        return rows
    values, scales = arena.quantized(rows.shape)
    source, target = rows.flatten(0, -2), (values.flatten(0, -2), scales.flatten(0, -2))
    if source.data_ptr() != rows.data_ptr():
        recording.spoil()
    kernels_for(rows.device).spread_rows(source, target, counts=counts if rows.dim() == 3 else None)
    return values, scales
