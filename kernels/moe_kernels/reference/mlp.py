"""Both of the experts' GEMMs."""

from torch import Tensor

from moe_kernels.formats import GateUp, Layout, Quantized
from moe_kernels.reference.gemm import grouped_gemm, grouped_swiglu


def run_experts(
    layout: Layout,
    weights: tuple[GateUp, Quantized],
    activations: Quantized,
    out: Tensor,
    batch_invariant: bool = False,
) -> None:
    """`grouped_swiglu` into `activations`, then `grouped_gemm` into `out`."""
    rows, counts, row_weights = layout[:3]
    grouped_swiglu(rows, weights[0], counts, row_weights, activations, batch_invariant, layout.sources)
    grouped_gemm(activations, weights[1], counts, out, batch_invariant)
