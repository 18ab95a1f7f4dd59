"""Launches cuda/runs.cu."""

import struct

from torch import Tensor

from moe_kernels.formats import contiguous
from moe_kernels.jit.launch import VIEW, loaded, pointer, view
from moe_kernels.records import Runs

_PARAMS = struct.Struct(VIEW + "4Q5i4x")
_THREADS = 256


def find_runs(
    layout: Tensor,
    by_ends: bool,
    step: int,
    experts: int,
    runs: Runs,
    out: Tensor,
    clear_padding: bool,
    max_sms: int | None = None,
) -> None:
    rows, columns = out.shape
    packed, dense = contiguous(layout), out if out.stride(-1) == 1 else contiguous(out)
    params = _PARAMS.pack(
        *view(dense if clear_padding else None, in_bytes=True),
        *map(pointer, (packed, *runs)),
        *(rows, step, experts, by_ends, columns * out.itemsize),
    )
    ctas = min(len(runs.sizes), max_sms or rows)
    loaded(out.get_device()).launch("runs", "find_runs", params, ctas, _THREADS)
    if dense is not out:
        out.copy_(dense)
