"""Launches cuda/runs.cu."""

import struct

import torch
from torch import Tensor

from moe_kernels.formats import Runs
from moe_kernels.jit.launch import VIEW, loaded, pointer, view

_PARAMS = struct.Struct(VIEW + "4Q5i4x")
_THREADS = 256


def find_runs(
    layout: Tensor, by_ends: bool, step: int, experts: int, out: Tensor, clear_padding: bool, max_sms: int | None = None
) -> Runs:
    rows, columns = out.shape
    runs = Runs(*torch.empty(3, -(-rows // step), dtype=torch.int32, device=out.device))
    layout = layout.contiguous()
    dense = out if out.stride(-1) == 1 else out.contiguous()
    params = _PARAMS.pack(
        *view(dense if clear_padding else None, in_bytes=True),
        *map(pointer, (layout, *runs)),
        *(rows, step, experts, by_ends, columns * out.itemsize),
    )
    loaded(out.get_device()).launch("runs", "find_runs", params, min(len(runs.sizes), max_sms or rows), _THREADS)
    if dense is not out:
        out.copy_(dense)
    return runs
