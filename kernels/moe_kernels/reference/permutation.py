"""From tokens to their experts' rows."""

import torch
from torch import Tensor

from moe_kernels.formats import Quantized
from moe_kernels.records import PermutedRows, Routing
from moe_kernels.reference.routing import sort_by_expert, with_shared
from moe_kernels.reference.rows import quantize_scatter


@torch.no_grad()
def permute(
    x: Tensor | Quantized,
    slots: Routing,
    out: PermutedRows,
    slot_to_row: Tensor,
    fault: Tensor | None,
    load: Tensor | None,
) -> None:
    """`sort_by_expert`, then `quantize_scatter`. Fills `slot_to_row`, and `out` with contiguous, weighted rows."""
    ids, weights = with_shared(slots, len(out.counts) - slots.shared, fault)
    sort_by_expert(ids, slot_to_row, out.counts, load=load, progress=out.progress)
    tokens, used = (slot_to_row >= 0).nonzero(as_tuple=True)
    rows = slot_to_row[tokens, used]
    if out.row_weights is not None:
        out.row_weights[rows] = weights[tokens, used]
    if out.row_to_token is not None:
        out.row_to_token.zero_()[rows] = tokens.int()
    quantize_scatter(x, out.rows, slot_to_row if out.row_to_token is None else None)
