"""The grouped GEMM for rows whose experts start on multiples of a step, with padding between them."""

import torch
from torch import Tensor

from moe_kernels import checks
from moe_kernels.backend import kernels_for
from moe_kernels.formats import BLOCK, INTEGERS, Quantized, round_up
from moe_kernels.launch_cache import CachedCall
from moe_kernels.records import Runs


def _check_layout(layout: Tensor, by_ends: bool, step: int, experts: int, rows: int) -> None:
    """Only on the CPU, where looking costs no wait."""
    if layout.device.type != "cpu" or not layout.numel():
        return
    if by_ends:
        ends = layout.tolist()
        for expert, (before, end) in enumerate(zip([0, *ends], ends, strict=False)):
            if not before <= end <= max(rows, round_up(before, step)):
                raise ValueError(f"grouped_layout[{expert}] is {end}; it must be from {before} to the {rows} rows")
        return
    if layout.max() >= experts:
        raise ValueError(f"grouped_layout holds {int(layout.max())}; it must hold -1 or an expert below {experts}")
    owners = layout[::step].repeat_interleave(step)[:rows]
    if len(strays := ((layout >= 0) & (layout != owners)).nonzero()):
        raise ValueError(f"grouped_layout starts an expert at row {int(strays[0])}; that must be a multiple of {step}")


def padded_gemm(
    x: Quantized,
    weights: Quantized,
    layout: Tensor,
    out: Tensor,
    *,
    by_ends: bool,
    step: int,
    clear_padding: bool,
    max_sms: int | None,
) -> None:
    """Writes `x @ weights[e].T` for each expert's rows. x: [R, K]. weights: [E, N, K]. out: [R, N].

    `layout` is each row's expert, with -1 for the padding after an expert's rows; or `by_ends`, each expert's end row.
    """
    table = out.new_empty((3, -(-len(out) // step) if out.dim() else 0), dtype=torch.int32)
    call = CachedCall(("padded_gemm", by_ends, step, clear_padding, max_sms), (x, weights, layout, table, out))
    if call.replay():
        return
    x = checks.check_quantized("x", x, ("R", "K"))
    (rows, depth), device = x[0].shape, x[0].device
    weights = checks.check_quantized("weights", weights, ("E", "N", depth), block_rows=BLOCK, device=device)
    experts, columns, _ = weights[0].shape
    layout = checks.check_tensor("grouped_layout", layout, INTEGERS, (experts if by_ends else rows,), device=device)
    _check_layout(layout, by_ends, step, experts, rows)
    out = checks.check_out(out, (rows, columns), device)
    if not (out.numel() and depth and experts):
        out.zero_()
        return
    kernels, runs = kernels_for(device), Runs(*table)
    with call.recording():
        kernels.find_runs(checks.as_int32(layout), by_ends, step, experts, runs, out, clear_padding, max_sms)
        kernels.grouped_gemm(x, weights, runs, out, max_sms=max_sms)
