"""4-bit experts in the real vLLM's MoE layer. See test_stacks.py."""

import dataclasses
from contextlib import contextmanager

import pytest
import torch
from vllm.config import LoadConfig
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.activation import SwigluOAIAndMul
from vllm.model_executor.layers.fused_moe import layer as factory
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.model_executor.model_loader.reload import direct, layerwise
from vllm_four_bit import FORMATS, build_gpt_oss, gpt_oss_checkpoint, load_gpt_oss, rounded
from vllm_layers import (
    DEVICE,
    ON_A_GPU,
    E,
    H,
    apply,
    batched,
    build,
    inputs,
    kernel_of,
    load,
    loading_layerwise,
    oracle,
    routing,
    run,
)
from vllm_layers import config as config

from helpers import ACTIVATION_ERROR, FP8_ERROR, capture, error, same_bits
from moe_kernels.formats import has_aligned_rows


def bound(name):
    """The kernels round weights once more where groups are smaller than a block and scales are no powers of two."""
    return FP8_ERROR if name in ("compressed_int4", "modelopt", "compressed_nvfp4") else ACTIVATION_ERROR


def operands(layer):
    experts = layer.routed_experts
    return kernel_of(layer).fused_experts.quant_config.weights(experts.w13_weight, experts.w2_weight)


def addresses(layer):
    return [parameter.data_ptr() for parameter in layer.parameters()]


def swiglu_oai(*halves):
    return SwigluOAIAndMul().forward_native(torch.cat(halves, 1))


def process(layer):
    layer.routed_experts.quant_method.process_weights_after_loading(layer.routed_experts)


@contextmanager
def reloading(layer, mode):
    if mode == "layerwise":
        layerwise.initialize_layerwise_reload(layer)
        with loading_layerwise(layer):
            yield
    else:
        direct.begin_direct_reload(layer)
        yield
        process(layer)


def as_rank(monkeypatch, **changes):
    """The next layers are built as this rank's."""
    parallel = dataclasses.replace(factory.FusedMoEParallelConfig.make_no_parallel(), **changes)
    monkeypatch.setattr(factory, "make_parallel_config", lambda **_: parallel)


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_keeps_its_numbers_and_its_memory(config, name):
    (function, quantization), (x, logits) = FORMATS[name], inputs(20)
    layer, (tensors, weights) = build(384, quant_config=quantization()), rounded(function, 384)
    before = set(addresses(layer))
    gate_up, down = operands(load(layer, tensors))
    for weight, want in (
        (gate_up, torch.cat([weights["gate_proj"], weights["up_proj"]], 1)),
        (down, weights["down_proj"]),
    ):
        on_the_cpu = type(weight)(*(tensor.cpu() for tensor in weight if tensor is not None))
        torch.testing.assert_close(on_the_cpu.dequantize(), want, rtol=1e-6, atol=0)
        assert weight.packed.data_ptr() in before
        read_by_tma = weight[:2] if weight.format == "nvfp4" else weight
        assert all(has_aligned_rows(tensor) for tensor in read_by_tma if tensor is not None)
    assert sum(p.untyped_storage().nbytes() for p in layer.parameters()) < 0.7 * 3 * E * 384 * H
    want = oracle(x, *routing(logits), weights)
    assert error(run(layer, config, x, logits), want) < bound(name)
    assert error(apply(layer, x, *routing(logits), batched(layer)), want) < bound(name)


@pytest.mark.parametrize("name", FORMATS)
def test_moved_experts_and_both_kinds_of_reload_take_effect_in_place(config, name):
    (function, quantization), (x, logits) = FORMATS[name], inputs(9)
    layer, (first, _), (second, weights) = build(quant_config=quantization()), rounded(function), rounded(function)
    direct.record_checkpoint_layout(layer)
    before, places = run(load(layer, first), config, x, logits), addresses(layer)
    for tensor in layer.routed_experts.get_expert_weights():  # those that EPLB moves
        tensor.view(torch.uint8).copy_(tensor.view(torch.uint8).roll(1, 0))
    assert error(run(layer, config, x, logits.roll(1, 1)), before) < 0.004
    with reloading(layer, "direct"):
        assert list(layer.routed_experts.load_weights(second))
    assert error(run(layer, config, x, logits), oracle(x, *routing(logits), weights)) < bound(name)
    with reloading(layer, "layerwise"):
        assert list(layer.routed_experts.load_weights(first))
    assert same_bits(run(layer, config, x, logits), before) and addresses(layer) == places
    assert {tensor.data_ptr() for weight in operands(layer) for tensor in weight if tensor is not None} <= set(places)


@pytest.mark.parametrize(
    ("name", "intermediate", "ranks"),
    [
        *((name, 256, 2) for name in FORMATS if name != "gptq_zeros"),
        ("gptq", 384, 2),  # parts that end inside a group, for which vLLM has another method
        ("modelopt", 192, 4),  # rows of 24 bytes
    ],
)
def test_the_parts_of_tensor_parallelism_add_up(config, name, intermediate, ranks, monkeypatch):
    (function, quantization), (x, logits), total = FORMATS[name], inputs(20), 0
    tensors, weights = rounded(function, intermediate)
    for rank in range(ranks):
        as_rank(monkeypatch, tp_size=ranks, tp_rank=rank)
        layer = load(build(intermediate, quant_config=quantization(), prefix=f"{rank}.experts"), tensors)
        assert all(has_aligned_rows(weight.packed) for weight in operands(layer))
        total += apply(layer, x, *routing(logits)).float()
    assert error(total, oracle(x, *routing(logits), weights)) < bound(name if intermediate == 256 else "modelopt")


@pytest.mark.parametrize("name", ["deepseek", "awq", "modelopt"])
def test_the_parts_of_expert_parallelism_add_up(config, name, monkeypatch):
    (function, quantization), (x, logits), total = FORMATS[name], inputs(20), 0
    tensors, weights = rounded(function)
    for rank in range(2):
        as_rank(monkeypatch, use_ep=True, ep_size=2, ep_rank=rank)
        layer = build(quant_config=quantization(), prefix=f"{rank}.experts")
        assert len(load(layer, tensors).routed_experts.w13_weight) == E // 2
        total += apply(layer, x, *routing(logits)).float()
    assert error(total, oracle(x, *routing(logits), weights)) < bound(name)


@pytest.mark.parametrize("name", ["deepseek", "gptq", "compressed_nvfp4"])
def test_vllms_dummy_weights_are_taken(config, name):
    layer = build(quant_config=FORMATS[name][1]())
    DummyModelLoader(LoadConfig(load_format="dummy")).load_weights(layer, None)
    process(layer)
    assert run(layer, config, *inputs(3)).isfinite().all()


def test_nemotron_has_no_gate(config):
    (function, quantization), (x, logits) = FORMATS["modelopt"], inputs(20)
    options = {"activation": "relu2_no_mul", "ckpt_names": ("gate_proj", "down_proj", None)}
    layer, (tensors, weights) = build(464, quant_config=quantization(), **options), rounded(function, 464)
    load(layer, [(name, tensor) for name, tensor in tensors if "up_proj" not in name])
    want = oracle(x, *routing(logits), weights, lambda gate, up: gate.relu() ** 2)
    assert error(run(layer, config, x, logits), want) < FP8_ERROR


@pytest.mark.parametrize("ranks", [1, 4])
def test_gpt_oss_also_after_a_reload(config, ranks, monkeypatch):
    """Against vLLM's own activation, with inputs that reach its limit. Four ranks get 96, 96, 96 and 32 rows."""
    (x, logits), totals = inputs(20, 320), [0, 0]
    x, checkpoints = 3 * x, [gpt_oss_checkpoint(320, 320) for _ in totals]
    for rank in range(ranks):
        as_rank(monkeypatch, tp_size=ranks, tp_rank=rank)
        direct.record_checkpoint_layout(layer := build_gpt_oss(320, 320, prefix=f"{rank}.experts"))
        load_gpt_oss(layer, checkpoints[0][0])
        process(layer)
        totals[0], places = totals[0] + apply(layer, x, *routing(logits)).float(), addresses(layer)
        with reloading(layer, "direct"):
            load_gpt_oss(layer, checkpoints[1][0])
        totals[1] += apply(layer, x, *routing(logits), batched(layer)).float()
        assert addresses(layer) == places
    for total, (_, weights, biases) in zip(totals, checkpoints, strict=True):
        assert error(total, oracle(x, *routing(logits), weights, swiglu_oai, biases)) < ACTIVATION_ERROR


def _as_published():
    """gpt-oss's checkpoint is loaded a stack at a time."""
    layer, (tensors, weights, biases) = build_gpt_oss(192, 320), gpt_oss_checkpoint(192, 320)
    for name, tensor in tensors.items():
        parameter = getattr(layer.routed_experts, name)
        parameter.weight_loader(parameter, tensor, weight_name=name, shard_id=None, expert_id=None)
    process(layer)
    return layer, lambda x, logits: oracle(x, *routing(logits), weights, swiglu_oai, biases)


def test_gpt_oss_under_torch_compile(config):
    (layer, want), given = _as_published(), inputs(9, 320)
    layer._forward_entry = torch.ops.vllm.moe_forward  # as on a GPU
    compiled = torch.compile(layer, backend="eager", fullgraph=True)
    assert error(run(compiled, config, *given), want(*given)) < ACTIVATION_ERROR


@pytest.mark.skipif(not ON_A_GPU, reason="it captures a CUDA graph")
def test_gpt_oss_in_a_graph(config):
    (layer, want), (x, logits) = _as_published(), inputs(9, 320)
    eager, given = run(layer, config, -x, logits), (x.to(DEVICE), logits.to(DEVICE))
    with set_forward_context(None, config):
        graph, out = capture(lambda: layer(*given))
    given[0].neg_()
    graph.replay()
    assert same_bits(out.cpu(), eager) and error(eager, want(-x, logits)) < ACTIVATION_ERROR
