"""A tiny random model of each MoE family in the installed transformers, made by shrinking its default configuration."""

import copy
import json
import re
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file
from transformers import CONFIG_MAPPING, AutoConfig

EXPERTS = 4
_SIZES = [  # the first pattern that matches a whole field's name gives its value
    (r"num_experts|num_local_experts|n_routed_experts|moe_num_experts", EXPERTS),
    # Every token takes all of the experts, so that rounding tips no choice.
    (r"num_experts_per_tok(en)?|top_k_experts|moe_topk|moe_k", EXPERTS),
    (r"\w*vocab_size\w*", 257),
    (r"n_groups?|topk_group|num_expert_group|o_groups|first_k_dense_replace|num_dense_layers", 1),
    (r"num_hidden_layers|n_layers|depth|encoder_layers", 2),
    (r"(\w+_)?(num|n)_(\w+_)?heads|encoder_attention_heads", 4),
    (r"qk_(rope|nope)_head_dim|rotary_dim|mamba_d_state|ssm_state_size|\w*chunk_size|hc_lowrank", 16),
    (r"(\w+_)?head_dim|\w+_lora_rank|hidden_size_per_layer_input", 32),
    (r"(\w+_)?intermediate_size\w*|\w*ffn_hidden_size|share_expert_dim|mlp_dim|encoder_ffn_dim", 96),
    (r"(\w+_)?hidden_size|d_model|\w+_(in|out|input|output|hidden|embed)_dim|output_dim", 128),
    (r"max_position_embeddings", 4096),
]
_SPARSE = {"mlp_layer_types": ["dense", "sparse"]}
_ALL = {"num_experts_per_tok": EXPERTS}
_ONE_LAYER = {"num_hidden_layers": 1, "layer_types": None}  # for a router that cannot take all of the experts
_GEMMA = {"num_experts": EXPERTS, "top_k_experts": EXPERTS, "moe_intermediate_size": 96}


def _rope(*sections):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections)}}


_CHANGES = {  # by model type, for what the patterns do not cover
    "deepseek_ocr2_text": _SPARSE | _ALL,
    "deepseek_v2": _ALL,
    "deepseek_v4": {"mlp_layer_types": ["hash_moe", "moe"]},
    "diffusion_gemma": {"vision_config": {"model_type": "gemma4_vision", "hidden_size": 48, "num_hidden_layers": 1}},
    "diffusion_gemma_text": _GEMMA,
    "dots1": {**_ALL, "n_routed_experts": EXPERTS, "n_shared_experts": 1},
    "dots3_note_audio_encoder": {"adapter_input_size": 128, "downsample_hidden_size": 8, "conv_output_size": 128},
    "dots3_note_text": {"layer_types": None, "num_hidden_layers": 1, "mlp_layer_types": ["sparse"]},
    "ernie4_5_vl_moe_text": {**_rope(6, 6, 4), "moe_intermediate_size": [96, 64]},
    "flint": {"mlp_only_layers": [0]},
    "gemma4_text": {**_GEMMA, "enable_moe_block": True},
    "glm4v_moe_text": _rope(4, 2, 2),
    "hunyuan_v1_moe": {"head_dim": 32},
    "hy_v4_vl_text": _rope(4, 2, 2),
    "inkling_vision": {"n_layers": 6, "patch_size": 4},  # with fewer layers it needs SciPy
    "kolibri1_1": {"index_num_heads": 1, "mlp_only_layers": [0]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "llama4_text": _ONE_LAYER | {"num_experts_per_tok": 1},
    "longcat_flash": {"head_dim": 16, "num_layers": 1, "zero_expert_num": 2, "moe_topk": EXPERTS + 2},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "muse_spark_audio": {"num_hidden_layers": 4, "hidden_sizes": [32] * 4},
    "phimoe": _ONE_LAYER,
    "qwen3_omni_moe": {"enable_audio_output": False},
    "qwen4_exp_text": {
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 32,
        "indexer_budget": 2048,
        "indexer_compress_ratio": 4,
    },
    "step3p5": {"sliding_window": 8, **_SPARSE},
    "zaya": _ONE_LAYER | {"num_experts_per_tok": 1},
}
_MODEL_TYPES = {"inkling": "inkling_mm_model"}
_CLASSES = "IMAGE_TEXT_TO_TEXT", "CAUSAL_LM", "MULTIMODAL_LM", "TOKEN_CLASSIFICATION"


def installed_families():
    """transformers' folders whose models use its experts interface, and Llama-4."""
    files = Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
    return sorted({file.parent.name for file in files if b"\n@use_experts_impl" in file.read_bytes()} | {"llama4"})


def _two_layers(kinds):
    """The first layer's kind, and the first that differs from it."""
    return [kinds[0], next((kind for kind in kinds if kind != kinds[0]), kinds[0])]


def _shrunk(config):
    """The arguments that make it small."""
    fields, layers = {}, getattr(config, "num_hidden_layers", None)
    for name, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            fields[name] = {"model_type": value.model_type, **_shrunk(value)}
        elif isinstance(value, list) and len(value) == layers and name.endswith("_types"):
            fields[name] = _two_layers(value)
        elif re.fullmatch("(pad|bos|eos)_token_id", name) and value is not None:
            fields[name] = 256
        elif type(value) is int and value > 0 and name != "qk_head_dim":
            fields |= next(({name: size} for pattern, size in _SIZES if re.fullmatch(pattern, name)), {})
    if "qk_rope_head_dim" in fields:
        fields.pop("head_dim", None)
    return fields | copy.deepcopy(_CHANGES.get(config.model_type, {}))


def tiny_config(family, **changes):
    """`changes` are to the text model."""
    kind = _MODEL_TYPES.get(family, family)
    fields = _shrunk(CONFIG_MAPPING[kind]())
    fields.get("text_config", fields).update(changes)
    return AutoConfig.for_model(kind, **fields)


def blocks_of(model):
    return [module for module in model.modules() if "experts" in module._modules]


def is_fused(router):
    return getattr(getattr(router.forward, "func", None), "__module__", None) == "moe_runtime.models.fused_router"


def tiny_family(family, **changes):
    """With all of its modalities, as it would be published."""
    config = tiny_config(family, **changes)
    mappings = (getattr(transformers, f"MODEL_FOR_{name}_MAPPING") for name in _CLASSES)
    kind = next(mapping[type(config)] for mapping in mappings if type(config) in mapping)
    with torch.device("meta"):
        assert (size := kind(copy.deepcopy(config)).num_parameters()) < 3e7, f"{family} still has {size} weights"
    torch.manual_seed(0)
    model = kind(config).eval()
    for name, weight in model.named_parameters():
        if ".experts." in name and "norm" not in name:  # large enough to matter in the logits
            weight.data.normal_(std=0.1 if name.endswith("_bias") else 0.03)
        elif not weight.any():
            weight.data.normal_(std=0.02)
    for name, table in model.named_buffers():
        if name.endswith("tid2eid"):  # DeepSeek-V4's experts for each token id start as zeros
            table.copy_(torch.rand(len(table), config.n_routed_experts).argsort()[:, : table.shape[1]])
    return model


def assert_same_checkpoint(ours, theirs):
    """The same tensors under the same names, however they are spread over files, and the same settings."""
    got, want = ({k: v for f in path.glob("*.safetensors") for k, v in load_file(f).items()} for path in (ours, theirs))
    torch.testing.assert_close(got, want, rtol=0, atol=0)
    got, want = (
        {file.name: json.loads(file.read_text()) for file in path.glob("*config.json") if "tokenizer" not in file.name}
        for path in (ours, theirs)
    )
    for_vllm = {"deepseek_v3": {"topk_method", "scoring_func"}, "glm4_moe": {"head_dim"}}
    for name in for_vllm.get(want["config.json"]["model_type"], set()).difference(want["config.json"]):
        del got["config.json"][name]
    assert got == want
