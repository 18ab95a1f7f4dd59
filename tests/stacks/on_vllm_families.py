"""The activations, biases, sizes and scales of the MoE families, in the real vLLM's MoE layer. See test_stacks.py."""

import dataclasses
import itertools

import pytest
import torch
from torch.nn.functional import gelu, silu
from vllm.model_executor.layers.activation import SwigluOAIAndMul
from vllm.model_executor.layers.fused_moe import layer as factory
from vllm.model_executor.layers.quantization.online.fp8 import Fp8PerBlockOnlineMoEMethod, Fp8PtpcOnlineMoEMethod
from vllm.model_executor.model_loader.reload import layerwise
from vllm_layers import (
    E,
    H,
    apply,
    batched,
    block_fp8,
    build,
    checkpoint,
    inputs,
    load,
    load_layerwise,
    loading_layerwise,
    named,
    online,
    oracle,
    routing,
    row_fp8,
    run,
)
from vllm_layers import config as config

from helpers import ACTIVATION_ERROR, FP8_ERROR, error, same_bits

NO_GATE = {"activation": "relu2_no_mul", "ckpt_names": ("gate_proj", "down_proj", None)}


def relu2(gate, up):
    return gate.relu() ** 2


def without_up(tensors):
    return ((name, tensor) for name, tensor in tensors if "up_proj" not in name)


def stored(scales):
    return row_fp8() if scales == "rows" else block_fp8()


def clamped(gate, up, alpha=1, shift=0):
    gate = gate.clamp(max=0.5)
    return gate * torch.sigmoid(alpha * gate) * (up.clamp(-0.5, 0.5) + shift)


@pytest.mark.parametrize(
    ("options", "activation"),
    [
        ({"activation": "gelu"}, lambda gate, up: gelu(gate) * up),
        ({"activation": "gelu_tanh"}, lambda gate, up: gelu(gate, approximate="tanh") * up),
        (NO_GATE, relu2),
        ({"swiglu_limit": 0.5}, clamped),
        ({"swiglu_alpha": 3.0}, lambda gate, up: silu(gate) * up),  # as in vLLM's own kernels
        (
            {"activation": "swigluoai_uninterleave", "swiglu_limit": 0.5, "swiglu_alpha": 1.7, "swiglu_beta": 1.0},
            lambda gate, up: clamped(gate, up, 1.7, 1),
        ),
    ],
)
@pytest.mark.parametrize("has_bias", [False, True])
def test_activations_and_biases_in_both_formats(config, options, activation, has_bias):
    layer, weights, (x, logits) = build(**options, has_bias=has_bias), checkpoint(), inputs(20)
    is_gated, experts, biases = layer.moe_config.is_act_and_mul, layer.routed_experts, None
    if has_bias:
        biases = torch.randn(E, 512).bfloat16(), 0.3 * torch.randn(E, H).bfloat16()
        experts.w13_bias.copy_(biases[0][:, : 512 if is_gated else 256])
        experts.w2_bias.copy_(biases[1])
    load(layer, named(weights) if is_gated else without_up(named(weights)))
    want = oracle(x, *routing(logits), weights, activation, biases)
    assert error(run(layer, config, x, logits), want) < FP8_ERROR
    assert error(apply(layer, x, *routing(logits), batched(layer)), want) < FP8_ERROR


@pytest.mark.parametrize("scales", ["blocks", "rows"])
def test_router_weights_on_the_input_count_once(config, scales):
    options = {"top_k": 1, "renormalize": False, "apply_router_weight_on_input": True}
    weights, (x, logits) = checkpoint(scales=scales), inputs(9)
    layer, (gates, ids) = load(build(quant_config=stored(scales), **options), named(weights)), logits.softmax(1).topk(1)
    want = oracle(x * gates, ids, torch.ones(9, 1), weights)
    assert error(run(layer, config, x, logits), want) < FP8_ERROR
    assert error(apply(layer, x, ids, gates, batched(layer)), want) < FP8_ERROR


@pytest.mark.parametrize(("hidden", "intermediate"), [(256, 256), (2880, 96), (320, 192)])
def test_scales_for_each_row_are_used_as_stored(config, hidden, intermediate):
    layer, (x, logits) = build(intermediate, hidden=hidden, quant_config=row_fp8()), inputs(20, hidden)
    weights, addresses = checkpoint(intermediate, hidden, "rows"), [p.data_ptr() for p in layer.parameters()]
    experts = load(layer, named(weights)).routed_experts
    assert addresses == [p.data_ptr() for p in layer.parameters()]
    assert same_bits(experts.w2_weight, weights["down_proj"][0])
    assert same_bits(experts.w2_weight_scale, weights["down_proj"][1])
    want = oracle(x, *routing(logits), weights)
    assert error(run(layer, config, x, logits), want) < ACTIVATION_ERROR
    assert error(apply(layer, x, *routing(logits), batched(layer)), want) < ACTIVATION_ERROR


@pytest.mark.parametrize(("scales", "hidden", "intermediate"), [("rows", 256, 1856), ("blocks", 2880, 128)])
def test_sizes_that_end_inside_a_block_without_a_gate(config, scales, hidden, intermediate):
    layer = build(intermediate, hidden=hidden, quant_config=stored(scales), **NO_GATE)
    weights, (x, logits) = checkpoint(intermediate, hidden, scales), inputs(20, hidden)
    load(layer, without_up(named(weights)))
    assert error(run(layer, config, x, logits), oracle(x, *routing(logits), weights, relu2)) < ACTIVATION_ERROR


@pytest.mark.parametrize(("scales", "ranks", "width"), [("blocks", 2, 192), ("blocks", 4, 128), ("rows", 4, 96)])
def test_the_parts_of_tensor_parallelism_add_up(config, scales, ranks, width, monkeypatch):
    """The ranks are built one after another. vLLM pads a part of 96 to a whole block."""
    weights, (x, logits), total = checkpoint(384, scales=scales), inputs(20), 0
    one_rank, has_bias, bias = build().moe_config.moe_parallel_config, width == 192, torch.randn(E, 2, 384).bfloat16()
    for rank in range(ranks):
        parallel = dataclasses.replace(one_rank, tp_size=ranks, tp_rank=rank)
        monkeypatch.setattr(factory, "make_parallel_config", lambda parallel=parallel, **_: parallel)
        layer = build(384, quant_config=stored(scales), prefix=f"{rank}.experts", has_bias=has_bias)
        if has_bias:
            layer.routed_experts.w13_bias.copy_(bias.chunk(ranks, 2)[rank].flatten(1))
        assert load(layer, named(weights)).routed_experts.w2_weight.shape == (E, H, width)
        total += apply(layer, x, *routing(logits)).float()
    biases = (bias.flatten(1), torch.zeros(E, H)) if has_bias else None
    assert error(total, oracle(x, *routing(logits), weights, biases=biases)) < ACTIVATION_ERROR


def test_a_part_that_begins_inside_a_block_is_reloaded(config, monkeypatch):
    parallel = dataclasses.replace(build().moe_config.moe_parallel_config, tp_size=2, tp_rank=1)
    monkeypatch.setattr(factory, "make_parallel_config", lambda **_: parallel)
    weights, (x, logits) = checkpoint(384), inputs(20)
    fresh = load(build(384, prefix="fresh.experts"), named(weights))
    layer = load(build(384, prefix="used.experts"), named(checkpoint(384)))
    addresses = [parameter.data_ptr() for parameter in layer.parameters()]
    layerwise.initialize_layerwise_reload(layer)
    load_layerwise(layer, named(weights))
    assert addresses == [parameter.data_ptr() for parameter in layer.parameters()]
    assert same_bits(apply(layer, x, *routing(logits)), apply(fresh, x, *routing(logits)))


@pytest.mark.parametrize("method", [Fp8PerBlockOnlineMoEMethod, Fp8PtpcOnlineMoEMethod])
def test_a_bf16_checkpoint_is_quantised_on_load(config, method):
    layer, weights, (x, logits) = build(192, quant_config=online(method)), checkpoint(192, scales=None), inputs(20)
    load_layerwise(layer, named(weights))
    assert error(run(layer, config, x, logits), oracle(x, *routing(logits), weights)) < FP8_ERROR


def test_gpt_oss_with_its_alternating_rows_also_after_a_reload(config):
    """Through the model's own loader, and against vLLM's own activation. The inputs reach its limit of 7."""
    from vllm.model_executor.models.gpt_oss import GptOssRoutedExperts

    options = {"activation": "swigluoai", "has_bias": True, "routed_experts_cls": GptOssRoutedExperts}
    layer, (x, logits) = build(192, hidden=320, quant_config=online(Fp8PtpcOnlineMoEMethod), **options), inputs(20, 320)
    experts, x = layer.routed_experts, 3 * x

    def theirs(*halves):
        return SwigluOAIAndMul().forward_native(torch.cat(halves, 1))

    for is_reload in False, True:
        weights, biases = checkpoint(192, 320, None), (torch.randn(E, 384).bfloat16(), torch.randn(E, 320).bfloat16())
        tensors = {"w13_bias": biases[0], "w2_bias": biases[1], "w2_weight": weights["down_proj"].mT}
        tensors["w13_weight"] = torch.cat([weights["gate_proj"], weights["up_proj"]], 1).mT
        if is_reload:
            layerwise.initialize_layerwise_reload(layer)
        with loading_layerwise(layer):
            for (name, tensor), expert in itertools.product(tensors.items(), range(E)):
                parameter, shard = getattr(experts, name), f"gpt_oss_{name.partition('_')[0]}"
                parameter.weight_loader(parameter, tensor[expert], weight_name=name, shard_id=shard, expert_id=expert)
        want = oracle(x, *routing(logits), weights, theirs, biases)
        assert error(run(layer, config, x, logits), want) < FP8_ERROR
        assert error(apply(layer, x, *routing(logits), batched(layer)), want) < FP8_ERROR
