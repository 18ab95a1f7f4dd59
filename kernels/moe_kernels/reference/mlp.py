"""Both of the experts' GEMMs."""

import torch
from torch import Tensor

from moe_kernels.formats import FP8, GateUp, Layout, Quantized
from moe_kernels.reference.gemm import grouped_gemm, grouped_swiglu


def run_experts(
    layout: Layout,
    weights: tuple[GateUp, Quantized],
    activations: Quantized,
    out: Tensor,
    batch_invariant: bool = False,
) -> None:
    """`grouped_swiglu` into `activations`, then `grouped_gemm` into `out`."""
    values, scales = layout.rows
    if layout.sources is not None:
        values, scales = values.view(torch.uint8)[layout.sources].view(FP8), scales[layout.sources]
    grouped_swiglu((values, scales), weights[0], layout.counts, layout.row_weights, activations, batch_invariant)
    grouped_gemm(activations, weights[1], layout.counts, out, batch_invariant)
