"""Decides at start-up whether a layer's experts are ours to run."""

from typing import Any

import torch
from sglang.srt.layers.moe.moe_runner.triton import TritonMoeQuantInfo
from sglang.srt.layers.moe.utils import get_moe_a2a_backend, is_sbo_enabled
from sglang.srt.runtime_context import get_lora

from moe_runtime import query_fused_experts
from moe_runtime.stacks.rerouting import unsupported_device
from moe_runtime.stacks.sglang import experts, features
from moe_runtime.stacks.sglang.weights import unsupported_weights

# By exact name: a subclass or a wrapper may arrange the weights in its own way.
_OWNERS = "Fp8MoEMethod", "CompressedTensorsW8A8Fp8MoE", "W8A8FP8MoEMethod", "ModelOptFp8MoEMethod"


def owner_of(layer: Any) -> Any:
    """What has made the layer's weights and its runner: its method, or the scheme of compressed-tensors' method."""
    method = layer.quant_method
    return layer.scheme if type(method).__name__ == "CompressedTensorsFusedMoEMethod" else method


def weights_of(layer: Any) -> Any:
    """The `MoeQuantInfo` that Triton's runner would get. Some owners make theirs only inside a call."""
    if "get_triton_quant_info" in vars(type(owner := owner_of(layer))):
        return owner.get_triton_quant_info(layer)
    scales = {"w13_scale": layer.w13_weight_scale, "w2_scale": layer.w2_weight_scale}
    block_shape = getattr(owner, "weight_block_size", None)
    return TritonMoeQuantInfo(layer.w13_weight, layer.w2_weight, **scales, block_shape=block_shape)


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
    owner = owner_of(layer)
    if (name := type(owner).__name__) not in _OWNERS:
        return f"the layer's method is {name}; it must be one for FP8 weights: {', '.join(_OWNERS)}"
    if name == "Fp8MoEMethod" and owner.is_fp4_expert:
        return "the weights are FP4; they must be FP8"
    if not getattr(layer, "deprecate_flag", True):  # SGLang's name for a DeepEP layer that calls its runner
        return f"SGLang's DeepEP layer calls no runner for {name}"
    name = layer.quant_method.get_moe_runner_backend(layer).value
    if name not in ("triton", "deep_gemm"):  # the two that leave the weights as the checkpoint has them
        return f"SGLang has prepared the layer for {name!r}; it must be for 'triton' or 'deep_gemm'"
    if not hasattr(owner.runner, "fused_func"):
        return "this release's MoeRunner takes no fused function"
    return unsupported_device(layer.w13_weight.device)


def _unsupported_options(layer: Any) -> str | None:
    config = layer.moe_runner_config
    if config.params_dtype != torch.bfloat16:
        return f"the model's dtype is {config.params_dtype}; it must be torch.bfloat16"
    if config.apply_router_weight_on_input and get_moe_a2a_backend().is_deepep():
        return "the router weights go on the experts' input, and DeepEP's low-latency rows come without theirs"
    reason = features.unsupported_config(config) or unsupported_weights(weights_of(layer), config)
    return reason or experts.unsupported_dispatch()


def untuned_reason(layer: Any, ours: experts.Experts) -> str | None:
    down, activation, bias = layer.w2_weight, ours.activation, ours.storage.has_biases
    return query_fused_experts(1, layer.top_k, *down.shape, activation=activation, bias=bias, device=down.device).reason
