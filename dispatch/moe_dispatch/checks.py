"""Checks what a caller's own dispatcher hands over, since the kernels that read it check nothing."""

from typing import Any

import torch

from moe_dispatch.interface import Arrived, ExpertRows, Setup
from moe_kernels.checks import check_quantized, check_size, check_tensor
from moe_kernels.formats import INTEGERS

_INT32, _FP32 = (torch.int32,), (torch.float32,)


def _check_table(name: str, table: Any, length: int | str, device: torch.device) -> int:
    if not check_tensor(name, table, _INT32, (length,), device=device).is_contiguous():
        raise ValueError(f"{name} has the stride {table.stride(0)}; it must be contiguous")
    return len(table)


def check_arrivals(arrived: Any, setup: Setup, keeps: bool) -> None:
    device, hidden, experts = setup.device, setup.hidden, setup.experts_per_rank
    if isinstance(arrived, ExpertRows) and not keeps:
        values, _ = check_quantized(
            "ExpertRows.rows", arrived.rows, ("R", hidden), (experts, "capacity", hidden), device=device
        )
        _check_table("ExpertRows.counts", arrived.counts, experts, device)
        if arrived.row_weights is not None:
            check_tensor("ExpertRows.row_weights", arrived.row_weights, _FP32, values.shape[:-1], device=device)
        return
    if not isinstance(arrived, Arrived):
        allowed = "Arrived in a call with gradients" if keeps else "Arrived or ExpertRows"
        raise TypeError(f"finish_dispatch gave {type(arrived).__name__}; it must give {allowed}")
    tokens = len(check_quantized("Arrived.tokens", arrived.tokens, ("N", hidden), device=device)[0])
    if arrived.places is not None:
        tokens = _check_table("Arrived.places", arrived.places, "N", device)
    check_tensor("Arrived.ids", arrived.ids, INTEGERS, (tokens, setup.slots), device=device)
    check_tensor("Arrived.weights", arrived.weights, _FP32, arrived.ids.shape, device=device)
    check_size("Arrived.rows", arrived.rows, least=0 if arrived.ids.is_cuda else int((arrived.ids >= 0).sum()))
