"""The experts' forward pass over permuted rows. `run_experts` is every caller's, in serving and in training."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from moe_kernels.activations import SWIGLU, Activation
from moe_kernels.backend import Kernels
from moe_kernels.formats import Fp8Weight, GateUp, Quantized, Weight, split_gate_up
from moe_kernels.records import PermutedRows
from moe_runtime.mlp.saved import SavedActivations
from moe_scheduling.workspace import Arena


class MlpWeights(NamedTuple):
    """What a rank's experts compute. The weights' formats and the activation are the values of its fields."""

    gate_up: tuple[Weight, ...]  # one weight [E, 2I, H], or [E, I, H] without a gate; or gate and up apart
    down: Weight  # [E, H, I]
    activation: Activation = SWIGLU
    biases: tuple[Tensor, Tensor] | None = None  # FP32, of gate_up and of down
    transposed: tuple[Fp8Weight, Fp8Weight] | None = None  # gate_up and down for the backward pass, if they are cached

    @property
    def is_fused(self) -> bool:
        """Whether the first GEMM applies the activation itself. Only such experts have a backward pass."""
        return self.biases is None and self.activation == SWIGLU

    def tensors(self) -> tuple[tuple[Tensor, ...] | None, ...]:
        """For the launch cache."""
        return *self.gate_up, self.down, self.biases, *(self.transposed or ())

    def as_fp8(self, kernels: Kernels) -> Self:
        """With any float weights quantised into torch's memory: once for all of a call's chunks."""
        return self._replace(gate_up=tuple(w.as_fp8(kernels) for w in self.gate_up), down=self.down.as_fp8(kernels))


def _for_gemm(kernels: Kernels, weight: Weight, arena: Arena) -> Fp8Weight:
    return weight.as_fp8(kernels, None if weight.copy_shape is None else arena.weight(weight.copy_shape))


def _halves(kernels: Kernels, weights: MlpWeights, arena: Arena) -> GateUp:
    first, *second = (_for_gemm(kernels, part, arena) for part in weights.gate_up)
    return GateUp(first, second[0]) if second else split_gate_up(first)


def _shape_of(rows: PermutedRows) -> tuple[int, ...]:
    """[R], or [E, capacity]."""
    return rows.rows[0].shape[:-1] if rows.row_to_token is None else rows.row_to_token.shape


def rows_of_tokens(kernels: Kernels, tokens: Quantized, saved: SavedActivations, arena: Arena) -> Quantized:
    """A copy of each token in the row of each of its slots."""
    rows = arena.quantized((saved.sizes.rows, saved.sizes.hidden))
    kernels.quantize_scatter(tokens, rows, saved.slot_to_row)
    return rows


def first_gemm(
    kernels: Kernels,
    rows: PermutedRows,
    weights: MlpWeights,
    arena: Arena,
    batch_invariant: bool = False,
    saved: SavedActivations | None = None,
) -> Quantized:
    """The rows' weighted activations, in FP8. `saved.gate_up` gets what the GEMM has given the activation."""
    shape, (experts, hidden, intermediate) = _shape_of(rows), weights.down.values.shape
    x, row_to_token, activations = rows.rows, rows.row_to_token, arena.quantized((*shape, intermediate))
    if not weights.is_fused:
        sums = arena.rows((*shape, weights.activation.halves * intermediate), torch.bfloat16)
        for part, columns in zip(weights.gate_up, sums.chunk(len(weights.gate_up), -1), strict=True):
            kernels.grouped_gemm(x, _for_gemm(kernels, part, arena), rows.counts, columns, batch_invariant)
        bias = weights.biases[0] if weights.biases else None
        kernels.activate_rows(sums, rows.counts, bias, rows.row_weights, weights.activation, activations)
        return activations
    with arena.temporaries():
        # What is saved is a copy of each token. Where gathering from those is slower, their rows are a temporary.
        if saved and row_to_token is not None and not kernels.gathers(shape[0], experts, None, hidden, intermediate):
            x, row_to_token = rows_of_tokens(kernels, x, saved, arena), None
        kernels.grouped_swiglu(
            x,
            _halves(kernels, weights, arena),
            rows.counts,
            rows.row_weights,
            activations,
            batch_invariant,
            row_to_token,
            saved.pair_in_layout(saved.gate_up) if saved else None,
        )
    return activations


def run_experts(
    kernels: Kernels,
    rows: PermutedRows,
    weights: MlpWeights,
    arena: Arena,
    out: Tensor | None = None,
    batch_invariant: bool = False,
    saved: SavedActivations | None = None,
) -> Tensor:
    """Each live row's weighted output, in BF16: in `out`, or else in the arena. `saved` changes no bit of it."""
    shape, (_, hidden, intermediate) = _shape_of(rows), weights.down.values.shape
    if weights.is_fused and saved is None:  # for few rows, one launch runs both GEMMs
        out = arena.rows((*shape, hidden), torch.bfloat16) if out is None else out
        both = _halves(kernels, weights, arena), _for_gemm(kernels, weights.down, arena)
        kernels.swiglu_mlp(rows, both, arena.quantized((*shape, intermediate)), out, batch_invariant)
        return out
    activations = first_gemm(kernels, rows, weights, arena, batch_invariant, saved)
    out = arena.rows((*shape, hidden), torch.bfloat16) if out is None else out
    kernels.grouped_gemm(activations, _for_gemm(kernels, weights.down, arena), rows.counts, out, batch_invariant)
    if weights.biases:
        kernels.add_bias(out, rows.counts, weights.biases[1], rows.row_weights)
    return out
