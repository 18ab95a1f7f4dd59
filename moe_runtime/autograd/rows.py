"""The experts' forward and backward pass over rows that are laid out. On a GPU the host reads no count."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from moe_kernels import recording, tiles
from moe_kernels.backend import training_kernels_for
from moe_kernels.formats import BLOCK, FP8, Quantized, Stretches, SwigluGradients, blocks
from moe_runtime.autograd.operands import Weights
from moe_scheduling.arena import Arena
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

    def __init__(self, kept: Kept, arena: Arena, capacity: int | None = None, batch_invariant: bool = False) -> None:
        self._kept, self._arena, self._capacity, self._invariant = kept, arena, capacity, batch_invariant
        self._sizes, self._sources = kept.sizes, kept.sources if kept.sizes.slots else None
        self._kernels, self._room = training_kernels_for(arena.device), partial(arena.quantized, block_rows=BLOCK)

    def _shaped(self, rows: Tensor) -> Tensor:
        return rows if self._capacity is None else rows.unflatten(0, (self._sizes.experts, self._capacity))

    def _pair(self, rows: Quantized) -> Quantized:
        return self._shaped(rows[0]), self._shaped(rows[1])

    def _new_rows(self, width: int) -> Quantized:
        return self._arena.quantized((self._sizes.rows, width))

    def _new_columns(self, columns: int, stretches: Stretches) -> Quantized:
        """A weight gradient's flat operand: each expert's rows, transposed, with a scale for a column's stretch."""
        most = stretches.table.shape[0]
        values, scales = (
            self._arena.rows((most * columns, BLOCK), FP8),
            self._arena.dense((most, columns), torch.float32),
        )
        return values.view(-1), scales.T

    def _rows_of(self, tokens: Quantized) -> Quantized:
        if self._sources is None:
            return tokens
        rows = self._new_rows(self._sizes.hidden)
        self._kernels.spread_rows(tokens, rows, self._kept.positions)
        return rows

    def _columns_of(self, tokens: Quantized, stretches: Stretches, scale: float) -> Quantized:
        columns = self._new_columns(self._sizes.hidden, stretches)
        self._kernels.transpose_rows(tokens, self._sources, stretches, columns, scale)
        return columns

    def _multiply(self, rows: Quantized, weights: Quantized, out: Tensor) -> Tensor:
        self._kernels.grouped_gemm(self._pair(rows), weights, self._kept.counts, self._shaped(out), self._invariant)
        return out

    def _find_stretches(self) -> Stretches:
        rows, experts, masked = self._sizes.rows, self._sizes.experts, self._capacity is not None
        most = (rows + min(rows, experts) * (BLOCK - 1)) // BLOCK  # for any split of the rows
        stretches = Stretches(self._arena.dense((most, 4)), self._arena.dense((experts,)))
        self._kernels.find_stretches(self._kept.counts, self._capacity if masked else rows, masked, stretches)
        return stretches

    def activate(self, weights: Weights) -> Quantized:
        """The first GEMM and the activation. Fills `kept.gate_up`."""
        kept, sizes, activations = self._kept, self._sizes, self._new_rows(self._sizes.intermediate)
        mean = tiles.mean_rows(sizes.rows, sizes.experts, None)
        sources = self._sources if tiles.gathers(mean, sizes.hidden, sizes.intermediate) else None
        with self._arena.lending():
            self._kernels.grouped_swiglu(
                self._pair(self._rows_of(kept.tokens) if sources is None else kept.tokens),
                weights.quantized_gate_up(self._room),
                kept.counts,
                self._shaped(kept.row_weights),
                self._pair(activations),
                self._invariant,
                sources,
                self._pair(kept.gate_up),
            )
        return activations

    def project(self, activations: Quantized, weights: Weights, out: Tensor) -> Tensor:
        """The second GEMM. The live rows of `out`, BF16 [R, H], get the bits that serving gives them."""
        return self._multiply(activations, weights.quantized_down(self._room), out)

    def backward(
        self,
        gradient: Quantized,
        weights: Weights,
        of_row_weights: Tensor,
        wants_rows: bool,
        of_gate_up: Target | None,
        of_down: Target | None,
        scale: float = 1.0,
    ) -> Quantized | None:
        """Given each token's gradient, writes the weights' that are not None, times `scale`.

        `of_row_weights` is as `SwigluGradients.row_weights`, and only its live rows are written. With `wants_rows`
        the result is what `carry_back` takes.
        """
        kept, kernels, arena = self._kept, self._kernels, self._arena
        _, _, rows, experts, hidden, intermediate = self._sizes
        if not (rows and experts and hidden and intermediate):
            recording.spoil()
            for target in (of_gate_up, of_down):
                if target is not None and not target.adds:
                    target.out.zero_()
            return None

        stretches, width = self._find_stretches(), blocks(intermediate) * BLOCK
        of_halves = self._new_rows(2 * width) if wants_rows else None
        with arena.lending():
            inner = SwigluGradients(
                of_row_weights,
                of_halves,
                None if of_gate_up is None else self._new_columns(2 * intermediate, stretches),
                None if of_down is None else self._new_columns(intermediate, stretches),
            )
            self._through_activation(gradient, weights, stretches, inner)
            if of_down is not None:
                with arena.lending():
                    kernels.weight_gradient(
                        self._columns_of(gradient, stretches, scale), inner.activations, stretches.sizes, *of_down
                    )
            if of_gate_up is not None:
                columns = self._columns_of(kept.tokens, stretches, scale)
                kernels.weight_gradient(inner.columns, columns, stretches.sizes, *of_gate_up)
        return of_halves

    def _through_activation(
        self, gradient: Quantized, weights: Weights, stretches: Stretches, out: SwigluGradients
    ) -> None:
        kept, (_, _, rows, _, hidden, intermediate) = self._kept, self._sizes
        with self._arena.lending():
            of_activations = self._arena.rows((rows, blocks(intermediate) * BLOCK), torch.bfloat16)
            self._multiply(
                self._rows_of(gradient), _cut(weights.transposed_down(self._room), 2, hidden), of_activations
            )
            self._kernels.swiglu_gradient(of_activations, kept.gate_up, kept.row_weights, stretches, intermediate, out)

    def carry_back(self, of_halves: Quantized | None, weights: Weights, out: Tensor) -> Tensor:
        """Writes the gradients of the live rows to `out`, BF16 [R, H]."""
        if of_halves is not None:
            self._multiply(of_halves, _cut(weights.transposed_gate_up(self._room), 1, self._sizes.hidden), out)
        return out


def gradient_dtype(weight: Tensor) -> torch.dtype:
    """What the GEMM writes for this weight. Autograd casts it to the weight's type."""
    return torch.bfloat16 if weight.dtype == torch.bfloat16 else torch.float32
