"""Reads what a release of vLLM asks of an experts class, so that nothing new in it is overlooked."""

import dataclasses
import inspect
import math
from typing import Any

from moe_kernels.activations import Gate

_ARGUMENTS = {
    *("self", "output", "hidden_states", "w1", "w2", "topk_weights", "topk_ids", "activation", "global_num_experts"),
    *("expert_map", "a1q_scale", "a2_scale", "workspace13", "workspace2", "expert_tokens_meta"),
    "apply_router_weight_on_input",
}
_ACTIVATION_OPTIONS = {"clamp_limit", "alpha", "beta"}
_PLAIN = {"gelu": "geglu", "gelu_tanh": "geglu_tanh", "relu2_no_mul": "relu2"}
INTERLEAVED = "swigluoai"  # gpt-oss's, whose gate and up rows alternate
ACTIVATIONS = "silu", INTERLEAVED, "swigluoai_uninterleave", *_PLAIN  # vLLM's names


def unsupported_interface(experts: Any) -> str | None:
    """How the `apply` of one of vLLM's classes differs from the one that we implement."""
    if changed := _ARGUMENTS ^ set(inspect.signature(experts.apply).parameters):
        return f"this vLLM's {experts.__name__}.apply has gained or lost {', '.join(sorted(changed))}"
    return None


def unsupported_activation(activation: Any, options: Any) -> str | None:
    """For a `MoEActivation` and its `ApplyMoEActivationConfig`."""
    if activation.value not in ACTIVATIONS:
        return f"the activation is {activation.value!r}; it must be one of {', '.join(map(repr, ACTIVATIONS))}"
    for field in dataclasses.fields(options):
        if field.name not in _ACTIVATION_OPTIONS and (value := getattr(options, field.name)) != field.default:
            return f"the activation's {field.name} is {value!r}; it must be {field.default!r}"
    return None


def activation_for(activation: Any, options: Any) -> str | Gate:
    """Ours for one that is supported. Each takes only the options that vLLM's own kernel for it reads."""
    limit = math.inf if options.clamp_limit is None else options.clamp_limit
    if activation.value == INTERLEAVED:
        return Gate(alpha=1.702, limit=7, shift=1)
    if activation.value == "swigluoai_uninterleave":
        return Gate(options.alpha, limit, options.beta)
    if activation.value == "silu":
        return "swiglu" if limit == math.inf else Gate(limit=limit)
    return _PLAIN[activation.value]
