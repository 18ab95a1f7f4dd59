"""Launches cuda/permute/routing.cu and sorting.cu."""

from collections.abc import Callable

import torch
from torch import Tensor

from moe_kernels.formats import SORTED_CHUNK, contiguous
from moe_kernels.jit.launch import loaded
from moe_kernels.jit.params.permute import Ids, LookUpParams, RowRecords, SortManyParams, SortParams, TickParams
from moe_kernels.launch_cache import mark_not_replayable

_IDS_A_WARP = 256  # in one step of `sort_by_expert`
_MOST_GROUPS = 1024  # sorting.cu's
_FEW = 16384  # ids, for which one launch of `sort_by_expert` is quicker
MOST_RECORDED = 32 * _IDS_A_WARP
_NO_RECORDS = RowRecords(weights=None, places=None, row_weights=None, row_to_token=None)


def pack_ids(ids: Tensor, limit: int, fault: Tensor | None, shared: int = 0) -> Ids:
    """For contiguous ids."""
    return Ids(
        data=ids,
        fault=fault,
        size=ids.numel(),
        limit=limit,
        are_64_bit=ids.dtype == torch.int64,
        tokens=ids.shape[0],
        slots=ids.shape[-1],
        shared=shared,
    )


def sort_by_expert(
    ids: Tensor,
    slot_to_row: Tensor,
    counts: Tensor,
    fault: Tensor | None = None,
    load: Tensor | None = None,
    progress: Tensor | None = None,
) -> None:
    launch_sort(ids, slot_to_row, counts, fault, load, progress, 0)


def launch_sort(
    ids: Tensor,
    slot_to_row: Tensor,
    counts: Tensor,
    fault: Tensor | None,
    load: Tensor | None,
    progress: Tensor | None,
    shared: int,
    records: RowRecords | None = None,
) -> None:
    """`sort_by_expert`, for tokens that have `shared` more slots than ids. `records` is for up to `MOST_RECORDED`."""
    if not len(counts):
        mark_not_replayable()
        slot_to_row.fill_(-1)
        return
    ids = contiguous(ids)
    params = SortParams(
        ids=pack_ids(ids, len(counts) - shared, fault, shared),
        records=records or _NO_RECORDS,
        slot_to_row=slot_to_row,
        counts=counts,
        load=load,
        progress=progress,
    )
    warps = min(max(-(-ids.numel() // _IDS_A_WARP), 1), 32)
    kernel = "sort_and_record" if records else "sort_by_expert"
    loaded(ids.get_device()).launch("routing", kernel, params, len(counts), 32 * warps)


def sort_many_by_expert(
    allocate: Callable[[tuple[int, ...]], Tensor],
    ids: Tensor,
    slot_to_row: Tensor,
    counts: Tensor,
    fault: Tensor | None = None,
    load: Tensor | None = None,
    progress: Tensor | None = None,
) -> None:
    if ids.numel() <= _FEW or not 0 < len(counts) <= _MOST_GROUPS:
        return sort_by_expert(ids, slot_to_row, counts, fault, load, progress)
    ids, chunks = contiguous(ids), -(-ids.numel() // SORTED_CHUNK)
    chunk_counts = allocate((chunks, len(counts)))
    params = SortManyParams(
        ids=pack_ids(ids, len(counts), fault),
        chunk_counts=chunk_counts,
        slot_to_row=slot_to_row,
        counts=counts,
        load=load,
        progress=progress,
    )
    for kernel in ("count_chunks", "number_chunks"):
        loaded(ids.get_device()).launch("sorting", kernel, params, chunks, 256)


def look_up(ids: Tensor, table: Tensor, out: Tensor, fault: Tensor | None = None) -> None:
    ids, table = contiguous(ids), contiguous(table)
    if ids.numel():
        params = LookUpParams(ids=pack_ids(ids, len(table), fault), table=table, out=out)
        loaded(ids.get_device()).launch("routing", "look_up", params, -(-ids.numel() // 256), 256)


def tick(count: Tensor, host_copy: Tensor) -> None:
    loaded(count.get_device()).launch("routing", "tick", TickParams(counter=count, host_copy=host_copy), 1, 1)
