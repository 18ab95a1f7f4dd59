"""FP8 quantisation: E4M3 values with one FP32 scale per block, `max(|block|) / 448`."""

from torch import Tensor

from moe_kernels.backend import kernels_for
from moe_kernels.checks import check_quantized, check_tensor
from moe_kernels.formats import BLOCK, FLOATS, Quantized, empty_quantized
from moe_kernels.reference.quantization import decode

_ROWS = ("rows", "K"), ("E", "rows", "K")
_WEIGHTS = ("N", "K"), ("E", "N", "K")


def quantize(x: Tensor) -> Quantized:
    """Quantises activations, [rows, K] or [E, rows, K], in 1x128 blocks. The scales are [..., ceil(K / 128)]."""
    x = check_tensor("x", x, FLOATS, *_ROWS).detach()
    values, scales = empty_quantized(x.shape, x.device)
    kernels_for(x.device).quantize_scatter(x.flatten(0, -2), (values.flatten(0, -2), scales.flatten(0, -2)))
    return values, scales


def quantize_weights(weights: Tensor) -> Quantized:
    """Quantises [N, K] or [E, N, K] in 128x128 blocks. The scales are [..., ceil(N / 128), ceil(K / 128)]."""
    weights = check_tensor("weights", weights, FLOATS, *_WEIGHTS).detach()
    out = empty_quantized(weights.shape, weights.device, BLOCK)
    kernels_for(weights.device).quantize_blocks(weights, out)
    return out


def dequantize(x: Quantized) -> Tensor:
    """The FP32 tensor that a result of `quantize` stands for."""
    return decode(check_quantized("x", x, *_ROWS))


def dequantize_weights(weights: Quantized) -> Tensor:
    """The FP32 tensor that a result of `quantize_weights` stands for."""
    values, scales = check_quantized("weights", weights, *_WEIGHTS, block_rows=BLOCK)
    return decode((values, scales.repeat_interleave(BLOCK, -2)[..., : values.shape[-2], :]))
