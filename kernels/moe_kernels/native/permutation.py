"""Launches cuda/permute/permute.cu, or for many slots `sort_by_expert` and `quantize_scatter`."""

from torch import Tensor

from moe_kernels.formats import Quantized, contiguous
from moe_kernels.jit.launch import loaded
from moe_kernels.jit.params.permute import PermuteParams
from moe_kernels.native.routing import launch_sort, pack_ids
from moe_kernels.native.rows import launch_scatter, pack_scatter
from moe_kernels.records import PermutedRows, Routing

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
        launch_sort(slots.ids, slot_to_row, out.counts, 0, fault, load, out.progress, slots.shared)
        launch_scatter(x, out.rows, slot_to_row, weights, None, slots.shared_weights, out.row_to_token)
        return
    ids = contiguous(slots.ids)
    params = PermuteParams(
        ids=pack_ids(ids, experts - slots.shared, fault, slots.shared),
        scatter=pack_scatter(x, out.rows, each, weights, slots.shared_weights, out.row_to_token),
        slot_to_row=slot_to_row,
        counts=out.counts,
        load=load,
        progress=out.progress,
        counting_ctas=counting_ctas,
        pieces=pieces,
    )
    loaded(ids.get_device()).launch("permute", "permute", params, counting_ctas + tokens * pieces, _THREADS)
