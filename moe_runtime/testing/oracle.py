"""The experts in plain FP32, rounded wherever the recipe rounds. It shares no code with what it checks.

A weight may have any format, and the tokens may be an FP8 pair. Gradients flow to the float tensors.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

Operand = Any  # a float tensor, an FP8 pair, or a weight in 4 bits
# A name, a `Gate`, or a function from the first GEMM's rows, gate and then up, to the second one's. None is SwiGLU.
Activation = Any
Biases = tuple[Tensor, Tensor]

_CURVES: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: silu,
    "swiglu": silu,
    "geglu": lambda g: g * (1 + (g / 2**0.5).erf()) / 2,
    "geglu_tanh": lambda g: g * (1 + ((2 / math.pi) ** 0.5 * (g + 0.044715 * g**3)).tanh()) / 2,
}


def numbers(pair: tuple[Tensor, Tensor], block_rows: int = 1) -> Tensor:
    """What E4M3 values stand for, given a scale for each block of `block_rows` x 128."""
    values, scales = pair
    spread = scales.repeat_interleave(128, -1).repeat_interleave(block_rows, -2)
    return values.float() * spread[..., : values.shape[-2], : values.shape[-1]]


def _has_row_scales(pair: Operand) -> bool:
    return pair[1].shape == (*pair[0].shape[:-1], 1)


def _significant(values: Tensor, bits: int) -> Tensor:
    mantissas, exponents = values.frexp()
    return torch.ldexp((mantissas * 2**bits).round(), exponents - bits)


def _four_bit(weight: Any) -> Tensor:
    """MXFP4, and INT4 in groups of 128, are exact. The other formats' values are rounded to E4M3's four bits."""
    if weight.format == "nvfp4":
        unscaled = weight._replace(row_scales=torch.ones_like(weight.row_scales))
        return _significant(unscaled.dequantize(), 4) * weight.row_scales
    if weight.format == "mxfp4" or "g128" in weight.format:
        return weight.dequantize()
    return _significant(_significant(weight._replace(scales=_significant(weight.scales, 11)).dequantize(), 11), 4)


def rounded(matrix: Operand, block_rows: int = 1, largest: int = 448) -> Tensor:
    """The numbers that are left of a matrix after quantisation."""
    if not isinstance(matrix, Tensor):
        if matrix[0].dtype == torch.uint8:
            return _four_bit(matrix)
        return matrix[0].float() * matrix[1] if _has_row_scales(matrix) else numbers(matrix, block_rows)
    rows, columns = matrix.shape
    padded = pad(matrix.float(), (0, -columns % 128, 0, -rows % block_rows))
    blocks = padded.reshape(len(padded) // block_rows, block_rows, padded.shape[1] // 128, 128)
    # BF16 inputs often fall on a tie. Dividing by the scale would break those ties another way than the recipe does.
    scales = blocks.abs().amax((1, 3), keepdim=True).clamp(min=1e-30) * (1 / largest)
    values = (blocks * scales.reciprocal()).to(torch.float8_e4m3fn)
    return (values.float() * scales).reshape(padded.shape)[:rows, :columns]


def gemm(rows: Tensor, weight: Tensor) -> Tensor:
    return rows @ weight.T


def _bf16(tensor: Tensor) -> Tensor:
    return tensor.bfloat16().float()


def _clamped(activation: Activation, sums: Tensor) -> Tensor:
    """Which of the first GEMM's sums a `Gate` replaces by its limit."""
    if not hasattr(activation, "limit"):
        return torch.zeros_like(sums, dtype=torch.bool)
    gate, up = sums.chunk(2, -1)
    return torch.cat([gate, up.abs()], -1) > activation.limit


def activate(activation: Activation, sums: Tensor, clamped: Tensor | None = None) -> Tensor:
    """`clamped` is for sums that have been rounded since it was found."""
    if hasattr(activation, "limit"):
        clamped = _clamped(activation, sums) if clamped is None else clamped
        gate, up = torch.where(clamped, sums.detach().sign() * activation.limit, sums).chunk(2, -1)
        return gate / (1 + (-activation.alpha * gate).clamp(max=80).exp()) * (up + activation.shift)
    if callable(activation):
        return activation(sums)
    if activation == "relu2":
        return sums.clamp(min=0) ** 2
    gate, up = sums.chunk(2, -1)
    return _CURVES[activation](gate) * up


def _unrounded(weight: Operand) -> Tensor:
    if isinstance(weight, Tensor):
        return weight
    return weight.dequantize() if weight[0].dtype == torch.uint8 else rounded(weight, 128)


def _halves_rounded(matrix: Tensor, halves: int, axis: int, block_rows: int = 1, largest: int = 448) -> Tensor:
    return torch.cat([rounded(half, block_rows, largest) for half in matrix.chunk(halves, axis)], axis)


class _Expert(torch.autograd.Function):
    """One expert, whose first GEMM applies the activation to its FP32 sums.

    The operands of the weights' gradients are not rounded to their 128x1 blocks. Those depend on the order of an
    expert's rows, which a transport is free to choose.
    """

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        rows, gate_up, down, row_weights, first_bias, second_bias, activation = arguments
        x, first, second, weights = rounded(rows), rounded(gate_up, 128), rounded(down, 128), row_weights[:, None]
        sums = gemm(x, first) + first_bias
        has_blocks = isinstance(down, Tensor) or (down[0].dtype != torch.uint8 and not _has_row_scales(down))
        kept = second if has_blocks else rounded(_unrounded(down), 128)
        ctx.saved = x, _unrounded(gate_up), kept, sums, weights, second_bias, activation
        return _bf16(gemm(rounded(activate(activation, sums)) * weights, second) + second_bias * weights)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (x, first, second, sums, weights, second_bias, activation), grad_output = ctx.saved, rounded(grad_output)
        halves, clamped = sums.shape[1] // second.shape[1], _clamped(activation, sums)
        has_numbers = hasattr(activation, "limit") and vars(activation) != {"alpha": 1, "limit": math.inf, "shift": 0}
        sums = _halves_rounded(sums, halves, 1, largest=416 if has_numbers else 448)
        grad_weighted = _bf16(gemm(grad_output, second.T))
        with torch.enable_grad():
            activations = activate(activation, sums.requires_grad_(), clamped)
        (grad_sums,) = torch.autograd.grad(activations, sums, grad_weighted * weights)
        gradients = (
            _bf16(gemm(_halves_rounded(grad_sums, halves, 1), _halves_rounded(first, halves, 0, 128).T)),
            grad_sums.T @ x,
            grad_output.T @ (activations * weights),
            (grad_weighted * activations).sum(1) + (grad_output * second_bias).sum(1),
            grad_sums.sum(0),
            (grad_output * weights).sum(0),
            None,
        )
        return tuple(grad if wanted else None for grad, wanted in zip(gradients, ctx.needs_input_grad, strict=True))


def quantized_mlp(
    rows: Operand,
    gate_up: Operand,
    down: Operand,
    row_weights: Tensor | None = None,
    activation: Activation = None,
    biases: Biases | None = None,
) -> Tensor:
    """One expert's weighted outputs for rows [R, H], in FP32."""
    values = rows if isinstance(rows, Tensor) else rows[0]
    row_weights = torch.ones(len(values), device=values.device) if row_weights is None else row_weights.float()
    first_bias, second_bias = (0, 0) if biases is None else (bias.float() for bias in biases)
    return _Expert.apply(rows, gate_up, down, row_weights, first_bias, second_bias, activation)


def part_of(operand: Operand, index: int | Tensor) -> Operand:
    """Indexes the first axis."""
    if isinstance(operand, Tensor):
        return operand[index]
    parts = [
        t if t is None else t.view(torch.uint8)[index].view(t.dtype) if t.itemsize == 1 else t[index] for t in operand
    ]
    return operand._make(parts) if hasattr(operand, "_make") else tuple(parts)


def quantized_layer(
    x: Operand,
    ids: Tensor,
    router_weights: Tensor,
    gate_up: Operand,
    down: Operand,
    activation: Activation = None,
    biases: Biases | None = None,
) -> Tensor:
    """Each token's sum over its slots, in FP32."""
    values, experts = x if isinstance(x, Tensor) else x[0], len(down if isinstance(down, Tensor) else down[0])
    out = torch.zeros(values.shape, device=values.device)
    for expert in range(experts):
        token, slot = (ids == expert).nonzero(as_tuple=True)
        operands = part_of(x, token), part_of(gate_up, expert), part_of(down, expert), router_weights[token, slot]
        own_biases = None if biases is None else (biases[0][expert], biases[1][expert])
        out.index_add_(0, token, quantized_mlp(*operands, activation, own_biases))
    return out


def quantized_gradients(
    gate_up: Operand,
    down: Operand,
    x: Tensor,
    ids: Tensor,
    router_weights: Tensor,
    grad_output: Tensor,
    activation: Activation = None,
    biases: Biases | None = None,
) -> list[Tensor]:
    """The layer's output, then the gradients of x, the router weights, each float weight, and any biases."""
    x, router_weights, gate_up, down, *both = (
        t.detach().float().requires_grad_() if isinstance(t, Tensor) else t
        for t in (x, router_weights, gate_up, down, *(biases or ()))
    )
    out = quantized_layer(x, ids, router_weights, gate_up, down, activation, (both[0], both[1]) if both else None)
    leaves = [t for t in (x, router_weights, gate_up, down, *both) if isinstance(t, Tensor)]
    return [out.detach(), *torch.autograd.grad(out, leaves, grad_output.float())]
