"""For the vLLM and SGLang commands: the shapes of models, and their random weights and prompts."""

import json
import random
from pathlib import Path
from typing import Any

_GATES = [f"model.layers.{index}.mlp.{name}" for index in range(48) for name in ("gate", "shared_expert_gate")]
_QWEN3_30B = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "dtype": "bfloat16",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "max_position_embeddings": 40960,
    "tie_word_embeddings": False,
    "quantization_config": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
        "modules_to_not_convert": ["lm_head", *_GATES],
    },
}
_SHARED = {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
SHAPES: dict[str, dict[str, Any]] = {
    "qwen3-30b-a3b": _QWEN3_30B,
    "shared-expert": _QWEN3_30B | _SHARED | {"num_experts": 256, "num_hidden_layers": 24},
}
GPT_OSS_20B = {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "dtype": "bfloat16",
    "vocab_size": 201088,
    "hidden_size": 2880,
    "num_hidden_layers": 24,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "sliding_window": 128,
    "intermediate_size": 2880,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": False,
    "quantization_config": {"quant_method": "mxfp4"},
}

_VALUES = 140  # the FP8 values' standard deviation, which keeps nearly all of them under 448


def random_prompts(count: int, length: int, vocabulary: int) -> list[list[int]]:
    generator = random.Random(0)
    return [generator.choices(range(vocabulary), k=length) for _ in range(count)]


def save_config(config: dict[str, Any], folder: Path) -> str:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def alternate_experts(layer: Any, sets: list[tuple[Any, Any]]) -> None:
    if len(sets) >= 2:
        layer.w13_weight.data, layer.w2_weight.data = sets[-2]
    sets.append((layer.w13_weight.data, layer.w2_weight.data))


def random_values(shape: Any, device: Any = None) -> Any:
    """For an FP8 weight, before the cast."""
    import torch

    return torch.randn(shape, device=device).mul_(_VALUES).clamp_(-448, 448)


def mean_scale(name: str, hidden: int) -> float:
    """Of that weight's `random_values`. The last weight of attention and of an expert has small ones."""
    gain = 0.1 if any(part in name for part in ("o_proj", "down_proj", "w2_")) else 1
    return gain / _VALUES / hidden**0.5


def fill_weights(model: Any, hidden: int) -> None:
    """A layer adds little to its input, so a token's embedding decides its routing, which then stays even."""
    import torch

    torch.manual_seed(0)
    for name, tensor in {p.data_ptr(): (name, p.data) for name, p in model.named_parameters()}.values():
        if tensor.dtype == torch.float8_e4m3fn:
            for matrix in tensor.view(-1, *tensor.shape[-2:]):
                matrix.copy_(random_values(matrix.shape, matrix.device))
        elif "scale_inv" in name:
            tensor.uniform_(0.5, 1.5).mul_(mean_scale(name, hidden))
        elif "norm" in name:
            tensor.fill_(1)
        elif name.endswith(("bias", "sinks")):
            tensor.zero_()
        elif tensor.dim() == 2:
            tensor.normal_(std=1 if "embed" in name else 0.002 if "o_proj" in name else 0.02)
