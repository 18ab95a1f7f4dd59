"""Launches cuda/lay_out.cu, or for many slots `sort_by_expert` and `quantize_scatter`."""

import struct

from torch import Tensor

from moe_kernels.formats import Quantized, contiguous
from moe_kernels.jit.launch import loaded, pointer
from moe_kernels.native.routing import IDS, pack_ids, sort_by_expert
from moe_kernels.native.rows import SPREAD, pack_scatter, quantize_scatter
from moe_kernels.records import PermutedRows, Routing

_PARAMS = struct.Struct(IDS + SPREAD + "4Q2i")
_THREADS, _WARPS = 256, 8
_MOST_SLOTS = 2048
_LIMIT = 1 << 20  # of an id, which shares 31 bits with its slot's index, and of what `small_quotient` divides


def permute(
    x: Tensor | Quantized,
    slots: Routing,
    out: PermutedRows,
    slot_to_row: Tensor,
    fault: Tensor | None,
    load: Tensor | None,
) -> None:
    (tokens, each), experts = slot_to_row.shape, len(out.counts)
    weights = None if out.row_weights is None else (slots.weights, out.row_weights)
    counting_ctas, pieces = -(-experts // _WARPS), -(-out.rows[0].shape[1] // (16 * _THREADS))
    few = 0 < tokens * each <= _MOST_SLOTS and each <= _THREADS
    if not (few and experts and max(experts, tokens * pieces) < _LIMIT):
        sort_by_expert(slots.ids, slot_to_row, out.counts, 0, fault, load, out.progress, slots.shared)
        quantize_scatter(x, out.rows, slot_to_row, weights, None, slots.shared_weights, out.row_to_token)
        return
    ids = contiguous(slots.ids)
    params = _PARAMS.pack(
        *pack_ids(ids, experts - slots.shared, fault, slots.shared),
        *pack_scatter(x, out.rows, each, weights, slots.shared_weights, out.row_to_token),
        *map(pointer, (slot_to_row, out.counts, load, out.progress)),
        counting_ctas,
        pieces,
    )
    loaded(ids.get_device()).launch("lay_out", "lay_out", params, counting_ctas + tokens * pieces, _THREADS)
