"""The experts' forward and backward pass over rows that are laid out. On a GPU the host reads no count."""

from typing import NamedTuple

import torch
from torch import Tensor

from moe_kernels import tiles
from moe_kernels.backend import training_kernels_for
from moe_kernels.formats import (
    BLOCK,
    Quantized,
    SwigluGradients,
    blocks,
    empty_columns,
    empty_quantized,
    empty_rows,
    empty_stretches,
)
from moe_runtime.autograd.operands import Weights
from moe_scheduling.kept import Kept


class Target(NamedTuple):
    """Where a weight's gradient goes."""

    out: Tensor
    adds: bool = False


def _cut(weights: Quantized, axis: int, size: int) -> Quantized:
    """Without the zeros that fill this axis up to whole blocks."""
    return (weights[0].narrow(axis, 0, size), weights[1]) if size % BLOCK else weights


class RowPass:
    """Works on what a forward pass keeps.

    Its tokens have slots, which name their rows; without slots the tokens are the rows. With a `capacity` the
    rows are those of a masked layout, flattened.
    """

    def __init__(self, kept: Kept, capacity: int | None = None, batch_invariant: bool = False) -> None:
        self._kept, self._capacity, self._invariant = kept, capacity, batch_invariant
        self._sizes, self._device = kept.sizes, kept.block.device
        self._sources = kept.sources if kept.sizes.slots else None
        self._kernels = training_kernels_for(self._device)

    def _shaped(self, rows: Tensor) -> Tensor:
        return rows if self._capacity is None else rows.unflatten(0, (self._sizes.experts, self._capacity))

    def _pair(self, rows: Quantized) -> Quantized:
        return self._shaped(rows[0]), self._shaped(rows[1])

    def _new_rows(self, width: int) -> Quantized:
        return empty_quantized((self._sizes.rows, width), self._device)

    def _rows_of(self, tokens: Quantized) -> Quantized:
        if self._sources is None:
            return tokens
        rows = self._new_rows(self._sizes.hidden)
        self._kernels.spread_rows(tokens, rows, self._kept.positions)
        return rows

    def _multiply(self, rows: Quantized, weights: Quantized, out: Tensor) -> Tensor:
        self._kernels.grouped_gemm(self._pair(rows), weights, self._kept.counts, self._shaped(out), self._invariant)
        return out

    def forward(self, weights: Weights, out: Tensor | None) -> None:
        """Fills `kept.gate_up`, and with the bits that serving gives the live rows of `out`, BF16 [R, H]."""
        kept, sizes, (gate_up, down) = self._kept, self._sizes, weights.for_forward()
        mean = tiles.mean_rows(sizes.rows, sizes.experts, None)
        sources = self._sources if tiles.gathers(mean, sizes.hidden, sizes.intermediate) else None
        activations = self._new_rows(sizes.intermediate)
        self._kernels.grouped_swiglu(
            self._pair(self._rows_of(kept.tokens) if sources is None else kept.tokens),
            gate_up,
            kept.counts,
            self._shaped(kept.row_weights),
            self._pair(activations),
            self._invariant,
            sources,
            self._pair(kept.gate_up),
        )
        if out is not None:
            self._multiply(activations, down, out)

    def backward(
        self,
        gradient: Quantized,
        weights: Weights,
        of_rows: Tensor | None,
        of_gate_up: Target | None,
        of_down: Target | None,
        scale: float = 1.0,
    ) -> Tensor:
        """Writes the gradients that are not None, given each token's. Those of the weights are times `scale`.

        `of_rows` is BF16 [R, H], and only its live rows are written. Returns the gradients of the rows' weights,
        FP32 [R + 1], which are zero for dead rows and at index -1.
        """
        kept, kernels, (_, _, rows, experts, hidden, intermediate) = self._kept, self._kernels, self._sizes
        of_row_weights = torch.zeros(blocks(intermediate), rows + 1, dtype=torch.float32, device=self._device)
        if not (rows and experts and hidden and intermediate):
            for target in (of_gate_up, of_down, None if of_rows is None else Target(of_rows)):
                if target is not None and not target.adds:
                    target.out.zero_()
            return of_row_weights.sum(0)

        stretches, width = empty_stretches(rows, experts, self._device), blocks(intermediate) * BLOCK
        masked = self._capacity is not None
        kernels.find_stretches(kept.counts, self._capacity if masked else rows, masked, stretches)

        def columns_of(tokens: Quantized) -> Quantized:
            columns = empty_columns(hidden, stretches)
            kernels.transpose_rows(tokens, self._sources, stretches, columns, scale)
            return columns

        of_activations = empty_rows((rows, width), torch.bfloat16, self._device)
        self._multiply(self._rows_of(gradient), _cut(weights.transposed_down(), 2, hidden), of_activations)
        inner = SwigluGradients(
            of_row_weights,
            None if of_rows is None else self._new_rows(2 * width),
            None if of_gate_up is None else empty_columns(2 * intermediate, stretches),
            None if of_down is None else empty_columns(intermediate, stretches),
        )
        kernels.swiglu_gradient(of_activations, kept.gate_up, kept.row_weights, stretches, intermediate, inner)
        del of_activations
        if of_down is not None:
            kernels.weight_gradient(columns_of(gradient), inner.activations, stretches.sizes, *of_down)
        if of_gate_up is not None:
            kernels.weight_gradient(inner.columns, columns_of(kept.tokens), stretches.sizes, *of_gate_up)
        if of_rows is not None and inner.rows is not None:
            self._multiply(inner.rows, _cut(weights.transposed_gate_up(), 1, hidden), of_rows)
        return of_row_weights.sum(0)


def gradient_dtype(weight: Tensor) -> torch.dtype:
    """What the GEMM writes for this weight. Autograd casts it to the weight's type."""
    return torch.bfloat16 if weight.dtype == torch.bfloat16 else torch.float32
