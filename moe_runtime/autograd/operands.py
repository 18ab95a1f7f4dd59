"""Experts' weights in the forms that the forward and the backward GEMMs read."""

from typing import NamedTuple

from torch import Tensor

from moe_kernels import dequantize_weights, quantize_weights
from moe_kernels.backend import training_kernels_for
from moe_kernels.checks import values_of
from moe_kernels.formats import BLOCK, GateUp, Operand, Quantized, blocks, empty_quantized, split_gate_up


def _quantized(weights: Operand) -> Quantized:
    return quantize_weights(weights) if isinstance(weights, Tensor) else weights


def _transposed(parts: list[Operand], out: Quantized | None) -> Quantized:
    """[E, K, N] for weights [E, N, K], with the parts side by side. Zeros fill each up to whole blocks."""
    values = values_of(parts[0])
    experts, width, height = len(values), blocks(values.shape[1]), blocks(values.shape[2])
    out = out or empty_quantized((experts, height * BLOCK, len(parts) * width * BLOCK), values.device, BLOCK)
    for index, part in enumerate(parts):
        target = out[0].narrow(2, index * width * BLOCK, width * BLOCK), out[1].narrow(2, index * width, width)
        training_kernels_for(values.device).transpose_blocks(part, target)
    return out


class Weights(NamedTuple):
    """Float or FP8 weights. Each form is made when it is asked for, so that none outlives its GEMM."""

    gate_up: tuple[Operand, ...]  # fused, or gate and up
    down: Operand
    transposed: tuple[Quantized, Quantized] | None = None  # of gate_up and down, if a cache has them

    def for_forward(self) -> tuple[GateUp, Quantized]:
        first, *second = map(_quantized, self.gate_up)
        return GateUp(first, second[0]) if second else split_gate_up(first), _quantized(self.down)

    def transposed_gate_up(self, out: Quantized | None = None) -> Quantized:
        return self.transposed[0] if self.transposed else _transposed(self._halves(), out)

    def transposed_down(self, out: Quantized | None = None) -> Quantized:
        return self.transposed[1] if self.transposed else _transposed([self.down], out)

    def _halves(self) -> list[Operand]:
        if len(self.gate_up) == 2:
            return list(self.gate_up)
        fused, half = self.gate_up[0], values_of(self.down).shape[2]
        if isinstance(fused, Tensor):
            return [fused[:, :half], fused[:, half:]]
        gate, up, offset = split_gate_up(fused)
        # Up rows that start inside a block of scales need new blocks.
        return [gate, dequantize_weights(fused)[:, half:] if offset else up]
