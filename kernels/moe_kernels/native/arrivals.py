"""Launches cuda/comm/arrivals.cu."""

from collections.abc import Callable

from torch import Tensor

from moe_kernels.formats import Quantized, contiguous, with_aligned_rows
from moe_kernels.jit.launch import loaded
from moe_kernels.jit.params.comm import AddressParams, PackParams, PlaceParams, SumParams
from moe_kernels.jit.params.permute import RowRecords
from moe_kernels.native.routing import MOST_RECORDED, launch_sort, pack_ids, sort_many_by_expert
from moe_kernels.peer_layout import TagCheck
from moe_kernels.records import PermutedRows, Routing

PIECE_COLUMNS = 1024
_THREADS, _PLACE_COLUMNS = 256, 2048


def _launch(kernel: str, params: bytes, on: Tensor, threads: int) -> None:
    if threads:
        loaded(on.get_device()).launch("arrivals", kernel, params, -(-threads // _THREADS), _THREADS)


def address_slots(
    slots: Routing, table: Tensor, first_copy: int, out: tuple[Tensor, Tensor], fault: Tensor | None
) -> None:
    ids, shared = contiguous(slots.ids), slots.shared_weights
    params = AddressParams(
        ids=pack_ids(ids, len(table) - slots.shared, fault, slots.shared),
        weights=(slots.weights, shared),
        table=table,
        out=out[0],
        out_weights=out[1],
        slots=out[0].shape[1],
        table_width=table.shape[1],
        first_copy=first_copy,
        weights_types=(slots.weights.dtype, None if shared is None else shared.dtype),
    )
    _launch("address_slots", params, table, out[0].numel())


def pack_messages(
    x: Tensor, routing: tuple[Tensor, Tensor], slot_to_row: Tensor, out: Quantized, out_routing: tuple[Tensor, Tensor]
) -> None:
    (tokens, columns), (addresses, weights), (out_addresses, out_weights) = x.shape, routing, out_routing
    pieces = -(-columns // PIECE_COLUMNS)
    params = PackParams(
        x=x,
        out=out[0],
        out_addresses=out_addresses,
        out_scales=out[1],
        out_weights=out_weights,
        addresses=addresses,
        weights=weights,
        slot_to_row=slot_to_row,
        tokens=tokens,
        columns=columns,
        slots=addresses.shape[1],
        copies=slot_to_row.shape[1],
        pieces=pieces,
        address_bytes=out_addresses.itemsize,
        x_type=x.dtype,
    )
    _launch("pack_messages", params, x, 32 * tokens * pieces)


def place_rows(
    x: Quantized, places: Tensor | None, out: Quantized, routing: tuple[Tensor, Tensor, PermutedRows] | None = None
) -> None:
    slot_to_row, weights, permuted = routing or (None, None, None)
    values, tokens = with_aligned_rows(x[0]), len(x[0] if places is None else places)
    pieces = 1 if out is x else -(-values.shape[1] // _PLACE_COLUMNS)
    out_values, out_scales = (None, None) if out is x else out
    params = PlaceParams(
        x=values,
        x_scales=x[1],
        weights=weights,
        out=out_values,
        out_scales=out_scales,
        places=places,
        slot_to_row=slot_to_row,
        row_weights=permuted.row_weights if permuted else None,
        row_to_token=permuted.row_to_token if permuted else None,
        tokens=tokens,
        columns=values.shape[1],
        slots=0 if slot_to_row is None else slot_to_row.shape[1],
        pieces=pieces,
    )
    _launch("place_rows", params, values, 32 * tokens * pieces)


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
    if out.rows is x and slots.ids.numel() <= MOST_RECORDED:
        tables = {"row_weights": out.row_weights, "row_to_token": out.row_to_token}
        records = RowRecords(weights=slots.weights, places=places, **tables)
        return launch_sort(slots.ids, slot_to_row, out.counts, fault, load, out.progress, 0, records)
    sort_many_by_expert(allocate, slots.ids, slot_to_row, out.counts, fault, load, out.progress)
    place_rows(x, places, out.rows, (slot_to_row, slots.weights, out))


def sum_rows(y: Tensor, slot_to_row: Tensor, out: Tensor, check: TagCheck | None = None) -> None:
    (tokens, columns), (tags, mismatch, stamp) = out.shape, check or (None, None, 0)
    pieces = -(-columns // PIECE_COLUMNS)
    params = SumParams(
        y=y,
        out=out,
        slot_to_row=slot_to_row,
        tags=tags,
        mismatch=mismatch,
        tag_stride=0 if tags is None else tags.stride(0),
        stamp=stamp,
        tokens=tokens,
        columns=columns,
        slots=slot_to_row.shape[1],
        pieces=pieces,
        ranks=0 if tags is None else tags.shape[0],
    )
    _launch("sum_rows", params, out, 32 * max(tokens * pieces, check is not None))
