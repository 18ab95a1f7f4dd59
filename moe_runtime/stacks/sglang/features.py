"""Reads what a release of SGLang asks of a runner. An option that we do not know must have its default."""

import dataclasses
from collections.abc import Container
from typing import Any

import torch

from moe_kernels.activations import Gate

_ACTIVATION_OPTIONS = "gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit", "swiglu_limit"
_CONFIG_FIELDS = {
    *("num_experts", "num_local_experts", "num_fused_shared_experts", "top_k", "routing_method_type"),
    *("hidden_size", "intermediate_size_per_partition", "params_dtype", "layer", "layer_id", "runner_backend"),
    *("activation", "is_gated", "gate_up_interleaved", *_ACTIVATION_OPTIONS, "inplace", "routed_scaling_factor"),
    *("silu_mul_keep_fp32", "apply_router_weight_on_input"),
}
_PLAIN = {  # by (activation, is_gated)
    ("silu", True): "swiglu",
    ("gelu", True): "geglu",
    ("gelu_tanh", True): "geglu_tanh",
    ("relu2", False): "relu2",
}


def unknown_option(options: Any, known: Container[str]) -> str | None:
    for field in dataclasses.fields(options):
        if field.name not in known and (value := getattr(options, field.name)) is not field.default:
            if isinstance(value, torch.Tensor):
                return f"the layer has a tensor {field.name}; it must have none"
            if value != field.default:
                return f"the layer's {field.name} is {value!r}; it must be {field.default!r}"
    return None


def unsupported_config(config: Any) -> str | None:
    """For a `MoeRunnerConfig`."""
    if _activation(config) is None:
        options = "".join(f", {name}={value}" for name, value in _activation_options(config).items())
        return f"the activation is {config.activation!r} with is_gated={config.is_gated}{options}, which it lacks"
    return unknown_option(config, _CONFIG_FIELDS)


def activation_for(config: Any) -> str | Gate:
    """Ours for a `MoeRunnerConfig` that is supported."""
    activation = _activation(config)
    assert activation is not None
    return activation


def is_interleaved(config: Any) -> bool:
    """Whether gate and up rows alternate. SGLang reads `gate_up_interleaved` only where there is an alpha."""
    return config.gemm1_alpha is not None and bool(config.gate_up_interleaved)


def _activation_options(config: Any) -> dict[str, float]:
    return {name: value for name in _ACTIVATION_OPTIONS if (value := getattr(config, name)) is not None}


def _activation(config: Any) -> str | Gate | None:
    plain, options = _PLAIN.get((config.activation, config.is_gated)), set(_activation_options(config))
    if not options:
        return plain
    if plain == "swiglu" and options == {"swiglu_limit"}:
        return Gate(limit=config.swiglu_limit)
    # Beside an alpha, SGLang's runners add 1 to up whatever the beta is.
    is_clamped = options - {"gemm1_beta"} == {"gemm1_alpha", "gemm1_clamp_limit"}
    if plain == "swiglu" and is_clamped and config.gemm1_beta in (None, 1):
        return Gate(config.gemm1_alpha, config.gemm1_clamp_limit, 1)
    return None
