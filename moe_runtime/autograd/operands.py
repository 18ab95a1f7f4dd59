"""Experts' weights in the forms that the forward and the backward GEMMs read."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from moe_kernels import dequantize_weights, recording
from moe_kernels.backend import kernels_for, training_kernels_for
from moe_kernels.checks import values_of
from moe_kernels.formats import BLOCK, GateUp, Operand, Quantized, blocks, empty_quantized, split_gate_up

Room = Callable[[tuple[int, ...]], Quantized]  # gives FP8 weights of this shape to write


def _quantized(weights: Operand, room: Room | None) -> Quantized:
    if not isinstance(weights, Tensor):
        return weights
    out = room(weights.shape) if room else empty_quantized(weights.shape, weights.device, BLOCK)
    kernels_for(weights.device).quantize_blocks(weights.detach(), out)
    return out


def _transposed(parts: list[Operand], room: Room) -> Quantized:
    """[E, K, N] for weights [E, N, K], with the parts side by side. Zeros fill each up to whole blocks."""
    values = values_of(parts[0])
    experts, width, height = len(values), blocks(values.shape[1]), blocks(values.shape[2])
    out = room((experts, height * BLOCK, len(parts) * width * BLOCK))
    for index, part in enumerate(parts):
        target = out[0].narrow(2, index * width * BLOCK, width * BLOCK), out[1].narrow(2, index * width, width)
        training_kernels_for(values.device).transpose_blocks(part, target)
    return out


class Weights(NamedTuple):
    """Float or FP8 weights. Each form is made when it is asked for, so that none outlives its GEMM."""

    gate_up: tuple[Operand, ...]  # fused, or gate and up
    down: Operand
    transposed: tuple[Quantized, Quantized] | None = None  # of gate_up and down, if a cache has them
    biases: tuple[Tensor, Tensor] | None = None  # FP32; no backward pass reads them

    def tensors(self) -> list[Tensor]:
        operands = *self.gate_up, self.down, *(self.transposed or ())
        return [tensor for operand in operands for tensor in ((operand,) if isinstance(operand, Tensor) else operand)]

    def for_forward(self) -> tuple[GateUp, Quantized]:
        return self.quantized_gate_up(), self.quantized_down()

    def quantized_gate_up(self, room: Room | None = None) -> GateUp:
        first, *second = (_quantized(part, room) for part in self.gate_up)
        return GateUp(first, second[0]) if second else split_gate_up(first)

    def quantized_down(self, room: Room | None = None) -> Quantized:
        return _quantized(self.down, room)

    def transposed_gate_up(self, room: Room) -> Quantized:
        return self.transposed[0] if self.transposed else _transposed(self._halves(), room)

    def transposed_down(self, room: Room) -> Quantized:
        return self.transposed[1] if self.transposed else _transposed([self.down], room)

    def _halves(self) -> list[Operand]:
        if len(self.gate_up) == 2:
            return list(self.gate_up)
        fused, half = self.gate_up[0], values_of(self.down).shape[2]
        if isinstance(fused, Tensor):
            return [fused[:, :half], fused[:, half:]]
        gate, up, offset = split_gate_up(fused)
        if not offset:
            return [gate, up]
        recording.spoil()
        return [gate, dequantize_weights(fused)[:, half:]]  # up rows that start inside a block of scales need new ones
