"""The 4-bit layer by Marlin and by `triton_kernels`, as vLLM ships them. Both keep their inputs in BF16."""

import functools
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from moe_kernels.activations import Gate
from moe_kernels.formats import BLOCK, group_of
from moe_runtime.bench.padding import padded_biases, padded_four_bit, padded_inputs, padded_model, padded_rows
from moe_runtime.bench.random_experts import Inputs, Model, biases_of, shared
from moe_runtime.bench.vllm_baseline import ACTIVATIONS, is_interleaved

Call = Callable[[], Tensor]


def _marlin_weights(model: Model, padded: Model, device: torch.device) -> dict[str, Any]:
    from vllm._custom_ops import gptq_marlin_repack
    from vllm.model_executor.layers.quantization.utils import marlin_utils, marlin_utils_fp4

    def repacked(packed: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
        n, k, is_mxfp4 = len(packed), 2 * packed.shape[1], model.format == "mxfp4"
        scales = (scales.view(torch.float8_e8m0fnu) if is_mxfp4 else scales).bfloat16()
        scales = marlin_utils.marlin_permute_scales(scales.T, k, n, group_of(model.format))
        values = gptq_marlin_repack(packed.view(torch.int32).T.contiguous(), k, n, 4)
        return values, marlin_utils_fp4.mxfp4_marlin_process_scales(scales) if is_mxfp4 else scales

    found = {"workspace": marlin_utils.marlin_make_workspace_new(device, 4)}
    weights, biases = (get(model, padded, device, is_interleaved(model)) for get in (padded_four_bit, padded_biases))
    for number, weight, bias in zip("12", weights, biases, strict=True):
        values, scales = map(torch.stack, zip(*map(repacked, *weight), strict=True))
        found |= {f"w{number}": values, f"w{number}_scale": scales}
        found[f"bias{number}"] = None if bias is None else marlin_utils.marlin_permute_bias(bias)
    return found


def _marlin(model: Model, padded: Model, inputs: Inputs) -> Call:
    from vllm._custom_ops import moe_sum
    from vllm.model_executor.layers.fused_moe import MoEActivation
    from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
    from vllm.scalar_type import scalar_types

    def summed(slots: Tensor, out: Tensor, *_: Any) -> Tensor:
        moe_sum(slots, out)  # as in vLLM's own layer; the default is torch's slower sum
        return out

    x, ids, router_weights = padded_inputs(inputs, padded)
    weights = shared(model, x.device, ("Marlin", model, padded), partial(_marlin_weights, model, padded, x.device))
    return partial(
        fused_marlin_moe,
        x,
        topk_weights=router_weights,
        topk_ids=ids,
        quant_type_id=(scalar_types.float4_e2m1f if model.format == "mxfp4" else scalar_types.uint4b8).id,
        activation=MoEActivation(ACTIVATIONS[model.activation]),
        moe_sum=summed,
        **weights,
    )


def _triton_weights(model: Model, device: torch.device) -> tuple[Any, Any, Any]:
    """Its one fused activation adds 1 to the up value, so the bias takes off what the model does not add."""
    from triton_kernels.matmul_ogs import FlexCtx, PrecisionConfig
    from vllm.model_executor.layers.fused_moe.config import mxfp4_w4a16_moe_quant_config
    from vllm.model_executor.layers.quantization.utils.mxfp4_utils import _swizzle_mxfp4

    swizzled = [_swizzle_mxfp4(*weight) for weight in padded_four_bit(model, model, device, True)]
    scales = [PrecisionConfig(weight_scale=scales, flex_ctx=FlexCtx(rhs_data=flex)) for _, flex, scales in swizzled]
    if biases := biases_of(model, device):
        first, second = padded_rows(model, biases, True)
    else:
        first, second = torch.tensor([0.0, -1.0], device=device).repeat(model.experts, model.intermediate), None
    return swizzled[0][0], swizzled[1][0], mxfp4_w4a16_moe_quant_config(*scales, first, second)


def _triton_kernels(model: Model, inputs: Inputs) -> Call:
    """Its router gives a matrix of bits beside the ids. That is prepared beforehand, as everyone's routing is."""
    from vllm.model_executor.layers.fused_moe.experts import gpt_oss_triton_kernels_moe as theirs

    routing, topk = (import_module(f"triton_kernels.{name}") for name in ("routing", "topk"))  # vLLM's copy, by now
    x, ids, router_weights = inputs
    gate_up, down, recipe = shared(
        model, x.device, ("triton_kernels", model), partial(_triton_weights, model, x.device)
    )
    scores = x.new_full((len(x), model.experts), -1).scatter_(1, ids.long(), router_weights.to(x.dtype))
    weights, chosen, bits = topk.topk(scores, model.top_k, apply_softmax=False)
    gate = model.activation
    options = {"swiglu_alpha": gate.alpha, "swiglu_limit": gate.limit} if isinstance(gate, Gate) else {}
    options = {"swiglu_alpha": 1.0, "swiglu_limit": None, "quant_config": recipe} | options

    def run() -> Tensor:
        orders = routing.routing_from_bitmatrix(bits, weights, chosen, model.experts, model.top_k)
        return theirs.triton_kernel_fused_experts(
            torch.empty_like(x), x, gate_up, down, *orders, model.top_k, **options
        )

    return run


def _lazy(prepare: Callable[[], Call], hidden: int) -> Call:
    """The first call prepares, so a failure there is reported."""
    prepared = functools.cache(prepare)
    return lambda: prepared()()[:, :hidden]


def layer(model: Model, inputs: Inputs) -> dict[str, Call]:
    """For SwiGLU or gpt-oss's `Gate`. Marlin gets the least padding of its usual tiles, and the padding of vLLM."""
    builds = {
        f"Marlin/{padded.hidden} x {padded.intermediate}": partial(_marlin, model, padded, inputs)
        for padded in (padded_model(model, BLOCK, BLOCK), padded_model(model, 2 * BLOCK, BLOCK))
    }
    if model.format == "mxfp4":
        builds["triton_kernels"] = partial(_triton_kernels, model, inputs)
    return {name: _lazy(build, model.hidden) for name, build in builds.items()}
