"""`expert_mlp` as a pair of operators, and how weights pass through an operator."""

from typing import Any

import torch
from torch import Tensor

from moe_kernels import checks
from moe_kernels.backend import Kernels, training_kernels_for
from moe_kernels.formats import FloatWeight, Fp8Weight, Operand, Quantized, blocks, empty_quantized, with_aligned_rows
from moe_kernels.operators import define, only_needed
from moe_runtime.mlp.backward import ExpertsBackward, GradientTarget, WeightGradients, gradient_dtype
from moe_runtime.mlp.compute import MlpWeights, run_experts
from moe_runtime.mlp.saved import SavedActivations, SavedSizes
from moe_scheduling.workspace import Arena

# An operator's last arguments. A float weight has no scales, and `gate` is both halves if `up` is None.
WEIGHTS = "Tensor down, Tensor? down_scales, Tensor gate, Tensor? gate_scales, Tensor? up, Tensor? up_scales"


def values_and_scales(operand: Operand) -> tuple[Tensor, Tensor | None]:
    return (operand, None) if isinstance(operand, Tensor) else (operand[0], operand[1])


def flatten(weights: MlpWeights) -> list[Tensor | None]:
    flat = [tensor for weight in (weights.down, *weights.gate_up) for tensor in values_and_scales(weight.operand)]
    return flat + [None] * (6 - len(flat))


def unflatten(flat: tuple[Any, ...]) -> MlpWeights:
    pairs = [(values, scales) for values, scales in zip(flat[::2], flat[1::2], strict=True) if values is not None]
    down, *gate_up = (FloatWeight(values) if scales is None else Fp8Weight(values, scales) for values, scales in pairs)
    return MlpWeights(tuple(gate_up), down)


def wanted_weights(ctx: Any) -> list[bool]:
    """Whether a backward pass needs the gradients of gate_up and of down."""
    down, _, gate, _, up, _ = ctx.needs_input_grad[-6:]
    return [gate or up, down]


def new_weight_gradients(weights: MlpWeights, wanted: list[bool]) -> tuple[Tensor, Tensor]:
    """Of gate_up, with both halves, and of down. One that is not wanted is empty."""
    down, (experts, hidden, intermediate) = weights.down.values, weights.down.values.shape
    in_fp32 = any(gradient_dtype(part.values) == torch.float32 for part in weights.gate_up)
    shape, dtype = (experts, 2 * intermediate, hidden), torch.float32 if in_fp32 else torch.bfloat16
    return (
        down.new_empty(shape if wanted[0] else 0, dtype=dtype),
        down.new_empty(down.shape if wanted[1] else 0, dtype=gradient_dtype(down)),
    )


def targets_of(gradients: tuple[Tensor, Tensor], wanted: list[bool]) -> WeightGradients:
    gate_up, down = (GradientTarget(out) if on else None for out, on in zip(gradients, wanted, strict=True))
    return WeightGradients(gate_up, down)


def flat_gradients(weights: MlpWeights, grad_gate_up: Tensor, grad_down: Tensor) -> list[Tensor | None]:
    """One for each of `WEIGHTS`."""
    if len(weights.gate_up) == 1 or grad_gate_up.dim() == 1:
        return [grad_down, None, grad_gate_up, None, None, None]
    grad_gate, grad_up = grad_gate_up.split([weights.down.values.shape[2]] * 2, 1)
    return [grad_down, None, grad_gate, None, grad_up, None]


def _sizes(rows: Tensor, down: Tensor) -> SavedSizes:
    count = rows.shape[0] * (rows.shape[1] if rows.dim() == 3 else 1)
    return SavedSizes(count, 0, count, *down.shape)


def _saved(rows: Tensor, down: Tensor, block: Tensor | None = None) -> SavedActivations:
    return SavedActivations(_sizes(rows, down), rows.device, block, capacity=rows.shape[1] if rows.dim() == 3 else None)


def _quantize(kernels: Kernels, rows: Tensor, scales: Tensor | None, counts: Tensor, out: Quantized) -> None:
    flat = rows.flatten(0, -2)
    if flat.numel():
        source = flat if scales is None else (with_aligned_rows(flat), scales.flatten(0, -2))
        kernels.quantize_scatter(source, out, counts=counts if rows.dim() == 3 else None)


def _forward(
    rows: Tensor, scales: Tensor | None, counts: Tensor, row_weights: Tensor | None, *flat: Any
) -> tuple[Tensor, Tensor]:
    """The output, and the block that the backward pass needs."""
    kernels, weights, arena = training_kernels_for(rows.device), unflatten(flat), Arena(0, rows.device)
    counts, saved = checks.check_counts(counts, rows, len(weights.down.values)), _saved(rows, weights.down.values)
    saved.counts.copy_(counts)
    saved.row_weights.view(rows.shape[:-1])[...] = 1 if row_weights is None else row_weights
    _quantize(kernels, rows, scales, counts, saved.tokens)
    out = rows.new_empty(rows.shape, dtype=torch.bfloat16)
    return run_experts(kernels, saved.permuted_rows(arena), weights, arena, out, saved=saved), saved.block


def _new_outputs(
    rows: Tensor, scales: Any, counts: Tensor, row_weights: Any, down: Tensor, *others: Any
) -> tuple[Tensor, Tensor]:
    block = rows.new_empty(_sizes(rows, down).nbytes(), dtype=torch.uint8)
    return rows.new_empty(rows.shape, dtype=torch.bfloat16), block


def _new_gradients(grad_output: Tensor, block: Tensor, wanted: list[bool], *flat: Any) -> tuple[Tensor, ...]:
    """Of the rows, their weights, gate_up and down. Those not wanted are empty."""
    wants_rows, wants_row_weights, *wants_weights = wanted
    return (
        block.new_empty(grad_output.shape if wants_rows else 0, dtype=torch.bfloat16),
        block.new_empty(grad_output.shape[:-1] if wants_row_weights else 0, dtype=torch.float32),
        *new_weight_gradients(unflatten(flat), wants_weights),
    )


def _backward(grad_output: Tensor, block: Tensor, wanted: list[bool], *flat: Any) -> tuple[Tensor, ...]:
    kernels, weights = training_kernels_for(block.device), unflatten(flat)
    wants_rows, wants_row_weights, *wants_weights = wanted
    saved = _saved(grad_output, weights.down.values, block)
    out = grad_rows, grad_row_weights, grad_gate_up, grad_down = _new_gradients(grad_output, block, wanted, *flat)
    quantized = empty_quantized(saved.tokens[0].shape, block.device)
    _quantize(kernels, grad_output, None, saved.counts, quantized)
    experts = ExpertsBackward(kernels, saved, weights, Arena(0, block.device))
    partial_sums = block.new_zeros((blocks(saved.sizes.intermediate), saved.sizes.rows), dtype=torch.float32)
    targets = targets_of((grad_gate_up, grad_down), wants_weights)
    inner = experts.through_first_gemm(quantized, partial_sums, targets, wants_rows)
    if wants_rows:
        experts.grad_rows(inner, grad_rows.zero_().flatten(0, -2))
    if wants_row_weights:
        torch.sum(partial_sums, 0, out=grad_row_weights.view(-1))
    return out


_backward_operator = define(
    "expert_mlp_backward",
    f"(Tensor gradient, Tensor block, bool[] wanted, {WEIGHTS}) -> (Tensor, Tensor, Tensor, Tensor)",
    _backward,
    _new_gradients,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[1], *inputs[-6:])


def _differentiate(ctx: Any, grad_output: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    (wants_rows, _scales, _counts, wants_row_weights, *_others), (block, *flat) = (
        ctx.needs_input_grad,
        ctx.saved_tensors,
    )
    if grad_output is None:
        return (None,) * len(ctx.needs_input_grad)
    wanted = [wants_rows, wants_row_weights, *wanted_weights(ctx)]
    grad_rows, grad_row_weights, grad_gate_up, grad_down = _backward_operator(grad_output, block, wanted, *flat)
    grad_weights = flat_gradients(unflatten(tuple(flat)), grad_gate_up, grad_down)
    return only_needed(ctx, grad_rows, None, None, grad_row_weights, *grad_weights)


_operator = define(
    "expert_mlp",
    f"(Tensor rows, Tensor? scales, Tensor counts, Tensor? row_weights, {WEIGHTS}) -> (Tensor, Tensor)",
    _forward,
    _new_outputs,
    (_save, _differentiate),
)


def differentiable_mlp(rows: Operand, weights: MlpWeights, counts: Tensor, row_weights: Tensor | None) -> Tensor:
    """The shapes are checked already."""
    return _operator(*values_and_scales(rows), counts, row_weights, *flatten(weights))[0]
