"""Launches cuda/permute/permute.cu or permute_many.cu, or else `sort_by_expert` and `quantize_scatter`."""

from torch import Tensor

from moe_kernels.formats import Quantized, blocks, contiguous
from moe_kernels.jit.launch import loaded
from moe_kernels.jit.params.permute import PermuteParams
from moe_kernels.native.routing import launch_sort, pack_ids
from moe_kernels.native.rows import launch_scatter, pack_scatter
from moe_kernels.records import PermutedRows, Routing

_THREADS, _WARPS = 256, 8
_MOST_SLOTS = 2048
_LIMIT = 1 << 20  # of an id, which shares 31 bits with its slot's index, and of what `small_quotient` divides

_MANY_THREADS, _CHUNK = 512, 1024  # permute_many.cu's threads, and the ids that a CTA numbers
_MOST_IDS, _MOST_GROUPS = 1 << 18, 512  # each of its sorting CTAs reads all ids, and has counters for all groups


def permute(
    x: Tensor | Quantized,
    slots: Routing,
    out: PermutedRows,
    slot_to_row: Tensor,
    fault: Tensor | None,
    load: Tensor | None,
) -> None:
    (tokens, each), experts, hidden = slot_to_row.shape, len(out.counts), out.rows[0].shape[1]
    weights = None if out.row_weights is None else (slots.weights, out.row_weights)
    pieces = -(-hidden // (16 * _THREADS))
    few = 0 < tokens * each <= _MOST_SLOTS and each <= _THREADS and experts and max(experts, tokens * pieces) < _LIMIT
    groups, threads = experts - slots.shared, tokens * blocks(hidden) * 8
    fits = 0 < slots.ids.numel() <= _MOST_IDS and 0 < groups <= _MOST_GROUPS and 0 < threads < 1 << 31
    if not (few or (fits and weights and out.row_to_token is not None)):
        launch_sort(slots.ids, slot_to_row, out.counts, fault, load, out.progress, slots.shared)
        launch_scatter(x, out.rows, slot_to_row, weights, None, slots.shared_weights, out.row_to_token)
        return
    ids, device = contiguous(slots.ids), loaded(slots.ids.get_device())
    sorting_ctas = -(-experts // _WARPS) if few else -(-ids.numel() // _CHUNK)
    params = PermuteParams(
        ids=pack_ids(ids, groups, fault, slots.shared),
        scatter=pack_scatter(x, out.rows, each, weights, slots.shared_weights, out.row_to_token),
        slot_to_row=slot_to_row,
        counts=out.counts,
        load=load,
        progress=out.progress,
        sorting_ctas=sorting_ctas,
    )
    if few:
        device.launch("permute", "permute", params, sorting_ctas + tokens * pieces, _THREADS)
    else:
        ctas = sorting_ctas + -(-threads // _MANY_THREADS)
        device.launch("permute_many", "permute_many", params, ctas, _MANY_THREADS)
