"""Triton kernels for baselines that have only GEMMs: one sorts the slots, and one sums them."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

_FEW_SLOTS, _CHUNK, _COLUMNS = 1024, 4096, 1024


@triton.jit
def _count(ids: tl.tensor, counts: tl.tensor, slots: tl.tensor, CHUNK: tl.constexpr) -> None:
    total = tl.zeros((CHUNK,), tl.int32)
    for first in range(0, slots, CHUNK):
        slot = first + tl.arange(0, CHUNK)
        total += (tl.load(ids + slot, slot < slots, -1) == tl.program_id(0)).to(tl.int32)
    tl.store(counts + tl.program_id(0), tl.sum(total))


@triton.jit(do_not_specialize=["slots", "capacity", "first_tile", "second_tile"])
def _sort(
    ids: tl.tensor,
    counts: tl.tensor,
    rows: tl.tensor,
    owners: tl.tensor,
    starts: tl.tensor,
    slots: tl.tensor,
    capacity: tl.tensor,
    first_tile: tl.tensor,
    second_tile: tl.tensor,
    E: tl.constexpr,
    CHUNK: tl.constexpr,
    INDEXED: tl.constexpr,
) -> None:
    """A program for each expert and order. Without `counts`, one chunk holds all slots."""
    expert, order, lane, every = tl.program_id(0), tl.program_id(1), tl.arange(0, CHUNK), tl.arange(0, E)
    tile = tl.where(order == 0, first_tile, second_tile)
    rows, owners, starts = rows + order * capacity, owners + order * capacity, starts + order * capacity
    if counts is None:
        sizes = tl.histogram(tl.load(ids + lane, lane < slots, 0), E, lane < slots)
    else:
        sizes = tl.load(counts + every)
    padded = tl.cdiv(sizes, tile) * tile
    start, end = tl.sum(tl.where(every < expert, padded, 0)), tl.sum(tl.where(every <= expert, padded, 0))
    tl.store(starts + expert + 1, end)
    row = start
    for first in range(0, slots, CHUNK):
        slot = first + lane
        mine = tl.load(ids + slot, slot < slots, -1) == expert
        own_rows = row + tl.cumsum(mine.to(tl.int32), 0) - 1
        if INDEXED:
            tl.store(rows + own_rows, slot, mine)
            tl.store(owners + own_rows // tile, expert, mine & (own_rows % tile == 0))
        else:
            tl.store(rows + slot, own_rows, mine)
        row += tl.sum(mine.to(tl.int32))
    if INDEXED:
        tl.store(rows + row + tl.arange(0, 256), slots, row + tl.arange(0, 256) < end)


@triton.jit
def _combine(
    y: tl.tensor,
    rows: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    H: tl.constexpr,
    TOP_K: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token, column = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((COLUMNS,), tl.float32)
    for k in tl.static_range(TOP_K):
        row = token * TOP_K + k
        weight = tl.load(weights + row)
        if rows is not None:
            row = tl.load(rows + row)
        total += weight * tl.load(y + row.to(tl.int64) * H + column, column < H, 0).to(tl.float32)
    tl.store(out + token * H + column, total.to(tl.bfloat16), column < H)


class Orders(NamedTuple):
    """The slots sorted by expert. Each tensor has a row for each order."""

    rows: Tensor  # with tiles, each row's slot, or the slot count in padding; without, each slot's row
    owners: Tensor  # each tile's expert
    starts: Tensor  # each expert's first row, and then the end


def empty_orders(ids: Tensor, experts: int) -> Orders:
    """Room for two orders in tiles of up to 256 rows."""
    return Orders(*ids.new_zeros(3, 2, triton.cdiv(ids.numel(), 256) * 256 + 256 * experts))


def sort_slots(ids: Tensor, experts: int, tiles: list[int] | None, out: Orders) -> None:
    """One order for each of two heights in `tiles`, or one without padding. `experts` is a power of two."""
    slots, counts = ids.numel(), None
    if slots > _FEW_SLOTS:
        counts = ids.new_empty(experts)
        _count[(experts,)](ids, counts, slots, _CHUNK, num_warps=8)
    chunk = max(128, triton.next_power_of_2(slots)) if counts is None else _CHUNK
    _sort[(experts, 2 if tiles else 1)](
        *(ids, counts, *out, slots, out.rows.shape[1], *(tiles or (1, 1)), experts, chunk, tiles is not None),
        num_warps=4 if chunk <= 256 else 8,
    )


def combine(y: Tensor, rows: Tensor | None, router_weights: Tensor) -> Tensor:
    """Each token's weighted sum. Without `rows`, y is in the slots' order."""
    (tokens, top_k), hidden = router_weights.shape, y.shape[1]
    out = y.new_empty(tokens, hidden)
    _combine[(tokens, triton.cdiv(hidden, _COLUMNS))](y, rows, router_weights, out, hidden, top_k, _COLUMNS)
    return out
