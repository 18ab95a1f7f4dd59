"""What a transformers experts module computes, and how it holds its weights."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_kernels.activations import Gate
from moe_kernels.formats import FLOATS
from moe_runtime.models.unmodified import is_silu

_WEIGHTS = "gate_up_proj", "down_proj"
BIASES = "gate_up_proj_bias", "down_proj_bias"
_SWIGLU = Gate()


class Form(NamedTuple):
    """A module's activation, and how it stores its weights. `Experts` trains only the defaults."""

    gate: Gate = _SWIGLU
    bias: bool = False
    transposed: bool = False
    interleaved: bool = False  # gate and up rows alternate

    @property
    def parameters(self) -> tuple[str, ...]:
        return _WEIGHTS + BIASES if self.bias else _WEIGHTS

    def matrices(self, weights: Tensor) -> Tensor:
        """A view with a row for each output."""
        return weights.mT if self.transposed else weights

    def gate_first(self, gate_up: Tensor, axis: int) -> Tensor:
        """Puts all gate rows before the up rows, along `axis`, which counts from the end."""
        if not self.interleaved:
            return gate_up
        return gate_up.unflatten(axis, (-1, 2)).transpose(axis - 1, axis).flatten(axis - 1, axis)

    def arguments(self, module: Any) -> dict[str, Any]:
        """For `Experts.from_weights`."""
        gate_up, down, *biases = (getattr(module, name).detach() for name in self.parameters)
        arguments: dict[str, Any] = {
            "gate_up": self.gate_first(self.matrices(gate_up), -2),
            "down": self.matrices(down),
        }
        arguments |= {"gate": self.gate} if self.gate != _SWIGLU else {}
        return arguments | ({"biases": (self.gate_first(biases[0], -1), biases[1])} if biases else {})


def _setting(module: Any, name: str, default: float) -> Any:
    return next((value for n in (name, f"swiglu_{name}") if (value := getattr(module, n, None)) is not None), default)


def _has_default_gate(module: Any) -> bool:
    from transformers.integrations.moe import _default_apply_gate

    return module.is_concatenated and getattr(module._apply_gate, "__func__", None) is _default_apply_gate


@torch.no_grad()
def _gate_of(module: Any) -> Gate | None:
    """The `Gate` that the module's settings describe, if the module's own function matches it from -4096 to 4096."""
    if _has_default_gate(module):
        return _SWIGLU
    sizes = torch.logspace(-4, 12, 33, 2, dtype=torch.float32, device="cpu")
    gate, up = torch.meshgrid([torch.cat([-sizes, sizes])] * 2, indexing="ij")
    try:
        theirs = module._apply_gate(torch.stack([gate, up], -2 if module.is_concatenated else -1).flatten(-2))
        gates = [Gate(_setting(module, "alpha", 1), _setting(module, "limit", math.inf), shift) for shift in (0, 1)]
        return next((ours for ours in gates if torch.allclose(ours(gate, up), theirs, 1e-4, 1e-6)), None)
    except (RuntimeError, TypeError, ValueError):  # it needs more than two numbers
        return None


def unsupported(module: Any) -> str | None:
    """What the module has that the runtime does not compute."""
    activation = getattr(module, "act_fn", None)
    weights = [getattr(module, name, None) for name in _WEIGHTS]
    others = [name for name in module.state_dict() if name not in Form(bias=module.has_bias).parameters]
    features = {
        "no gate": not module.has_gate,
        "a norm after each expert": getattr(module, "has_post_expert_norm", False),
        "a gate function of its own": module.has_gate and _gate_of(module) is None,
        f"the activation {getattr(activation, '__name__', type(activation).__name__)}": (
            _has_default_gate(module) and activation is not None and not is_silu(activation)
        ),
        "quantised weights": any(w is not None and w.dtype not in FLOATS for w in weights),
        "weights that are sharded already": (
            getattr(module, "_is_expert_parallel", False) or any(hasattr(w, "placements") for w in weights)
        ),
        f"further tensors ({', '.join(others)})": bool(others),
    }
    return ", ".join(feature for feature, present in features.items() if present) or None


def form_of(module: Any) -> Form:
    """The form of a module in which nothing is `unsupported`."""
    return Form(
        _gate_of(module) or _SWIGLU, bool(module.has_bias), bool(module.is_transposed), not module.is_concatenated
    )


def check_trainable(module: Any) -> None:
    names = "a gate function of its own", "biases", "transposed weights", "interleaved gate and up rows"
    if features := [name for name, own, plain in zip(names, form_of(module), Form(), strict=True) if own != plain]:
        raise ValueError(f"{type(module).__name__} has {', '.join(features)}; such experts serve, but do not train")
