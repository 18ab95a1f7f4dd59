"""Turns a caller's weights into `MlpWeights`, once, where a call enters."""

from typing import Any

import torch
from torch import Tensor

from moe_kernels import checks
from moe_kernels.activations import activation_of
from moe_kernels.formats import FLOATS, Weight
from moe_runtime.mlp.compute import MlpWeights


def parts_of(gate_up: Any) -> tuple[Any, ...]:
    """(gate, up), or the one operand that holds both. They are not checked."""
    return tuple(gate_up) if checks.is_separate(gate_up) else (gate_up,)


def check_bias_shapes(biases: Any, down: Tensor | Weight, halves: int, device: torch.device | None = None) -> None:
    """`down` is the checked weight that they come with."""
    if not isinstance(biases, tuple | list) or len(biases) != 2:
        raise TypeError(f"biases has type {type(biases).__name__}; it must be a pair, of gate_up and of down")
    *lead, hidden, intermediate = down.shape
    for index, width in enumerate((halves * intermediate, hidden)):
        checks.check_tensor(f"biases[{index}]", biases[index], FLOATS, (*lead, width), device=device)


def check_mlp_weights(x: Tensor, parts: tuple[Any, ...], down: Any, activation: Any, biases: Any) -> MlpWeights:
    """`x` is the values of the checked rows or tokens that the weights multiply, and `parts` is from `parts_of`."""
    hidden, device, function = x.shape[-1], x.device, activation_of(activation)
    down = checks.check_weight("down", down, ("E", hidden, "I"), device=device)
    experts, _, intermediate = down.shape
    if len(parts) > function.halves:
        raise ValueError(
            f"gate_up is (gate, up); activation {function} has no gate, so it must be one weight [E, I, H]"
        )
    names, rows = (("gate", "up"), intermediate) if len(parts) == 2 else (("gate_up",), function.halves * intermediate)
    pairs = zip(names, parts, strict=True)
    gate_up = tuple(checks.check_weight(name, part, (experts, rows, hidden), device=device) for name, part in pairs)
    for name, part in zip(names, gate_up, strict=True):
        checks.check_same_format("down", down, name, part)
    if biases is not None:
        check_bias_shapes(biases, down, function.halves, device)
        biases = biases[0], biases[1]
    return MlpWeights(gate_up, down, function, biases)


def float_tensors(parts: tuple[Any, ...], down: Any, biases: Any) -> tuple[Any, ...]:
    """The weights and biases that autograd may follow. They are not checked."""
    return *parts, down, *(biases if isinstance(biases, tuple | list) else ())
