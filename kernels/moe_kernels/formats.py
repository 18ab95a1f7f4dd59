"""How quantised tensors lie in memory.

A weight [.., N, K] has its format as its type, and each type is a tuple of its tensors. All have `shape`, `device`,
`format` and `dequantize`, and `operand` is the form in which a caller passes one.
"""

import math
from typing import TYPE_CHECKING, NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from moe_kernels.activations import SWIGLU, Activation
from moe_kernels.four_bit import INT4_GROUPS, MXFP4_GROUP, NVFP4_GROUP, FourBitWeight, Int4, Mxfp4, Nvfp4
from moe_kernels.launch_cache import mark_not_replayable

if TYPE_CHECKING:
    from moe_kernels.backend import Kernels

FP8 = torch.float8_e4m3fn
FLOATS = (torch.bfloat16, torch.float16, torch.float32)
INTEGERS = (torch.int32, torch.int64)
BLOCK = 128
ROW_ALIGNMENT = 16  # bytes; TMA and vector accesses need it
INDEXER_HEADS, INDEXER_DEPTHS = (32, 64), (32, 64, 128)
PAGE_KEYS = 64
PROGRESS_WORDS = 513  # int32 counters that the launch of both GEMMs needs; mirrors progress.cuh
FEED_WORDS = 160  # int32 counters by which a GEMM follows the quantising of its weights; mirrors feed.cuh
SORTED_CHUNK = 2048  # ids for which `sort_many_by_expert` takes a counter for each group; mirrors sorting.cu
WEIGHT_FORMATS = (
    *("fp8", "fp8_rows", "mxfp4", "nvfp4"),
    *(f"int4_g{group}{zeros}" for zeros in ("", "_zeros") for group in INT4_GROUPS),
)

Quantized = tuple[Tensor, Tensor]  # E4M3 values, and FP32 scales that multiply them
Operand = Tensor | Quantized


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


StoredWeight = Fp8Weight | Fp8RowWeight | FourBitWeight  # what a GEMM reads
Weight = FloatWeight | StoredWeight
WeightOperand = Operand | FourBitWeight  # as a caller passes one
W = TypeVar("W", bound=Weight)


class ExpertKind(NamedTuple):
    """All that picks the variants of the kernels. Beyond that, sizes are run-time values."""

    activation: Activation = SWIGLU
    bias: bool = False
    weight_format: str = "fp8"
    up_offset: int = 0
    aligned: bool = True  # as `is_aligned`. Only such experts gather, or run both GEMMs in one launch.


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


def blocks(size: int) -> int:
    return -(-size // BLOCK)


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step


def is_aligned(hidden: int, intermediate: int) -> bool:
    """Whether the rows of both GEMMs can be copied in runs of 16 bytes."""
    return intermediate > 0 and not hidden % ROW_ALIGNMENT and not intermediate % ROW_ALIGNMENT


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


def group_of(format: str) -> int:
    """What K has to be a multiple of."""
    if format.startswith("int4"):
        return int(format.split("_")[1][1:])
    return {"mxfp4": MXFP4_GROUP, "nvfp4": NVFP4_GROUP}.get(format, 1)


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


def empty_rows(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A new tensor with aligned rows."""
    mark_not_replayable()
    pitch = round_up(shape[-1], ROW_ALIGNMENT // dtype.itemsize)
    padded = torch.empty((*shape[:-1], pitch), dtype=dtype, device=device)
    return padded if pitch == shape[-1] else padded[..., : shape[-1]]


def empty_quantized(shape: tuple[int, ...], device: torch.device, block_rows: int = 1) -> Quantized:
    *lead, rows, columns = shape
    scales = torch.empty((*lead, -(-rows // block_rows), blocks(columns)), dtype=torch.float32, device=device)
    return empty_rows(shape, FP8, device), scales


def empty_weight(format: str, shape: tuple[int, ...], device: torch.device) -> StoredWeight:
    """A new weight with aligned rows. `format` is one of `WEIGHT_FORMATS`, and its groups divide K."""
    *lead, depth = shape

    def new(columns: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return empty_rows((*lead, columns), dtype, device)

    def row_scales() -> Tensor:
        return torch.empty((*lead, 1), dtype=torch.float32, device=device)

    if format == "fp8":
        return Fp8Weight(*empty_quantized(shape, device, BLOCK))
    if format == "fp8_rows":
        return Fp8RowWeight(empty_rows(shape, FP8, device), row_scales())
    packed, groups = new(depth // 2, torch.uint8), depth // group_of(format)
    if format == "mxfp4":
        return Mxfp4(packed, new(groups, torch.uint8))
    if format == "nvfp4":
        return Nvfp4(packed, new(groups, FP8), row_scales())
    return Int4(packed, new(groups), new(groups, torch.uint8) if format.endswith("_zeros") else None)


def has_aligned_rows(tensor: Tensor) -> bool:
    *outer, inner = tensor.stride()
    step = ROW_ALIGNMENT // tensor.itemsize
    aligned = inner == 1 and tensor.data_ptr() % ROW_ALIGNMENT == 0 and outer[-1] >= tensor.shape[-1]
    return aligned and min(outer) > 0 and math.gcd(*outer) % step == 0


def has_aligned_ends(tensor: Tensor) -> bool:
    """Whether TMA can write it: that stores whole runs of 16 bytes, also past a row's end."""
    return has_aligned_rows(tensor) and tensor.shape[-1] * tensor.itemsize % ROW_ALIGNMENT == 0


def contiguous(tensor: Tensor) -> Tensor:
    """The tensor itself, or else a copy."""
    if not tensor.is_contiguous():
        mark_not_replayable()
    return tensor.contiguous()


def with_aligned_rows(tensor: Tensor) -> Tensor:
    """The tensor itself, or else a copy."""
    return tensor if has_aligned_rows(tensor) else empty_rows(tensor.shape, tensor.dtype, tensor.device).copy_(tensor)
