"""`expert_mlp` as a pair of operators, and how weights pass through an operator."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from moe_kernels import checks
from moe_kernels.activations import ACTIVATIONS
from moe_kernels.backend import Kernels, expert_kernels_for
from moe_kernels.formats import Operand, Quantized, empty_quantized, weight_of, with_aligned_rows
from moe_kernels.operators import define, only_needed
from moe_runtime.mlp.backward import ExpertsBackward, GradientTarget, WeightGradients, gradient_dtype
from moe_runtime.mlp.compute import MlpWeights, run_experts
from moe_runtime.mlp.saved import SavedActivations, SavedSizes
from moe_scheduling.workspace import Arena

# An operator's last arguments. A weight has up to three tensors, and `gate` is both halves if `up` is None.
WEIGHTS = (
    "Tensor down, Tensor? down_1, Tensor? down_2, Tensor gate, Tensor? gate_1, Tensor? gate_2, "
    "Tensor? up, Tensor? up_1, Tensor? up_2, Tensor? gate_up_bias, Tensor? down_bias, str activation, float[] constants"
)
_TENSORS, _ARGUMENTS = 11, 13


def values_and_scales(operand: Operand) -> tuple[Tensor, Tensor | None]:
    return (operand, None) if isinstance(operand, Tensor) else (operand[0], operand[1])


def flatten(weights: MlpWeights) -> list[Any]:
    flat: list[Any] = [tensor for weight in (weights.down, *weights.gate_up) for tensor in (*weight, None, None)[:3]]
    name, _, alpha, limit, shift = weights.activation
    return [*flat, *[None] * (9 - len(flat)), *(weights.biases or (None, None)), name, [alpha, limit, shift]]


def unflatten(flat: Sequence[Any]) -> MlpWeights:
    down, *gate_up = (weight_of(*flat[first : first + 3]) for first in (0, 3, 6) if flat[first] is not None)
    first_bias, second_bias, name, (alpha, limit, shift) = flat[9:]
    activation = ACTIVATIONS[name]._replace(alpha=alpha, limit=limit, shift=shift)
    return MlpWeights(tuple(gate_up), down, activation, None if first_bias is None else (first_bias, second_bias))


def save_for_backward(ctx: Any, inputs: Sequence[Any], block: Tensor) -> None:
    ctx.set_materialize_grads(False)  # or the block would get a gradient of its own size
    ctx.save_for_backward(block, *inputs[-_ARGUMENTS:][:_TENSORS])
    ctx.activation = inputs[-_ARGUMENTS:][_TENSORS:]


def saved_for_backward(ctx: Any) -> tuple[Tensor, list[Any]]:
    """The block, and the `WEIGHTS`."""
    block, *tensors = ctx.saved_tensors
    return block, [*tensors, *ctx.activation]


def wanted_weights(ctx: Any) -> list[bool]:
    """Whether a backward pass needs the gradients of gate_up, of down, and of their biases."""
    down, _, _, gate, _, _, up, _, _, *biases = ctx.needs_input_grad[-_ARGUMENTS:][:_TENSORS]
    return [gate or up, down, *biases]


def new_weight_gradients(weights: MlpWeights, wanted: list[bool]) -> list[Tensor]:
    """In the order of `wanted_weights`. gate_up's has both halves, and one that is not wanted is empty."""
    down, (experts, hidden, intermediate) = weights.down[0], weights.down.shape
    in_fp32 = any(gradient_dtype(part[0]) == torch.float32 for part in weights.gate_up)
    rows = weights.activation.halves * intermediate
    shapes = (experts, rows, hidden), (experts, hidden, intermediate), (experts, rows), (experts, hidden)
    dtypes = torch.float32 if in_fp32 else torch.bfloat16, gradient_dtype(down), torch.float32, torch.float32
    return [down.new_empty(shapes[i] if on else 0, dtype=dtypes[i]) for i, on in enumerate(wanted)]


def targets_of(gradients: Sequence[Tensor], wanted: list[bool]) -> WeightGradients:
    gate_up, down, *biases = (GradientTarget(out) if on else None for out, on in zip(gradients, wanted, strict=True))
    return WeightGradients(gate_up, down, 1.0, *biases)


def flat_gradients(flat: Sequence[Any], gradients: Sequence[Tensor]) -> list[Tensor | None]:
    """One for each of `WEIGHTS`."""
    (gate_up, down, *biases), is_apart = gradients, flat[6] is not None
    gate, up = gate_up.split([flat[6].shape[1]] * 2, 1) if is_apart and gate_up.dim() == 3 else (gate_up, None)
    return [down, None, None, gate, None, None, up, None, None, *biases, None, None]


def _sizes(rows: Tensor, weights: MlpWeights) -> SavedSizes:
    count = rows.shape[0] * (rows.shape[1] if rows.dim() == 3 else 1)
    experts, hidden, intermediate = weights.down.shape
    return SavedSizes(count, 0, count, experts, hidden, intermediate, weights.activation.halves)


def _saved(rows: Tensor, weights: MlpWeights, block: Tensor | None = None) -> SavedActivations:
    capacity = rows.shape[1] if rows.dim() == 3 else None
    return SavedActivations(_sizes(rows, weights), rows.device, block, capacity=capacity)


def _quantize(kernels: Kernels, rows: Tensor, scales: Tensor | None, counts: Tensor, out: Quantized) -> None:
    flat = rows.flatten(0, -2)
    if flat.numel():
        source = flat if scales is None else (with_aligned_rows(flat), scales.flatten(0, -2))
        kernels.quantize_scatter(source, out, counts=counts if rows.dim() == 3 else None)


def _forward(
    rows: Tensor, scales: Tensor | None, counts: Tensor, row_weights: Tensor | None, *flat: Any
) -> tuple[Tensor, Tensor]:
    """The output, and the block that the backward pass needs."""
    weights, arena = unflatten(flat), Arena(0, rows.device)
    kernels = expert_kernels_for(rows.device, weights.kind, training=True)
    counts, saved = checks.check_counts(counts, rows, weights.down.shape[0]), _saved(rows, weights)
    saved.counts.copy_(counts)
    saved.row_weights.view(rows.shape[:-1])[...] = 1 if row_weights is None else row_weights
    _quantize(kernels, rows, scales, counts, saved.tokens)
    out = rows.new_empty(rows.shape, dtype=torch.bfloat16)
    return run_experts(kernels, saved.permuted_rows(arena), weights, arena, out, saved=saved), saved.block


def _new_outputs(rows: Tensor, scales: Any, counts: Tensor, row_weights: Any, *flat: Any) -> tuple[Tensor, Tensor]:
    block = rows.new_empty(_sizes(rows, unflatten(flat)).nbytes(), dtype=torch.uint8)
    return rows.new_empty(rows.shape, dtype=torch.bfloat16), block


def _new_gradients(grad_output: Tensor, block: Tensor, wanted: list[bool], *flat: Any) -> tuple[Tensor, ...]:
    """Of the rows, their weights, gate_up, down and the biases. Those not wanted are empty."""
    wants_rows, wants_row_weights, *wants_weights = wanted
    return (
        block.new_empty(grad_output.shape if wants_rows else 0, dtype=torch.bfloat16),
        block.new_empty(grad_output.shape[:-1] if wants_row_weights else 0, dtype=torch.float32),
        *new_weight_gradients(unflatten(flat), wants_weights),
    )


def _backward(grad_output: Tensor, block: Tensor, wanted: list[bool], *flat: Any) -> tuple[Tensor, ...]:
    weights = unflatten(flat)
    kernels = expert_kernels_for(block.device, weights.kind, training=True)
    wants_rows, wants_row_weights, *wants_weights = wanted
    saved = _saved(grad_output, weights, block)
    grad_rows, grad_row_weights, *grad_weights = out = _new_gradients(grad_output, block, wanted, *flat)
    quantized = empty_quantized(saved.tokens[0].shape, block.device)
    _quantize(kernels, grad_output, None, saved.counts, quantized)
    experts = ExpertsBackward(kernels, saved, weights, Arena(0, block.device))
    partial_sums = block.new_zeros(experts.partial_sums_shape, dtype=torch.float32)
    targets = targets_of(grad_weights, wants_weights)
    inner = experts.through_first_gemm(quantized, partial_sums, targets, wants_rows)
    if wants_rows:
        experts.grad_rows(inner, grad_rows.zero_().flatten(0, -2))
    if wants_row_weights:
        torch.sum(partial_sums, 0, out=grad_row_weights.view(-1))
    return out


_backward_operator = define(
    "expert_mlp_backward",
    f"(Tensor gradient, Tensor block, bool[] wanted, {WEIGHTS}) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    _backward,
    _new_gradients,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    save_for_backward(ctx, inputs, output[1])


def _differentiate(ctx: Any, grad_output: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    (wants_rows, _scales, _counts, wants_row_weights), (block, flat) = ctx.needs_input_grad[:4], saved_for_backward(ctx)
    if grad_output is None:
        return (None,) * len(ctx.needs_input_grad)
    wanted = [wants_rows, wants_row_weights, *wanted_weights(ctx)]
    grad_rows, grad_row_weights, *grad_weights = _backward_operator(grad_output, block, wanted, *flat)
    return only_needed(ctx, grad_rows, None, None, grad_row_weights, *flat_gradients(flat, grad_weights))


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
