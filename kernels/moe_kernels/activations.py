"""The function between an expert's two GEMMs."""

import math
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import torch
from torch import Tensor


@dataclass(frozen=True)
class Gate:
    """`g * sigmoid(alpha * g) * (u + shift)`, with g = min(gate, limit) and u = clamp(up, -limit, limit).

    The defaults give `silu(gate) * up`. gpt-oss has `Gate(alpha=1.702, limit=7, shift=1)`.
    """

    alpha: float = 1.0
    limit: float = math.inf
    shift: float = 0.0

    def __post_init__(self) -> None:
        for field in fields(self):
            value, is_limit = getattr(self, field.name), field.name == "limit"
            is_number = isinstance(value, int | float) and not isinstance(value, bool)
            if not (is_number and (value > 0 if is_limit else abs(value) <= torch.finfo(torch.float32).max)):
                raise ValueError(
                    f"{field.name} is {value!r}; it must be a {'positive' if is_limit else 'finite'} number"
                )
            object.__setattr__(self, field.name, float(value))

    def __call__(self, gate: Tensor, up: Tensor) -> Tensor:
        gate = gate.clamp(max=self.limit)
        return gate * torch.sigmoid(self.alpha * gate) * (up.clamp(-self.limit, self.limit) + self.shift)


class Activation(NamedTuple):
    """What a caller's `activation` stands for. The numbers are a `Gate`'s, and only "swiglu" has others."""

    name: str
    halves: int = 2  # the first GEMM gives this many times I columns: gate and up, or up alone
    alpha: float = 1.0
    limit: float = math.inf
    shift: float = 0.0

    def __str__(self) -> str:
        is_named = self == ACTIVATIONS[self.name]
        return repr(self.name if is_named else Gate(self.alpha, self.limit, self.shift))


SWIGLU = Activation("swiglu")
ACTIVATIONS = {
    activation.name: activation
    for activation in (SWIGLU, Activation("geglu"), Activation("geglu_tanh"), Activation("relu2", halves=1))
}


def activation_of(value: Any) -> Activation:
    """For the argument `activation`: a name or a `Gate`."""
    if isinstance(value, Gate):
        return Activation("swiglu", 2, value.alpha, value.limit, value.shift)
    if not isinstance(value, str) or value not in ACTIVATIONS:
        raise ValueError(f"activation is {value!r}; it must be one of {', '.join(map(repr, ACTIVATIONS))}, or a Gate")
    return ACTIVATIONS[value]
