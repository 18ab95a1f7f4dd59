"""For serve_speed.py: a block-FP8 checkpoint in Qwen3-30B-A3B's shape, with random weights and a tokenizer."""

import json
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from server_models import SHAPES, mean_scale, random_values, save_config
from tokenizers import Tokenizer, models
from torch import Tensor
from transformers import PreTrainedTokenizerFast


@cache
def _values(rows: int, columns: int) -> Tensor:
    return random_values((rows, columns)).to(torch.float8_e4m3fn)


def _layer(config: dict[str, Any]) -> dict[str, Tensor]:
    """It adds little to its input, so a token's embedding decides its routing, which then stays even."""
    hidden, width, head = config["hidden_size"], config["moe_intermediate_size"], config["head_dim"]
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    attention = {"q": (queries, hidden), "k": (keys, hidden), "v": (keys, hidden), "o": (hidden, queries)}
    expert = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    shapes = {f"self_attn.{name}_proj": shape for name, shape in attention.items()}
    for index in range(config["num_experts"]):
        shapes |= {f"mlp.experts.{index}.{name}_proj": shape for name, shape in expert.items()}
    norms = {"input_layernorm": hidden, "post_attention_layernorm": hidden}
    norms |= {"self_attn.q_norm": head, "self_attn.k_norm": head}
    tensors = {f"{name}.weight": torch.ones(size).bfloat16() for name, size in norms.items()}
    tensors["mlp.gate.weight"] = (0.02 * torch.randn(config["num_experts"], hidden)).bfloat16()
    for name, (rows, columns) in shapes.items():
        scale = mean_scale(name, hidden)
        tensors[f"{name}.weight"] = _values(rows, columns).clone()
        tensors[f"{name}.weight_scale_inv"] = torch.empty(rows // 128, columns // 128).uniform_(0.5, 1.5) * scale
    return tensors


def save_qwen3(folder: Path, config: dict[str, Any] = SHAPES["qwen3-30b-a3b"]) -> str:
    torch.manual_seed(0)
    files: dict[str, str] = {}

    def save(file: str, prefix: str, tensors: dict[str, Tensor]) -> None:
        save_file({prefix + name: tensor for name, tensor in tensors.items()}, folder / file, {"format": "pt"})
        files.update({prefix + name: file for name in tensors})

    name, embeddings = save_config(config, folder), torch.randn(config["vocab_size"], config["hidden_size"]).bfloat16()
    ends = {"model.embed_tokens.weight": embeddings, "lm_head.weight": 0.02 * embeddings.roll(1, 0)}
    save("ends.safetensors", "", ends | {"model.norm.weight": torch.ones_like(embeddings[0])})
    for index in range(config["num_hidden_layers"]):
        save(f"layer-{index}.safetensors", f"model.layers.{index}.", _layer(config))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    words = Tokenizer(models.WordLevel({f"w{token}": token for token in range(config["vocab_size"])}, "w0"))
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w0").save_pretrained(folder)
    return name
