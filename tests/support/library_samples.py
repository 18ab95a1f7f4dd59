"""Small matrices that each 4-bit format's own library packed, with the values that it unpacks from them.

Running this file writes library_samples.safetensors anew. That needs the libraries in LIBRARIES, which the tests do
not. The file's metadata has their versions, and each sample's `quantization_config`.
"""

import importlib.metadata
import importlib.util
import json
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

FILE = Path(__file__).with_suffix(".safetensors")
LIBRARIES = "compressed-tensors", "gptqmodel", "auto-gptq", "autoawq", "nvidia-modelopt", "transformers"
ROWS, COLUMNS = 32, 128


def read_samples():
    """By name: the `quantization_config`, the stored tensors of a module `m`, and the library's values."""
    samples = {}
    with safe_open(FILE, "pt") as file:
        for name, config in json.loads(file.metadata()["configs"]).items():
            keys = [key for key in file.keys() if key.startswith(f"{name}/")]  # noqa: SIM118, it is no dict
            tensors = {key.partition("/")[2]: file.get_tensor(key) for key in keys}
            samples[name] = config, tensors, tensors.pop("values")
    return samples


def _linear(dtype, columns=COLUMNS):
    """Row 1 is never negative, which gives it a zero point of 0."""
    linear = torch.nn.Linear(columns, ROWS, bias=False, dtype=dtype).requires_grad_(False)
    linear.weight.normal_().mul_(torch.rand(ROWS, 1) + 0.1)
    linear.weight[1].abs_()
    return linear


def _compressed_tensors(form, **arguments):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    weight, arguments = _linear(torch.bfloat16).weight, QuantizationArgs(num_bits=4, **arguments)
    groups, state = weight.unflatten(1, (-1, arguments.group_size or COLUMNS)), {"weight": weight}
    if form.startswith("nvfp4"):
        state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    parameters = calculate_qparams(groups.amin(-1), groups.amax(-1), arguments, state.get("weight_global_scale"))
    state["weight_scale"], state["weight_zero_point"] = parameters
    scheme = QuantizationScheme(targets=["Linear"], weights=arguments, format=form)
    stored = (compressor := BaseCompressor.get_value_from_registry(form)).compress(state, scheme)
    config = {"quant_method": "compressed-tensors", "format": form}
    config["config_groups"] = {"group_0": scheme.model_dump(mode="json")}
    return config, stored, compressor.decompress(stored, scheme)["weight"]


def _rounded(group, symmetric, columns=COLUMNS):
    """A module whose weights lie on the grid, its scales and zero points [N, groups], and each column's group."""
    linear, group_of = _linear(torch.float16, columns), torch.arange(columns) // group
    parts = linear.weight.float().split(group, 1)
    low, high = (torch.stack([end(part, 1) for part in parts], 1) for end in (torch.amin, torch.amax))
    low, high = (-torch.maximum(-low, high), torch.maximum(-low, high)) if symmetric else (low.clamp(max=0), high)
    scales = ((high - low) / 15).half()
    zeros = torch.full_like(scales, 8) if symmetric else (-low / scales).round().half()
    codes = (linear.weight / scales[:, group_of] + zeros[:, group_of]).round().clamp(0, 15)
    linear.weight.copy_((codes - zeros[:, group_of]) * scales[:, group_of])
    return linear, scales, zeros, group_of.int()


def _gptqmodel(form, group, symmetric, columns=COLUMNS):
    from gptqmodel import QuantizeConfig
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils import model

    linear, *parameters = _rounded(columns if group == -1 else group, symmetric, columns)
    module = TorchLinear(4, group, symmetric, False, columns, ROWS)
    module.pack_original(linear, *parameters)
    config = QuantizeConfig(bits=4, group_size=group, sym=symmetric, desc_act=False, format=form)
    if form == "gptq":
        model.convert_gptq_v2_to_v1_format_module(module, config)
    stored = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    if form == "gptq":
        model.convert_gptq_v1_to_v2_format_module(module, 4, torch.int32)
    module.post_init()
    fields = config.to_dict() | {"meta": {"quantizer": [f"gptqmodel:{importlib.metadata.version('gptqmodel')}"]}}
    return fields, stored, module.dequantize_weight().T


def _auto_gptq(group, symmetric):
    # The package imports names that transformers 5 lacks. This module of it imports none.
    path = importlib.metadata.distribution("auto-gptq").locate_file("auto_gptq/nn_modules/qlinear/qlinear_cuda_old.py")
    spec = importlib.util.spec_from_file_location("qlinear", path)
    spec.loader.exec_module(qlinear := importlib.util.module_from_spec(spec))
    module = qlinear.QuantLinear(4, group, COLUMNS, ROWS, bias=False)
    module.pack(*_rounded(group, symmetric))
    config = {"quant_method": "gptq", "bits": 4, "group_size": group, "sym": symmetric, "desc_act": False}
    return config, module.state_dict(), module(torch.eye(COLUMNS).half()).T


def _autoawq(group):
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    linear, scales, zeros, _ = _rounded(group, False)
    module = WQLinear_GEMM.from_linear(linear, 4, group, scales=scales.T.contiguous(), zeros=zeros.T.contiguous())
    config = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm", "zero_point": True}
    return config, module.state_dict(), dequantize_gemm(module.qweight, module.qzeros, module.scales, 4, group).T


class Llama4TextExperts(torch.nn.Module):
    """ModelOpt knows a stack with a row for each input by this name."""


def _modelopt(algorithm, recipe, is_stack=False):
    import modelopt.torch.quantization as quantization
    from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format
    from modelopt.torch.export.unified_export_hf import _export_quantized_weight
    from modelopt.torch.quantization.qtensor import MXFP4QTensor, NVFP4QTensor

    model = torch.nn.Sequential(_linear(torch.bfloat16))
    quantization.quantize(model, getattr(quantization, recipe), lambda m: m(torch.randn(2, COLUMNS).bfloat16()))
    module, name, prefix = model[0], "weight", ""
    if is_stack:
        module, name, prefix = Llama4TextExperts(), "down_proj", "down_proj_"
        module.down_proj = torch.nn.Parameter(model[0].weight.view(2, -1, COLUMNS).mT.contiguous())
        module.down_proj_weight_quantizer = model[0].weight_quantizer
        module.down_proj_input_quantizer = model[0].input_quantizer
    _export_quantized_weight(module, torch.bfloat16, name)
    stored = {key: tensor for key, tensor in module.state_dict().items() if "quantizer" not in key}
    packed, scales = (t.mT.contiguous() if is_stack else t for t in (stored[name], stored[f"{prefix}weight_scale"]))
    kind, group = (NVFP4QTensor, 16) if "NVFP4" in algorithm else (MXFP4QTensor, 32)
    scales = scales if kind is NVFP4QTensor else scales.reshape(-1, 1)
    values = kind(torch.Size((*packed.shape[:-1], COLUMNS)), torch.float32, packed).dequantize(
        scale=scales, double_scale=stored.get(f"{prefix}weight_scale_2"), block_sizes={-1: group}
    )
    config = convert_hf_quant_config_format({"quantization": {"quant_algo": algorithm, "group_size": group}})
    return config, stored, values.mT if is_stack else values


def _gpt_oss():
    """transformers packs only on a GPU, so the bytes are random."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks = torch.randint(256, (2, ROWS // 2, COLUMNS // 32, 16), dtype=torch.uint8)
    stored = {"down_proj_blocks": blocks, "down_proj_scales": torch.randint(115, 130, blocks.shape[:-1]).byte()}
    return {"quant_method": "mxfp4"}, stored, convert_moe_packed_tensors(*stored.values())


def _deepseek_v4():
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    weight = torch.randint(-128, 128, (ROWS, COLUMNS // 2), dtype=torch.int8)
    scale = torch.randint(115, 130, (ROWS, COLUMNS // 32)).byte().view(torch.float8_e8m0fnu)
    config = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    return config, {"weight": weight, "scale": scale}, Fp8Dequantize(None)._dequantize_one(weight, scale)


def _write():
    torch.manual_seed(0)
    mx, nv = {"scale_dtype": torch.uint8, "zp_dtype": torch.uint8}, {"scale_dtype": torch.float8_e4m3fn}
    samples = {
        "compressed_int4": _compressed_tensors("pack-quantized", group_size=32),
        "compressed_int4_zeros": _compressed_tensors("pack-quantized", group_size=64, symmetric=False),
        "compressed_int4_rows": _compressed_tensors("pack-quantized", strategy="channel", symmetric=False),
        "compressed_mxfp4": _compressed_tensors("mxfp4-pack-quantized", type="float", group_size=32, **mx),
        "compressed_nvfp4": _compressed_tensors(
            "nvfp4-pack-quantized", type="float", group_size=16, strategy="tensor_group", **nv
        ),
        "gptqmodel_v1": _gptqmodel("gptq", 32, True),
        "gptqmodel_v1_zeros": _gptqmodel("gptq", 64, False),
        "gptqmodel_v2_zeros": _gptqmodel("gptq_v2", 64, False),
        "gptqmodel_rows": _gptqmodel("gptq", -1, True),
        "gptqmodel_short_group": _gptqmodel("gptq", 128, True, columns=192),
        "auto_gptq": _auto_gptq(128, True),
        "auto_gptq_zeros": _auto_gptq(32, False),
        "autoawq": _autoawq(64),
        "modelopt_nvfp4": _modelopt("NVFP4", "NVFP4_DEFAULT_CFG"),
        "modelopt_nvfp4_stack": _modelopt("NVFP4", "NVFP4_DEFAULT_CFG", is_stack=True),
        "modelopt_mxfp4": _modelopt("W4A8_MXFP4_FP8", "W4A8_MXFP4_FP8_CFG"),
        "gpt_oss": _gpt_oss(),
        "deepseek_v4": _deepseek_v4(),
    }
    tensors = {}
    for name, (_, stored, values) in samples.items():
        tensors |= {f"{name}/m.{key}": tensor for key, tensor in stored.items()} | {f"{name}/values": values}
    metadata = {"configs": {name: sample[0] for name, sample in samples.items()}}
    metadata["versions"] = {name: importlib.metadata.version(name) for name in LIBRARIES}
    tensors = {name: tensor.detach().contiguous() for name, tensor in tensors.items()}
    save_file(tensors, FILE, {key: json.dumps(value) for key, value in metadata.items()})


if __name__ == "__main__":
    _write()
