"""An optimiser's state for a layer's experts, which has to move with them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

# For each parameter and each key of its state: None for a tensor like the parameter. For a counter, its value and
# whether it is on the parameter's device.
Description = list[dict[str, tuple[float, bool] | None]]


def _optimizer_of(parameter: nn.Parameter, optimizers: Sequence[Optimizer]) -> Optimizer | None:
    return next((o for o in optimizers for g in o.param_groups if any(p is parameter for p in g["params"])), None)


def states_of(layer: nn.Module, optimizers: Sequence[Optimizer]) -> list[dict[str, Any]]:
    found = [(parameter, _optimizer_of(parameter, optimizers)) for parameter in layer.parameters()]
    return [optimizer.state.get(parameter, {}) if optimizer else {} for parameter, optimizer in found]


def describe(layer: nn.Module, optimizers: Sequence[Optimizer]) -> Description:
    """Raises for a state that cannot be cut by experts."""

    def entry(key: str, value: Any, parameter: Tensor) -> tuple[float, bool] | None:
        if isinstance(value, Tensor) and (value.shape, value.dtype) == (parameter.shape, parameter.dtype):
            return None
        if isinstance(value, Tensor) and not value.dim():
            return float(value), value.device == parameter.device
        raise ValueError(f"an optimiser's {key!r} is neither a tensor like the experts' weights nor a scalar tensor")

    pairs = zip(layer.parameters(), states_of(layer, optimizers), strict=True)
    return [{key: entry(key, value, p) for key, value in state.items() if value is not None} for p, state in pairs]


def new_states(layer: nn.Module, description: Description) -> list[dict[str, Any]]:
    """With zeros for each expert."""

    def value(counter: tuple[float, bool] | None, like: Tensor) -> Tensor:
        if counter is None:
            return torch.zeros_like(like)
        return torch.tensor(counter[0], device=like.device if counter[1] else "cpu")

    pairs = zip(layer.parameters(), description, strict=True)
    return [{key: value(counter, parameter) for key, counter in keys.items()} for parameter, keys in pairs]


def stacks_in(states: list[dict[str, Any]]) -> list[Tensor]:
    """Those with an entry for each local expert."""
    values = (state[key] for state in states for key in sorted(state))
    return [value for value in values if value is not None and value.dim()]


def hand_over(old: nn.Module, new: nn.Module, states: list[dict[str, Any]], optimizers: Sequence[Optimizer]) -> None:
    for earlier, parameter, state in zip(old.parameters(), new.parameters(), states, strict=True):
        if optimizer := _optimizer_of(earlier, optimizers):
            for group in optimizer.param_groups:
                group["params"][:] = [parameter if each is earlier else each for each in group["params"]]
            optimizer.state.pop(earlier, None)
            optimizer.state[parameter] = state
