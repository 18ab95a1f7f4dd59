"""The backend in the real SGLang's own MoE layers, on a GPU if there is one. See test_stacks.py."""

import dataclasses
from collections import namedtuple

import cpu_torchvision  # noqa: F401
import pytest
import torch
from sglang.srt.layers.moe.token_dispatcher import deepep, standard
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang_layers import (
    BLOCK_FP8,
    EXPERTS,
    FLAG,
    HIDDEN,
    TOKENS,
    TOP_K,
    WIDTH,
    as_rank,
    call,
    fill,
    is_ours,
    lines,
    new_batch,
    on_device,
    run,
    start_fixture,  # noqa: F401
)

from moe_kernels import quantize, quantize_weights
from moe_runtime.stacks import switch
from moe_runtime.testing.accuracy import assert_accurate
from moe_runtime.testing.oracle import quantized_layer, quantized_mlp


def new_weights(experts=EXPERTS):
    shapes = (experts, 2 * WIDTH, HIDDEN), (experts, HIDDEN, WIDTH)
    return [quantize_weights(torch.randn(shape) / 8) for shape in shapes]


@pytest.mark.parametrize("inplace", [True, False])
def test_the_flag_runs_the_experts_on_sglangs_tensors(start, caplog, inplace):
    weights, (x, *routing) = new_weights(), new_batch()
    layer = start(*FLAG)(weights, inplace=inplace, routed_scaling_factor=2.5)
    assert len(lines(caplog)) == 1 and lines(caplog)[0].startswith("moe-runtime runs the experts")
    want, (tokens,) = 2.5 * quantized_layer(x, *routing, *weights), on_device(x)
    got = call(layer, tokens, *on_device(*routing))
    assert_accurate(got, want)
    assert got.data_ptr() == tokens.data_ptr() if inplace else torch.equal(tokens.cpu(), x)
    with pytest.raises(AssertionError):
        assert_accurate(got, want / 2.5)
    fill(layer, *(weights := new_weights()))  # as a weight update does
    assert_accurate(run(layer, x, *routing), 2.5 * quantized_layer(x, *routing, *weights))
    assert run(layer, x[:0], routing[0][:0], routing[1][:0]).shape == (0, HIDDEN)


@pytest.mark.parametrize(("axis", "shared"), [("tp", 0), ("ep", 0), ("tp", 1), ("ep", 1)])
def test_the_ranks_results_add_up(start, axis, shared):
    weights, (x, ids, router_weights), load = new_weights(EXPERTS + shared), new_batch(), start(*FLAG)
    ids = torch.cat([ids, torch.full((TOKENS, shared), EXPERTS).int()], 1)
    router_weights = torch.cat([router_weights, torch.ones(TOKENS, shared)], 1)
    want, total = quantized_layer(x, ids, router_weights, *weights), torch.zeros(TOKENS, HIDDEN)
    if axis == "ep":  # each rank has the shared expert, and SGLang's router divides its weight
        router_weights[:, TOP_K:] /= 2
    for rank in range(2):
        with as_rank(axis, rank, 2):
            sizes = {"num_experts": EXPERTS + shared, "top_k": TOP_K + shared, "num_fused_shared_experts": shared}
            layer = load(weights, **sizes)
            assert layer.w2_weight.numel() < weights[1][0].numel()
            total += run(layer, x, ids, router_weights)
    assert_accurate(total, want)


def test_tokens_that_the_model_has_quantised_are_used(start):
    weights, (x, *routing) = new_weights(), new_batch()
    padded = on_device(*quantize(torch.cat([x, x[:3]])))
    got = run(start(*FLAG)(weights), torch.full_like(x, torch.nan), *routing, pre_quant_input=padded)
    assert_accurate(got, quantized_layer(x, *routing, *weights))


def test_torch_compile_traces_the_fused_function_whole(start):
    weights, (x, ids, router_weights) = new_weights(), new_batch()
    layer = start(*FLAG)(weights)
    batch = layer.dispatcher.dispatch(*on_device(x), StandardTopKOutput(*on_device(router_weights, ids), None))
    arguments = batch, layer.quant_method.get_triton_quant_info(layer), layer.moe_runner_config
    got = torch.compile(lambda: layer.runner.fused_func(*arguments).hidden_states, fullgraph=True, backend="eager")()
    assert_accurate(got, quantized_layer(x, ids, router_weights, *weights))


@pytest.mark.parametrize("in_fp8", [True, False])
@pytest.mark.parametrize("has_deep_gemm", [False, True])
def test_both_modes_of_deepep(start, monkeypatch, in_fp8, has_deep_gemm):
    monkeypatch.setattr("sglang.srt.layers.deep_gemm_wrapper.ENABLE_JIT_DEEPGEMM", has_deep_gemm)
    weights, (x, ids, router_weights) = new_weights(), new_batch()
    layer = start(*FLAG, "--moe-a2a-backend", "deepep")(weights, routed_scaling_factor=2.5)
    assert is_ours(layer) and layer.runner_backend.is_deep_gemm() == has_deep_gemm
    rows, routing = quantize(x) if in_fp8 else (x, None), on_device(ids.long(), router_weights)
    got = layer.run_moe_core(deepep.DeepEPNormalDispatchOutput(*on_device(*rows), *routing, [128] * EXPERTS))
    assert isinstance(got, deepep.DeepEPNormalCombineInput) and got.topk_weights is routing[1]
    assert_accurate(got.hidden_states, quantized_layer(x, ids, router_weights, *weights))

    x, counts = torch.randn(EXPERTS, 128, HIDDEN).bfloat16(), torch.tensor([3, 0, 128, 1]).int()
    values, scales = quantize(x.flatten(0, 1))
    rows = (values.view(x.shape), scales.view(EXPERTS, 128, -1).mT.contiguous().mT) if in_fp8 else (x, None)
    for expected in 3, 128:
        got = layer.run_moe_core(
            deepep.DeepEPLLDispatchOutput(*on_device(*rows), *routing, *on_device(counts), expected)
        )
        assert isinstance(got, deepep.DeepEPLLCombineInput) and got.topk_ids is routing[0]
        for expert in 0, 2, 3:
            want = quantized_mlp(x[expert, : counts[expert]], *((v[expert], s[expert]) for v, s in weights))
            assert_accurate(got.hidden_states[expert, : counts[expert]], want)


def with_a_new_option(layer):
    newer = dataclasses.make_dataclass("Newer", [("clip", float, 0.0)], bases=(type(layer.moe_runner_config),))
    layer.moe_runner_config = newer(**vars(layer.moe_runner_config), clip=3.0)


DECLINED = [
    ({"quantization": None}, "UnquantizedFusedMoEMethod"),
    ({"quantization": {"is_checkpoint_fp8_serialized": True}}, "are [4, 2]; they must be [4]"),
    ({"quantization": BLOCK_FP8 | {"weight_block_size": [64, 64]}}, "block shape is [64, 64]"),
    ({"params_dtype": torch.float16}, "dtype is torch.float16"),
    ({"no_combine": True, "inplace": False}, "no_combine is True"),
    ({"apply_router_weight_on_input": True, "with_bias": True}, "biases, and weights on their input"),
    ({"activation": "situ"}, "'situ'"),
    ({"gemm1_alpha": 1.7, "gemm1_clamp_limit": 7.0}, "rows alternate inside blocks"),
    ({"gemm1_alpha": 1.7, "gemm1_clamp_limit": 7.0, "gemm1_beta": 2.0}, "gemm1_beta=2.0"),
    ({"change": lambda layer: setattr(layer.moe_runner_config, "gemm1_clamp_limit", 7.0)}, "gemm1_clamp_limit=7.0"),
    ({"change": with_a_new_option}, "clip is 3.0"),
    ({"change": lambda layer: delattr(layer.quant_method, "is_fp4_expert")}, "this release differs"),
]


def test_what_it_cannot_do_stays_with_sglang(start, caplog):
    load = start(*FLAG)
    for options, reason in DECLINED:
        layer = load(**options)
        (line,) = lines(caplog)
        assert line.startswith("moe-runtime leaves the experts to SGLang") and reason in line
        assert layer.runner_backend.is_triton() and not is_ours(layer)


def test_a_dispatch_with_a_new_field_stays_with_sglang(start, caplog, monkeypatch):
    newer = namedtuple("Newer", [*standard.StandardDispatchOutput._fields, "token_mask"])
    load = start(*FLAG)
    monkeypatch.setattr(standard.StandardDispatchOutput, "_fields", newer._fields)
    assert not is_ours(load()) and "has gained token_mask" in lines(caplog)[0]


def test_lora_stays_with_sglang(start, caplog):
    load = start(*FLAG, "--enable-lora", "--max-lora-rank", "8", "--lora-target-modules", "all")
    assert not is_ours(load()) and "LoRA" in lines(caplog)[0]


def test_the_variable_takes_only_tuned_kernels_and_yields_to_the_flag(start, caplog, monkeypatch):
    assert not is_ours(start()()) and not lines(caplog)
    monkeypatch.setenv(switch.VARIABLE, "1")
    load = start()
    monkeypatch.setattr("moe_runtime.mlp.fused_experts.unsupported_reason", lambda device: "no Hopper")
    assert not is_ours(load()) and "leaves the experts to SGLang: no Hopper" in lines(caplog)[0]
    monkeypatch.setattr("moe_runtime.mlp.fused_experts.unsupported_reason", lambda device: None)
    assert is_ours(load()) and lines(caplog) == ["moe-runtime runs the experts (1 of 1 MoE layers)"]
    assert not is_ours(start("--moe-runner-backend", "triton")()) and not lines(caplog)


def test_a_draft_model_follows_its_own_flag(start):
    assert is_ours(start(*FLAG)(is_draft=True))
    assert not is_ours(start(*FLAG, "--speculative-moe-runner-backend", "triton")(is_draft=True))
    load = start("--speculative-moe-runner-backend", "moe_runtime")
    assert is_ours(load(is_draft=True)) and not is_ours(load())
