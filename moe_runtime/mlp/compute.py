"""The experts' forward pass over permuted rows. `run_experts` is every caller's, in serving and in training."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from moe_kernels.activations import SWIGLU, Activation
from moe_kernels.backend import Kernels
from moe_kernels.formats import (
    FEED_WORDS,
    Down,
    ExpertKind,
    FloatWeight,
    Fp8Weight,
    GateUp,
    Quantized,
    StoredWeight,
    Weight,
    is_aligned,
    split_gate_up,
    up_offset_of,
)
from moe_kernels.launch_cache import mark_not_replayable
from moe_kernels.records import PermutedRows, WeightSource
from moe_runtime.mlp.saved import SavedActivations
from moe_scheduling.workspace import Arena


class Factors(NamedTuple):
    """A LoRA adapter, which adds b @ a to each expert's weight [N, K]."""

    a: Tensor  # [E, r, K]
    b: Tensor  # [E, N, r]


class Adapters(NamedTuple):
    """For gate_up and down. A backward pass fills in the gradients."""

    factors: tuple[Factors | None, ...]
    gradients: list[Factors | None]


class MlpWeights(NamedTuple):
    """What a rank's experts compute. The weights' formats and the activation are the values of its fields."""

    gate_up: tuple[Weight, ...]  # one weight [E, 2I, H], or [E, I, H] without a gate; or gate and up apart
    down: Weight  # [E, H, I]
    activation: Activation = SWIGLU
    biases: tuple[Tensor, Tensor] | None = None  # of gate_up and of down
    transposed: tuple[Fp8Weight, Fp8Weight] | None = None  # gate_up and down for the backward pass, if they are cached
    adapters: Adapters | None = None  # `low_rank` computes with these

    @property
    def kind(self) -> ExpertKind:
        activation, weight_format, (_, hidden, intermediate) = self.activation, self.down.format, self.down.shape
        up_offset = up_offset_of(activation, weight_format, intermediate) if len(self.gate_up) == 1 else 0
        return ExpertKind(
            activation, self.biases is not None, weight_format, up_offset, is_aligned(hidden, intermediate)
        )

    def tensors(self) -> tuple[tuple[Tensor | None, ...] | None, ...]:
        """For the launch cache."""
        return *self.gate_up, self.down, self.biases, *(self.transposed or ())

    def as_fp8(self, kernels: Kernels) -> Self:
        """With any float weights quantised into torch's memory: once for all of a call's chunks."""
        *gate_up, down = (w.as_fp8(kernels) if isinstance(w, FloatWeight) else w for w in (*self.gate_up, self.down))
        return self._replace(gate_up=tuple(gate_up), down=down)

    def bias(self, index: int) -> Tensor | None:
        """In FP32, as the kernels read it."""
        if self.biases is None:
            return None
        if self.biases[index].dtype != torch.float32:
            mark_not_replayable()
        return self.biases[index].detach().float()


def stored_weight(kernels: Kernels, weight: Weight, arena: Arena) -> StoredWeight:
    return weight.as_fp8(kernels, arena.weight(weight.shape)) if isinstance(weight, FloatWeight) else weight


def source_of(weight: FloatWeight, rows: int, arena: Arena, transposed_shape: tuple[int, ...] = ()) -> WeightSource:
    """With room for the weight in FP8, which the GEMM fills. It may then quantise and multiply side by side."""
    out = arena.weight(transposed_shape or weight.shape)
    return WeightSource(weight.values.detach(), out, bool(transposed_shape), arena.dense((FEED_WORDS,)), rows)


def _gate_up(kernels: Kernels, weights: MlpWeights, arena: Arena) -> GateUp:
    parts, activation = tuple(stored_weight(kernels, part, arena) for part in weights.gate_up), weights.activation
    if len(parts) == 2:
        return GateUp(parts, 0, activation, weights.bias(0))
    return split_gate_up(parts[0], activation, weights.bias(0))


def _down(kernels: Kernels, weights: MlpWeights, arena: Arena) -> Down:
    return Down(stored_weight(kernels, weights.down, arena), weights.bias(1))


def both_weights(kernels: Kernels, weights: MlpWeights, arena: Arena) -> tuple[GateUp, Down]:
    return _gate_up(kernels, weights, arena), _down(kernels, weights, arena)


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
    shape, (experts, hidden, intermediate) = _shape_of(rows), weights.down.shape
    x, row_to_token, activations = rows.rows, rows.row_to_token, arena.quantized((*shape, intermediate))
    with arena.temporaries():
        # What is saved is a copy of each token. Where gathering from those is slower, their rows are a temporary.
        sizes = hidden, intermediate, weights.activation.halves
        if saved and row_to_token is not None and not kernels.gathers(shape[0], experts, None, *sizes):
            x, row_to_token = rows_of_tokens(kernels, x, saved, arena), None
        source = None
        if saved and len(weights.gate_up) == 1 and isinstance(masters := weights.gate_up[0], FloatWeight):
            source = source_of(masters, saved.likely_rows, arena)
            weights = weights._replace(gate_up=(Fp8Weight(*source.out),))
        kernels.first_gemm(
            x,
            _gate_up(kernels, weights, arena),
            rows.counts,
            rows.row_weights,
            activations,
            batch_invariant,
            row_to_token,
            saved.pair_in_layout(saved.gate_up) if saved else None,
            source,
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
    shape, (_, hidden, intermediate) = _shape_of(rows), weights.down.shape
    if saved is None:  # for few rows, one launch runs both GEMMs
        out = arena.rows((*shape, hidden), torch.bfloat16) if out is None else out
        both = both_weights(kernels, weights, arena)
        kernels.both_gemms(rows, both, arena.quantized((*shape, intermediate)), out, batch_invariant)
        return out
    activations = first_gemm(kernels, rows, weights, arena, batch_invariant, saved)
    out = arena.rows((*shape, hidden), torch.bfloat16) if out is None else out
    kernels.second_gemm(
        activations, _down(kernels, weights, arena), rows.counts, rows.row_weights, out, batch_invariant
    )
    return out
