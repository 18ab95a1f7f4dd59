"""What follows each GEMM on the unfused path. Rows past the counts are left alone."""

import torch
from torch import Tensor
from torch.nn.functional import gelu

from moe_kernels.activations import Activation, Gate
from moe_kernels.formats import Quantized
from moe_kernels.reference.quantization import encode


def _live(rows: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """A mask of the rows that the counts cover, and the expert of each."""
    index = torch.arange(rows.shape[-2], device=rows.device)
    if rows.dim() == 3:
        live = index < counts[:, None]
        return live, live.nonzero()[:, 0]
    owners = torch.searchsorted(counts.clamp(min=0).cumsum(0), index, right=True)
    return owners < len(counts), owners[owners < len(counts)]


def _activate(activation: Activation, rows: Tensor) -> Tensor:
    if activation.name == "relu2":
        return rows.relu().square()
    gate, up = rows.chunk(2, -1)
    if activation.name == "swiglu":
        return Gate(activation.alpha, activation.limit, activation.shift)(gate, up)
    return gelu(gate, approximate="tanh" if activation.name == "geglu_tanh" else "none") * up


@torch.no_grad()
def activate_rows(
    gate_up: Tensor,
    counts: Tensor,
    bias: Tensor | None,
    row_weights: Tensor | None,
    activation: Activation,
    out: Quantized,
) -> None:
    """Adds `bias` to the first GEMM's BF16 rows, and quantises their activation times the rows' weights."""
    live, owners = _live(gate_up, counts)
    sums = gate_up[live].float() if bias is None else gate_up[live] + bias[owners]
    # In FP32 the last bit of a sigmoid depends on its place in the batch.
    values, scales = encode(_activate(activation, sums.double()))
    out[0].view(torch.uint8)[live] = values.view(torch.uint8)
    out[1][live] = scales if row_weights is None else scales * row_weights[live][:, None]


@torch.no_grad()
def add_bias(rows: Tensor, counts: Tensor, bias: Tensor, row_weights: Tensor | None) -> None:
    """Adds `bias` [E, H] times the rows' weights to BF16 rows, in place."""
    live, owners = _live(rows, counts)
    terms = bias[owners] if row_weights is None else bias[owners] * row_weights[live][:, None]
    rows[live] = (rows[live] + terms).to(rows.dtype)
