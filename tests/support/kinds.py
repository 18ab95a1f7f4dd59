"""Kinds of experts that cover the activations, biases, formats and sizes that end inside a block."""

from typing import NamedTuple

import pytest
import torch

from moe_runtime import Gate
from weight_formats import in_format

GATE = Gate(alpha=1.702, limit=1.5, shift=1)  # a limit that many values pass


class Kind(NamedTuple):
    activation: object = "swiglu"
    bias: bool = False
    format: str = "float"
    past_blocks: int = 0  # the intermediate size, less a multiple of 128

    def __str__(self):
        return "-".join(map(str, self)).replace(str(GATE), "gate")


KINDS = [
    Kind(past_blocks=64),
    Kind(past_blocks=96),
    Kind(GATE, True, past_blocks=64),
    Kind(GATE, True, past_blocks=77),
    Kind("geglu", format="fp8", past_blocks=16),
    Kind("geglu_tanh", past_blocks=64),
    Kind("relu2", past_blocks=64),
    Kind("relu2", past_blocks=0),
    Kind("relu2", True, "fp8_rows", 45),
    Kind(format="fp8_rows", past_blocks=64),
    Kind(GATE, True, "fp8_rows", 32),
    Kind(format="mxfp4"),
    Kind(GATE, True, "mxfp4", 64),
    Kind("relu2", False, "nvfp4", 48),
    Kind(format="int4_g128"),
    Kind("geglu", True, "int4_g128_zeros"),
    Kind(format="int4_g32", past_blocks=96),
    Kind(format="int4_g64_zeros", past_blocks=64),
]
each_kind = pytest.mark.parametrize("kind", KINDS, ids=str)


def experts_of(kind, experts, hidden, blocks, device):
    """The weights, and the options of a call. Neighbouring scales differ, so that a wrong one shows."""
    width = 128 * blocks + kind.past_blocks or 128
    shapes = [(experts, width * (1 if kind.activation == "relu2" else 2), hidden), (experts, hidden, width)]
    weights = []
    for shape in shapes:
        sizes = 2 ** torch.rand(experts, shape[1], 1, device=device) * (
            1 + torch.arange(shape[1], device=device)[:, None] // 128 % 2
        )
        weights.append(in_format(torch.randn(shape, device=device) * sizes / 2 / shape[2] ** 0.5, kind.format))
    biases = tuple(torch.randn(shape[:2], device=device) / 2 for shape in shapes) if kind.bias else None
    return weights, {"activation": kind.activation, "biases": biases}
