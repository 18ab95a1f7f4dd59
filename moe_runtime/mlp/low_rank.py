"""The experts' passes with LoRA adapters. The FP8 GEMMs multiply by the stored weights, and the factors stay apart.

Added to a quantised weight, a young adapter would be rounded away. So its products are grouped BF16 GEMMs of torch's,
and the activation is computed between the two FP8 GEMMs instead of within the first.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from moe_kernels.backend import Kernels
from moe_kernels.formats import Down, Quantized
from moe_kernels.reference.activations import activate, from_saved, to_saved
from moe_kernels.reference.quantization import decode
from moe_runtime.mlp.backward import ExpertsBackward
from moe_runtime.mlp.compute import Factors, MlpWeights, rows_of_tokens, stored_weight
from moe_runtime.mlp.saved import SavedActivations
from moe_scheduling.workspace import Arena


def _aligned(tensor: Tensor) -> Tensor:
    """Dense BF16, with rows of a multiple of 16 bytes, as torch's grouped GEMM needs them."""
    missing = (0, -tensor.shape[-1] % 8, 0, -tensor.shape[-2] % 8 if tensor.dim() == 3 else 0)
    return (pad(tensor, missing) if any(missing) else tensor).to(torch.bfloat16).contiguous()


class _Product:
    """One weight's adapter, over rows that are sorted by expert. Rows past the last expert's may hold anything."""

    def __init__(self, factors: Factors, counts: Tensor) -> None:
        self._factors, self._ends = factors, counts.cumsum(0, dtype=torch.int32)
        self._a, self._b = _aligned(factors.a), _aligned(factors.b)

    def _times(self, first: Tensor, second: Tensor) -> Tensor:
        return torch._grouped_mm(first, second, self._ends)

    def forward(self, x: Tensor) -> Tensor:
        return self._times(self._times(_aligned(x), self._a.mT), self._b.mT)[:, : self._factors.b.shape[1]]

    def backward(self, x: Tensor, gradient: Tensor) -> tuple[Tensor, Factors]:
        """The gradients of x and of the factors."""
        x, gradient, (_, rank, inputs) = _aligned(x), _aligned(gradient), self._factors.a.shape
        inner, grad_inner = self._times(x, self._a.mT), self._times(gradient, self._b)
        grad_a, grad_b = self._times(grad_inner.T, x), self._times(gradient.T, inner)
        grad_factors = Factors(grad_a[:, :rank, :inputs], grad_b[:, : self._factors.b.shape[1], :rank])
        return self._times(grad_inner, self._a)[:, :inputs], grad_factors


def _float_rows(tokens: Quantized, saved: SavedActivations) -> Tensor:
    return decode(tokens).bfloat16()[saved.row_to_token.clamp(0, saved.sizes.tokens - 1)]


def _product(index: int, weights: MlpWeights, saved: SavedActivations) -> _Product | None:
    """That of gate_up or of down, if it has an adapter."""
    assert weights.adapters is not None
    factors = weights.adapters.factors[index]
    return None if factors is None else _Product(factors, saved.counts)


def run_adapted(
    kernels: Kernels, saved: SavedActivations, weights: MlpWeights, arena: Arena, out: Tensor | None, invariant: bool
) -> Tensor:
    """`run_experts` with adapters, for the rows in `saved`."""
    sizes, activation = saved.sizes, weights.activation
    out = arena.rows((sizes.rows, sizes.hidden), torch.bfloat16) if out is None else out
    if not (sizes.rows and sizes.experts):
        return out
    first, second, (gate_up,) = _product(0, weights, saved), _product(1, weights, saved), weights.gate_up

    # The second GEMM's kernel is a plain one for every format, so it does for the first weight too.
    sums = arena.rows((sizes.rows, sizes.halves * sizes.intermediate), torch.bfloat16)
    rows, ones = rows_of_tokens(kernels, saved.tokens, saved, arena), torch.ones_like(saved.row_weights)
    plain = Down(stored_weight(kernels, gate_up, arena), weights.bias(0))
    kernels.second_gemm(rows, plain, saved.counts, ones, sums, invariant)
    del rows, plain
    sums = sums.float() + first.forward(_float_rows(saved.tokens, saved)) if first else sums.float()
    halves = sums.chunk(sizes.halves, 1)
    for target, source in zip(saved.gate_up, to_saved(activation, halves), strict=True):
        target.copy_(source)

    activations = (activate(activation, halves) * saved.row_weights[:, None]).bfloat16()
    kernels.quantize_scatter(activations, quantized := arena.quantized(activations.shape))
    down = Down(stored_weight(kernels, weights.down, arena), weights.bias(1))
    kernels.second_gemm(quantized, down, saved.counts, saved.row_weights, out, invariant)
    if second:
        out[: sizes.rows].add_(second.forward(activations))
    return out


class AdaptedBackward(ExpertsBackward):
    """It leaves the factors' gradients in `weights.adapters`."""

    def _add_to_grad_activations(self, grad_output: Quantized, grad_activations: Tensor) -> None:
        saved, weights, width = self._saved, self._weights, self._sizes.intermediate
        if second := _product(1, weights, saved):
            halves = [half[:, :width] for half in from_saved(weights.activation, saved.gate_up)]
            activations = activate(weights.activation, halves) * saved.row_weights[:, None]
            gradient, grad_factors = second.backward(activations, _float_rows(grad_output, saved))
            grad_activations[:, :width] += gradient
            self._keep(1, grad_factors)

    def grad_rows(self, grad_gate_up: Quantized | None, out: Tensor) -> Tensor:
        super().grad_rows(grad_gate_up, out)
        if grad_gate_up is not None and (first := _product(0, self._weights, self._saved)):
            halves = decode(grad_gate_up).unflatten(1, (self._sizes.halves, -1))[..., : self._sizes.intermediate]
            gradient, grad_factors = first.backward(_float_rows(self._saved.tokens, self._saved), halves.flatten(1))
            out += gradient
            self._keep(0, grad_factors)
        return out

    def _keep(self, index: int, gradients: Factors) -> None:
        assert self._weights.adapters is not None
        self._weights.adapters.gradients[index] = gradients
