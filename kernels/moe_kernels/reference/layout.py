"""From tokens to their experts' rows."""

import torch
from torch import Tensor

from moe_kernels.formats import Layout, Quantized, Slots
from moe_kernels.reference.routing import checked_ids, route
from moe_kernels.reference.rows import spread_rows


@torch.no_grad()
def lay_out(
    x: Tensor | Quantized, slots: Slots, out: Layout, positions: Tensor, fault: Tensor | None, load: Tensor | None
) -> None:
    """`route`, then `spread_rows`: fills `out`, whose rows are contiguous and weighted, and each slot's position."""
    limit = len(out.counts) - slots.shared
    ids, weights = checked_ids(slots.ids, limit, fault), slots.weights
    if slots.shared:
        shared_ids = torch.arange(limit, len(out.counts), device=ids.device).expand(len(ids), -1)
        shared_weights = weights.new_ones(len(ids)) if slots.shared_weights is None else slots.shared_weights
        ids = torch.cat([ids, shared_ids], 1)
        weights = torch.cat([weights.float(), shared_weights.float()[:, None].expand(shared_ids.shape)], 1)
    route(ids, positions, out.counts, load=load)
    tokens, used = (positions >= 0).nonzero(as_tuple=True)
    rows = positions[tokens, used]
    if out.row_weights is not None:
        out.row_weights[rows] = weights[tokens, used].float()
    if out.sources is not None:
        out.sources.zero_()[rows] = tokens.int()
    spread_rows(x, out.rows, positions if out.sources is None else None)
    out.progress.zero_()
