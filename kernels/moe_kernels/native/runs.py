"""Launches cuda/permute/runs.cu."""

from torch import Tensor

from moe_kernels.formats import contiguous
from moe_kernels.jit.launch import loaded
from moe_kernels.jit.params.permute import FindRunsParams
from moe_kernels.records import Runs

_THREADS = 256


def find_runs(
    layout: Tensor,
    by_ends: bool,
    step: int,
    experts: int,
    runs: Runs,
    out: Tensor,
    clear_empty_steps: bool,
    max_sms: int | None = None,
) -> None:
    rows, columns = out.shape
    packed, dense = contiguous(layout), out if out.stride(-1) == 1 else contiguous(out)
    params = FindRunsParams(
        out=dense,
        layout=packed,
        counts=runs.sizes,
        starts=runs.starts,
        owners=runs.owners,
        rows=rows,
        step=step,
        experts=experts,
        by_ends=by_ends,
        row_bytes=columns * out.itemsize,
        clear_empty_steps=clear_empty_steps,
    )
    ctas = min(len(runs.sizes), max_sms or rows)
    loaded(out.get_device()).launch("runs", "find_runs", params, ctas, _THREADS)
    if dense is not out:
        out.copy_(dense)
