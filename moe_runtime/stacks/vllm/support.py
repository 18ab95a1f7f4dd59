"""Decides at start-up whether a layer's experts are ours to run."""

from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.activation import ApplyMoEActivationConfig
from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG
from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8Dynamic128Sym, kFp8Static128BlockSym

from moe_kernels.activations import Gate
from moe_kernels.backend import unsupported_reason
from moe_kernels.formats import BLOCK, blocks
from moe_runtime import query_fused_experts
from moe_runtime.stacks import switch
from moe_runtime.stacks.vllm import BACKEND, features


def unsupported_format(weight_key: Any, activation_key: Any) -> str | None:
    if weight_key != kFp8Static128BlockSym:
        return f"the weights are {weight_key}; they must be FP8 with an FP32 scale for each {BLOCK}x{BLOCK} block"
    if activation_key != kFp8Dynamic128Sym:
        return f"the activations are {activation_key}; they must be FP8 with a dynamic scale for each 1x{BLOCK} block"
    return None


def unsupported_layer(layer: Any, weight_key: Any, activation_key: Any) -> str | None:
    """Why we leave the layer with this `FusedMoEConfig` to vLLM, or None."""
    if layer.moe_backend != BACKEND and not switch.is_on():
        return f"neither --moe-backend nor {switch.VARIABLE} asks for it"
    if reason := unsupported_format(weight_key, activation_key):
        cuts_blocks = layer.tp_size > 1 and layer.intermediate_size_per_partition % BLOCK
        return reason + (f" (--moe-backend {BACKEND} keeps a checkpoint's blocks whole)" if cuts_blocks else "")
    if layer.in_dtype != torch.bfloat16:
        return f"the model's dtype is {layer.in_dtype}; it must be torch.bfloat16"
    parallel = layer.moe_parallel_config
    if parallel.use_all2all_kernels and parallel.all2all_backend.startswith("flashinfer"):
        return f"the all2all backend is {parallel.all2all_backend!r}; it must be one that pads with the id -1"
    options = ApplyMoEActivationConfig.from_configs(layer, FUSED_MOE_UNQUANTIZED_CONFIG)
    return features.unsupported_activation(layer.activation, options) or _unsupported_kernel(layer, options)


def _unsupported_kernel(layer: Any, options: Any) -> str | None:
    """The variable asks for speed, and gets only the tuned kernels. The flag gets any, and on a CPU the reference."""
    if layer.moe_backend != BACKEND:
        return untuned_reason(layer, features.activation_for(layer.activation, options))
    device = torch.device(layer.device)
    return None if device.type == "cpu" else unsupported_reason(device)


def untuned_reason(layer: Any, activation: str | Gate) -> str | None:
    answer = query_fused_experts(
        layer.max_num_tokens,
        layer.experts_per_token,
        layer.num_local_experts,
        layer.hidden_dim,
        blocks(layer.intermediate_size_per_partition) * BLOCK,  # as vLLM pads it once it has chosen
        activation=activation,
        bias=layer.has_bias,
        device=layer.device,
    )
    return None if answer.tuned else answer.reason
