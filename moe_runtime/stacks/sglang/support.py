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
_WITH_SCHEMES = "CompressedTensorsFusedMoEMethod", "GPTQMarlinMoEMethod", "AWQMoEMethod"


def owner_of(layer: Any) -> Any:
    """What has made the layer's weights and its runner: its method, or the scheme that its method calls."""
    method = layer.quant_method
    return layer.scheme if type(method).__name__ in _WITH_SCHEMES else method


def weights_of(layer: Any) -> Any:
    """The `MoeQuantInfo` that Triton's runner would get. Some owners make theirs only inside a call."""
    if "get_triton_quant_info" in vars(type(owner := owner_of(layer))):
        return owner.get_triton_quant_info(layer)
    scales = {"w13_scale": layer.w13_weight_scale, "w2_scale": layer.w2_weight_scale}
    block_shape = getattr(owner, "weight_block_size", None)
    return TritonMoeQuantInfo(layer.w13_weight, layer.w2_weight, **scales, block_shape=block_shape)


def unsupported_layer(layer: Any) -> str | None:
    """Why we leave this loaded `FusedMoE` to SGLang, or None. four_bit.py judges those with 4-bit weights."""
    try:
        return _unsupported_fp8(layer)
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


def unsupported_apart_from_weights(layer: Any, runners: tuple[str, ...], dtypes: tuple[torch.dtype, ...]) -> str | None:
    """`runners` are those of SGLang's for which it loads the weights, and routes the tokens, as we read them."""
    if reason := _unsupported_server():
        return reason
    if not getattr(layer, "deprecate_flag", True):  # SGLang's name for a DeepEP layer that calls its runner
        return f"SGLang's DeepEP layer calls no runner for {type(owner_of(layer)).__name__}"
    if (name := layer.quant_method.get_moe_runner_backend(layer).value) not in runners:
        return f"SGLang has prepared the layer for {name!r}; it must be for {' or '.join(map(repr, runners))}"
    config, dtypes = layer.moe_runner_config, (torch.bfloat16,) if get_moe_a2a_backend().is_deepep() else dtypes
    if config.params_dtype not in dtypes:
        return f"the model's dtype is {config.params_dtype}; it must be {' or '.join(map(str, dtypes))}"
    if config.apply_router_weight_on_input and get_moe_a2a_backend().is_deepep():
        return "the router weights go on the experts' input, and DeepEP's low-latency rows come without theirs"
    return features.unsupported_config(config) or experts.unsupported_dispatch()


def _unsupported_fp8(layer: Any) -> str | None:
    owner = owner_of(layer)
    if (name := type(owner).__name__) not in _OWNERS:
        return f"the layer's method is {name}, whose weights moe-runtime does not read"
    if name == "Fp8MoEMethod" and owner.is_fp4_expert:
        return "the weights are FP4; they must be FP8"
    if reason := unsupported_apart_from_weights(layer, ("triton", "deep_gemm"), (torch.bfloat16,)):
        return reason
    if not hasattr(owner.runner, "fused_func"):
        return "this release's MoeRunner takes no fused function"
    return unsupported_device(layer.w13_weight.device) or unsupported_weights(
        weights_of(layer), layer.moe_runner_config
    )


def untuned_reason(layer: Any, ours: experts.Experts) -> str | None:
    down, activation, bias = layer.w2_weight, ours.activation, ours.storage.has_biases
    return query_fused_experts(1, layer.top_k, *down.shape, activation=activation, bias=bias, device=down.device).reason
