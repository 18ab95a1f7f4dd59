"""Cuts a shared expert into experts of the routed ones' size, so that it runs in their launches.

An expert's output is a sum over its intermediate columns, so the pieces' outputs add up to the whole one's.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from moe_kernels.checks import check_weight
from moe_kernels.formats import BLOCK, FP8, FloatWeight, Weight, empty_weight
from moe_runtime.layer.arguments import check_halves, map_tensors
from moe_runtime.layer.store import Biases
from moe_scheduling.config import LayerConfig


def check_shared(
    gate_up: Any, down: Any, halves: int, hidden: int, intermediate: int, width: int | None = None
) -> tuple[Weight, Weight]:
    """Both weights, if they can be cut. Scales are never changed, so their blocks have to fit the pieces."""
    first = check_weight("shared gate_up", gate_up, (halves * width if width else ("W", "2W")[halves - 1], hidden))
    check_halves(first.shape[0], halves)
    width = first.shape[0] // halves
    second = check_weight("shared down", down, (hidden, width))
    quantized = not (isinstance(first, FloatWeight) and isinstance(second, FloatWeight))
    if quantized and width != intermediate and (width % BLOCK or intermediate % BLOCK):
        raise ValueError(
            f"the shared expert is {width} wide and the others {intermediate}; as quantised weights "
            f"they must be equally wide, or both multiples of {BLOCK}"
        )
    return first, second


def _cut_columns(tensor: Tensor, size: int) -> Tensor:
    """[H, W] to [pieces, H, size]. Zeros fill the last piece."""
    return pad(tensor, (0, -tensor.shape[1] % size)).unflatten(1, (-1, size)).transpose(0, 1)


def _cut_rows(tensor: Tensor, size: int, halves: int) -> Tensor:
    """[halves * W, H] to [pieces, halves * size, H]."""
    return torch.cat([_cut_columns(half.T, size).mT for half in tensor.chunk(halves)], 1)


def _cut(tensor: Tensor, pieces: Tensor, halves: int) -> Tensor:
    """One tensor of a weight, in the shape of `pieces`."""
    if tensor.dtype == FP8:
        return _cut(tensor.view(torch.uint8), pieces, halves).view(FP8)
    _, rows, columns = pieces.shape
    if len(tensor) != rows:
        return _cut_rows(tensor, rows // halves, halves)
    if tensor.shape[1] != columns:
        return _cut_columns(tensor, columns)
    return tensor.expand(pieces.shape)  # there is one piece, or these are scales of whole rows, which all pieces share


def pieces_of(gate_up: Weight, down: Weight, config: LayerConfig) -> tuple[Weight, Weight]:
    """The shared expert as gate_up [pieces, 2I, H] and down [pieces, H, I]."""
    halves, meta = config.activation.halves, torch.device("meta")

    def cut(weight: Weight, *matrix: int) -> Weight:
        shape, is_float = (config.shared, *matrix), isinstance(weight, FloatWeight)
        pieces = FloatWeight(torch.empty(shape, device=meta)) if is_float else empty_weight(weight.format, shape, meta)
        return map_tensors(partial(_cut, halves=halves), map_tensors(Tensor.detach, weight), pieces)

    return cut(gate_up, halves * config.intermediate, config.hidden), cut(down, config.hidden, config.intermediate)


def whole_of(pieces: Sequence[tuple[Weight, Weight]], config: LayerConfig) -> tuple[Tensor, Tensor]:
    """Undoes `pieces_of`, in FP32. Each piece is its gate_up and down."""
    gate_ups, downs = ([weight.dequantize() for weight in weights] for weights in zip(*pieces, strict=True))
    halves = torch.cat([gate_up.unflatten(0, (config.activation.halves, -1)) for gate_up in gate_ups], 1)
    width = config.shared_intermediate
    return halves[:, :width].flatten(0, 1), torch.cat(downs, 1)[:, :width]


def biases_of_pieces(biases: Biases | None, config: LayerConfig, device: torch.device) -> Biases | None:
    """[pieces, 2I] and [pieces, H], if the layer has biases. Only the first piece adds the down bias."""
    if not config.bias:
        return None
    halves = config.activation.halves
    widths = halves * config.shared_intermediate, config.hidden
    first, second = (b.detach() for b in biases or [torch.zeros(width, device=device) for width in widths])
    return _cut_rows(first[:, None], config.intermediate, halves)[..., 0], pad(
        second[None], (0, 0, 0, config.shared - 1)
    )
