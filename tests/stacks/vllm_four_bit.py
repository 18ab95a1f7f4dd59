"""4-bit checkpoints, each with the quantisation config that vLLM makes of it."""

from functools import partial

import torch
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from vllm.model_executor.models.gpt_oss import GptOssRoutedExperts
from vllm_layers import E, H, build, checkpoint

import quantizers


def _config(name, fields):
    return lambda: get_quantization_config(name).from_config(dict(fields))


def _compressed(function, form, **weights):
    fields = quantizers.compressed_config(form, **{"strategy": "group", "symmetric": True} | weights)
    return function, lambda: CompressedTensorsConfig.from_config(dict(fields))


def compressed_int4(group, symmetric=True, bits=4):
    function = partial(quantizers.compressed_int4, group=group, symmetric=symmetric)
    return _compressed(function, "pack-quantized", type="int", group_size=group, symmetric=symmetric, num_bits=bits)


def gptq(group, symmetric=True, name="auto_gptq"):
    function, fields = quantizers.gptq_format(group, symmetric)
    return function, _config(name, fields)


def _deepseek():
    from vllm.models.deepseek_v4.quant_config import DeepseekV4FP8Config

    return DeepseekV4FP8Config(is_checkpoint_fp8_serialized=True, weight_block_size=[128, 128])


def _deepseek_mxfp4(weight):
    """Under the names that the model's loader gives the tensors."""
    stored, values = quantizers.deepseek_mxfp4(weight)
    return {"weight": stored["weight"], "weight_scale": stored["scale"]}, values


_AWQ, _MODELOPT = quantizers.FORMATS["awq"], quantizers.FORMATS["modelopt"]
_NVFP4 = quantizers.FORMATS["compressed_nvfp4"][0]
# A function that rounds a matrix, and one that makes the config.
FORMATS = {
    "deepseek": (_deepseek_mxfp4, _deepseek),
    "compressed_mxfp4": _compressed(quantizers.mxfp4, "mxfp4-pack-quantized", type="float", group_size=32),
    "compressed_int4": compressed_int4(32),
    "compressed_int4_zeros": compressed_int4(128, symmetric=False),
    "gptq": gptq(128),
    "gptq_zeros": gptq(128, symmetric=False, name="moe_wna16"),
    "awq": (_AWQ[0], _config("auto_awq", _AWQ[1])),
    "modelopt": (_MODELOPT[0], _config("modelopt_fp4", _MODELOPT[1])),
    "compressed_nvfp4": _compressed(
        _NVFP4, "nvfp4-pack-quantized", type="float", group_size=16, strategy="tensor_group"
    ),
}


def rounded(function, intermediate=256, hidden=H):
    """The named tensors of a checkpoint, and the values that they stand for. Gate and up differ in size."""
    tensors, weights = [], {}
    for name, stack in checkpoint(intermediate, hidden, None).items():
        stored, values = zip(*map(function, stack * (2 if name == "up_proj" else 1)), strict=True)
        weights[name] = torch.stack(values)
        for expert, parts in enumerate(stored):  # vLLM's models drop g_idx
            tensors += [(f"{expert}.{name}.{end}", tensor) for end, tensor in parts.items() if end != "g_idx"]
    return tensors, weights


def build_gpt_oss(intermediate, hidden, **options):
    options |= {"activation": "swigluoai", "has_bias": True, "routed_experts_cls": GptOssRoutedExperts}
    return build(intermediate, hidden=hidden, quant_config=_config("gpt_oss_mxfp4", {})(), **options)


def gpt_oss_checkpoint(intermediate, hidden):
    """Its stacks by vLLM's names, with alternating gate and up rows; then the oracle's weights and biases."""
    floats, tensors = checkpoint(intermediate, hidden, None), {}
    biases = torch.randn(E, 2 * intermediate).bfloat16(), torch.randn(E, hidden).bfloat16()
    first, gate_up = quantizers.mxfp4(
        torch.cat([floats["gate_proj"], floats["up_proj"]], 1), ("weight", "weight_scale")
    )
    second, down = quantizers.mxfp4(floats["down_proj"], ("weight", "weight_scale"))
    for projection, stored, bias in ("w13", first, biases[0]), ("w2", second, biases[1]):
        tensors |= {f"{projection}_{name}": tensor for name, tensor in (stored | {"bias": bias}).items()}
    return tensors, dict(zip(floats, (*gate_up.chunk(2, 1), down), strict=True)), biases


def load_gpt_oss(layer, tensors):
    """Through the model's own loader, which cuts out a rank's part."""
    for name, tensor in tensors.items():
        for expert in range(E):
            parameter, shard = getattr(layer.routed_experts, name), f"gpt_oss_{name.partition('_')[0]}"
            parameter.weight_loader(parameter, tensor[expert], weight_name=name, shard_id=shard, expert_id=expert)
