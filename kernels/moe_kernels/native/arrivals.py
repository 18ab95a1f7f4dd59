"""Launches cuda/arrivals.cu."""

import struct

from torch import Tensor

from moe_kernels.formats import Quantized, contiguous, with_aligned_rows
from moe_kernels.jit.launch import TYPES, VIEW, loaded, pointer, view
from moe_kernels.native.routing import IDS, pack_ids
from moe_kernels.records import PermutedRows, Routing

PIECE_COLUMNS = 1024
_ADDRESS = struct.Struct(IDS + VIEW * 2 + "3Q5i4x")
_PACK = struct.Struct(VIEW * 5 + "3Q7i4x")
_PLACE = struct.Struct(VIEW * 5 + "4Q4i")
_SUM = struct.Struct(VIEW * 2 + "Q4i")
_THREADS, _PLACE_COLUMNS = 256, 2048


def _launch(kernel: str, params: bytes, on: Tensor, threads: int) -> None:
    if threads:
        loaded(on.get_device()).launch("arrivals", kernel, params, -(-threads // _THREADS), _THREADS)


def address_slots(
    slots: Routing, table: Tensor, first_copy: int, out: tuple[Tensor, Tensor], fault: Tensor | None
) -> None:
    ids, shared = contiguous(slots.ids), slots.shared_weights
    params = _ADDRESS.pack(
        *pack_ids(ids, len(table) - slots.shared, fault, slots.shared),
        *view(slots.weights, in_bytes=True),
        *view(None if shared is None else shared.unsqueeze(-1), in_bytes=True),
        *map(pointer, (table, *out)),
        out[0].shape[1],
        table.shape[1],
        first_copy,
        TYPES[slots.weights.dtype],
        0 if shared is None else TYPES[shared.dtype],
    )
    _launch("address_slots", params, table, out[0].numel())


def pack_messages(
    x: Tensor, routing: tuple[Tensor, Tensor], slot_to_row: Tensor, out: Quantized, out_routing: tuple[Tensor, Tensor]
) -> None:
    pieces = -(-x.shape[1] // PIECE_COLUMNS)
    params = _PACK.pack(
        *(field for tensor in (x, out[0], out_routing[0]) for field in view(tensor, in_bytes=True)),
        *view(out[1]),
        *view(out_routing[1]),
        *map(pointer, (*routing, slot_to_row)),
        *(*x.shape, routing[0].shape[1], slot_to_row.shape[1], pieces, out_routing[0].itemsize, TYPES[x.dtype]),
    )
    _launch("pack_messages", params, x, 32 * len(x) * pieces)


def place_rows(
    x: Quantized, places: Tensor | None, out: Quantized, routing: tuple[Tensor, Tensor, PermutedRows] | None = None
) -> None:
    slot_to_row, weights, permuted = routing or (None, None, None)
    values, tokens = with_aligned_rows(x[0]), len(x[0] if places is None else places)
    pieces = 1 if out is x else -(-values.shape[1] // _PLACE_COLUMNS)
    tensors = values, x[1], weights, *((None, None) if out is x else out)
    params = _PLACE.pack(
        *(field for tensor in tensors for field in view(tensor)),
        *map(
            pointer,
            (places, slot_to_row, *((permuted.row_weights, permuted.row_to_token) if permuted else (None, None))),
        ),
        tokens,
        values.shape[1],
        0 if slot_to_row is None else slot_to_row.shape[1],
        pieces,
    )
    _launch("place_rows", params, values, 32 * tokens * pieces)


def sum_rows(y: Tensor, slot_to_row: Tensor, out: Tensor) -> None:
    (tokens, columns), views = out.shape, (*view(y, in_bytes=True), *view(out, in_bytes=True))
    pieces = -(-columns // PIECE_COLUMNS)
    params = _SUM.pack(*views, pointer(slot_to_row), tokens, columns, slot_to_row.shape[1], pieces)
    _launch("sum_rows", params, out, 32 * tokens * pieces)
