"""Turns the weights that a layer is given into the types of their formats.

A weight is a tuple of tensors whose leading axes are the same, so nothing here depends on its format.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from moe_kernels.checks import Shape, check_same_format, check_weight
from moe_kernels.formats import FloatWeight, Weight
from moe_runtime.layer.fp8_formats import converts
from moe_runtime.mlp.arguments import check_bias_shapes


def check_weights(
    gate_up: Any, down: Any, halves: int, *leads: Shape, hidden: int | str = "H", intermediate: int | None = None
) -> tuple[Weight, Weight]:
    """Both weights, if they fit each other and the sizes. `halves` is the activation's; `leads` are leading axes."""
    rows = ("I", "2I")[halves - 1] if intermediate is None else halves * intermediate
    first = check_weight("gate_up", gate_up, *((*lead, rows, hidden) for lead in leads))
    *lead, height, width = first.shape
    check_halves(height, halves)
    return first, check_weight("down", down, (*lead, width, height // halves))


def check_halves(rows: int, halves: int) -> None:
    if rows % halves:
        raise ValueError(f"gate_up has {rows} rows an expert; it must have I gate rows, then I up rows")


def check_format(gate_up: Weight, down: Weight, wanted: Any, prefix: str = "", any_fp8: bool = False) -> None:
    """For a layer that stores its weights as they come. Float tensors count as "fp8"."""
    check_same_format(f"{prefix}gate_up", gate_up, f"{prefix}down", down)
    if down.format != wanted and not (any_fp8 and converts(down.format, wanted)):
        given = "are float tensors" if isinstance(down, FloatWeight) else f"have the format {down.format!r}"
        raise ValueError(f"{prefix}gate_up and down {given}; they must have the layer's weight_format, {wanted!r}")


def check_biases(biases: Any, down: Weight, halves: int, wanted: bool) -> None:
    """`down` is the checked weight that they come with."""
    if (biases is not None) != wanted:
        problem = (
            "None; the layer has biases, so it must be a pair" if wanted else "given; build the layer with bias=True"
        )
        raise ValueError(f"biases is {problem}")
    if biases is None:
        return
    check_bias_shapes(biases, down, halves)
    for index, bias in enumerate(biases):
        if bias.is_meta and not is_meta(down):
            raise ValueError(f"biases[{index}] is on the meta device; it must hold data, as down does")


def is_meta(weight: Weight) -> bool:
    return weight.device.type == "meta"


def map_tensors(function: Callable[..., Tensor], weight: Any, *others: Any) -> Weight:
    """A weight of the same type. `function` gets each of its tensors, and the same one of each other weight."""
    return weight._make(None if parts[0] is None else function(*parts) for parts in zip(weight, *others, strict=True))
