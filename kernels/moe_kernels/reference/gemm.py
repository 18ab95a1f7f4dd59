"""GEMMs, expert by expert. These read the counts on the host."""

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from moe_kernels.formats import BLOCK, FP8, GateUp, Quantized
from moe_kernels.records import Runs
from moe_kernels.reference.quantization import WeightDecoder, decode, encode


class _LiveRows:
    """The rows that the counts cover, decoded and packed."""

    def __init__(self, x: Quantized, counts: Tensor, batch_invariant: bool) -> None:
        values, scales = x
        capacity = values.shape[-2]
        counts = counts.clamp(0, capacity)
        self.index: Tensor | slice
        if values.dim() == 3:
            self.index = torch.arange(capacity, device=values.device) < counts[:, None]
            self._ends = counts.cumsum(0).tolist()
        else:
            self._ends = counts.cumsum(0).clamp(max=capacity).tolist()
            self.index = slice(self._ends[-1])
        # A library's matmul sums in an order that depends on the row count. In FP64 the final rounding hides that.
        precision = torch.float64 if batch_invariant else torch.float32
        self._numbers = decode((values.view(torch.uint8)[self.index].view(values.dtype), scales[self.index]), precision)

    def times(self, weights: Quantized, offset: int = 0) -> Tensor:
        """Each row times its expert's weights, whose first row is row `offset` of its block of scales."""
        decoded = WeightDecoder(weights, self._numbers.dtype, offset)
        out = self._numbers.new_empty(len(self._numbers), weights[0].shape[1])
        for expert, (start, end) in enumerate(zip([0, *self._ends], self._ends, strict=False)):
            if end > start:
                torch.mm(self._numbers[start:end], decoded(expert).T, out=out[start:end])  # autocast spares `out=`
        return out

    def write(self, rows: Quantized, out: Quantized) -> None:
        out[0].view(torch.uint8)[self.index], out[1][self.index] = rows[0].view(torch.uint8), rows[1]


@torch.no_grad()
def grouped_gemm(
    x: Quantized,
    weights: Quantized,
    counts: Tensor | Runs,
    out: Tensor,
    batch_invariant: bool = False,
    max_sms: int | None = None,
) -> None:
    """Writes the live rows of `out`. See `moe_kernels.grouped_gemm`."""
    if isinstance(counts, Runs):
        for size, start, owner in zip(*(part.tolist() for part in counts), strict=True):
            if size:
                at = slice(start, start + size)
                dense_gemm((x[0][at], x[1][at]), (weights[0][owner], weights[1][owner]), out[at])
    elif out.numel() and len(counts):
        rows = _LiveRows(x, counts, batch_invariant)
        out[rows.index] = rows.times(weights).float().to(out.dtype)


def dense_gemm(x: Quantized, weights: Quantized, out: Tensor, max_sms: int | None = None) -> None:
    """See `moe_kernels.dense_gemm`. No tensor is empty."""
    grouped_gemm(x, (weights[0][None], weights[1][None]), torch.tensor([len(out)], device=out.device), out)


@torch.no_grad()
def grouped_swiglu(
    x: Quantized,
    weights: GateUp,
    counts: Tensor,
    row_weights: Tensor | None,
    out: Quantized,
    batch_invariant: bool = False,
    row_to_token: Tensor | None = None,
    saved: Quantized | None = None,
) -> None:
    """Writes the live rows of `out`. See `moe_kernels.grouped_swiglu`. `row_to_token` gathers x's rows.

    `saved` gets gate and then up, each filled with zeros to whole blocks. The order within a block is not fixed.
    """
    if not out[0].numel() or not len(counts):
        return
    if row_to_token is not None:
        x = x[0].view(torch.uint8)[row_to_token].view(FP8), x[1][row_to_token]
    rows = _LiveRows(x, counts, batch_invariant)
    gate, up = rows.times(weights.gate), rows.times(weights.up, weights.up_offset)
    values, scales = encode(silu(gate) * up)
    rows.write((values, scales if row_weights is None else scales * row_weights[rows.index][:, None]), out)
    if saved is not None:
        rows.write(encode(torch.cat([pad(half, (0, -half.shape[1] % BLOCK)) for half in (gate, up)], 1)), saved)
