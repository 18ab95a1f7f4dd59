"""The grouped GEMM for rows whose experts start on multiples of a step, with padding between them."""

import torch
from torch import Tensor

from moe_kernels import checks
from moe_kernels.backend import kernels_for
from moe_kernels.formats import BLOCK, INTEGERS, Quantized, round_up
from moe_kernels.launch_cache import CachedCall, key_of
from moe_kernels.records import Runs


def _check_grouped_layout(grouped_layout: Tensor, by_ends: bool, step: int, experts: int, rows: int) -> None:
    """Only on the CPU: on a GPU the host would have to wait for the values."""
    if grouped_layout.device.type != "cpu" or not grouped_layout.numel():
        return
    if by_ends:
        ends = grouped_layout.tolist()
        for expert, (before, end) in enumerate(zip([0, *ends], ends, strict=False)):
            if not before <= end <= max(rows, round_up(before, step)):
                raise ValueError(f"grouped_layout[{expert}] is {end}; it must be from {before} to the {rows} rows")
        return
    if grouped_layout.max() >= experts:
        raise ValueError(
            f"grouped_layout holds {int(grouped_layout.max())}; it must hold -1 or an expert below {experts}"
        )
    owners = grouped_layout[::step].repeat_interleave(step)[:rows]
    if len(strays := ((grouped_layout >= 0) & (grouped_layout != owners)).nonzero()):
        raise ValueError(f"grouped_layout starts an expert at row {int(strays[0])}; that must be a multiple of {step}")


def padded_gemm(
    x: Quantized,
    weights: Quantized,
    grouped_layout: Tensor,
    out: Tensor,
    *,
    by_ends: bool,
    step: int,
    clear_empty_steps: bool,
    max_sms: int | None,
) -> None:
    """Writes `x @ weights[e].T` for each expert's rows. x: [R, K]. weights: [E, N, K]. out: [R, N].

    `grouped_layout` is DeepGEMM's: each row's expert, with -1 for the padding after an expert's rows. With `by_ends`
    it is each expert's end row. The padding of an expert's last step is zeroed, and steps that hold only padding are
    with `clear_empty_steps`.
    """
    table = out.new_empty((3, -(-len(out) // step) if out.dim() else 0), dtype=torch.int32)
    options = "padded_gemm", by_ends, step, clear_empty_steps, max_sms
    call = CachedCall(key_of(options, (x, weights, grouped_layout, table, out)))
    if call.replay():
        return
    x = checks.check_quantized("x", x, ("R", "K"))
    (rows, depth), device = x[0].shape, x[0].device
    weights = checks.check_quantized("weights", weights, ("E", "N", depth), block_rows=BLOCK, device=device)
    experts, columns, _ = weights[0].shape
    grouped_layout = checks.check_tensor(
        "grouped_layout", grouped_layout, INTEGERS, (experts if by_ends else rows,), device=device
    )
    _check_grouped_layout(grouped_layout, by_ends, step, experts, rows)
    out = checks.check_out(out, (rows, columns), device)
    if not (out.numel() and depth and experts):
        out.zero_()
        return
    kernels, runs = kernels_for(device), Runs(*table)
    with call.recording():
        layout = checks.as_int32(grouped_layout)
        kernels.find_runs(layout, by_ends, step, experts, runs, out, clear_empty_steps, max_sms)
        kernels.grouped_gemm(x, weights, runs, out, max_sms=max_sms)
