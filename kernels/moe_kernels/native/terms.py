"""Packs what an epilogue applies to a GEMM's sums: the weight rows' scales, the biases and a `Gate`'s numbers."""

import functools

import torch
from torch import Tensor
from torch.nn.functional import pad

from moe_kernels.activations import Activation
from moe_kernels.formats import Down, Fp8RowWeight, GateUp, StoredWeight
from moe_kernels.four_bit import Nvfp4
from moe_kernels.jit.params.sm90 import ColumnTerms, Gate
from moe_kernels.launch_cache import mark_not_replayable

_NONE = ColumnTerms(scales=None, bias=None)


def _in_pairs(table: Tensor) -> Tensor:
    """[E, N] such that a lane can read two floats at once: the table itself, or else a copy."""
    columns = table.shape[1]
    if table.stride(1) == 1 and not (table.data_ptr() % 8 or table.stride(0) % 2 or columns % 2):
        return table
    mark_not_replayable()
    return pad(table, (0, columns % 2)).clone(memory_format=torch.contiguous_format)


class Terms:
    """`packed` is for a tile's two halves. It points into tensors that this object keeps alive."""

    def __init__(self, weights: GateUp | Down) -> None:
        halves: tuple[StoredWeight, ...] = weights.halves if isinstance(weights, GateUp) else (weights.weight,)
        self.packed = _NONE, _NONE
        if weights.bias is None and not isinstance(halves[0], Fp8RowWeight | Nvfp4):
            return
        biases = [None] * len(halves) if weights.bias is None else [*map(_in_pairs, weights.bias.chunk(len(halves), 1))]
        scales = [_in_pairs(half[-1][..., 0]) if isinstance(half, Fp8RowWeight | Nvfp4) else None for half in halves]
        self._tensors = scales, biases
        self.packed = ColumnTerms(scales=scales[0], bias=biases[0]), ColumnTerms(scales=scales[-1], bias=biases[-1])


@functools.cache
def gate_of(activation: Activation) -> Gate:
    limit = min(activation.limit, torch.finfo(torch.float32).max)
    return Gate(alpha=activation.alpha, limit=limit, shift=activation.shift)
