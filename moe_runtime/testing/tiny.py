"""Small transformers models with random weights."""

import os
from typing import Any

import torch

_COMMON = {
    "vocab_size": 257,
    "hidden_size": 128,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 4096,
    "initializer_range": 0.08,
    "bos_token_id": 256,
    "eos_token_id": 256,
    "pad_token_id": 256,
}
_GROUPED = {
    "n_routed_experts": 6,
    "moe_intermediate_size": 64,
    "first_k_dense_replace": 1,
    "n_group": 2,
    "topk_group": 1,
}
FAMILIES: dict[str, dict[str, Any]] = {
    "granitemoe": {"num_local_experts": 6},
    "mixtral": {"num_local_experts": 6},
    "olmoe": {"num_experts": 6},
    "qwen2_moe": {"num_experts": 6, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 200},
    "qwen3_moe": {"num_experts": 6, "moe_intermediate_size": 128},
    "glm4_moe": _GROUPED,
    "deepseek_v2": {**_GROUPED, "kv_lora_rank": 16, "q_lora_rank": 16, "topk_method": "group_limited_greedy"},
    "deepseek_v3": {**_GROUPED, "kv_lora_rank": 16, "q_lora_rank": 16},
    "gpt_oss": {"num_local_experts": 6, "head_dim": 32, "sliding_window": 7},
}


def tiny_model(family: str = "qwen3_moe", **changes: Any) -> Any:
    """Two layers of six experts, with the same weights each time: it seeds torch's generator.

    `family` is a `model_type`, and `changes` replace fields of its config. One that is not among `FAMILIES` needs its
    experts' number and width in them.
    """
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **{**_COMMON, **FAMILIES.get(family, {}), **changes})
    model = AutoModelForCausalLM.from_config(config).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("_proj_bias"):  # they start as zeros
            parameter.data.normal_(std=0.5)
    return model


def save_tiny_model(folder: str | os.PathLike[str], family: str = "qwen3_moe", **changes: Any) -> str:
    """Writes `tiny_model`, and a byte-level tokenizer with a chat template. Returns the folder."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    model = tiny_model(family, **changes)  # first, so that a bad family writes nothing
    vocabulary = {symbol: i for i, symbol in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    core = Tokenizer(models.BPE(vocabulary, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<end>", eos_token="<end>")
    tokenizer.chat_template = "Q: {{ messages[0]['content'] }} A:"
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)
    return str(folder)
