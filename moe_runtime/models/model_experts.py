"""What a transformers experts module computes, and how it holds its weights."""

import math
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import gelu, relu

from moe_kernels.activations import ACTIVATIONS, Gate
from moe_kernels.formats import FLOATS, empty_weight
from moe_runtime.models.llama4 import is_llama4_experts
from moe_runtime.models.unmodified import is_silu

_SWIGLU = Gate()
_NORM = "post_expert_norm."
_MASTERS = "gate_up", "down", "gate_up_bias", "down_bias"
# By whether the experts have a gate: `Experts`' other activations, and the `act_fn` that each stands for.
_FUNCTIONS: dict[bool, dict[str, Any]] = {
    True: {"geglu": gelu, "geglu_tanh": partial(gelu, approximate="tanh")},
    False: {"relu2": lambda up: relu(up).square()},
}


def gate_first(gate_up: Tensor, axis: int) -> Tensor:
    """Puts all gate rows before the up rows that they alternate with, along `axis`, which counts from the end."""
    return gate_up.unflatten(axis, (-1, 2)).transpose(axis - 1, axis).flatten(axis - 1, axis)


def _alternating(gate_up: Tensor, axis: int) -> Tensor:
    """Undoes `gate_first`."""
    return gate_up.unflatten(axis, (2, -1)).transpose(axis - 1, axis).flatten(axis - 1, axis)


def stored_format(module: Any) -> str:
    """That of the module's layer. `load_model` may set another than "fp8", and then fills the layer itself."""
    return getattr(module, "stored_format", "fp8")


def _parameter_names(has_gate: bool, has_bias: bool) -> tuple[str, ...]:
    weights = "gate_up_proj" if has_gate else "up_proj", "down_proj"
    return (*weights, *(f"{name}_bias" for name in weights if has_bias))


class Form(NamedTuple):
    """A module's activation, and how it stores its weights."""

    gate: Gate = _SWIGLU
    bias: bool = False
    transposed: bool = False
    interleaved: bool = False  # gate and up rows alternate
    activation: str = "swiglu"  # only this one has a `gate` of its own
    normed: bool = False  # each expert's output is normalised before its router weight multiplies it

    @property
    def halves(self) -> int:
        return ACTIVATIONS[self.activation].halves

    @property
    def parameters(self) -> tuple[str, ...]:
        return _parameter_names(self.halves == 2, self.bias)

    @property
    def masters(self) -> dict[str, str]:
        """The name that each of the `parameters` has in a trainable `Experts`."""
        return dict(zip(self.parameters, _MASTERS, strict=False))

    def activate(self, gate: Tensor, up: Tensor) -> Tensor:
        if self.activation == "swiglu":
            return self.gate(gate, up)
        function = _FUNCTIONS[self.halves == 2][self.activation]
        return function(gate) * up if self.halves == 2 else function(up)

    def in_module_layout(self, master: str, tensor: Tensor) -> Tensor:
        """From the layout of the master weight or bias of this name, for one expert or a stack of them."""
        is_bias = master.endswith("_bias")
        if self.interleaved and master.startswith("gate_up"):
            tensor = _alternating(tensor, -1 if is_bias else -2)
        return tensor if is_bias else self.matrices(tensor)

    def in_layer_layout(self, master: str, tensor: Tensor) -> Tensor:
        """Undoes `in_module_layout`."""
        is_bias = master.endswith("_bias")
        tensor = tensor if is_bias else self.matrices(tensor)
        return (
            gate_first(tensor, -1 if is_bias else -2) if self.interleaved and master.startswith("gate_up") else tensor
        )

    def matrices(self, weights: Tensor) -> Tensor:
        """A view with a row for each output."""
        return weights.mT if self.transposed else weights

    def arguments(self, module: Any) -> dict[str, Any]:
        """For `Experts.from_weights`."""
        gate_up, down, *biases = (self.in_layer_layout(m, getattr(module, n).detach()) for n, m in self.masters.items())
        arguments: dict[str, Any] = {"gate_up": gate_up, "down": down}
        if (stored := stored_format(module)) != "fp8":
            arguments = {name: empty_weight(stored, w.shape, w.device).operand for name, w in arguments.items()}
        arguments |= {"gate": self.gate} if self.gate != _SWIGLU else {}
        arguments |= {"activation": self.activation} if self.activation != "swiglu" else {}
        return arguments | ({"biases": tuple(biases)} if biases else {})


class _WithInterface:
    """Llama-4's experts module, with the attributes that transformers' interface would give it."""

    has_gate = is_concatenated = is_transposed = True
    has_bias = False

    def __init__(self, module: Any) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def is_experts_module(module: Any) -> bool:
    return (hasattr(module, "_apply_gate") and hasattr(module, "has_gate")) or is_llama4_experts(module)


def _described(module: Any) -> Any:
    return module if hasattr(module, "has_gate") else _WithInterface(module)


def _setting(module: Any, name: str, default: float) -> Any:
    return next((value for n in (name, f"swiglu_{name}") if (value := getattr(module, n, None)) is not None), default)


def _has_default_gate(module: Any) -> bool:
    from transformers.integrations.moe import _default_apply_gate

    if isinstance(module, _WithInterface):
        return True
    return module.is_concatenated and getattr(module._apply_gate, "__func__", None) is _default_apply_gate


def _probes() -> Tensor:
    sizes = torch.logspace(-4, 12, 33, 2, dtype=torch.float32, device="cpu")
    return torch.cat([-sizes, sizes])


def probe_pairs() -> tuple[Tensor, ...]:
    """Gates and ups from -4096 to 4096, each with each."""
    return torch.meshgrid([_probes()] * 2, indexing="ij")


def is_close(ours: Tensor, theirs: Tensor) -> bool:
    """To within BF16's rounding. Step-3.5 clamps after the SiLU, which at a limit of 7 gives 0.09% more."""
    return ours.shape == theirs.shape and torch.allclose(ours, theirs, 2**-9, 1e-6)


@torch.no_grad()
def _activation_of(module: Any) -> str | None:
    """`Experts`' name for the module's `act_fn`, if they match from -4096 to 4096. `_gate_of` judges other gates."""
    function = getattr(module, "act_fn", None)
    if module.has_gate and (function is None or is_silu(function) or not _has_default_gate(module)):
        return "swiglu"
    try:
        theirs, functions = module.act_fn(_probes()), _FUNCTIONS[bool(module.has_gate)]
        return next((name for name, f in functions.items() if torch.allclose(f(_probes()), theirs, 1e-4, 1e-6)), None)
    except (AttributeError, RuntimeError, TypeError):  # it has none, or one with weights of its own
        return None


@torch.no_grad()
def _gate_of(module: Any) -> Gate | None:
    """The `Gate` that the module's settings describe, if the module's own function matches it from -4096 to 4096."""
    if not module.has_gate or _has_default_gate(module):
        return _SWIGLU
    gate, up = probe_pairs()
    try:
        theirs = module._apply_gate(torch.stack([gate, up], -2 if module.is_concatenated else -1).flatten(-2))
        gates = [Gate(_setting(module, "alpha", 1), _setting(module, "limit", math.inf), shift) for shift in (0, 1)]
        return next((ours for ours in gates if is_close(ours(gate, up), theirs)), None)
    except (RuntimeError, TypeError, ValueError):  # it needs more than two numbers
        return None


def _is_normed(module: Any) -> bool:
    return bool(getattr(module, "has_post_expert_norm", False))


def unsupported(module: Any) -> str | None:
    """What the module has that the runtime does not compute."""
    module = _described(module)
    activation = getattr(module, "act_fn", None)
    function = getattr(activation, "__name__", type(activation).__name__)
    names = _parameter_names(module.has_gate, module.has_bias)
    weights = [getattr(module, name, None) for name in names[:2]]
    others = [name for name in module.state_dict() if name not in names]
    others = [name for name in others if not (_is_normed(module) and name.startswith(_NORM))]
    features = {
        "a gate function of its own": _gate_of(module) is None,
        f"the activation {function}{'' if module.has_gate else ' without a gate'}": _activation_of(module) is None,
        "quantised weights": any(w is not None and w.dtype not in FLOATS for w in weights),
        "weights that are sharded already": (
            getattr(module, "_is_expert_parallel", False) or any(hasattr(w, "placements") for w in weights)
        ),
        f"further tensors ({', '.join(others)})": bool(others),
    }
    return ", ".join(feature for feature, present in features.items() if present) or None


def form_of(module: Any) -> Form:
    """The form of a module in which nothing is `unsupported`."""
    module = _described(module)
    layout = bool(module.has_bias), bool(module.is_transposed), module.has_gate and not module.is_concatenated
    return Form(_gate_of(module) or _SWIGLU, *layout, _activation_of(module) or "swiglu", _is_normed(module))
