"""Both of the experts' GEMMs."""

from torch import Tensor

from moe_kernels.formats import Down, GateUp, Quantized, is_aligned
from moe_kernels.records import PermutedRows
from moe_kernels.reference.gemm import first_gemm, second_gemm


def gathers(rows: int, experts: int, expected_rows: int | None, hidden: int, intermediate: int, halves: int) -> bool:
    """Whether the first GEMM should find its rows among the tokens, by `row_to_token`. No result depends on it."""
    return is_aligned(hidden, intermediate) and rows <= 192 * experts


def both_gemms(
    permuted: PermutedRows,
    weights: tuple[GateUp, Down],
    activations: Quantized,
    out: Tensor,
    batch_invariant: bool = False,
) -> None:
    """`first_gemm` into `activations`, then `second_gemm` into `out`."""
    rows, counts, row_weights = permuted[:3]
    first_gemm(rows, weights[0], counts, row_weights, activations, batch_invariant, permuted.row_to_token)
    second_gemm(activations, weights[1], counts, row_weights, out, batch_invariant)
