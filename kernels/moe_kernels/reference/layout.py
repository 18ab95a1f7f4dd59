"""From tokens to their experts' rows."""

import torch
from torch import Tensor

from moe_kernels.formats import Layout, Quantized, Slots
from moe_kernels.reference.routing import route, with_shared
from moe_kernels.reference.rows import spread_rows


@torch.no_grad()
def lay_out(
    x: Tensor | Quantized, slots: Slots, out: Layout, positions: Tensor, fault: Tensor | None, load: Tensor | None
) -> None:
    """`route`, then `spread_rows`: fills `out`, whose rows are contiguous and weighted, and each slot's position."""
    ids, weights = with_shared(slots, len(out.counts) - slots.shared, fault)
    route(ids, positions, out.counts, load=load, progress=out.progress)
    tokens, used = (positions >= 0).nonzero(as_tuple=True)
    rows = positions[tokens, used]
    if out.row_weights is not None:
        out.row_weights[rows] = weights[tokens, used]
    if out.sources is not None:
        out.sources.zero_()[rows] = tokens.int()
    spread_rows(x, out.rows, positions if out.sources is None else None)
