"""`expert_mlp` as a pair of operators. A float operand travels as its tensor and None, and an FP8 one as its pair."""

from typing import Any

import torch
from torch import Tensor

from moe_kernels import checks
from moe_kernels.backend import training_kernels_for
from moe_kernels.formats import Operand, Quantized, blocks, empty_quantized, with_aligned_rows
from moe_kernels.operators import define, only_needed
from moe_runtime.autograd.operands import Weights
from moe_runtime.autograd.rows import RowPass, Target, gradient_dtype
from moe_scheduling.arena import Arena
from moe_scheduling.kept import Kept, KeptSizes, Traffic

_WEIGHTS = "Tensor down, Tensor? down_scales, Tensor gate, Tensor? gate_scales, Tensor? up, Tensor? up_scales"


def _flat(operand: Operand | None) -> tuple[Tensor | None, Tensor | None]:
    return operand if isinstance(operand, tuple) else (operand, None)


def _weights(*flat: Any) -> Weights:
    pairs = zip(flat[::2], flat[1::2], strict=True)
    down, *gate_up = (values if scales is None else (values, scales) for values, scales in pairs if values is not None)
    return Weights(tuple(gate_up), down)


def _sizes(rows: Tensor, down: Tensor) -> KeptSizes:
    count = rows.shape[0] * (rows.shape[1] if rows.dim() == 3 else 1)
    return KeptSizes(count, 0, count, *down.shape)


def _pass(kept: Kept, rows: Tensor) -> RowPass:
    return RowPass(kept, Arena(0, rows.device), rows.shape[1] if rows.dim() == 3 else None)


def _quantize(rows: Tensor, scales: Tensor | None, counts: Tensor, out: Quantized) -> None:
    flat = rows.flatten(0, -2)
    if flat.numel():
        source = flat if scales is None else (with_aligned_rows(flat), scales.flatten(0, -2))
        training_kernels_for(rows.device).spread_rows(source, out, counts=counts if rows.dim() == 3 else None)


def _forward(
    rows: Tensor, scales: Tensor | None, counts: Tensor, row_weights: Tensor | None, *weights: Any
) -> tuple[Tensor, Tensor]:
    """The output, and the block that the backward pass needs."""
    counts = checks.check_counts(counts, rows, len(weights[0]))
    kept = Kept(_sizes(rows, weights[0]), Traffic(), rows.device)
    kept.counts.copy_(counts)
    kept.row_weights.view(rows.shape[:-1])[...] = 1 if row_weights is None else row_weights
    _quantize(rows, scales, counts, kept.tokens)
    out = rows.new_empty(rows.shape, dtype=torch.bfloat16)
    row_pass, operands = _pass(kept, rows), _weights(*weights)
    row_pass.project(row_pass.activate(operands), operands, out.flatten(0, -2))
    return out, kept.block


def _empty_outputs(
    rows: Tensor, scales: Any, counts: Tensor, row_weights: Any, down: Tensor, *others: Any
) -> tuple[Tensor, Tensor]:
    block = rows.new_empty(_sizes(rows, down).nbytes(), dtype=torch.uint8)
    return rows.new_empty(rows.shape, dtype=torch.bfloat16), block


def _empty_gradients(gradient: Tensor, block: Tensor, wanted: list[bool], *weights: Any) -> tuple[Tensor, ...]:
    """Of the rows, their weights, gate_up and down. Those not wanted are empty."""
    down, (experts, hidden, intermediate) = weights[0], weights[0].shape
    halves = {gradient_dtype(half) for half in weights[2::2] if half is not None}
    forms = [
        (gradient.shape, torch.bfloat16),
        (gradient.shape[:-1], torch.float32),
        ((experts, 2 * intermediate, hidden), torch.float32 if torch.float32 in halves else torch.bfloat16),
        (down.shape, gradient_dtype(down)),
    ]
    return tuple(block.new_empty(s if on else 0, dtype=kind) for (s, kind), on in zip(forms, wanted, strict=True))


def _backward(gradient: Tensor, block: Tensor, wanted: list[bool], *weights: Any) -> tuple[Tensor, ...]:
    kept = Kept(_sizes(gradient, weights[0]), Traffic(), block.device, block)
    out = of_rows, of_row_weights, of_gate_up, of_down = _empty_gradients(gradient, block, wanted, *weights)
    quantized = empty_quantized(kept.tokens[0].shape, block.device)
    _quantize(gradient, None, kept.counts, quantized)
    row_pass, operands = _pass(kept, gradient), _weights(*weights)
    parts = block.new_zeros((blocks(kept.sizes.intermediate), kept.sizes.rows), dtype=torch.float32)
    targets = Target(of_gate_up) if wanted[2] else None, Target(of_down) if wanted[3] else None
    inner = row_pass.backward(quantized, operands, parts, wanted[0], *targets)
    if wanted[0]:
        row_pass.carry_back(inner, operands, of_rows.zero_().flatten(0, -2))
    if wanted[1]:
        torch.sum(parts, 0, out=of_row_weights.view(-1))
    return out


_backward_operator = define(
    "expert_mlp_backward",
    f"(Tensor gradient, Tensor block, bool[] wanted, {_WEIGHTS}) -> (Tensor, Tensor, Tensor, Tensor)",
    _backward,
    _empty_gradients,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[1], *inputs[4:])


def _differentiate(ctx: Any, gradient: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    needs, (block, *weights) = ctx.needs_input_grad, ctx.saved_tensors
    if gradient is None:
        return (None,) * len(needs)
    wanted = [needs[0], needs[3], needs[6] or needs[8], needs[4]]
    of_rows, of_row_weights, of_gate, of_down = _backward_operator(gradient, block, wanted, *weights)
    of_up = None
    if wanted[2] and weights[4] is not None:
        of_gate, of_up = of_gate.split([weights[2].shape[1]] * 2, 1)
    return only_needed(ctx, of_rows, None, None, of_row_weights, of_down, None, of_gate, None, of_up, None)


_operator = define(
    "expert_mlp",
    f"(Tensor rows, Tensor? scales, Tensor counts, Tensor? row_weights, {_WEIGHTS}) -> (Tensor, Tensor)",
    _forward,
    _empty_outputs,
    (_save, _differentiate),
)


def differentiable_mlp(rows: Operand, weights: Weights, counts: Tensor, row_weights: Tensor | None) -> Tensor:
    """The shapes are checked already."""
    gate, up = weights.gate_up if len(weights.gate_up) == 2 else (weights.gate_up[0], None)
    return _operator(*_flat(rows), counts, row_weights, *_flat(weights.down), *_flat(gate), *_flat(up))[0]
