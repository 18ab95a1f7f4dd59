"""Rounds float weights to each published format, and spells them as its checkpoints do.

Each function takes a matrix [N, K] and gives its stored tensors, by the ends of their names, and the values that they
stand for. library_samples.py ties the readers to the formats' own libraries.
"""

import json
import re
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import pad

FP8 = torch.float8_e4m3fn
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
PROJECTIONS = r"(_proj|\.w[123])\.weight$"


def _bytes(codes):
    codes = codes.to(torch.uint8)
    return (codes[..., ::2] | codes[..., 1::2] << 4).contiguous()


def _words(codes):
    return _bytes(codes).flatten().view(torch.int32).view(*codes.shape[:-1], -1)


def _e2m1(groups, scales):
    levels = _E2M1.to(groups.device)
    sizes = torch.bucketize((groups / scales).abs(), (levels[1:] + levels[:-1]) / 2, out_int32=True)
    return _bytes((sizes + 8 * (groups < 0)).flatten(-2)), (levels[sizes].copysign(groups) * scales).flatten(-2)


def mxfp4(weight, names=("weight_packed", "weight_scale")):
    groups = weight.float().unflatten(-1, (-1, 32))
    exponents = (groups.abs().amax(-1, keepdim=True) / 6).log2().ceil().clamp(min=-126)
    packed, values = _e2m1(groups, 2**exponents)
    return dict(zip(names, (packed, (exponents[..., 0] + 127).to(torch.uint8)), strict=True)), values


def deepseek_mxfp4(weight):
    stored, values = mxfp4(weight, ("weight", "scale"))
    return {"weight": stored["weight"].view(torch.int8), "scale": stored["scale"].view(torch.float8_e8m0fnu)}, values


def nvfp4(weight, is_modelopt=True):
    groups = weight.float().unflatten(-1, (-1, 16))
    factor = 1 / (reciprocal := 6 * 448 / groups.abs().max())
    scales = (groups.abs().amax(-1) / 6 / factor).clamp(2**-9, 448).to(FP8)
    packed, values = _e2m1(groups, (scales.float() * factor)[..., None])
    if is_modelopt:
        return {"weight": packed, "weight_scale": scales, "weight_scale_2": factor, "input_scale": factor * 2}, values
    return {"weight_packed": packed, "weight_scale": scales, "weight_global_scale": reciprocal[None]}, values


def _int4(weight, group, symmetric, dtype):
    """Codes [N, K], scales and zero points [N, groups], and values. A row's last group may be short."""
    columns = weight.shape[-1]
    group = columns if group == -1 else group
    groups = pad(weight.float(), (0, -columns % group)).unflatten(-1, (-1, group))
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    scales = ((2 * torch.maximum(-low, high) if symmetric else high - low) / 15).clamp(min=2**-14).to(dtype)
    zeros = torch.full_like(low, 8) if symmetric else (-low / scales).round().clamp(1, 15)
    codes = (groups / scales + zeros).round().clamp(0, 15)
    values = ((codes - zeros) * scales).flatten(-2)[..., :columns]
    return codes.flatten(-2)[..., :columns], scales[..., 0], zeros[..., 0], values


def compressed_int4(weight, group=32, symmetric=True):
    codes, scales, zeros, values = _int4(weight, group, symmetric, torch.bfloat16)
    stored = {"weight_packed": _words(codes), "weight_scale": scales, "weight_shape": torch.tensor(weight.shape)}
    return stored | ({} if symmetric else {"weight_zero_point": _words(zeros.mT).mT}), values


def gptq(weight, group=128, symmetric=True):
    codes, scales, zeros, values = _int4(weight, group, symmetric, torch.float16)
    order = torch.arange(weight.shape[1], dtype=torch.int32) // (group if group > 0 else weight.shape[1])
    return {"qweight": _words(codes).T, "qzeros": _words(zeros.T - 1), "scales": scales.T, "g_idx": order}, values


def awq(weight, group=128):
    def words(codes):
        return _words(codes.T.unflatten(1, (-1, 4, 2)).mT.flatten(1))  # even outputs first

    codes, scales, zeros, values = _int4(weight, group, False, torch.float16)
    return {"qweight": words(codes), "qzeros": words(zeros), "scales": scales.T}, values


def fp8(weight, axes=-1):
    """With a scale for each row, or over other `axes`."""
    scales = weight.float().abs().amax(axes, keepdim=True) / 448
    values = (weight / scales).to(FP8)
    return {"weight": values, "weight_scale": scales}, values.float() * scales


def mxfp8(weight, dtype=torch.uint8):
    groups = weight.unflatten(1, (-1, 32))
    exponents = (groups.abs().amax(-1, keepdim=True) / 448).log2().ceil()
    codes = (groups / 2**exponents).to(torch.float8_e4m3fn)
    stored = {"weight": codes.flatten(1), "weight_scale_inv": (exponents[..., 0] + 127).to(torch.uint8).view(dtype)}
    return stored, (codes.float() * 2**exponents).flatten(1)


def compressed_config(form, **weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, **weights}}
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": {"group_0": group}}


def compressed_int4_format(group, symmetric):
    config = compressed_config("pack-quantized", type="int", group_size=group, symmetric=symmetric)
    return partial(compressed_int4, group=group, symmetric=symmetric), config


def gptq_format(group, symmetric):
    config = {"quant_method": "gptq", "bits": 4, "group_size": group, "sym": symmetric, "desc_act": False}
    return partial(gptq, group=group, symmetric=symmetric), config


# A function and a `quantization_config` each.
FORMATS = {
    "compressed_int4": compressed_int4_format(32, True),
    "compressed_int4_zeros": compressed_int4_format(64, False),
    "compressed_mxfp4": (mxfp4, compressed_config("mxfp4-pack-quantized", type="float", group_size=32)),
    "compressed_nvfp4": (
        partial(nvfp4, is_modelopt=False),
        compressed_config("nvfp4-pack-quantized", type="float", group_size=16),
    ),
    "gptq": gptq_format(128, True),
    "gptq_zeros": gptq_format(32, False),
    "awq": (awq, {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "GEMM", "zero_point": True}),
    "modelopt": (nvfp4, {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
    "deepseek": (deepseek_mxfp4, {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}),
    "compressed_rows": (fp8, compressed_config("float-quantized", num_bits=8, type="float", strategy="channel")),
    "fbgemm_rows": (fp8, {"quant_method": "fbgemm_fp8"}),
}


def quantize_matrices(tensors, function, pattern=PROJECTIONS):
    """Replaces the tensors whose names match, and gives the values that they now stand for."""
    values = {}
    for name in [name for name in tensors if re.search(pattern, name)]:
        stored, values[name] = function(tensors.pop(name))
        tensors |= {name.removesuffix("weight") + end: tensor for end, tensor in stored.items()}
    return values


def gpt_oss_blocks(tensors):
    """As `quantize_matrices`, for gpt-oss's stacks, which have a row for each input."""
    values = {}
    for name in [name for name in tensors if re.search(r"experts\.\w+_proj$", name)]:
        stored, rounded = mxfp4(tensors.pop(name).mT.contiguous(), (f"{name}_blocks", f"{name}_scales"))
        tensors |= stored | {f"{name}_blocks": stored[f"{name}_blocks"].unflatten(-1, (-1, 16))}
        values[name] = rounded.mT
    return values


def write(folder, tensors, quantization):
    """Over the weights of the checkpoint in `folder`."""
    copies = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    save_file(copies, Path(folder, "model.safetensors"), {"format": "pt"})
    config = json.loads((path := Path(folder, "config.json")).read_text())
    path.write_text(json.dumps(config | ({"quantization_config": quantization} if quantization else {})))


def publish(folder, change, quantization, twin=None):
    """Quantises a checkpoint in place by `change`. `twin`, a copy of it, gets the same numbers as floats."""
    floats = load_file(Path(folder, "model.safetensors"))
    values = change(tensors := dict(floats))
    assert values, "nothing was quantised"
    if twin:
        write(twin, floats | {name: tensor.to(floats[name].dtype) for name, tensor in values.items()}, None)
    write(folder, tensors, quantization)
    return folder


def publish_mxfp8(folder, dtype=torch.uint8, twin=None):
    config = {"quant_method": "mxfp8", "weight_block_size": [1, 32]}
    return publish(folder, lambda tensors: quantize_matrices(tensors, lambda w: mxfp8(w, dtype)), config, twin)
