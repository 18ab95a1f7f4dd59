"""Rounds a float weight to each format."""

import torch

from moe_kernels import quantize_weights
from moe_kernels.formats import group_of
from moe_kernels.four_bit import Int4, Mxfp4, Nvfp4

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
FP8 = torch.float8_e4m3fn


def _packed(codes):
    codes = codes.flatten(-2).to(torch.uint8)
    return codes[..., ::2] | codes[..., 1::2] << 4


def _e2m1(values):
    middles = ((E2M1[1:] + E2M1[:-1]) / 2).to(values.device)
    return _packed(torch.bucketize(values.abs(), middles) + 8 * (values < 0))


def in_format(weight, format):
    """`format` is "float" or one of WEIGHT_FORMATS."""
    if format in ("float", "fp8"):
        return weight if format == "float" else quantize_weights(weight)
    of_rows = weight.abs().amax(-1, keepdim=True).clamp(min=1e-20) / 448
    if format == "fp8_rows":
        return (weight / of_rows).to(FP8), of_rows
    groups = weight.unflatten(-1, (-1, group_of(format)))
    amax = groups.abs().amax(-1).clamp(min=1e-20)
    if format == "mxfp4":
        exponents = (amax / 6).log2().ceil()
        return Mxfp4(_e2m1(groups / exponents.exp2()[..., None]), (exponents + 127).to(torch.uint8))
    if format == "nvfp4":
        scales = (amax / of_rows).to(FP8)
        return Nvfp4(_e2m1(groups / (scales.float() * of_rows / 6).clamp(min=1e-30)[..., None]), scales, of_rows / 6)
    if not format.endswith("_zeros"):
        return Int4(_packed((groups / amax[..., None] * 7.5).round().clamp(-8, 7) + 8), amax / 7.5)
    low, high = groups.amin(-1).clamp(max=0), groups.amax(-1).clamp(min=1e-20)
    scales = (high - low) / 15
    zeros = (-low / scales).round()
    return Int4(_packed(((groups / scales[..., None]).round() + zeros[..., None]).clamp(0, 15)), scales, zeros.byte())
