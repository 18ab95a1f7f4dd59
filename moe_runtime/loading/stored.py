"""A stored matrix with its scales, if it has any."""

import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_kernels.formats import BLOCK, FLOATS, FP8, Operand
from moe_runtime.loading.finite import check_finite
from moe_runtime.loading.shards import Shards

SCALE_SUFFIXES = "_scale_inv", "_scale"  # both multiply
_METHODS = "fp8", "fbgemm_fp8", "compressed-tensors", "mxfp8"
_MX_BLOCK = 1, 32


def block_size_of(quantization: dict[str, Any] | None) -> tuple[int, int]:
    """The block that one scale covers, by a `quantization_config`. Raises unless the format is E4M3 with scales."""
    quantization = quantization or {"quant_method": "fp8"}
    method, form = quantization.get("quant_method"), quantization.get("format", "float-quantized")
    if method not in _METHODS or (method == "compressed-tensors" and form != "float-quantized"):
        name = f"{method} ({form})" if method in _METHODS else method
        raise ValueError(f"the checkpoint is quantised with {name}; its weights must be BF16, FP16, FP32 or FP8")
    groups = (quantization.get("config_groups") or {}).values()
    sizes = [
        quantization.get("weight_block_size"),
        # A group may quantise only activations, or be the list of targets of a scheme that it names.
        *((group.get("weights") or {}).get("block_structure") for group in groups if isinstance(group, dict)),
    ]
    match next(filter(None, sizes), _MX_BLOCK if method == "mxfp8" else (BLOCK, BLOCK)):
        case (int(rows), int(columns)) if min(rows, columns) > 0:
            return rows, columns
        case size:
            raise ValueError(f"config.json gives the scales' block as {size!r}; it must be two positive integers")


class Stored(NamedTuple):
    values: Tensor
    scales: Tensor | None = None  # FP32, 2-D
    block: tuple[int, int] = (BLOCK, BLOCK)  # that one scale covers

    def floats(self) -> Tensor:
        if self.scales is None:
            return self.values
        rows, columns = (torch.arange(size) // step for size, step in zip(self.values.shape, self.block, strict=True))
        return self.values.float() * self.scales[rows][:, columns]

    def transposed(self) -> "Stored":
        return Stored(self.values.T, None if self.scales is None else self.scales.T, (self.block[1], self.block[0]))

    def block_scales(self) -> Tensor | None:
        """One for each 128x128 block, if that changes no number."""
        sizes = zip(self.values.shape, self.block, strict=True)
        if self.scales is None or any(step % BLOCK and step < size for size, step in sizes):
            return None
        rows, columns = (
            torch.arange(0, size, BLOCK) // step for size, step in zip(self.values.shape, self.block, strict=True)
        )
        return self.scales[rows][:, columns]


def scale_name_of(shards: Shards, name: str) -> str | None:
    return next((name + suffix for suffix in SCALE_SUFFIXES if name + suffix in shards), None)


def read_matrix(
    shards: Shards, name: str, block: tuple[int, int], index: int | None = None, device: torch.device | None = None
) -> Stored:
    """With `index`, that entry of a stack of matrices. It is checked on `device`, by default the CPU."""
    values = shards.read(name, index)
    if values.dtype not in (*FLOATS, FP8):
        raise ValueError(f"{name} has dtype {values.dtype}; it must be BF16, FP16, FP32 or E4M3 ({FP8})")
    values = check_finite(name if index is None else f"{name}[{index}]", values.to(device))
    if values.dtype != FP8:
        return Stored(values)
    if values.dim() != 2:
        raise ValueError(f"{name} is FP8 of shape {list(shards.shape(name))}; only matrices may be")
    if (scale_name := scale_name_of(shards, name)) is None:
        raise ValueError(f"{name} is FP8, but the checkpoint lacks the tensor {name}{SCALE_SUFFIXES[0]}")
    shape, (rows, columns) = shards.shape(scale_name), values.shape
    is_stack = index is not None and shape[:1] == shards.shape(name)[:1]
    own = shape[1:] if is_stack else shape
    grid = -(-rows // block[0]), -(-columns // block[1])
    whole, by_row = (rows, columns), (1, columns)
    forms = {(): whole, (1,): whole, (1, 1): whole, (rows,): by_row, (rows, 1): by_row, grid: block}
    if own not in forms:
        raise ValueError(
            f"{scale_name} has shape {list(shape)}; a matrix must have {list(grid)}, {[rows, 1]} or one scale"
        )
    scales = shards.read(scale_name, index if is_stack else None)
    if scales.dtype == torch.uint8 and forms[own] == _MX_BLOCK:  # MXFP8's powers of two, saved as bytes
        scales = scales.view(torch.float8_e8m0fnu)
    if not scales.is_floating_point():
        raise ValueError(f"{scale_name} has dtype {scales.dtype}; it must be a float type")
    scales = check_finite(scale_name, scales.float()).to(device)
    return Stored(values, scales.reshape(-(-rows // forms[own][0]), -1), forms[own])


def as_operand(parts: list[Stored]) -> Operand:
    """The matrices, one below the other: as FP8 with the stored bits where the blocks allow it, and else as floats."""
    scales = [scales for part in parts if (scales := part.block_scales()) is not None]
    if len(scales) == len(parts) and all(len(part.values) % BLOCK == 0 for part in parts[:-1]):
        return torch.cat([part.values for part in parts]), torch.cat(scales)
    return as_floats(parts)


def as_floats(parts: list[Stored]) -> Tensor:
    if any(part.scales is not None for part in parts):
        warnings.warn("the experts' FP8 scales do not fit 128x128 blocks, so they are quantised again", stacklevel=1)
    return torch.cat([part.floats() for part in parts]) if len(parts) > 1 else parts[0].floats()
