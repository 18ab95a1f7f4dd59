"""Operations on ids, which are int32 or int64.

An id outside [-1, limit) counts as -1. It is also written to `fault`, if that is given: one int64 in host
memory, pinned for a GPU.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from moe_kernels.records import Routing


def checked_ids(ids: Tensor, limit: int, fault: Tensor | None) -> Tensor:
    wrong = (ids < -1) | (ids >= limit)
    if fault is not None and wrong.any():
        fault.fill_(int(ids[wrong][0]))
    return ids.long().masked_fill(wrong, -1)


def with_shared(slots: Routing, limit: int, fault: Tensor | None) -> tuple[Tensor, Tensor]:
    """The checked ids and FP32 weights of all of a token's slots. The shared ones have the ids from `limit` up."""
    ids, weights = checked_ids(slots.ids, limit, fault), slots.weights.float()
    if not slots.shared:
        return ids, weights
    shared_ids = torch.arange(limit, limit + slots.shared, device=ids.device).expand(len(ids), -1)
    shared_weights = weights.new_ones(len(ids)) if slots.shared_weights is None else slots.shared_weights.float()
    return torch.cat([ids, shared_ids], 1), torch.cat([weights, shared_weights[:, None].expand(shared_ids.shape)], 1)


def sort_by_expert(
    ids: Tensor,
    slot_to_row: Tensor,
    counts: Tensor,
    fault: Tensor | None = None,
    load: Tensor | None = None,
    progress: Tensor | None = None,
) -> None:
    """Sorts slots by id, keeping their order: fills `slot_to_row` (shaped as ids) and `counts` [groups], both int32.

    The counts are also added to the int64 `load`, and `progress`, that of `PermutedRows`, is cleared.
    """
    ordered, order = checked_ids(ids, len(counts), fault).flatten().sort(stable=True)
    starts = torch.searchsorted(ordered, torch.arange(len(counts) + 1, device=ids.device))
    counts.copy_(starts.diff())
    rows = torch.arange(len(ordered), device=ids.device) - starts[0]
    slot_to_row.view(-1)[order] = rows.masked_fill(ordered < 0, -1).int()
    if load is not None:
        load += counts
    if progress is not None:
        progress.zero_()


def sort_many_by_expert(
    allocate: Callable[[tuple[int, ...]], Tensor],
    ids: Tensor,
    slot_to_row: Tensor,
    counts: Tensor,
    fault: Tensor | None = None,
    load: Tensor | None = None,
    progress: Tensor | None = None,
) -> None:
    """`sort_by_expert`. On a GPU it is quicker for many ids, with int32 scratch memory from `allocate`."""
    sort_by_expert(ids, slot_to_row, counts, fault, load, progress)


def look_up(ids: Tensor, table: Tensor, out: Tensor, fault: Tensor | None = None) -> None:
    """Writes `table[ids]` to the contiguous `out`, with -1 for -1. Both are int32."""
    ids = checked_ids(ids, len(table), fault)
    out.copy_(table[ids].masked_fill(ids < 0, -1))


def tick(count: Tensor, host_copy: Tensor) -> None:
    """Adds one to the int64 `count` in stream order, and copies it to pinned memory."""
    host_copy.copy_(count.add_(1), non_blocking=True)
