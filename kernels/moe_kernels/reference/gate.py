"""What follows each GEMM of experts that have biases or a `Gate`. Rows past the counts are left alone."""

import torch
from torch import Tensor

from moe_kernels.formats import Quantized
from moe_kernels.gate import Gate
from moe_kernels.reference.quantization import encode


def _live(rows: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """A mask of the rows that the counts cover, and the expert of each."""
    index = torch.arange(rows.shape[-2], device=rows.device)
    if rows.dim() == 3:
        live = index < counts[:, None]
        return live, live.nonzero()[:, 0]
    owners = torch.searchsorted(counts.clamp(min=0).cumsum(0), index, right=True)
    return owners < len(counts), owners[owners < len(counts)]


@torch.no_grad()
def gate_rows(
    gate_up: Tensor, counts: Tensor, bias: Tensor | None, row_weights: Tensor | None, gate: Gate, out: Quantized
) -> None:
    """Adds `bias` [E, 2I] to BF16 rows of gate and then up, and quantises `gate` of them times the rows' weights."""
    live, owners = _live(gate_up, counts)
    sums = gate_up[live].float() if bias is None else gate_up[live] + bias[owners]
    # In FP32 the last bit of a sigmoid depends on its place in the batch.
    values, scales = encode(gate(*sums.double().chunk(2, -1)))
    out[0].view(torch.uint8)[live] = values.view(torch.uint8)
    out[1][live] = scales if row_weights is None else scales * row_weights[live][:, None]


@torch.no_grad()
def add_bias(rows: Tensor, counts: Tensor, bias: Tensor, row_weights: Tensor | None) -> None:
    """Adds `bias` [E, H] times the rows' weights to BF16 rows, in place."""
    live, owners = _live(rows, counts)
    terms = bias[owners] if row_weights is None else bias[owners] * row_weights[live][:, None]
    rows[live] = (rows[live] + terms).to(rows.dtype)
