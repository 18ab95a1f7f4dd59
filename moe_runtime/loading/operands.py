"""Chooses the format in which a layer keeps its stored experts, and joins an expert's matrices in that format."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_kernels.formats import BLOCK, FloatWeight, Fp8RowWeight, Weight, WeightOperand, group_of
from moe_kernels.four_bit import INT4_GROUPS, FourBitWeight, Int4
from moe_runtime.layer.fp8_formats import in_format
from moe_runtime.loading.int4 import regrouped
from moe_runtime.loading.packed import Packed
from moe_runtime.loading.stored import Stored, fits_blocks
from moe_runtime.models.model_experts import gate_first

Matrix = Stored | FourBitWeight


class Scaled(NamedTuple):
    """What the headers say of a matrix in FP8 or in floats, with a row for each output."""

    name: str
    dtype: str  # as safetensors spells it
    shape: tuple[int, int]
    block: tuple[int, int] | None  # that one scale covers; floats have none


def _kind(matrix: Packed | Scaled) -> str:
    return matrix.kind.upper() if isinstance(matrix, Packed) else matrix.dtype


def _four_bit_format(first: Packed, matrices: Sequence[Packed | Scaled]) -> str:
    if other := next((matrix for matrix in matrices if _kind(matrix) != _kind(first)), None):
        raise ValueError(
            f"{first.name} holds {_kind(first)} and {other.name} {_kind(other)}; a layer's experts must have one "
            "format, unless weight_format is 'fp8'"
        )
    if first.kind != "int4":
        return first.kind
    packed = [matrix for matrix in matrices if isinstance(matrix, Packed)]
    if (finest := min(packed, key=lambda matrix: matrix.group)).group not in INT4_GROUPS:
        raise ValueError(
            f"{finest.name} has groups that split only into {finest.group} values; INT4 experts' group_size and "
            f"rows' length must be multiples of {min(INT4_GROUPS)}, unless weight_format is 'fp8'"
        )
    return f"int4_g{finest.group}{'_zeros' if any(matrix.has_zeros for matrix in packed) else ''}"


def _has_row_scales(matrix: Scaled) -> bool:
    return matrix.block is not None and matrix.block[1] >= matrix.shape[1]


def format_of(gate_up: Sequence[Packed | Scaled], down: Packed | Scaled, interleaved: bool) -> str:
    """The one that changes no stored number, if there is one. A layer's other experts have to fit it."""
    matrices = [*gate_up, down]
    if packed := next((matrix for matrix in matrices if isinstance(matrix, Packed)), None):
        return _four_bit_format(packed, matrices)
    scaled = [matrix for matrix in matrices if isinstance(matrix, Scaled)]
    joins = not interleaved and all(matrix.shape[0] % BLOCK == 0 for matrix in scaled[:-2])
    in_blocks = joins and all(matrix.block and fits_blocks(matrix.shape, matrix.block) for matrix in scaled)
    return "fp8_rows" if not in_blocks and all(map(_has_row_scales, scaled)) else "fp8"


def check_fits(format: str, matrix: Packed | Scaled) -> None:
    """Raises unless the matrix has the layer's 4-bit format, or neither has one."""
    if not isinstance(matrix, Packed):
        fits = format.startswith("fp8")
    elif matrix.kind == "int4" and format.startswith("int4"):
        fits = matrix.group >= group_of(format) and (format.endswith("_zeros") or not matrix.has_zeros)
    else:
        fits = matrix.kind == format
    if not fits:
        raise ValueError(
            f"{matrix.name} holds {_kind(matrix)} that a layer in {format} cannot keep; a layer's experts must have "
            "one format, unless weight_format is 'fp8'"
        )


def _joined(parts: Sequence[Tensor], interleaved: bool) -> Tensor:
    rows = torch.cat(list(parts)) if len(parts) > 1 else parts[0]
    return gate_first(rows, -2) if interleaved else rows


def _as_int4(weight: Int4, format: str) -> Int4:
    zeros = weight.zeros
    if zeros is None and format.endswith("_zeros"):
        zeros = torch.full_like(weight.scales, 8, dtype=torch.uint8)
    return regrouped(weight.packed, weight.scales, zeros, group_of(weight.format), group_of(format))


def _by_rows(matrix: Matrix, warn: bool) -> Weight:
    if isinstance(matrix, Stored) and (scales := matrix.row_scales()) is not None:
        return Fp8RowWeight(matrix.values, scales)
    return in_format(FloatWeight(_as_floats([matrix], False, warn)), "fp8_rows")


def _as_floats(parts: Sequence[Matrix], interleaved: bool, warn: bool) -> Tensor:
    if warn and any(not isinstance(part, Stored) or part.scales is not None for part in parts):
        warnings.warn("the experts' scales do not fit the layer's format, so they are quantised again", stacklevel=1)
    return _joined([part.dequantize() for part in parts], interleaved)


def as_operand(parts: Sequence[Matrix], interleaved: bool, format: str, warn: bool) -> WeightOperand:
    """The matrices, one below the other, with gate rows first. They keep their bits where the format allows it."""
    if format == "fp8":
        scales = [s for part in parts if isinstance(part, Stored) and (s := part.block_scales()) is not None]
        if len(scales) < len(parts) or interleaved or any(len(part[0]) % BLOCK for part in parts[:-1]):
            return _as_floats(parts, interleaved, warn)
        return _joined([part[0] for part in parts], False), _joined(scales, False)
    # In the other formats, each of a weight's tensors has a row for each of its rows.
    weights: list[Any] = [
        _by_rows(part, warn) if format == "fp8_rows" else _as_int4(part, format) if isinstance(part, Int4) else part
        for part in parts
    ]
    fields: list[Any] = [None if each[0] is None else _joined(each, interleaved) for each in zip(*weights, strict=True)]
    return (fields[0], fields[1]) if format == "fp8_rows" else type(weights[0])(*fields)
