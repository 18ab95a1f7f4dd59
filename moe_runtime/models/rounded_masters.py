"""Warns of master weights that start as FP8 values, as they do from an FP8 checkpoint."""

import warnings
from collections.abc import Iterable

from moe_kernels import dequantize_weights, quantize_weights
from moe_kernels.formats import BLOCK
from moe_runtime.layer.experts import Experts
from moe_runtime.layer.masters import local

# Relative L2. FP8 moves other weights by about 0.026, and FP8 values that were stored in BF16 by up to 0.004.
_MOST_ROUNDING = 0.008


def warn_of_rounded_masters(layers: Iterable[Experts]) -> None:
    """Judges by one block of the first expert that trains on this rank."""
    for layer in layers:
        if layer.trainable and layer.local_experts and layer.down.requires_grad and not layer.down.is_meta:
            block = local(layer.down.detach())[0, :BLOCK, :BLOCK].float().cpu()
            if (dequantize_weights(quantize_weights(block)) - block).norm() < _MOST_ROUNDING * block.norm():
                warnings.warn(
                    "the experts' master weights start as FP8 values. An update has no effect on the FP8 GEMMs until "
                    "it reaches half of FP8's step, so with a small learning rate the model learns less, and the "
                    "masters as floats can be worse than the model that was trained. Start from the float "
                    "checkpoint, train LoRA adapters, or save with weight_format='fp8'",
                    stacklevel=3,
                )
            return
