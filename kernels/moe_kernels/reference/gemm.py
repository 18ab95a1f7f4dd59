"""Grouped GEMMs, expert by expert. These read the counts on the host."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import silu

from moe_kernels.formats import GateUp, Quantized
from moe_kernels.reference.quantization import WeightDecoder, decode, encode

Rows = tuple[int, slice] | tuple[slice]


def _groups(x: Quantized, counts: Tensor, batch_invariant: bool) -> Iterator[tuple[int, Rows, Tensor]]:
    """Each expert that has rows, with their index and their numbers."""
    values, scales = x
    masked, start = values.dim() == 3, 0
    for expert, count in enumerate(counts.tolist()):
        if count > 0:
            rows: Rows = (expert, slice(count)) if masked else (slice(start, start + count),)
            yield expert, rows, decode((values[rows], scales[rows]), _precision(batch_invariant))
            start += count


def _precision(batch_invariant: bool) -> torch.dtype:
    """A library's matmul sums in an order that depends on the row count. In FP64 that is lost in the final rounding."""
    return torch.float64 if batch_invariant else torch.float32


def _project(rows: Tensor, weights: Tensor) -> Tensor:
    return torch.mm(rows, weights.T, out=rows.new_empty(len(rows), len(weights)))  # with `out`, autocast stays away


@torch.no_grad()
def grouped_gemm(x: Quantized, weights: Quantized, counts: Tensor, out: Tensor, batch_invariant: bool = False) -> None:
    """Writes the live rows of `out`. See `moe_kernels.grouped_gemm`."""
    if not out.numel():
        return
    decoded = WeightDecoder(weights, _precision(batch_invariant))
    for expert, rows, numbers in _groups(x, counts, batch_invariant):
        out[rows] = _project(numbers, decoded(expert)).float()


@torch.no_grad()
def grouped_swiglu(
    x: Quantized,
    weights: GateUp,
    counts: Tensor,
    row_weights: Tensor | None,
    out: Quantized,
    batch_invariant: bool = False,
) -> None:
    """Writes the live rows of `out`. See `moe_kernels.grouped_swiglu`."""
    if not out[0].numel():
        return
    gate = WeightDecoder(weights.gate, _precision(batch_invariant))
    up = WeightDecoder(weights.up, _precision(batch_invariant), weights.up_offset)
    for expert, rows, numbers in _groups(x, counts, batch_invariant):
        values, scales = encode(silu(_project(numbers, gate(expert))) * _project(numbers, up(expert)))
        out[0][rows] = values
        out[1][rows] = scales if row_weights is None else scales * row_weights[rows][:, None]
