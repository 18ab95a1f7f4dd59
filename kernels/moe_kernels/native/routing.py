"""Launches cuda/routing.cu and cuda/sorting.cu."""

import struct
from collections.abc import Callable

import torch
from torch import Tensor

from moe_kernels.formats import SORTED_CHUNK, contiguous
from moe_kernels.jit.launch import loaded, pointer
from moe_kernels.launch_cache import mark_not_replayable

IDS = "2Q6i"  # the struct format of Ids in ids.cuh
_ROUTE = struct.Struct(IDS + "4Qi4x")
_LOOK_UP = struct.Struct(IDS + "2Q")
_SORT = struct.Struct(IDS + "5Q")
_TICK = struct.Struct("2Q")
_IDS_A_WARP = 256  # in one step of `sort_by_expert`
_MOST_GROUPS = 1024  # sorting.cu's
_FEW = 16384  # ids, for which one launch of `sort_by_expert` is quicker


def pack_ids(ids: Tensor, limit: int, fault: Tensor | None, shared: int = 0) -> tuple[int, ...]:
    """The fields of Ids, for contiguous ids."""
    return ids.data_ptr(), pointer(fault), ids.numel(), limit, ids.dtype == torch.int64, len(ids), ids.shape[-1], shared


def sort_by_expert(
    ids: Tensor,
    slot_to_row: Tensor,
    counts: Tensor,
    capacity: int = 0,
    fault: Tensor | None = None,
    load: Tensor | None = None,
    progress: Tensor | None = None,
    shared: int = 0,
) -> None:
    if not len(counts):
        mark_not_replayable()
        slot_to_row.fill_(-1)
        return
    ids = contiguous(ids)
    tables = map(pointer, (slot_to_row, counts, load, progress))
    params = _ROUTE.pack(*pack_ids(ids, len(counts) - shared, fault, shared), *tables, capacity)
    warps = min(max(-(-ids.numel() // _IDS_A_WARP), 1), 32)
    loaded(ids.get_device()).launch("routing", "route", params, len(counts), 32 * warps)


def sort_many_by_expert(
    allocate: Callable[[tuple[int, ...]], Tensor],
    ids: Tensor,
    slot_to_row: Tensor,
    counts: Tensor,
    capacity: int = 0,
    fault: Tensor | None = None,
    load: Tensor | None = None,
    progress: Tensor | None = None,
) -> None:
    if capacity or ids.numel() <= _FEW or not 0 < len(counts) <= _MOST_GROUPS:
        return sort_by_expert(ids, slot_to_row, counts, capacity, fault, load, progress)
    ids, chunks = contiguous(ids), -(-ids.numel() // SORTED_CHUNK)
    tables = allocate((chunks, len(counts))), slot_to_row, counts, load, progress
    params = _SORT.pack(*pack_ids(ids, len(counts), fault), *map(pointer, tables))
    for kernel in ("count_chunks", "number_chunks"):
        loaded(ids.get_device()).launch("sorting", kernel, params, chunks, 256)


def look_up(ids: Tensor, table: Tensor, out: Tensor, fault: Tensor | None = None) -> None:
    ids, table = contiguous(ids), contiguous(table)
    if ids.numel():
        params = _LOOK_UP.pack(*pack_ids(ids, len(table), fault), pointer(table), pointer(out))
        loaded(ids.get_device()).launch("routing", "look_up", params, -(-ids.numel() // 256), 256)


def tick(count: Tensor, host_copy: Tensor) -> None:
    loaded(count.get_device()).launch("routing", "tick", _TICK.pack(pointer(count), pointer(host_copy)), 1, 1)
