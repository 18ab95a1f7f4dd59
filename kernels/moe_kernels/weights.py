"""The formats of a weight [.., N, K]. A weight's format is its type, and each type is a tuple of its tensors.

All have `shape`, `format` and `dequantize`, and `operand` is the form in which a caller passes one.
"""

from typing import TYPE_CHECKING, NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from moe_kernels.formats import BLOCK, FP8, Operand, Quantized, empty_quantized, empty_rows

if TYPE_CHECKING:
    from moe_kernels.backend import Kernels

MXFP4_GROUP, NVFP4_GROUP, INT4_GROUPS = 32, 16, (32, 64, 128)  # values along K that share a scale
WEIGHT_FORMATS = (
    *("fp8", "fp8_rows", "mxfp4", "nvfp4"),
    *(f"int4_g{group}{zeros}" for zeros in ("", "_zeros") for group in INT4_GROUPS),
)
_E2M1 = 0, 0.5, 1, 1.5, 2, 3, 4, 6


def _nibbles(packed: Tensor) -> Tensor:
    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2)


def _e2m1(packed: Tensor) -> Tensor:
    magnitudes = torch.tensor(_E2M1, device=packed.device)
    return torch.cat([magnitudes, -magnitudes])[_nibbles(packed).int()]


def _by_groups(values: Tensor, scales: Tensor) -> Tensor:
    return values.unflatten(-1, (scales.shape[-1], -1))


def _unpacked_shape(packed: Tensor) -> tuple[int, ...]:
    return *packed.shape[:-1], 2 * packed.shape[-1]


class FloatWeight(NamedTuple):
    """In one of `FLOATS`. It is quantised to an `Fp8Weight` for each GEMM, and it alone can have a gradient."""

    values: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def device(self) -> torch.device:
        return self.values.device

    @property
    def format(self) -> str:
        return "fp8"

    @property
    def operand(self) -> Tensor:
        return self.values

    def dequantize(self) -> Tensor:
        return self.values.float()

    def as_fp8(self, kernels: "Kernels", out: Quantized | None = None) -> "Fp8Weight":
        """In `out`, or else in torch's memory."""
        out = out or empty_quantized(self.values.shape, self.values.device, BLOCK)
        kernels.quantize_blocks(self.values.detach(), out)
        return Fp8Weight(*out)


class Fp8Weight(NamedTuple):
    """E4M3, with an FP32 scale for each 128x128 block."""

    values: Tensor
    scales: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def device(self) -> torch.device:
        return self.values.device

    @property
    def format(self) -> str:
        return "fp8"

    @property
    def operand(self) -> Self:
        return self

    def dequantize(self) -> Tensor:
        rows, columns = self.shape[-2:]
        scales = self.scales.repeat_interleave(BLOCK, -2)[..., :rows, :].repeat_interleave(BLOCK, -1)
        return self.values.float() * scales[..., :columns]


class Fp8RowWeight(NamedTuple):
    """E4M3, with an FP32 scale for each row: [.., N, 1]."""

    values: Tensor
    scales: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def device(self) -> torch.device:
        return self.values.device

    @property
    def format(self) -> str:
        return "fp8_rows"

    @property
    def operand(self) -> Self:
        return self

    def dequantize(self) -> Tensor:
        return self.values.float() * self.scales


class Mxfp4(NamedTuple):
    """A weight [.., N, K] in MXFP4: E2M1 values, with a power of two for each 32 along K.

    Args:
        packed: uint8 [.., N, K/2]. A byte's low half is its first value.
        exponents: uint8 [.., N, K/32], in E8M0: a group's scale is 2 ** (exponent - 127).
    """

    packed: Tensor
    exponents: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return _unpacked_shape(self.packed)

    @property
    def device(self) -> torch.device:
        return self.packed.device

    @property
    def format(self) -> str:
        return "mxfp4"

    @property
    def operand(self) -> Self:
        return self

    def dequantize(self) -> Tensor:
        """The weight in FP32."""
        scales = self.exponents.view(torch.float8_e8m0fnu).float()
        return (_by_groups(_e2m1(self.packed), scales) * scales[..., None]).flatten(-2)


class Int4(NamedTuple):
    """A weight [.., N, K] in 4-bit integers: `(value - zero) * scale`, in groups of 32, 64 or 128 along K.

    Args:
        packed: uint8 [.., N, K/2], of values from 0 to 15. A byte's low half is its first value.
        scales: FP32 [.., N, K/group].
        zeros: uint8, shaped as the scales. Without them every zero is 8.
    """

    packed: Tensor
    scales: Tensor
    zeros: Tensor | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return _unpacked_shape(self.packed)

    @property
    def device(self) -> torch.device:
        return self.packed.device

    @property
    def format(self) -> str:
        return f"int4_g{self.shape[-1] // self.scales.shape[-1]}{'' if self.zeros is None else '_zeros'}"

    @property
    def operand(self) -> Self:
        return self

    def dequantize(self) -> Tensor:
        """The weight in FP32."""
        values = _by_groups(_nibbles(self.packed).float(), self.scales)
        return ((values - (8 if self.zeros is None else self.zeros[..., None])) * self.scales[..., None]).flatten(-2)


class Nvfp4(NamedTuple):
    """E2M1 values packed as `Mxfp4`'s, times an E4M3 scale for each 16 along K and an FP32 one for each row."""

    packed: Tensor
    scales: Tensor
    row_scales: Tensor  # [.., N, 1]. A checkpoint has one for each tensor, so gate's differs from up's.

    @property
    def shape(self) -> tuple[int, ...]:
        return _unpacked_shape(self.packed)

    @property
    def device(self) -> torch.device:
        return self.packed.device

    @property
    def format(self) -> str:
        return "nvfp4"

    @property
    def operand(self) -> Self:
        return self

    def dequantize(self) -> Tensor:
        scales = self.scales.float() * self.row_scales
        return (_by_groups(_e2m1(self.packed), scales) * scales[..., None]).flatten(-2)


FourBitWeight = Mxfp4 | Int4 | Nvfp4
StoredWeight = Fp8Weight | Fp8RowWeight | FourBitWeight  # what a GEMM reads
Weight = FloatWeight | StoredWeight
WeightOperand = Operand | FourBitWeight  # as a caller passes one
W = TypeVar("W", bound=Weight)


def weight_of(first: Tensor, second: Tensor | None = None, third: Tensor | None = None) -> Weight:
    """The weight that a checked one's tensors belong to, by their types and shapes."""
    if second is None:
        return FloatWeight(first)
    if first.dtype == FP8:
        return Fp8RowWeight(first, second) if has_row_scales(first, second) else Fp8Weight(first, second)
    if second.dtype == torch.uint8:
        return Mxfp4(first, second)
    return Nvfp4(first, second, third) if second.dtype == FP8 and third is not None else Int4(first, second, third)


def has_row_scales(values: Tensor, scales: Tensor) -> bool:
    """With one row of at most one block, both formats of FP8 are the same. That counts as blocks."""
    return scales.shape == (*values.shape[:-1], 1) and (values.shape[-2] > 1 or values.shape[-1] > BLOCK)


def part_of(weight: W, index: int | tuple[slice, ...]) -> W:
    """Views of some experts or, unless the format has blocks, of some rows."""
    return type(weight)(*[None if tensor is None else tensor[index] for tensor in weight])  # type: ignore[arg-type]


def empty_weight(format: str, shape: tuple[int, ...], device: torch.device) -> StoredWeight:
    """A new weight with aligned rows. `format` is one of `WEIGHT_FORMATS`, and its groups divide K."""
    *lead, depth = shape

    def new(columns: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty((*lead, columns), dtype=dtype, device=device)

    if format == "fp8":
        return Fp8Weight(*empty_quantized(shape, device, BLOCK))
    if format == "fp8_rows":
        return Fp8RowWeight(empty_rows(shape, FP8, device), new(1))
    packed, groups = empty_rows((*lead, depth // 2), torch.uint8, device), depth // group_of(format)
    if format == "mxfp4":
        return Mxfp4(packed, new(groups, torch.uint8))
    if format == "nvfp4":
        return Nvfp4(packed, new(groups, FP8), new(1))
    return Int4(packed, new(groups), new(groups, torch.uint8) if format.endswith("_zeros") else None)


def group_of(format: str) -> int:
    """What K has to be a multiple of."""
    if format.startswith("int4"):
        return int(format.split("_")[1][1:])
    return {"mxfp4": MXFP4_GROUP, "nvfp4": NVFP4_GROUP}.get(format, 1)
