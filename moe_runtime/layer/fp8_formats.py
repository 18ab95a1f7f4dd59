"""Converts between the two formats of FP8.

A program need not know whether its checkpoint has a scale for each block or for each row, so whatever a layer in one
format takes or gives, a layer in the other has to as well.
"""

import warnings

import torch

from moe_kernels import quantize_weights
from moe_kernels.formats import BLOCK, FP8, FloatWeight, Fp8RowWeight, Fp8Weight, Weight, blocks

FP8_FORMATS = "fp8", "fp8_rows"


def converts(given: str, wanted: str) -> bool:
    """Whether these are the two formats."""
    return given != wanted and given in FP8_FORMATS and wanted in FP8_FORMATS


def _in_blocks(weight: Weight) -> Fp8Weight:
    """A matrix keeps its bits if the rows of each block share their scale, as with one scale for a whole tensor."""
    if isinstance(weight, Fp8RowWeight):
        (rows, columns), scales = weight.shape, weight.scales[::BLOCK]
        if torch.equal(scales.repeat_interleave(BLOCK, 0)[:rows], weight.scales):
            return Fp8Weight(weight.values, scales.repeat(1, blocks(columns)))
    return Fp8Weight(*quantize_weights(weight.values if isinstance(weight, FloatWeight) else weight.dequantize()))


def in_format(weight: Weight, format: str) -> Weight:
    """The weight itself if it is quantised in that format. Only a single matrix changes from one to the other."""
    if weight.format == format and not isinstance(weight, FloatWeight):
        return weight
    if format == "fp8":
        return _in_blocks(weight)
    floats = weight.dequantize()
    scales = floats.abs().amax(-1, keepdim=True).clamp(min=1e-30) / torch.finfo(FP8).max
    return Fp8RowWeight((floats / scales).to(FP8), scales)


def warn_of_rounding(given: str, wanted: str) -> None:
    warnings.warn(
        f"weights in {given!r} are quantised again, to {wanted!r}; to avoid that, give load_model the weight_format "
        "of the weights that the layer will get later",
        stacklevel=1,
    )
