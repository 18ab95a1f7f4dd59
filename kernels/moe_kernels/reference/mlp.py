"""Both of the experts' GEMMs."""

from torch import Tensor

from moe_kernels.formats import BLOCK, GateUp, Quantized
from moe_kernels.records import PermutedRows
from moe_kernels.reference.gemm import grouped_gemm, grouped_swiglu


def gathers(rows: int, experts: int, expected_rows: int | None, hidden: int, intermediate: int) -> bool:
    """Whether the first GEMM should find its rows among the tokens, by `row_to_token`. No result depends on it."""
    return not hidden % BLOCK and not intermediate % BLOCK and rows <= 192 * experts


def swiglu_mlp(
    permuted: PermutedRows,
    weights: tuple[GateUp, Quantized],
    activations: Quantized,
    out: Tensor,
    batch_invariant: bool = False,
) -> None:
    """`grouped_swiglu` into `activations`, then `grouped_gemm` into `out`."""
    rows, counts, row_weights = permuted[:3]
    grouped_swiglu(rows, weights[0], counts, row_weights, activations, batch_invariant, permuted.row_to_token)
    grouped_gemm(activations, weights[1], counts, out, batch_invariant)
