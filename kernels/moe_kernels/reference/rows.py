"""Quantisation, permutation and combine.

`slot_to_row` is int32 [tokens, slots] and dense: the row that each slot of each token has, or -1 for none.
Every FP8 or BF16 matrix of rows has aligned rows (`formats.empty_rows`), whose padding may be overwritten.
"""

import torch
from torch import Tensor

from moe_kernels.formats import BLOCK, Quantized
from moe_kernels.reference.quantization import encode


@torch.no_grad()
def quantize_scatter(
    x: Tensor | Quantized,
    out: Quantized,
    slot_to_row: Tensor | None = None,
    weights: tuple[Tensor, Tensor] | None = None,
    counts: Tensor | None = None,
) -> None:
    """Writes each row of x [tokens, H] to its slots' rows in `out`, quantised first if x is a float tensor.

    Without `slot_to_row` row t goes to row t; `counts` then says that x is a flattened masked layout whose
    padding may be skipped. weights: a source [tokens, slots] and a dense FP32 target [rows], permuted alike.
    """
    values, scales = encode(x) if isinstance(x, Tensor) else x
    source: Tensor | slice = slice(None)
    target: Tensor | slice = slice(None)
    if slot_to_row is not None:
        source, slots = (slot_to_row >= 0).nonzero(as_tuple=True)
        target = slot_to_row[source, slots].long()
        if weights is not None:
            weights[1][target] = weights[0][source, slots].float()
    out[0].view(torch.uint8)[target] = values.view(torch.uint8)[source]
    out[1][target] = scales[source]


@torch.no_grad()
def quantize_blocks(x: Tensor, out: Quantized) -> None:
    """Quantises [N, K] or [E, N, K] in 128x128 blocks."""
    for index in range(len(x)) if x.dim() == 3 else [slice(None)]:
        out[0][index], out[1][index] = encode(x[index], BLOCK)


@torch.no_grad()
def combine_rows(y: Tensor, slot_to_row: Tensor, out: Tensor) -> None:
    """Sums each token's rows of the BF16 `y` into `out` [tokens, H], in FP32 and in the order of its slots."""
    total = torch.zeros(out.shape, dtype=torch.float32, device=out.device)
    for rows in slot_to_row.T if len(y) else ():
        total += y[rows.clamp(min=0)].masked_fill_(rows[:, None] < 0, 0)
    out.copy_(total)
