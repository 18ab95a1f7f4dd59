"""What a rank does on either side of any transport."""

from collections.abc import Callable

import torch
from torch import Tensor

from moe_kernels.formats import ROW_ALIGNMENT, Quantized, round_up
from moe_kernels.peer_layout import TagCheck
from moe_kernels.records import PermutedRows, Routing
from moe_kernels.reference.routing import sort_many_by_expert, with_shared
from moe_kernels.reference.rows import combine_rows, quantize_scatter


@torch.no_grad()
def address_slots(
    slots: Routing, table: Tensor, first_copy: int, out: tuple[Tensor, Tensor], fault: Tensor | None
) -> None:
    """Fills int32 addresses and FP32 weights, both [T, S] and dense. Unused slots get -1 and 0.

    `table` is int32, with a row for each expert and then each shared one: its number of copies, and their addresses.
    Token t goes to copy `(first_copy + t) % copies`.
    """
    ids, weights = with_shared(slots, len(table) - slots.shared, fault)
    turns = torch.arange(len(ids), device=ids.device)[:, None] + first_copy
    addresses = table[ids, 1 + turns % table[ids, 0]]
    out[0].fill_(-1)[:, : ids.shape[1]] = addresses.masked_fill(ids < 0, -1)
    out[1].zero_()[:, : ids.shape[1]] = weights.masked_fill(ids < 0, 0)


@torch.no_grad()
def pack_messages(
    x: Tensor, routing: tuple[Tensor, Tensor], slot_to_row: Tensor, out: Quantized, out_routing: tuple[Tensor, Tensor]
) -> None:
    """As `quantize_scatter`. Each copy also gets its token's addresses, as int16 or int32, and weights."""
    quantize_scatter(x, out, slot_to_row)
    tokens, used = (slot_to_row >= 0).nonzero(as_tuple=True)
    for target, source in zip(out_routing, routing, strict=True):
        target[slot_to_row[tokens, used]] = source[tokens].to(target.dtype)


@torch.no_grad()
def place_rows(
    x: Quantized, places: Tensor | None, out: Quantized, routing: tuple[Tensor, Tensor, PermutedRows] | None = None
) -> None:
    """Copies token n from row `places[n]` of x to row n of `out`. A place of -1 is no token; None is row n.

    `routing` is `slot_to_row`, the FP32 weights, and the `PermutedRows` whose rows are `out`. Each token then goes to
    its slots' rows. With `row_to_token` it goes to row n all the same, and that table is filled: with the tokens'
    places if `out` is x, in which case nothing is copied.
    """
    if places is None:
        places = torch.arange(len(x[0]), device=x[0].device)
    tokens = targets = (places >= 0).nonzero()[:, 0]
    if routing is not None:
        slot_to_row, weights, permuted = routing
        owners, used = (slot_to_row >= 0).nonzero(as_tuple=True)
        rows = slot_to_row[owners, used].long()
        if permuted.row_weights is not None:
            permuted.row_weights[rows] = weights[owners, used]
        if permuted.row_to_token is None:
            tokens, targets = owners, rows
        else:
            permuted.row_to_token.zero_()[rows] = (places[owners] if out is x else owners).int()
    if out is not x:
        out[0].view(torch.uint8)[targets] = x[0].view(torch.uint8)[places[tokens]]
        out[1][targets] = x[1][places[tokens]]


def permute_arrivals(
    allocate: Callable[[tuple[int, ...]], Tensor],
    x: Quantized,
    places: Tensor | None,
    slots: Routing,
    out: PermutedRows,
    slot_to_row: Tensor,
    fault: Tensor | None,
    load: Tensor | None,
) -> None:
    """`sort_many_by_expert`, then `place_rows`. The weights are FP32, and no slot is shared."""
    sort_many_by_expert(allocate, slots.ids, slot_to_row, out.counts, fault, load, out.progress)
    place_rows(x, places, out.rows, (slot_to_row, slots.weights, out))


def sum_rows(y: Tensor, slot_to_row: Tensor, out: Tensor, check: TagCheck | None = None) -> None:
    """`combine_rows`, for tokens with few rows and a BF16 `out` with aligned rows.

    If the tags of `check` differ, it records them and all sums are NaN. It compares them even if there is no token.
    """
    if len(out):
        combine_rows(y, slot_to_row, out)
    if check is None:
        return
    if check.stamp:
        end = out.storage_offset() + round_up(out.shape[1], ROW_ALIGNMENT // 2)
        out.as_strided((len(out), 4), out.stride(), end).view(torch.int64).fill_(check.stamp)
    if (check.tags != check.tags[0]).any():
        out.fill_(torch.nan)
        if not check.mismatch[0]:
            check.mismatch.copy_(check.tags.where(check.tags != 0, -1))
