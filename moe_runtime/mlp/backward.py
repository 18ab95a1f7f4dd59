"""The experts' backward pass over permuted rows. On a GPU the host reads no count."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from moe_kernels import tiles
from moe_kernels.activations import Activation
from moe_kernels.backend import Kernels
from moe_kernels.formats import BLOCK, FP8, FloatWeight, Fp8Weight, Quantized, Weight, blocks, part_of, split_gate_up
from moe_kernels.launch_cache import mark_not_replayable
from moe_kernels.records import BAND, ActivationGradients, BiasGradients, KBlocks, WeightSource
from moe_runtime.mlp.compute import MlpWeights, rows_of_tokens, source_of
from moe_runtime.mlp.saved import SavedActivations
from moe_scheduling.workspace import Arena

AllocateWeight = Callable[[tuple[int, ...]], Quantized]  # gives FP8 weights of this shape to write
_DEQUANTIZED_VALUES = 1 << 26  # at once, unless one expert has more


class GradientTarget(NamedTuple):
    """Where a weight's gradient goes."""

    out: Tensor
    accumulate: bool = False


class WeightGradients(NamedTuple):
    """The weights' gradients that a backward pass writes. None is not wanted."""

    gate_up: GradientTarget | None = None
    down: GradientTarget | None = None
    scale: float = 1.0  # multiplies all four
    gate_up_bias: GradientTarget | None = None  # these two are FP32
    down_bias: GradientTarget | None = None

    @property
    def targets(self) -> tuple[GradientTarget | None, ...]:
        return self.gate_up, self.down, self.gate_up_bias, self.down_bias


def gradient_dtype(weight: Tensor) -> torch.dtype:
    """What the GEMM writes for this weight. Autograd casts it to the weight's type."""
    return torch.bfloat16 if weight.dtype == torch.bfloat16 else torch.float32


def _transpose(kernels: Kernels, weight: Weight, out: Quantized) -> None:
    if isinstance(weight, FloatWeight | Fp8Weight):
        return kernels.transpose_blocks(weight.operand, out)
    # Other formats have scales that would vary within a K block of the transposed weight, so it is quantised anew.
    mark_not_replayable()
    step = max(_DEQUANTIZED_VALUES // max(weight.shape[1] * weight.shape[2], 1), 1)
    for first in range(0, weight.shape[0], step):
        some = slice(first, first + step)
        kernels.transpose_blocks(part_of(weight, (some,)).dequantize(), (out[0][some], out[1][some]))
    return None


def _transposed_shape(part: Weight, parts: int = 1) -> tuple[int, int, int]:
    """[E, K, N] for weights [E, N, K], with the parts side by side. Zeros fill each up to whole blocks."""
    experts, rows, columns = part.shape
    return experts, blocks(columns) * BLOCK, parts * blocks(rows) * BLOCK


def _transposed(kernels: Kernels, parts: list[Weight], allocate: AllocateWeight) -> Fp8Weight:
    out, width = allocate(_transposed_shape(parts[0], len(parts))), blocks(parts[0].shape[1])
    for index, part in enumerate(parts):
        target = out[0].narrow(2, index * width * BLOCK, width * BLOCK), out[1].narrow(2, index * width, width)
        _transpose(kernels, part, target)
    return Fp8Weight(*out)


def _gate_and_up(weights: MlpWeights) -> list[Weight]:
    if len(weights.gate_up) == weights.activation.halves:
        return list(weights.gate_up)
    both, half = weights.gate_up[0], weights.down.shape[2]
    if isinstance(both, FloatWeight):
        return [FloatWeight(both.values[:, :half]), FloatWeight(both.values[:, half:])]
    (gate, up), offset, *_ = split_gate_up(both)
    if not offset:
        return [gate, up]
    mark_not_replayable()  # up rows that start inside a block of scales need new ones
    return [gate, FloatWeight(both.dequantize()[:, half:])]


def _transposed_gate_up(kernels: Kernels, weights: MlpWeights, allocate: AllocateWeight) -> Fp8Weight:
    return weights.transposed[0] if weights.transposed else _transposed(kernels, _gate_and_up(weights), allocate)


def _transposed_down(kernels: Kernels, weights: MlpWeights, allocate: AllocateWeight) -> Fp8Weight:
    return weights.transposed[1] if weights.transposed else _transposed(kernels, [weights.down], allocate)


def _both_forms(kernels: Kernels, weight: FloatWeight, allocate: AllocateWeight) -> tuple[Fp8Weight, Fp8Weight]:
    plain, transposed = allocate(weight.shape), allocate(_transposed_shape(weight))
    kernels.transpose_blocks(weight.values, transposed, plain)
    return Fp8Weight(*plain), Fp8Weight(*transposed)


def for_both_passes(
    kernels: Kernels, gate_up: FloatWeight, down: FloatWeight, activation: Activation, allocate: AllocateWeight
) -> MlpWeights:
    """The weights in FP8, plain and transposed. It allocates gate_up's two forms, and then down's."""
    masters = MlpWeights((gate_up,), down, activation)
    if masters.kind.up_offset:  # the up rows start inside a block, so the two forms have different scales
        first = gate_up.as_fp8(kernels, allocate(gate_up.shape)), _transposed_gate_up(kernels, masters, allocate)
    else:
        first = _both_forms(kernels, gate_up, allocate)
    second = _both_forms(kernels, down, allocate)
    return MlpWeights((first[0],), second[0], activation, transposed=(first[1], second[1]))


def _unpadded(weight: Fp8Weight, axis: int, size: int) -> Quantized:
    """Without the zeros that fill this axis up to whole blocks."""
    return (weight.values.narrow(axis, 0, size), weight.scales) if size % BLOCK else weight


class ExpertsBackward:
    """One backward pass. Each FP8 form of a weight is made for its GEMM, so that none outlives it."""

    def __init__(self, kernels: Kernels, saved: SavedActivations, weights: MlpWeights, arena: Arena) -> None:
        self._kernels, self._saved, self._weights, self._arena = kernels, saved, weights, arena
        self._sizes, self._row_to_token = saved.sizes, saved.row_to_token if saved.sizes.slots else None

    @property
    def partial_sums_shape(self) -> tuple[int, int]:
        """Of the FP32 table that, summed over its first axis, is the gradient of each row's weight."""
        sizes = self._sizes
        return blocks(sizes.intermediate) + (-(-sizes.hidden // BAND) if self._weights.biases else 0), sizes.rows

    def through_first_gemm(
        self, grad_output: Quantized, grad_row_weights: Tensor, targets: WeightGradients, wants_rows: bool
    ) -> Quantized | None:
        """From the gradient of each token's output to that of the first GEMM's. Writes the weights' gradients.

        `grad_row_weights` has `partial_sums_shape`, and only its live rows are written. With `wants_rows`
        the result is what `grad_rows` takes.
        """
        saved, kernels, arena, sizes = self._saved, self._kernels, self._arena, self._sizes
        if not (sizes.rows and sizes.experts and sizes.hidden and sizes.intermediate):
            mark_not_replayable()
            for target in targets.targets:
                if target is not None and not target.accumulate:
                    target.out.zero_()
            return None

        k_blocks, width = self._find_k_blocks(), blocks(sizes.intermediate) * BLOCK
        grad_gate_up = arena.quantized((sizes.rows, sizes.halves * width)) if wants_rows else None
        with arena.temporaries():
            inner = ActivationGradients(
                row_weights=grad_row_weights[: width // BLOCK],
                rows=grad_gate_up,
                columns=self._new_columns(sizes.halves * sizes.intermediate, k_blocks) if targets.gate_up else None,
                activations=self._new_columns(sizes.intermediate, k_blocks) if targets.down else None,
                sums=self._new_sums(targets.gate_up_bias, k_blocks),
            )
            self._through_activation(grad_output, k_blocks, inner)
            self._write_bias(targets.gate_up_bias, inner.sums, k_blocks, targets.scale)
            with arena.temporaries():
                columns = self._output_columns(grad_output, k_blocks, grad_row_weights[width // BLOCK :], targets)
                if targets.down and columns and inner.activations:
                    kernels.weight_gradient(columns, inner.activations, k_blocks.sizes, *targets.down)
                del columns
            if targets.gate_up and inner.columns:
                columns = self._columns_of(saved.tokens, k_blocks, targets.scale)
                kernels.weight_gradient(inner.columns, columns, k_blocks.sizes, *targets.gate_up)
        return grad_gate_up

    def grad_rows(self, grad_gate_up: Quantized | None, out: Tensor) -> Tensor:
        """Writes the gradients of the live rows to `out`, BF16 [R, H]."""
        if grad_gate_up is not None:
            weights, allocate = self._weights, self._arena.weight
            source = self._source(weights.gate_up[0]) if len(weights.gate_up) == 1 else None
            weight = Fp8Weight(*source.out) if source else _transposed_gate_up(self._kernels, weights, allocate)
            self._multiply(grad_gate_up, _unpadded(weight, 1, self._sizes.hidden), out, source)
        return out

    def _through_activation(self, grad_output: Quantized, k_blocks: KBlocks, out: ActivationGradients) -> None:
        saved, kernels, arena, sizes = self._saved, self._kernels, self._arena, self._sizes
        with arena.temporaries():
            grad_activations = arena.rows((sizes.rows, blocks(sizes.intermediate) * BLOCK), torch.bfloat16)
            self._through_second_gemm(grad_output, grad_activations)
            self._add_to_grad_activations(grad_output, grad_activations)
            activation = self._weights.activation
            kernels.activation_gradient(
                grad_activations, saved.gate_up, saved.row_weights, k_blocks, activation, sizes.intermediate, out
            )

    def _through_second_gemm(self, grad_output: Quantized, out: Tensor) -> None:
        kernels, arena, sizes = self._kernels, self._arena, self._sizes
        rows, row_to_token = grad_output, self._row_to_token
        if sizes.slots and not tiles.gathers_gradient(sizes.rows, sizes.hidden, sizes.intermediate):
            rows, row_to_token = rows_of_tokens(kernels, grad_output, self._saved, arena), None
        source = self._source(self._weights.down)
        weight = Fp8Weight(*source.out) if source else _transposed_down(kernels, self._weights, arena.weight)
        self._multiply(rows, _unpadded(weight, 2, sizes.hidden), out, source, row_to_token)

    def _add_to_grad_activations(self, grad_output: Quantized, grad_activations: Tensor) -> None:
        """For a subclass in which they reach the output by a further way."""

    def _output_columns(
        self, grad_output: Quantized, k_blocks: KBlocks, grad_row_weights: Tensor, targets: WeightGradients
    ) -> Quantized | None:
        """The operand for down's gradient. The same pass gives its bias's, and that bias's part of the row weights'."""
        if (bias := self._weights.bias(1)) is None:
            return self._columns_of(grad_output, k_blocks, targets.scale) if targets.down else None
        columns = self._new_columns(self._sizes.hidden, k_blocks) if targets.down else None
        out = BiasGradients(grad_row_weights, self._new_sums(targets.down_bias, k_blocks), columns, targets.scale)
        self._kernels.bias_gradient(grad_output, self._row_to_token, self._saved.row_weights, k_blocks, bias, out)
        self._write_bias(targets.down_bias, out.sums, k_blocks, targets.scale)
        return columns

    def _new_sums(self, bias: GradientTarget | None, k_blocks: KBlocks) -> Tensor | None:
        return self._arena.dense((len(k_blocks.table), bias.out.shape[1]), torch.float32) if bias else None

    def _write_bias(self, bias: GradientTarget | None, sums: Tensor | None, k_blocks: KBlocks, scale: float) -> None:
        if bias and sums is not None:
            self._kernels.sum_k_blocks(sums, k_blocks, *bias, scale)

    def _source(self, weight: Weight) -> WeightSource | None:
        """If the GEMM can transpose this weight itself. Gate and up have to be whole blocks for that."""
        if not isinstance(weight, FloatWeight) or self._sizes.intermediate % BLOCK:
            return None
        return source_of(weight, self._saved.likely_rows, self._arena, _transposed_shape(weight))

    def _multiply(
        self,
        rows: Quantized,
        weight: Quantized,
        out: Tensor,
        source: WeightSource | None,
        row_to_token: Tensor | None = None,
    ) -> None:
        saved = self._saved
        rows, out = saved.pair_in_layout(rows), saved.in_layout(out)
        self._kernels.grouped_gemm(rows, weight, saved.counts, out, row_to_token=row_to_token, source=source)

    def _find_k_blocks(self) -> KBlocks:
        rows, experts, capacity = self._sizes.rows, self._sizes.experts, self._saved.capacity
        most = (rows + min(rows, experts) * (BLOCK - 1)) // BLOCK  # for any split of the rows
        k_blocks = KBlocks(*map(self._arena.dense, ((most, 2), (experts,), (most,))))
        self._kernels.find_k_blocks(
            self._saved.counts, rows if capacity is None else capacity, capacity is not None, k_blocks
        )
        return k_blocks

    def _new_columns(self, columns: int, k_blocks: KBlocks) -> Quantized:
        """A weight gradient's operand: each K block of rows, transposed, with a scale for each of its columns."""
        most = len(k_blocks.table)
        return self._arena.rows((most, columns, BLOCK), FP8), self._arena.dense((most, columns), torch.float32).T

    def _columns_of(self, tokens: Quantized, k_blocks: KBlocks, scale: float) -> Quantized:
        columns = self._new_columns(self._sizes.hidden, k_blocks)
        self._kernels.transpose_rows(tokens, self._row_to_token, k_blocks, columns, scale)
        return columns
