"""Launches cuda/routing.cu."""

import struct

import torch
from torch import Tensor

from moe_kernels.jit.launch import loaded, pointer

_IDS = "2Q3i4x"
_ROUTE = struct.Struct(_IDS + "3Qi4x")
_LOOK_UP = struct.Struct(_IDS + "2Q")
_TICK = struct.Struct("2Q")
_IDS_A_WARP = 256  # in one step of `route`


def _ids(ids: Tensor, limit: int, fault: Tensor | None) -> tuple[int, ...]:
    return ids.data_ptr(), pointer(fault), ids.numel(), limit, ids.dtype == torch.int64


def route(
    ids: Tensor,
    positions: Tensor,
    counts: Tensor,
    capacity: int = 0,
    fault: Tensor | None = None,
    load: Tensor | None = None,
) -> None:
    if not len(counts):
        positions.fill_(-1)
        return
    ids = ids.contiguous()
    params = _ROUTE.pack(*_ids(ids, len(counts), fault), pointer(positions), pointer(counts), pointer(load), capacity)
    warps = min(max(-(-ids.numel() // _IDS_A_WARP), 1), 32)
    loaded(ids.get_device()).launch("routing", "route", params, len(counts), 32 * warps)


def look_up(ids: Tensor, table: Tensor, fault: Tensor | None = None) -> Tensor:
    ids = ids.contiguous()
    out = torch.empty(ids.shape, dtype=torch.int32, device=ids.device)
    if ids.numel():
        params = _LOOK_UP.pack(*_ids(ids, len(table), fault), pointer(table), pointer(out))
        loaded(ids.get_device()).launch("routing", "look_up", params, -(-ids.numel() // 256), 256)
    return out


def tick(count: Tensor, host_copy: Tensor) -> None:
    loaded(count.get_device()).launch("routing", "tick", _TICK.pack(pointer(count), pointer(host_copy)), 1, 1)
