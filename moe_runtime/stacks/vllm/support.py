"""Decides at start-up whether a layer's experts are ours to run."""

from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.activation import ApplyMoEActivationConfig
from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG

from moe_kernels.activations import Gate
from moe_kernels.backend import unsupported_reason
from moe_kernels.formats import BLOCK, round_up
from moe_runtime import query_fused_experts
from moe_runtime.stacks import switch
from moe_runtime.stacks.vllm import BACKEND, features, layouts


def unsupported_layer(layer: Any, weight_key: Any, activation_key: Any) -> str | None:
    """Why we leave the layer with this `FusedMoEConfig` to vLLM, or None."""
    if layer.moe_backend != BACKEND and not switch.is_on():
        return f"neither --moe-backend nor {switch.VARIABLE} asks for it"
    if reason := layouts.unsupported_layout(layer, weight_key, activation_key):
        return reason
    return unsupported_in_any_format(layer, BLOCK if weight_key == layouts.BLOCKS else 1)


def unsupported_in_any_format(layer: Any, step: int) -> str | None:
    """Once a backend is chosen, a rank's intermediate size is padded to a multiple of `step`."""
    if layer.in_dtype != torch.bfloat16:
        return f"the model's dtype is {layer.in_dtype}; it must be torch.bfloat16"
    parallel = layer.moe_parallel_config
    if parallel.use_all2all_kernels and parallel.all2all_backend.startswith("flashinfer"):
        return f"the all2all backend is {parallel.all2all_backend!r}; it must be one that pads with the id -1"
    options = ApplyMoEActivationConfig.from_configs(layer, FUSED_MOE_UNQUANTIZED_CONFIG)
    if reason := features.unsupported_activation(layer.activation, options):
        return reason
    return _unsupported_kernel(layer, options, step)


def _unsupported_kernel(layer: Any, options: Any, step: int) -> str | None:
    """The variable asks for speed, and gets only the tuned kernels. The flag gets any, and on a CPU the reference."""
    if layer.moe_backend != BACKEND:
        return untuned_reason(layer, features.activation_for(layer.activation, options), step)
    device = torch.device(layer.device)
    return None if device.type == "cpu" else unsupported_reason(device)


def untuned_reason(layer: Any, activation: str | Gate, step: int = 1) -> str | None:
    answer = query_fused_experts(
        layer.max_num_tokens,
        layer.experts_per_token,
        layer.num_local_experts,
        layer.hidden_dim,
        round_up(layer.intermediate_size_per_partition, step),
        activation=activation,
        bias=layer.has_bias,
        device=layer.device,
    )
    return None if answer.tuned else answer.reason
