"""What `save_model` writes, read by the real vLLM's configuration, model classes and loader. See test_stacks.py."""

import json
import re
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm.config import DeviceConfig, KernelConfig, ModelConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm_layers import DEVICE
from vllm_layers import config as config

from helpers import FP8, error, numbers
from moe_runtime import parallelize, save_model
from tiny_models import tiny_model

pytestmark = pytest.mark.usefixtures("config")
WEIGHT_ERROR = 0.035  # of one expert's matrix. E4M3's rounding is 0.027
WIDTHS = dict.fromkeys(("qwen3_moe", "deepseek_v3", "glm4_moe"), "moe_intermediate_size") | {
    "mixtral": "intermediate_size"
}
FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
}
STACKS = {"w13_weight": "gate_up_proj", "w2_weight": "down_proj"}


def saved(family, folder, weight_format):
    """Returns the plain model's state dict. No two of its tensors are alike, nor the scales of two blocks."""
    model = tiny_model(family, hidden_size=256, **{WIDTHS[family]: 384})
    for tensor in model.state_dict().values():
        tensor.normal_()
        if tensor.dim() == 3:
            blocks = tensor.unflatten(2, (-1, 128)).unflatten(1, (-1, 128))
            blocks *= 0.1 + torch.rand_like(blocks[:, :, :1, :, :1])
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    save_model(parallelize(model, trainable=True), folder, weight_format=weight_format)
    return state


def read_by_vllm(folder):
    """The model before any kernel has rearranged its weights. What the loader has not filled is NaN."""
    with patch.object(registry, "_run_in_subprocess", lambda inspect: inspect()):  # a process takes ten seconds
        settings = ModelConfig(str(folder), skip_tokenizer_init=True)
    kernels = KernelConfig(moe_backend="moe_runtime" if settings.quantization else "auto")
    with patch.object(type(current_platform), "check_and_update_config"):
        whole = VllmConfig(model_config=settings, device_config=DeviceConfig(DEVICE.type), kernel_config=kernels)
    with set_current_vllm_config(whole), set_default_torch_dtype(settings.dtype), DEVICE:
        model = initialize_model(whole)
        for parameter in model.parameters():
            parameter.copy_(torch.full(parameter.shape, torch.nan))
        get_model_loader(whole.load_config).load_weights(model, settings)
    return model


def sources_of(name):
    """The names in transformers of the parts of one of vLLM's parameters."""
    name = name.replace("block_sparse_moe", "mlp")
    if stack := re.fullmatch(r"(.*)\.routed_experts\.(\w+)", name):
        return [f"{stack[1]}.{STACKS[stack[2]]}"]
    *path, module, kind = name.split(".")
    return [".".join((*path, part, kind)) for part in FUSED.get(module, [module])]


def differing(model, state, weight_format):
    """The parameters that have not the plain model's values, or are quantised when they should not be."""
    parameters = {name: p.cpu() for name, p in model.named_parameters() if p.dim()}  # without the KV cache's scales
    wrong, unread = [], set(state)
    for name, got in parameters.items():
        if name.endswith("_scale_inv"):
            continue
        want = torch.cat([state[source] for source in sources_of(name)])
        unread -= set(sources_of(name))
        if weight_format and "routed_experts" in name:
            assert got.dtype == FP8
            values = numbers((got, parameters[f"{name}_scale_inv"]), 128)
            is_right = all(error(*pair) < WEIGHT_ERROR for pair in zip(values, want, strict=True))
        else:  # vLLM pads the vocabulary
            is_right = got.dtype != FP8 and torch.equal(got[: len(want)], want.to(got.dtype))
        wrong += [] if is_right else [name]
    assert not unread
    return wrong


@pytest.mark.parametrize("weight_format", [None, "fp8"])
@pytest.mark.parametrize("family", WIDTHS)
def test_every_parameter_has_the_plain_models_values(family, weight_format, tmp_path):
    state, model = saved(family, tmp_path, weight_format), read_by_vllm(tmp_path)
    assert differing(model, state, weight_format) == []
    if family == "deepseek_v3":  # without the field, vLLM would silently take a softmax
        assert model.model.layers[1].mlp.experts.router.scoring_func == "sigmoid"


def test_misplaced_scales_or_a_module_missing_from_the_list_would_show(tmp_path):
    state, tensors = saved("qwen3_moe", tmp_path, "fp8"), load_file(tmp_path / "model.safetensors")
    name = "model.layers.0.mlp.experts.3.down_proj.weight_scale_inv"
    tensors[name] = tensors[name].T.reshape(tensors[name].shape)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, tmp_path / "model.safetensors")
    assert differing(read_by_vllm(tmp_path), state, "fp8") == ["model.layers.0.mlp.experts.routed_experts.w2_weight"]

    settings = json.loads((tmp_path / "config.json").read_text())
    settings["quantization_config"]["modules_to_not_convert"].remove("model.layers.1.self_attn.k_proj")
    (tmp_path / "config.json").write_text(json.dumps(settings))
    with pytest.raises(ValueError, match=r"some but not all shards of model\.layers\.1\.self_attn\.qkv_proj"):
        read_by_vllm(tmp_path)
