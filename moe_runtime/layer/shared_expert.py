"""Cuts a shared expert into experts of the routed ones' size, so that it runs in their launches.

An expert's output is a sum over its intermediate columns, so the pieces' outputs add up to the whole one's.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from moe_kernels.checks import check_even_rows, check_operand, values_of
from moe_kernels.formats import BLOCK, FP8, Operand


def check_shared(
    gate_up: Any, down: Any, hidden: int, intermediate: int, width: int | None = None
) -> tuple[Operand, Operand]:
    """Both weights, if they can be cut. Scales are never changed, so their blocks have to fit the pieces."""
    gate_up = check_operand("shared gate_up", gate_up, (2 * width if width else "2W", hidden), block_rows=BLOCK)
    check_even_rows(values_of(gate_up))
    width = len(values_of(gate_up)) // 2
    down = check_operand("shared down", down, (hidden, width), block_rows=BLOCK)
    quantized = not (isinstance(gate_up, Tensor) and isinstance(down, Tensor))
    if quantized and width != intermediate and (width % BLOCK or intermediate % BLOCK):
        raise ValueError(
            f"the shared expert is {width} wide and the others {intermediate}; as (values, scales) "
            f"they must be equally wide, or both multiples of {BLOCK}"
        )
    return gate_up, down


def _cut(tensor: Tensor, size: int, gated: bool) -> Tensor:
    """[2W, H] to [pieces, 2 * size, H], or [H, W] to [pieces, H, size]. Zeros fill the last piece."""
    if tensor.dtype == FP8:
        return _cut(tensor.view(torch.uint8), size, gated).view(FP8)
    if not gated:
        return pad(tensor, (0, -tensor.shape[1] % size)).unflatten(1, (-1, size)).transpose(0, 1)
    return torch.cat([_cut(half.T, size, False).mT for half in tensor.chunk(2)], 1)


def pieces_of(gate_up: Operand, down: Operand, intermediate: int) -> tuple[Operand, Operand]:
    """The shared expert as gate_up [pieces, 2I, H] and down [pieces, H, I]."""

    def cut(operand: Operand, gated: bool) -> Operand:
        if isinstance(operand, Tensor):
            return _cut(operand.detach(), intermediate, gated)
        values, scales = operand
        if values_of(down).shape[1] == intermediate:
            return values[None], scales[None]
        return _cut(values, intermediate, gated), _cut(scales, intermediate // BLOCK, gated)

    return cut(gate_up, True), cut(down, False)
