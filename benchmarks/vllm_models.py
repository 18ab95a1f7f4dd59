"""For the vllm_*.py commands: models with random weights."""

import copy
import dataclasses
import functools
from pathlib import Path
from typing import Any

from server_models import SHAPES, alternate_experts, fill_weights, save_config

SMALL: dict[str, Any] = SHAPES["qwen3-30b-a3b"] | {"vocab_size": 2048, "hidden_size": 1024, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 8, "num_experts": 16, "num_experts_per_tok": 4, "shared_expert_intermediate_size": 768}


def save_small_checkpoint(folder: Path) -> str:
    """Each matrix keeps its input's scale, and the routed experts are scaled up to decide most of the result."""
    import torch
    from safetensors.torch import save_file

    from moe_kernels import quantize_weights

    torch.manual_seed(0)
    hidden, width, vocabulary = SMALL["hidden_size"], SMALL["moe_intermediate_size"], SMALL["vocab_size"]
    keys = SMALL["num_key_value_heads"] * SMALL["head_dim"]
    tensors = {"model.embed_tokens.weight": torch.randn(vocabulary, hidden), "model.norm.weight": torch.ones(hidden)}

    def add(name: str, rows: int, columns: int, gain: float = 1, in_fp8: bool = True) -> None:
        tensors[f"{name}.weight"] = matrix = torch.randn(rows, columns) * gain / columns**0.5
        if in_fp8:
            tensors[f"{name}.weight"], tensors[f"{name}.weight_scale_inv"] = quantize_weights(matrix)

    add("lm_head", vocabulary, hidden, in_fp8=False)
    for layer in (f"model.layers.{index}" for index in range(SMALL["num_hidden_layers"])):
        for name, rows in {"q": hidden, "k": keys, "v": keys, "o": hidden}.items():
            add(f"{layer}.self_attn.{name}_proj", rows, hidden)
        for name in "input_layernorm", "post_attention_layernorm", "self_attn.q_norm", "self_attn.k_norm":
            tensors[f"{layer}.{name}.weight"] = torch.ones(SMALL["head_dim"] if "self_attn" in name else hidden)
        add(f"{layer}.mlp.gate", SMALL["num_experts"], hidden, gain=2, in_fp8=False)
        add(f"{layer}.mlp.shared_expert_gate", 1, hidden, in_fp8=False)
        for name in "shared_expert", *(f"experts.{expert}" for expert in range(SMALL["num_experts"])):
            add(f"{layer}.mlp.{name}.gate_proj", width, hidden)
            add(f"{layer}.mlp.{name}.up_proj", width, hidden)
            add(f"{layer}.mlp.{name}.down_proj", hidden, width, gain=2)
    floats = [name for name, tensor in tensors.items() if tensor.dtype == torch.float32 and "scale" not in name]
    tensors |= {name: tensors[name].bfloat16() for name in floats}
    save_config(SMALL, folder)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return str(folder)


def prepare_dummy_model() -> None:
    """Changes this process's `load_format="dummy"`, whose own weights are too small to spread tokens over experts.

    So that several engines fit on one GPU, the layers also alternate between two sets of expert weights, and share
    one KV cache. A set is over eight times the L2 cache, so each layer still reads its weights from memory.
    """
    from vllm.model_executor.layers.quantization.fp8 import Fp8MoEMethod as Method
    from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
    from vllm.v1.worker.gpu import attn_utils

    create, convert, allocate = (
        Method.create_weights,
        Method.process_weights_after_loading,
        attn_utils.allocate_kv_cache,
    )
    created: list[tuple[Any, Any]] = []
    converted: list[tuple[Any, Any]] = []

    def create_shared(method: Any, layer: Any, *args: Any, **options: Any) -> None:
        create(method, layer, *args, **options)
        alternate_experts(layer, created)

    def convert_shared(method: Any, layer: Any) -> None:
        """A backend may convert the weights in place, or into new tensors."""
        created.clear()
        layer.w13_weight.data, layer.w2_weight.data = layer.w13_weight.data.clone(), layer.w2_weight.data.clone()
        convert(method, layer)
        alternate_experts(layer, converted)

    Method.create_weights, Method.process_weights_after_loading = create_shared, convert_shared
    DummyModelLoader.load_weights = lambda _, model, model_config: fill_weights(model, model_config.get_hidden_size())
    attn_utils.allocate_kv_cache = functools.partial(_allocate_one_cache, allocate)


def prepare_dummy_gpt_oss() -> None:
    """As `prepare_dummy_model`. Backends keep MXFP4 in objects of their own, so the layers share whole modules."""
    from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4MoEMethod as Method
    from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

    create = Method.create_weights
    created: list[tuple[Any, Any]] = []

    def create_shared(method: Any, layer: Any, *args: Any, **options: Any) -> None:
        create(method, layer, *args, **options)
        alternate_experts(layer, created)

    def load(_: Any, model: Any, model_config: Any) -> None:
        created.clear()
        runners = [layer.mlp.experts for layer in model.model.layers]
        for runner, earlier in zip(runners[2:], runners, strict=False):
            runner.routed_experts, runner.router = earlier.routed_experts, earlier.router
        fill_weights(model, model_config.get_hidden_size())
        for runner in runners[:2]:
            _fill_mxfp4(runner.routed_experts, model_config.get_hidden_size(), model_config.hf_config.intermediate_size)

    Method.create_weights, DummyModelLoader.load_weights = create_shared, load


def _fill_mxfp4(experts: Any, hidden: int, intermediate: int) -> None:
    """The same numbers for every backend, whatever it pads. The exponents keep a layer's output small."""
    import torch

    for name, rows, columns, exponent in ("w13", 2 * intermediate, hidden, 119), ("w2", hidden, intermediate, 114):
        for end, group, low, high in ("weight", 2, 0, 256), ("weight_scale", 32, exponent, exponent + 2):
            part = getattr(experts, f"{name}_{end}").data[:, :rows, : columns // group]
            part.copy_(torch.randint(low, high, part.shape, dtype=torch.uint8, device=part.device))


def _allocate_one_cache(allocate: Any, config: Any, /, *args: Any, **options: Any) -> dict[str, Any]:
    tensor, *others = config.kv_cache_tensors
    if others or tensor.layer_stride * len(tensor.layers) != tensor.size:  # a layer's part is not in one piece
        return dict(allocate(config, *args, **options))
    config = copy.copy(config)
    config.kv_cache_tensors = [dataclasses.replace(tensor, size=tensor.layer_stride, layers=tensor.layers[:1])]
    return dict.fromkeys(tensor.layers, *allocate(config, *args, **options).values())
