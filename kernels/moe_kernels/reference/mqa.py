"""The indexer's logits, query by query. This reads the ranges on the host."""

import torch
from torch import Tensor

from moe_kernels.formats import PAGE_KEYS, Quantized
from moe_kernels.records import Ranges
from moe_kernels.reference.quantization import widen


def _keys_of(keys: Quantized, pages: Tensor | None) -> Quantized:
    """One sequence's keys as FP32, and their scales."""
    values, scales = keys
    if pages is None:
        return widen(values[0]), scales[0]
    pages = pages.clamp(0, len(values) - 1)
    return widen(values.view(torch.uint8)[pages].view(values.dtype)).flatten(0, 1), scales[pages].flatten()


@torch.no_grad()
def mqa_logits(
    q: Tensor,
    keys: Quantized,
    weights: Tensor,
    ranges: Ranges,
    block_table: Tensor | None,
    out: Tensor,
    fill: bool,
    max_sms: int | None = None,
) -> None:
    """Writes each query's range of `out`, and with `fill` -inf to the rest. No tensor is empty.

    q: [sequences, queries, heads, D]. weights: [sequences, queries, heads]. out: [sequences x queries, columns].
    keys: [pages, 64, D] with scales [pages, 64] under a block table, and else one sequence's, [1, keys, D].
    """
    (_, queries, heads, _), columns = q.shape, out.shape[1]
    starts = torch.zeros_like(ranges.ends) if ranges.starts is None else ranges.starts.clamp(min=0)
    if fill:
        out.fill_(-torch.inf)
    for sequence, (firsts, ends) in enumerate(zip(starts.tolist(), ranges.ends.tolist(), strict=True)):
        pages = None if block_table is None else block_table[sequence, : -(-max(*ends, 0) // PAGE_KEYS)]
        values, scales = _keys_of(keys, pages)
        for query, (start, end) in enumerate(zip(firsts, ends, strict=True)):
            shift = start if ranges.relative else 0
            end = min(end - ranges.staggered * (queries - 1 - query), len(values), shift + columns)
            if start < end:
                scores = values.new_empty(heads, end - start)
                torch.mm(widen(q[sequence, query]), values[start:end].T, out=scores)  # autocast spares `out=`
                logits = scores.relu_().mul_(weights[sequence, query, :, None]).sum(0) * scales[start:end]
                out[sequence * queries + query, start - shift : end - shift] = logits
