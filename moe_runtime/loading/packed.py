"""A stored 4-bit weight, and the readers of the FP4 formats: MXFP4 and NVFP4, as each tool spells them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from moe_kernels.four_bit import MXFP4_GROUP, NVFP4_GROUP, FourBitWeight, Mxfp4, Nvfp4
from moe_runtime.loading.finite import check_finite
from moe_runtime.loading.shards import Shards

FLOAT_DTYPES, EXPONENT_DTYPES = ("BF16", "F16", "F32"), ("U8", "F8_E8M0")
Read = Callable[[str], Tensor]  # by name: one matrix's part of a stored tensor, on its device


class Packed(NamedTuple):
    """What the headers say of a matrix or a stack of them. `unpack` gives one matrix, with a row for each output."""

    name: str  # of the tensor with the values
    shape: tuple[int, ...]  # that the weight would have in floats
    kind: str  # "mxfp4", "nvfp4" or "int4"
    unpack: Callable[[Read], FourBitWeight]
    transposed: bool = False  # `shape` has a row for each input
    group: int = 0  # INT4's, as `unpack` gives it
    has_zeros: bool = False

    def read(self, shards: Shards, index: int | None, device: torch.device | None) -> FourBitWeight:
        """With `index`, that entry of the stack."""

        def read(name: str) -> Tensor:
            is_stack = index is not None and shards.shape(name)[:1] == self.shape[:1]
            return shards.read(name, index if is_stack else None).to(device)

        return self.unpack(read)


def check_header(shards: Shards, name: str, dtypes: tuple[str, ...], *shapes: tuple[int, ...]) -> None:
    """Without `shapes`, it has to be a matrix or a stack of them, and not empty."""
    if (dtype := shards.dtype(name)) not in dtypes:
        raise ValueError(f"{name} has dtype {dtype}; in this format it must be {' or '.join(dtypes)}")
    shape = shards.shape(name)
    if not (shape in shapes if shapes else len(shape) in (2, 3) and all(shape)):
        allowed = " or ".join(str(list(each)) for each in shapes) or "a matrix or a stack of them"
        raise ValueError(f"{name} has shape {list(shape)}; in this format it must be {allowed}")


def _exponents(read: Read, name: str) -> Tensor:
    exponents = read(name).view(torch.uint8)
    check_finite(name, exponents.max().view(torch.float8_e8m0fnu))
    return exponents


def mxfp4_blocks(shards: Shards, name: str, scales: str) -> Packed:
    """gpt-oss's: [E, N, K/32, 16] bytes, for a parameter with a row for each input."""
    check_header(shards, scales, EXPONENT_DTYPES)
    check_header(shards, name, ("U8",), (*shards.shape(scales), MXFP4_GROUP // 2))
    *stack, rows, groups = shards.shape(scales)

    def unpack(read: Read) -> Mxfp4:
        return Mxfp4(read(name).flatten(1), _exponents(read, scales))

    return Packed(name, (*stack, groups * MXFP4_GROUP, rows), "mxfp4", unpack, transposed=True)


def _tensor_scale(shards: Shards, scales: str, stack: list[int]) -> Callable[[Read], Tensor]:
    """NVFP4's factor for a whole matrix. ModelOpt stores it, and compressed-tensors its reciprocal."""
    reciprocal = scales.removesuffix("scale") + "global_scale"
    name = reciprocal if reciprocal in shards else f"{scales}_2"
    check_header(shards, name, FLOAT_DTYPES, *dict.fromkeys([(), (1,), (*stack,), (*stack, 1)]))

    def factor(read: Read) -> Tensor:
        stored = check_finite(name, read(name)).float().reshape(1, 1)
        return check_finite(f"1 / {name}", 1 / stored) if name == reciprocal else stored

    return factor


def fp4(shards: Shards, name: str, scales: str) -> Packed:
    """Two values to a byte, and scales whose type tells MXFP4 from NVFP4."""
    check_header(shards, name, ("U8", "I8"))
    is_mx, stored = shards.dtype(scales) in EXPONENT_DTYPES, shards.shape(name)
    # ModelOpt packs a stack that has a row for each input along the inputs too, and leaves it in that orientation.
    transposed = len(stored) == 3 and shards.shape(scales)[-1:] == stored[-1:]
    *stack, rows, columns = (stored[0], stored[2], stored[1]) if transposed else stored
    columns, group = 2 * columns, MXFP4_GROUP if is_mx else NVFP4_GROUP
    if columns % group:
        raise ValueError(f"{name} holds rows of {columns} values; in this format they must be a multiple of {group}")

    def shape(width: int) -> tuple[int, ...]:
        return (*stack, width, rows) if transposed else (*stack, rows, width)

    def by_output(tensor: Tensor) -> Tensor:
        return tensor.T.contiguous() if transposed else tensor

    check_header(shards, scales, (*EXPONENT_DTYPES, "F8_E4M3"), shape(columns // group))
    factor = None if is_mx else _tensor_scale(shards, scales, stack)

    def unpack(read: Read) -> Mxfp4 | Nvfp4:
        packed = by_output(read(name).view(torch.uint8))
        if factor is None:
            return Mxfp4(packed, by_output(_exponents(read, scales)))
        return Nvfp4(packed, by_output(check_finite(scales, read(scales))), factor(read).repeat(rows, 1))

    return Packed(name, shape(columns), "mxfp4" if is_mx else "nvfp4", unpack, transposed)
