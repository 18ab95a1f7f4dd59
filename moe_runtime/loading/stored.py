"""A stored matrix in floats, or in FP8 with its scales."""

from typing import NamedTuple

import torch
from torch import Tensor

from moe_kernels.formats import BLOCK, FLOATS, FP8
from moe_runtime.loading.finite import check_finite
from moe_runtime.loading.packed import EXPONENT_DTYPES
from moe_runtime.loading.quantization import MX_BLOCK, Quantization
from moe_runtime.loading.shards import Shards

SCALE_SUFFIXES = "_scale_inv", "_scale", "_weight_scale"  # all multiply
_SCALE_NAMES = "scale", "qscale_weight"  # in place of "weight": DeepSeek-V4's, and Mistral Large 4's


def fits_blocks(shape: tuple[int, ...], block: tuple[int, int]) -> bool:
    """Whether scales that each cover a `block` can be repeated into one for each 128x128 block."""
    return all(step % BLOCK == 0 or step >= size for size, step in zip(shape, block, strict=True))


class Stored(NamedTuple):
    values: Tensor
    scales: Tensor | None = None  # FP32, 2-D
    block: tuple[int, int] = (BLOCK, BLOCK)  # that one scale covers

    def dequantize(self) -> Tensor:
        return self.values if self.scales is None else self.values.float() * self._repeated(self.scales, 1, 1)

    def transposed(self) -> "Stored":
        return Stored(self.values.T, None if self.scales is None else self.scales.T, (self.block[1], self.block[0]))

    def block_scales(self) -> Tensor | None:
        """One for each 128x128 block, if that changes no number."""
        if self.scales is None or not fits_blocks(self.values.shape, self.block):
            return None
        return self._repeated(self.scales, BLOCK, BLOCK)

    def row_scales(self) -> Tensor | None:
        """[N, 1], if that changes no number."""
        if self.scales is None or self.block[1] < (columns := self.values.shape[1]):
            return None
        return self._repeated(self.scales, 1, columns)

    def _repeated(self, scales: Tensor, *steps: int) -> Tensor:
        sizes = zip(self.values.shape, steps, self.block, strict=True)
        rows, columns = (torch.arange(0, size, new, device=scales.device) // old for size, new, old in sizes)
        return scales[rows][:, columns]


def scale_name_of(shards: Shards, name: str) -> str | None:
    names = [name + suffix for suffix in SCALE_SUFFIXES]
    if name.endswith(".weight"):
        names += [name.removesuffix("weight") + last for last in _SCALE_NAMES]
    return next((each for each in names if each in shards), None)


def _scales_of(shards: Shards, name: str, quantization: Quantization) -> tuple[str, bool, tuple[int, int]]:
    """Their name, whether they are stacked like the values, and the block that one covers."""
    if (scale_name := scale_name_of(shards, name)) is None:
        raise ValueError(f"{name} is FP8, but the checkpoint lacks the tensor {name}{SCALE_SUFFIXES[0]}")
    shape, (*stack, rows, columns) = shards.shape(scale_name), shards.shape(name)
    is_stack, block = bool(stack) and list(shape[:1]) == stack, quantization.block
    own = shape[1:] if is_stack else shape
    if shards.dtype(scale_name) in EXPONENT_DTYPES and own == (rows, -(-columns // MX_BLOCK[1])):
        return scale_name, is_stack, MX_BLOCK
    whole, by_row, by_column = (rows, columns), (1, columns), (rows, 1)
    forms: dict[tuple[int, ...], tuple[int, int]] = {(rows,): by_row, (rows, 1): by_row}
    if stack:
        # In a stack with a row for each input, the outputs are the columns. These tools write no other stacks.
        outputs = dict.fromkeys([(columns,), (1, columns), (columns, 1)], by_column)
        forms = forms | outputs if quantization.method in ("fbgemm_fp8", "modelopt") else outputs | forms
    grid = -(-rows // block[0]), -(-columns // block[1])
    forms |= {(): whole, (1,): whole, (1, 1): whole, grid: block}
    if own not in forms:
        raise ValueError(
            f"{scale_name} has shape {list(shape)}; a matrix must have {list(grid)}, {[rows, 1]} or one scale"
        )
    return scale_name, is_stack, forms[own]


def block_of(shards: Shards, name: str, quantization: Quantization) -> tuple[int, int] | None:
    """What one scale of a matrix covers, by the headers. None unless it is FP8."""
    return _scales_of(shards, name, quantization)[2] if shards.dtype(name) == "F8_E4M3" else None


def read_matrix(
    shards: Shards, name: str, quantization: Quantization, index: int | None = None, device: torch.device | None = None
) -> Stored:
    """With `index`, that entry of a stack of matrices. It is checked on `device`, by default the CPU."""
    values = shards.read(name, index)
    if values.dtype not in (*FLOATS, FP8):
        raise ValueError(
            f"{name} has dtype {values.dtype}; it must be BF16, FP16, FP32, E4M3 ({FP8}), "
            "or bytes with the scales of MXFP4 or NVFP4"
        )
    values = check_finite(name if index is None else f"{name}[{index}]", values.to(device))
    if values.dtype != FP8:
        return Stored(values)
    if values.dim() != 2:
        raise ValueError(f"{name} is FP8 of shape {list(shards.shape(name))}; only matrices may be")
    scale_name, is_stack, block = _scales_of(shards, name, quantization)
    scales = shards.read(scale_name, index if is_stack else None)
    if scales.dtype == torch.uint8 and block == MX_BLOCK:  # MXFP8's powers of two, saved as bytes
        scales = scales.view(torch.float8_e8m0fnu)
    if not scales.is_floating_point():
        raise ValueError(f"{scale_name} has dtype {scales.dtype}; it must be a float type")
    scales = check_finite(scale_name, scales.float()).to(device)
    return Stored(values, scales.reshape(-(-len(values) // block[0]), -1), block)
