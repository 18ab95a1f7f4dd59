"""Quantised checkpoints that are refused, each by the name of its setting or its tensor."""

import shutil
from functools import partial

import pytest
import torch
from test_bad_checkpoints import READERS
from test_load_model import CPU, rewrite

import quantizers
from moe_runtime import load_model
from moe_runtime.loading.checkpoint import Checkpoint
from moe_runtime.loading.shards import Shards
from quantizers import FORMATS, compressed_config, gpt_oss_blocks, publish, quantize_matrices
from tiny_models import save_checkpoint

UP, QUERY = "model.layers.1.mlp.experts.5.up_proj.", "model.layers.0.self_attn.q_proj."
GPTQ, AWQ = FORMATS["gptq"][1], FORMATS["awq"][1]
ROTATION = {"config_groups": {"v": {"type": "hadamard", "apply": [{"targets": ["Linear"], "location": "input"}]}}}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.fixture
def stored_as(original, tmp_path):
    def store(name):
        change = partial(quantize_matrices, function=FORMATS[name][0])
        return publish(shutil.copytree(original, tmp_path / "model"), change, FORMATS[name][1])

    return store


@pytest.mark.parametrize(
    "config, message",
    [
        (GPTQ | {"desc_act": True}, r"gptq and reordered columns \(desc_act\)"),
        (GPTQ | {"bits": 8}, "gptq in 8 bits"),
        (GPTQ | {"dynamic": {"+:.*down_proj": {"bits": 3}}}, "gptq in 3 bits"),
        (GPTQ | {"checkpoint_format": "marlin"}, r"gptq \(marlin\)"),
        (GPTQ | {"is_marlin_format": True}, r"gptq \(marlin\)"),
        (GPTQ | {"rotation": "hadamard"}, "gptq and a rotation"),
        (AWQ | {"version": "gemv"}, r"awq \(gemv\)"),
        (AWQ | {"backend": "llm-awq"}, r"awq \(llm-awq\)"),
        (compressed_config("pack-quantized", type="int", num_bits=8), "compressed-tensors in 8 bits"),
        (compressed_config("pack-quantized", type="int", actorder="group"), r"reordered columns \(actorder\)"),
        (compressed_config("marlin-24", type="int"), r"compressed-tensors \(marlin-24\)"),
        (FORMATS["compressed_nvfp4"][1] | {"transform_config": ROTATION}, "a transform_config"),
        ({"quant_algo": "NVFP4_AWQ"}, r"modelopt \(NVFP4_AWQ\)"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "W4A8_AWQ"}}}, "W4A8_AWQ"),
        ({"quant_method": "quark"}, "quark"),
    ],
)
def test_other_formats_are_refused_before_any_rank_starts(original, config, message, tmp_path, monkeypatch):
    folder = rewrite(shutil.copytree(original, tmp_path / "model"), quantization_config=config)
    monkeypatch.setattr(Shards, "__init__", lambda *_: pytest.fail("the weights were opened"))
    for read in (*READERS.values(), lambda folder: Checkpoint(str(folder))):
        with pytest.raises(ValueError, match=f"^the checkpoint is quantised with .*{message}"):
            read(folder)


def last(value):
    def change(tensor):
        tensor.view(torch.uint8 if isinstance(value, int) else tensor.dtype).view(-1)[-1] = value
        return tensor

    return change


def missing(_):
    return None


@pytest.mark.parametrize(
    "name, part, change, message",
    [
        ("gptq", "scales", last(torch.inf), "{} holds NaN or infinity"),
        ("awq", "scales", last(torch.nan), "{} holds NaN or infinity"),
        ("compressed_int4", "weight_scale", last(torch.nan), "{} holds NaN or infinity"),
        ("compressed_mxfp4", "weight_scale", last(255), "{} holds NaN or infinity"),
        ("deepseek", "scale", last(255), "{} holds NaN or infinity"),
        ("modelopt", "weight_scale", last(0x7F), "{} holds NaN or infinity"),
        ("modelopt", "weight_scale_2", last(torch.inf), "{} holds NaN or infinity"),
        ("compressed_nvfp4", "weight_global_scale", last(0.0), "1 / {} holds NaN or infinity"),
        ("compressed_rows", "weight_scale", last(torch.inf), "{} holds NaN or infinity"),
        ("gptq", "qzeros", missing, "lacks the tensor {}"),
        ("modelopt", "weight_scale_2", missing, "lacks the tensor {}"),
        ("compressed_mxfp4", "weight_scale", missing, "lacks the tensor {}"),
        ("compressed_int4_zeros", "weight_zero_point", missing, "lacks the tensor {}"),
        ("gptq_zeros", "g_idx", lambda t: t.flip(0), "{} reorders the columns"),
        ("gptq", "qzeros", lambda t: t + 1, "{} has zero points other than 8"),
        ("gptq", "qzeros", lambda t: t.repeat(1, 2), r"{} has shape \[1, 32\]; in this format it must be \[1, 16\]"),
        ("gptq", "qweight", lambda t: t.short(), "{} has dtype I16"),
        ("deepseek", "weight", lambda t: t.view(torch.float4_e2m1fn_x2), "{} (has dtype|holds) F4"),
        ("awq", "qweight", lambda t: t.flatten(), "{} has shape"),
        ("compressed_int4", "weight_scale", lambda t: t[:, :3], "{} has 3 scales for a row of 128 values"),
        ("compressed_int4", "weight_shape", lambda t: t // torch.tensor([1, 2]), r"{} is \[128, 64\]; at 4 bits"),
        ("modelopt", "weight_scale", lambda t: t[:, :4], r"{} has shape \[128, 4\]"),
        ("modelopt", "pre_quant_scale", lambda _: torch.ones(128), "has {}, which scales the module's input"),
        ("compressed_int4", "weight_g_idx", lambda _: torch.zeros(128), "has {}, which reorders the columns"),
        ("awq", "weight", lambda _: torch.ones(128, 128), "has both .*{}"),
    ],
)
@pytest.mark.parametrize("module, reader", [(UP, "load_model"), (QUERY, "train")])
def test_a_bad_tensor_is_named(stored_as, name, part, change, message, module, reader):
    def spoil(tensors):
        if (tensor := change(tensors.pop(module + part, None))) is not None:
            tensors[module + part] = tensor.contiguous()

    with pytest.raises(ValueError, match=message.format(module + part)):
        READERS[reader](rewrite(stored_as(name), spoil))


def test_a_config_that_does_not_fit_the_packed_tensors_is_named(stored_as):
    folder = rewrite(stored_as("awq"), moe_intermediate_size=256)
    with pytest.raises(ValueError, match=r"qweight holds a weight of shape \[128, 128\]; config.json makes it"):
        load_model(folder, device=CPU)
    with pytest.raises(ValueError, match=r"qweight, so config.json must give the quant_method gptq or awq"):
        load_model(rewrite(folder, quantization_config=None), device=CPU)


@pytest.mark.parametrize(
    "pattern, message",
    [
        (
            r"experts\.\d\.(gate|up)_proj\.weight$",
            r"0.gate_proj.weight_packed holds MXFP4 and \S+0.down_proj.weight F32",
        ),
        (r"experts\.[0-4]\.\w+\.weight$", "5.gate_proj.weight holds F32 that a layer in mxfp4 cannot keep"),
        (r"experts\.[1-5]\.\w+\.weight$", "1.gate_proj.weight_packed holds MXFP4 that a layer in fp8 cannot keep"),
    ],
)
def test_two_formats_in_one_layer_are_refused(original, pattern, message, tmp_path):
    change = partial(quantize_matrices, function=quantizers.mxfp4, pattern=pattern)
    folder = publish(shutil.copytree(original, tmp_path / "model"), change, FORMATS["compressed_mxfp4"][1])
    with pytest.raises(ValueError, match=message):
        load_model(folder, device=CPU)


def test_a_bad_scale_in_a_stack_is_named(device, tmp_path):
    publish(save_checkpoint(tmp_path, "gpt_oss"), gpt_oss_blocks, {"quant_method": "mxfp4"})
    name = "model.layers.1.mlp.experts.down_proj_scales"
    with pytest.raises(ValueError, match=f"^{name} holds NaN"):
        load_model(rewrite(tmp_path, lambda tensors: last(255)(tensors[name])), device=device)
