"""The numbers that the GEMMs multiply in place of a 4-bit weight: E4M3 values, and a scale for each block of them.

A block's scale is a power of two, so a value is exact wherever E4M3 holds it.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from moe_kernels.formats import BLOCK, FP8
from moe_kernels.four_bit import LARGEST_ZERO, FourBitWeight, Int4, Mxfp4, e2m1_values


def _block_powers(fields: Tensor, depth: int, below: int) -> Tensor:
    """For each group, the power of two `below` steps under the largest FP32 exponent field in its 128x128 block."""
    rows, groups = fields.shape
    across = BLOCK * groups // depth
    tiled = pad(fields, (0, -groups % across, 0, -rows % BLOCK)).unflatten(1, (-1, across)).unflatten(0, (-1, BLOCK))
    top = tiled.amax((1, 3), keepdim=True).expand_as(tiled).flatten(2).flatten(0, 1)[:rows, :groups]
    return (torch.where(top == 255, top, top.clamp(min=below + 1) - below) << 23).view(torch.float32)


def _rounded(values: Tensor, scales: Tensor, powers: Tensor) -> Tensor:
    """The products are taken in FP16, as by the kernels' tables."""
    products = values.half().unflatten(1, (scales.shape[1], -1)) * (scales / powers).half()[..., None]
    return (products.to(FP8).float() * powers[..., None]).flatten(1)


def multiplied(weight: FourBitWeight) -> Tensor:
    """For one expert's [N, K], in FP32. An `Int4` in groups of 128 keeps its own scales, and so is exact."""
    depth = weight.shape[1]
    if isinstance(weight, Int4):
        values, scales = weight.integers(), weight.scales
        if weight.zeros is not None:
            values.unflatten(1, (scales.shape[1], -1)).masked_fill_(weight.zeros[..., None] > LARGEST_ZERO, torch.nan)
        if depth == BLOCK * scales.shape[1]:
            return values * scales.repeat_interleave(BLOCK, 1)
        return _rounded(values, scales, _block_powers(scales.view(torch.int32) >> 23 & 255, depth, 3))
    if isinstance(weight, Mxfp4):
        scales = weight.exponents.view(torch.float8_e8m0fnu).float()
        return _rounded(e2m1_values(weight.packed), scales, _block_powers(weight.exponents.int(), depth, 6))
    powers = _block_powers((weight.scales.view(torch.uint8).int() >> 3 & 15) + 120, depth, 5)
    return _rounded(e2m1_values(weight.packed), weight.scales.float(), powers) * weight.row_scales
