"""The activations, and what the forward pass saves of their inputs. `halves` are gate and up, or up alone."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import gelu, pad, silu

from moe_kernels.activations import ACTIVATIONS, SWIGLU, Activation, Gate
from moe_kernels.formats import BLOCK, FP8, Quantized
from moe_kernels.reference.quantization import LARGEST, decode, encode

# FP8 would round a value across a `Gate`'s limit. So one that was clamped is saved as the largest code, and the others
# are scaled to end at the code below it.
_LARGEST_UNCLAMPED = 416


def _is_gate(activation: Activation) -> bool:
    return activation != ACTIVATIONS[activation.name]


def activate(activation: Activation, halves: Sequence[Tensor]) -> Tensor:
    if activation.name == "relu2":
        return halves[0].relu().square()
    gate, up = halves
    if activation == SWIGLU:
        return silu(gate) * up
    if activation.name == "swiglu":
        return Gate(activation.alpha, activation.limit, activation.shift)(gate, up)
    return gelu(gate, approximate="tanh" if activation.name == "geglu_tanh" else "none") * up


def _transpose_pairs(values: Tensor, rows: int, columns: int) -> Tensor:
    """Each 64 values are a matrix of pairs. 8 x 4 gives the order of the kernels' `saved_place`; 4 x 8 undoes it."""
    return values.unflatten(1, (-1, rows, columns, 2)).transpose(2, 3).flatten(1)


def to_saved(activation: Activation, halves: Sequence[Tensor]) -> Quantized:
    """The halves side by side, each filled with zeros to whole blocks, and in the kernels' order within a block."""
    padded = [pad(half, (0, -half.shape[1] % BLOCK)) for half in halves]
    sums = torch.cat(padded, 1)
    values, scales = encode(sums, largest=_LARGEST_UNCLAMPED if _is_gate(activation) else LARGEST)
    if _is_gate(activation):
        clamped = torch.cat([padded[0], padded[1].abs()], 1) > activation.limit
        values = torch.where(clamped, sums.sign() * LARGEST, values.float()).to(FP8)
    return _transpose_pairs(values, 8, 4), scales


def _clamped(activation: Activation, saved: Quantized) -> Tensor:
    return (_transpose_pairs(saved[0], 4, 8).float().abs() == LARGEST) & _is_gate(activation)


def from_saved(activation: Activation, saved: Quantized) -> Sequence[Tensor]:
    """Undoes `to_saved`, but for its zeros. A value that was clamped is at the limit."""
    sums = decode((_transpose_pairs(saved[0], 4, 8), saved[1]))
    if _is_gate(activation):
        sums = torch.where(_clamped(activation, saved), sums.sign() * activation.limit, sums)
    return sums.chunk(activation.halves, 1)


def differentiate(activation: Activation, saved: Quantized, gradient: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
    """Two factors of the activation of what `to_saved` gave, and each half's gradient, given the activation's."""
    gate, *others = from_saved(activation, saved)
    if activation.name == "relu2":
        return gate.relu(), gate.relu(), [gradient * 2 * gate.relu()]
    (up,) = others
    if activation == SWIGLU:
        sigmoid = gate.sigmoid()
        curve = gate * sigmoid
        return curve, up, [gradient * up * (sigmoid + curve * (1 - sigmoid)), gradient * curve]
    if activation.name == "swiglu":
        sigmoid = (activation.alpha * gate).sigmoid()
        curve = gate * sigmoid
        slope = sigmoid + activation.alpha * curve * (1 - sigmoid)
    else:
        approximate = "tanh" if activation.name == "geglu_tanh" else "none"
        curve = gelu(gate, approximate=approximate)
        slope = torch.ops.aten.gelu_backward(torch.ones_like(gate), gate, approximate=approximate)
    halves = gradient * (up + activation.shift) * slope, gradient * curve
    masks = _clamped(activation, saved).chunk(2, 1)
    return curve, up + activation.shift, [half.masked_fill(mask, 0) for half, mask in zip(halves, masks, strict=True)]
