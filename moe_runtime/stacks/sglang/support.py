"""Decides at start-up whether a layer's experts are ours to run."""

from typing import Any

import torch
from sglang.srt.layers.moe.utils import get_moe_a2a_backend, is_sbo_enabled
from sglang.srt.layers.quantization.fp8 import Fp8MoEMethod
from sglang.srt.runtime_context import get_lora

from moe_kernels.activations import Gate
from moe_runtime import query_fused_experts
from moe_runtime.stacks.rerouting import unsupported_device
from moe_runtime.stacks.sglang import experts, features


def unsupported_layer(layer: Any) -> str | None:
    """Why we leave this loaded `FusedMoE` to SGLang, or None."""
    try:
        return _unsupported_server() or _unsupported_runner(layer) or _unsupported_options(layer)
    except AttributeError as lack:  # only SGLang's objects have been read so far
        return f"this release differs from what moe-runtime reads: {lack}"


def _unsupported_server() -> str | None:
    if (name := get_moe_a2a_backend().value) not in ("none", "deepep"):
        return f"--moe-a2a-backend is {name!r}; it must be 'none' or 'deepep'"
    if get_lora().enable_lora or get_lora().lora_paths:
        return "LoRA is on, which needs the results between the two GEMMs"
    if is_sbo_enabled():
        return "single-batch overlap is on, which needs a GEMM that signals the combine"
    return None


def _unsupported_runner(layer: Any) -> str | None:
    method = layer.quant_method
    if type(method) is not Fp8MoEMethod:  # a subclass or a wrapper may arrange the weights in its own way
        return f"the layer's method is {type(method).__name__}; it must be Fp8MoEMethod, with block-FP8 weights"
    if method.is_fp4_expert:
        return "the weights are FP4; they must be FP8"
    name = method.get_moe_runner_backend(layer).value
    if name not in ("triton", "deep_gemm"):  # the two that leave the weights as the checkpoint has them
        return f"SGLang has prepared the layer for {name!r}; it must be for 'triton' or 'deep_gemm'"
    if not hasattr(method.runner, "fused_func"):
        return "this release's MoeRunner takes no fused function"
    return unsupported_device(layer.w13_weight.device)


def _unsupported_options(layer: Any) -> str | None:
    config = layer.moe_runner_config
    if config.params_dtype != torch.bfloat16:
        return f"the model's dtype is {config.params_dtype}; it must be torch.bfloat16"
    weights = layer.quant_method.get_triton_quant_info(layer)
    return (
        features.unsupported_weights(weights) or features.unsupported_config(config) or experts.unsupported_dispatch()
    )


def untuned_reason(layer: Any, activation: str | Gate) -> str | None:
    down = layer.w2_weight
    return query_fused_experts(1, layer.top_k, *down.shape, activation=activation, device=down.device).reason
