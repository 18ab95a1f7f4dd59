"""The experts in plain FP32, rounded wherever the recipe rounds. It shares no code with what it checks.

A weight, or the tokens, may be a float tensor or an FP8 pair. Gradients flow to the float tensors.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

Operand = Tensor | tuple[Tensor, Tensor]
Activation = Callable[[Tensor], Tensor]  # from the first GEMM's rows, gate and then up, to the second one's
Biases = tuple[Tensor, Tensor]


def numbers(pair: tuple[Tensor, Tensor], block_rows: int = 1) -> Tensor:
    """What E4M3 values stand for, given a scale for each block of `block_rows` x 128."""
    values, scales = pair
    spread = scales.repeat_interleave(128, -1).repeat_interleave(block_rows, -2)
    return values.float() * spread[..., : values.shape[-2], : values.shape[-1]]


def rounded(matrix: Operand, block_rows: int = 1) -> Tensor:
    """The numbers that are left of a matrix after quantisation."""
    if not isinstance(matrix, Tensor):
        return numbers(matrix, block_rows)
    rows, columns = matrix.shape
    padded = pad(matrix.float(), (0, -columns % 128, 0, -rows % block_rows))
    blocks = padded.reshape(len(padded) // block_rows, block_rows, padded.shape[1] // 128, 128)
    # BF16 inputs often fall on a tie. Dividing by the scale would break those ties another way than the recipe does.
    scales = blocks.abs().amax((1, 3), keepdim=True).clamp(min=1e-30) * (1 / 448)
    values = (blocks * scales.reciprocal()).to(torch.float8_e4m3fn)
    return (values.float() * scales).reshape(padded.shape)[:rows, :columns]


def gemm(rows: Tensor, weight: Tensor) -> Tensor:
    return rows @ weight.T


def _bf16(tensor: Tensor) -> Tensor:
    return tensor.bfloat16().float()


def _swiglu(sums: Tensor) -> Tensor:
    gate, up = sums.chunk(2, -1)
    return silu(gate) * up


def _halves_rounded(matrix: Tensor, axis: int, block_rows: int = 1) -> Tensor:
    return torch.cat([rounded(half, block_rows) for half in matrix.chunk(2, axis)], axis)


class _Swiglu(torch.autograd.Function):
    """One expert whose first GEMM applies the activation to its FP32 sums.

    The operands of the weights' gradients are not rounded to their 128x1 blocks. Those depend on the order of an
    expert's rows, which a transport is free to choose.
    """

    @staticmethod
    def forward(ctx: Any, rows: Operand, gate_up: Operand, down: Operand, row_weights: Tensor) -> Tensor:
        x, first, second = rounded(rows), rounded(gate_up, 128), rounded(down, 128)
        sums = gemm(x, first)
        ctx.saved = x, gate_up if isinstance(gate_up, Tensor) else first, second, sums, row_weights[:, None]
        return _bf16(gemm(rounded(_swiglu(sums)) * row_weights[:, None], second))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (x, first, second, sums, row_weights), grad_output = ctx.saved, rounded(grad_output)
        sums, grad_weighted = _halves_rounded(sums, 1), _bf16(gemm(grad_output, second.T))
        with torch.enable_grad():
            activations = _swiglu(sums.requires_grad_())
        (grad_sums,) = torch.autograd.grad(activations, sums, grad_weighted * row_weights)
        gradients = (
            _bf16(gemm(_halves_rounded(grad_sums, 1), _halves_rounded(first, 0, 128).T)),
            grad_sums.T @ x,
            grad_output.T @ (activations * row_weights),
            (grad_weighted * activations).sum(1),
        )
        return tuple(grad if wanted else None for grad, wanted in zip(gradients, ctx.needs_input_grad, strict=True))


def quantized_mlp(
    rows: Operand,
    gate_up: Operand,
    down: Operand,
    row_weights: Tensor | None = None,
    activation: Activation | None = None,
    biases: Biases | None = None,
) -> Tensor:
    """One expert's weighted outputs for rows [R, H], in FP32.

    Leave `activation` out for plain SwiGLU. With one, or with biases, the first GEMM's sums are rounded to BF16, and
    there are no gradients.
    """
    values = rows if isinstance(rows, Tensor) else rows[0]
    row_weights = torch.ones(len(values), device=values.device) if row_weights is None else row_weights.float()
    if activation is None and biases is None:
        return _Swiglu.apply(rows, gate_up, down, row_weights)
    with torch.no_grad():
        first_bias, second_bias = (0, 0) if biases is None else (bias.float() for bias in biases)
        activations = (activation or _swiglu)(_bf16(gemm(rounded(rows), rounded(gate_up, 128))) + first_bias)
        out = _bf16(gemm(rounded(activations) * row_weights[:, None], rounded(down, 128)))
        return _bf16(out + second_bias * row_weights[:, None])


def part_of(operand: Operand, index: int | Tensor) -> Operand:
    """Indexes the first axis."""
    if isinstance(operand, Tensor):
        return operand[index]
    values, scales = operand
    return values.view(torch.uint8)[index].view(values.dtype), scales[index]


def quantized_layer(
    x: Operand,
    ids: Tensor,
    router_weights: Tensor,
    gate_up: Operand,
    down: Operand,
    activation: Activation | None = None,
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
    gate_up: Operand, down: Operand, x: Tensor, ids: Tensor, router_weights: Tensor, grad_output: Tensor
) -> list[Tensor]:
    """The layer's output, then the gradients of x, the router weights and each weight that is a float tensor."""
    x, router_weights = (t.detach().float().requires_grad_() for t in (x, router_weights))
    gate_up, down = (w.detach().float().requires_grad_() if isinstance(w, Tensor) else w for w in (gate_up, down))
    out = quantized_layer(x, ids, router_weights, gate_up, down)
    leaves = [t for t in (x, router_weights, gate_up, down) if isinstance(t, Tensor)]
    return [out.detach(), *torch.autograd.grad(out, leaves, grad_output.float())]
