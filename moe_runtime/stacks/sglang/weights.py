"""How SGLang stores a layer's weights, and the views of them that our kernels take. No weight is copied."""

import itertools
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from moe_kernels.formats import BLOCK, FP8, Quantized, WeightOperand
from moe_kernels.four_bit import FourBitWeight
from moe_runtime.stacks.sglang import features

FOUR_BIT_NAMES = "weight", "weight_groups", "weight_extra"  # of the parameters that hold a 4-bit weight's tensors
_FIELDS = {
    *("w13_weight", "w2_weight", "w13_scale", "w2_scale", "b13", "b2", "use_fp8", "use_fp8_w8a8"),
    *("block_shape", "w2_block_shape", "per_channel_quant"),
    *("a13_scale", "a2_scale"),  # a checkpoint's fixed scales for the activations: our kernels find finer ones
}


class Part(NamedTuple):
    """The arguments of one call, for some of an expert's width. The parts' results add up."""

    gate_up: WeightOperand | tuple[Quantized, Quantized]
    down: WeightOperand
    biases: tuple[Tensor, Tensor] | None = None


@dataclass(frozen=True)
class FourBitStorage:
    """How four_bit.py has laid out a layer's weights. It holds no tensor."""

    kind: type[FourBitWeight]
    gate_up_columns: tuple[int, ...]  # that each of the weight's tensors fills; padding follows
    down_columns: tuple[int, ...]
    has_biases: bool

    def parts(self, weights: None, layer: Any) -> list[Part]:
        def views(projection: str, columns: tuple[int, ...]) -> FourBitWeight:
            pairs = zip(FOUR_BIT_NAMES, columns, strict=False)
            return self.kind(*[getattr(layer, f"{projection}_{name}")[..., :count] for name, count in pairs])

        biases = (layer.w13_weight_bias, layer.w2_weight_bias) if self.has_biases else None
        return [Part(views("w13", self.gate_up_columns), views("w2", self.down_columns), biases)]


@dataclass(frozen=True)
class Storage:
    """What start-up has found out about a layer's FP8 weights. It holds no tensor."""

    scale_for: Literal["block", "row", "matrix"] = "block"
    interleaved: bool = False  # gate and up rows alternate
    has_biases: bool = False
    # Where tensor parallelism cuts blocks, SGLang repeats their scales, one for each `grid` of the width.
    grid: int = BLOCK
    cuts: tuple[int, ...] = ()  # in this rank's width: its start, its first whole block's start if later, and its end

    def parts(self, weights: Any, layer: Any) -> list[Part]:
        """`weights` is the `MoeQuantInfo` of this call. The DeepGEMM runner's has no biases, so `layer` gives those."""
        gate_up, down = (weights.w13_weight, weights.w13_scale), (weights.w2_weight, weights.w2_scale)
        biases = (layer.w13_weight_bias, layer.w2_weight_bias) if self.has_biases else None
        if self.cuts:
            return [self._between(*ends, gate_up, down) for ends in itertools.pairwise(self.cuts)]
        if self.scale_for == "block":
            return [Part(gate_up, down, biases)]
        if self.interleaved and biases:
            biases = biases[0].unflatten(1, (-1, 2)).mT.flatten(1), biases[1]
        width, everything = down[0].shape[2], slice(None)
        if self.interleaved:
            halves = slice(0, None, 2), slice(1, None, 2)
        elif width % BLOCK and gate_up[0].shape[1] > width:  # as one tensor, they would run in tiles of half the height
            halves = slice(width), slice(width, None)
        else:
            return [Part(self._rows(gate_up, everything), self._rows(down, everything), biases)]
        gate, up = self._rows(gate_up, halves[0]), self._rows(gate_up, halves[1])
        return [Part((gate, up), self._rows(down, everything), biases)]

    def _rows(self, weight: Quantized, rows: slice) -> Quantized:
        values, scales = weight[0][:, rows], weight[1]
        if self.scale_for == "row":
            return values, scales[:, rows]
        experts, n, k = values.shape  # the DeepGEMM runner gets a matrix's scale repeated, and Triton's gets it once
        return values, scales.view(experts, -1, 1)[:, :1].expand(-1, -(-n // BLOCK), -(-k // BLOCK))

    def _between(self, start: int, stop: int, gate_up: Quantized, down: Quantized) -> Part:
        width, halves = down[0].shape[2], gate_up[0].shape[1] // down[0].shape[2]

        def blocks(offset: int) -> slice:
            return slice((offset + start) // self.grid, (offset + stop) // self.grid, BLOCK // self.grid)

        def half(offset: int) -> Quantized:
            return gate_up[0][:, offset + start : offset + stop], gate_up[1][:, blocks(offset)]

        first = (half(0), half(width)) if halves == 2 else half(0)
        return Part(first, (down[0][..., start:stop], down[1][..., blocks(0)]))


def _scale_for(weights: Any) -> Literal["block", "row", "matrix"]:
    if weights.block_shape:
        return "block"
    return "row" if weights.w13_scale.dim() == 3 else "matrix"


def _grid(weights: Any) -> int:
    """SGLang gives down a block shape of its own only where tensor parallelism cuts the checkpoint's blocks."""
    return weights.block_shape[0] if getattr(weights, "w2_block_shape", None) else BLOCK


def _scales_shape(values: Tensor, scale_for: str, block: tuple[int, int]) -> tuple[int, ...]:
    experts, n, k = values.shape
    in_blocks = experts, -(-n // block[0]), -(-k // block[1])
    return {"block": in_blocks, "row": (experts, n, 1), "matrix": (experts,)}[scale_for]


def unsupported_weights(weights: Any, config: Any) -> str | None:
    """For the `MoeQuantInfo` of the Triton or the DeepGEMM runner, and the layer's `MoeRunnerConfig`."""
    if weights.w13_weight.dtype != FP8:
        return f"the weights' dtype is {weights.w13_weight.dtype}; it must be {FP8}"
    scale_for, grid = _scale_for(weights), _grid(weights)
    if scale_for == "block":
        blocks = [*weights.block_shape, *(getattr(weights, "w2_block_shape", None) or weights.block_shape)]
        if blocks != [grid, BLOCK, BLOCK, grid] or BLOCK % grid:
            return f"the weights' block shape is {weights.block_shape}; it must be {[BLOCK, BLOCK]}"
        if features.is_interleaved(config):
            return "gate and up rows alternate inside blocks of scales; they need a scale for each row or each matrix"
    pairs = (weights.w13_weight, weights.w13_scale, (grid, BLOCK)), (weights.w2_weight, weights.w2_scale, (BLOCK, grid))
    for values, scales, block in pairs:
        if scales.dtype != torch.float32:
            return f"the scales' dtype is {scales.dtype}; it must be torch.float32"
        if scales.shape != (shape := _scales_shape(values, scale_for, block)):
            return f"the scales of a weight {list(values.shape)} are {list(scales.shape)}; they must be {list(shape)}"
    if _has_biases(weights) and (grid != BLOCK or config.apply_router_weight_on_input):
        return "the experts have biases, and " + ("a rank cuts blocks" if grid != BLOCK else "weights on their input")
    return features.unknown_option(weights, _FIELDS)


def _has_biases(weights: Any) -> bool:
    return getattr(weights, "b13", None) is not None


def storage_of(weights: Any, config: Any) -> Storage:
    """For weights that are supported."""
    cuts: tuple[int, ...] = ()
    if (grid := _grid(weights)) != BLOCK:
        width = weights.w2_weight.shape[2]
        first_block = -config.layer.moe_tp_rank * width % BLOCK
        cuts = (0, first_block, width) if 0 < first_block < width else (0, width)
    return Storage(_scale_for(weights), features.is_interleaved(config), _has_biases(weights), grid, cuts)
