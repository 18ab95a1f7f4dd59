"""An expert's two projections as the GEMMs take them, and what the kernels that run them are compiled for."""

from typing import NamedTuple

from torch import Tensor

from moe_kernels.activations import SWIGLU, Activation
from moe_kernels.formats import BLOCK, blocks
from moe_kernels.weights import Fp8Weight, StoredWeight, part_of


class ExpertKind(NamedTuple):
    """All that picks the variants of the kernels. Beyond that, sizes are run-time values."""

    activation: Activation = SWIGLU
    bias: bool = False
    weight_format: str = "fp8"
    up_offset: int = 0
    aligned: bool = True  # as `tiles.is_aligned`. Only such experts gather, or run both GEMMs in one launch.


class GateUp(NamedTuple):
    """The first projection, with its activation."""

    halves: tuple[StoredWeight, ...]  # gate and up, or up alone; each [E, I, H]
    up_offset: int = 0  # the first up row's place in its block of scales; only a fused tensor has one
    activation: Activation = SWIGLU
    bias: Tensor | None = None  # FP32 [E, halves * I]

    @property
    def kind(self) -> ExpertKind:
        return ExpertKind(self.activation, self.bias is not None, self.halves[0].format, self.up_offset)


class Down(NamedTuple):
    """The second projection."""

    weight: StoredWeight  # [E, H, I]
    bias: Tensor | None = None  # FP32 [E, H]. A row's weight multiplies it.


def up_offset_of(activation: Activation, weight_format: str, intermediate: int) -> int:
    """Where gate and up are one tensor."""
    return intermediate % BLOCK if activation.halves == 2 and weight_format == "fp8" else 0


def split_gate_up(fused: StoredWeight, activation: Activation = SWIGLU, bias: Tensor | None = None) -> GateUp:
    """Views of the halves of [E, 2I, H]. Without a gate the weight is whole."""
    if activation.halves == 1:
        return GateUp((fused,), 0, activation, bias)
    half = fused.shape[1] // 2
    halves: tuple[StoredWeight, ...]
    if isinstance(fused, Fp8Weight):
        values, scales = fused
        gate = Fp8Weight(values[:, :half], scales[:, : blocks(half)])
        halves = gate, Fp8Weight(values[:, half:], scales[:, half // BLOCK :])
    else:
        halves = part_of(fused, (slice(None), slice(half))), part_of(fused, (slice(None), slice(half, None)))
    return GateUp(halves, up_offset_of(activation, fused.format, half), activation, bias)
