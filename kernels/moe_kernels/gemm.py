"""Rows times weights: dense, or grouped, where each expert's rows are multiplied by that expert's weights.

Grouped rows' shape gives the layout. [R, K] is contiguous: sorted by expert, with no gaps. [E, capacity, K] is
masked: expert e has the first counts[e] rows of its slice. Other rows may hold anything, and the output's are
not written. On a GPU `counts` is read on the device, and cut to what the tensors hold.
"""

from torch import Tensor

from moe_kernels import checks
from moe_kernels.backend import kernels_for
from moe_kernels.formats import BLOCK, Quantized, empty_quantized
from moe_kernels.launch_cache import CachedCall, key_of, replay_into

_LAYOUTS = ("R", "K"), ("E", "capacity", "K")


def dense_gemm(x: Quantized, weights: Quantized, out: Tensor | None = None, *, max_sms: int | None = None) -> Tensor:
    """`x @ weights.T` in BF16, for x: [M, K] in 1x128 blocks and weights: [N, K] in 128x128 blocks."""
    key = key_of(("dense_gemm", max_sms), (x, weights, out))
    if (result := replay_into(key, out)) is not None:
        return result
    x = checks.check_quantized("x", x, ("M", "K"))
    (rows, depth), device = x[0].shape, x[0].device
    weights = checks.check_quantized("weights", weights, ("N", depth), block_rows=BLOCK, device=device)
    checks.check_max_sms(max_sms)
    result = checks.check_out(out, (rows, len(weights[0])), device)
    if not depth or not result.numel():
        return result.zero_()
    with CachedCall(key).recording(new_output=result if out is None else None):
        kernels_for(device).dense_gemm(x, weights, result, max_sms)
    return result


def grouped_gemm(
    x: Quantized, weights: Quantized, counts: Tensor, out: Tensor | None = None, *, max_sms: int | None = None
) -> Tensor:
    """`x @ weights[e].T` for each expert's rows, in BF16.

    x: [R, K] or [E, capacity, K] in 1x128 blocks. weights: [E, N, K] in 128x128 blocks. counts: [E].
    Returns [R, N] or [E, capacity, N].
    """
    key = key_of(("grouped_gemm", max_sms), (x, weights, counts, out))
    if (result := replay_into(key, out)) is not None:
        return result
    x = checks.check_quantized("x", x, *_LAYOUTS)
    *lead, depth = x[0].shape
    device = x[0].device
    weights = checks.check_quantized("weights", weights, ("E", "N", depth), block_rows=BLOCK, device=device)
    checks.check_size("K", depth)
    checks.check_max_sms(max_sms)
    result = checks.check_out(out, (*lead, weights[0].shape[1]), device)
    with CachedCall(key).recording(new_output=result if out is None else None):
        counts = checks.check_counts(counts, x[0], len(weights[0]))
        kernels_for(device).grouped_gemm(x, weights, counts, result, max_sms=max_sms)
    return result


def grouped_swiglu(
    x: Quantized, gate_up: Quantized | tuple[Quantized, Quantized], counts: Tensor, row_weights: Tensor | None = None
) -> Quantized:
    """`silu(x @ gate[e].T) * (x @ up[e].T) * row_weights` for each expert's rows, quantised in 1x128 blocks.

    x and counts: as for `grouped_gemm`. gate_up: [E, 2I, K] with gate rows first, or (gate, up), each [E, I, K].
    row_weights: [R] or [E, capacity]; they multiply the new scales. Returns [R, I] or [E, capacity, I].
    """
    x = checks.check_quantized("x", x, *_LAYOUTS)
    *lead, depth = x[0].shape
    device = x[0].device
    first = checks.check_gate_up(gate_up, depth, device)
    checks.check_size("K", depth)
    experts, width, _ = first.halves[0].shape
    counts = checks.check_counts(counts, x[0], experts)
    out = empty_quantized((*lead, width), device)
    kernels_for(device).first_gemm(x, first, counts, checks.check_row_weights(row_weights, x[0]), out)
    return out
