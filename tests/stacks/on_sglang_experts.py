"""The backend in the real SGLang's own MoE layers, on the CPU. See test_stacks.py."""

import argparse
import dataclasses
import json
import logging
import pickle
import socket
from collections import namedtuple
from types import SimpleNamespace

import cpu_torchvision  # noqa: F401
import pytest
import torch
from sglang.srt import runtime_context
from sglang.srt.distributed import init_distributed_environment, initialize_model_parallel
from sglang.srt.layers.moe import initialize_moe_config
from sglang.srt.layers.moe.ep_moe.layer import get_moe_impl_class
from sglang.srt.layers.moe.token_dispatcher import deepep, standard
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.quantization.fp8 import Fp8Config
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import ServerArgs

from moe_kernels import quantize, quantize_weights
from moe_kernels.activations import Gate
from moe_runtime.stacks import switch
from moe_runtime.testing.accuracy import assert_accurate
from moe_runtime.testing.oracle import quantized_layer, quantized_mlp

FLAG = "--moe-runner-backend", "moe_runtime"
EXPERTS, TOP_K, HIDDEN, WIDTH, TOKENS = 4, 2, 256, 256, 9
BLOCK_FP8 = {"is_checkpoint_fp8_serialized": True, "weight_block_size": [128, 128]}


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    config = {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "dtype": "bfloat16"}
    (folder / "config.json").write_text(json.dumps(config))
    ModelRunner.load_model = lambda runner: setattr(runner, "model", runner.build())  # the real one needs a whole model
    load_plugins()
    publish(folder)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    init_distributed_environment(1, 0, f"tcp://127.0.0.1:{port}", 0, backend="gloo")
    initialize_model_parallel()
    return folder


def publish(folder, *flags):
    """As a launcher and then a scheduler do."""
    ServerArgs.add_cli_args(parser := argparse.ArgumentParser())
    arguments = ServerArgs.from_cli_args(parser.parse_args(["--model-path", str(folder), "--device", "cpu", *flags]))
    arguments.resolve_once()
    arguments = pickle.loads(pickle.dumps(arguments))
    runtime_context.publish(arguments, role="scheduler", ranks=runtime_context.SpawnRanks(0, gpu_id=0))
    initialize_moe_config()
    return arguments


@pytest.fixture
def start(model_folder, caplog, monkeypatch):
    """Starts a scheduler with some flags, and gives its function that loads a model of one layer."""
    caplog.set_level(logging.INFO, "moe_runtime")
    monkeypatch.delenv(switch.VARIABLE, raising=False)
    torch.manual_seed(0)

    def start(*flags):
        arguments = publish(model_folder, *flags)

        def load(weights=None, quantization=BLOCK_FP8, is_draft=False, change=lambda layer: None, **options):
            def build():
                config = quantization and Fp8Config(**quantization)
                sizes = {"num_experts": EXPERTS, "top_k": TOP_K, "hidden_size": HIDDEN, "intermediate_size": WIDTH}
                sizes |= {"layer_id": 0, "params_dtype": torch.bfloat16, "quant_config": config}
                layer = get_moe_impl_class(config)(**sizes | options)
                if weights:
                    fill(layer, *weights)
                change(layer)
                return layer

            caplog.clear()
            ModelRunner.load_model(
                runner := SimpleNamespace(server_args=arguments, is_draft_worker=is_draft, build=build)
            )
            return runner.model

        return load

    return start


def new_weights(experts=EXPERTS, halves=2):
    shapes = (experts, halves * WIDTH, HIDDEN), (experts, HIDDEN, WIDTH)
    return [quantize_weights(torch.randn(shape) / 8) for shape in shapes]


def fill(layer, gate_up, down):
    """Through SGLang's loader, which takes this rank's share."""
    names = ("w1", "w3")[: gate_up[0].shape[1] // WIDTH]
    for part, suffix in enumerate(("weight", "weight_scale_inv")):
        for expert in range(len(down[0])):
            matrices = dict(zip(names, gate_up[part][expert].chunk(len(names)), strict=True), w2=down[part][expert])
            for shard, matrix in matrices.items():
                name = f"{'w2' if shard == 'w2' else 'w13'}_{suffix}"
                layer.weight_loader(getattr(layer, name), matrix, name, shard, expert)


def new_batch():
    """The last token is padding."""
    router_weights, ids = torch.rand(TOKENS, EXPERTS).topk(TOP_K)
    ids[-1] = -1
    return torch.randn(TOKENS, HIDDEN).bfloat16(), ids.int(), router_weights


def run(layer, x, ids, router_weights, **options):
    return layer(x, StandardTopKOutput(router_weights, ids, None), **options)


def is_ours(layer):
    return type(layer.runner.fused_func).__module__.startswith("moe_runtime")


def lines(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "moe_runtime"]


@pytest.mark.parametrize("inplace", [True, False])
def test_the_flag_runs_the_experts_on_sglangs_tensors(start, caplog, inplace):
    weights, (x, *routing) = new_weights(), new_batch()
    layer = start(*FLAG)(weights, inplace=inplace, routed_scaling_factor=2.5)
    assert len(lines(caplog)) == 1 and lines(caplog)[0].startswith("moe-runtime runs the experts")
    want, tokens = 2.5 * quantized_layer(x, *routing, *weights), x.clone()
    got = run(layer, tokens, *routing)
    assert_accurate(got, want)
    assert got.data_ptr() == tokens.data_ptr() if inplace else torch.equal(tokens, x)
    with pytest.raises(AssertionError):
        assert_accurate(got, want / 2.5)
    fill(layer, *(weights := new_weights()))  # as a weight update does
    assert_accurate(run(layer, x.clone(), *routing), 2.5 * quantized_layer(x, *routing, *weights))
    assert run(layer, x[:0], routing[0][:0], routing[1][:0]).shape == (0, HIDDEN)


@pytest.mark.parametrize(("axis", "shared"), [("tp", 0), ("ep", 0), ("tp", 1), ("ep", 1)])
def test_the_ranks_results_add_up(start, monkeypatch, axis, shared):
    """One process is each rank in turn."""
    weights, (x, ids, router_weights), load = new_weights(EXPERTS + shared), new_batch(), start(*FLAG)
    ids = torch.cat([ids, torch.full((TOKENS, shared), EXPERTS).int()], 1)
    router_weights = torch.cat([router_weights, torch.ones(TOKENS, shared)], 1)
    want, total = quantized_layer(x, ids, router_weights, *weights), torch.zeros(TOKENS, HIDDEN)
    if axis == "ep":  # each rank has the shared expert, and SGLang's router divides its weight
        router_weights[:, TOP_K:] /= 2
    monkeypatch.setattr(runtime_context, "_validate_parallel", lambda *_: None)  # its groups have one rank
    monkeypatch.setattr(standard, "get_device", lambda: "cpu")
    for rank in range(2):
        place = {"tp_size": 2, "tp_rank": rank, "attn_tp_size": 2, "attn_tp_rank": rank}
        with runtime_context.get_parallel().override(**place, **{f"moe_{axis}_size": 2, f"moe_{axis}_rank": rank}):
            sizes = {"num_experts": EXPERTS + shared, "top_k": TOP_K + shared, "num_fused_shared_experts": shared}
            layer = load(weights, **sizes)
            assert layer.w2_weight.numel() < weights[1][0].numel()
            total += run(layer, x.clone(), ids, router_weights)
    assert_accurate(total, want)


def test_tokens_that_the_model_has_quantised_are_used(start):
    weights, (x, *routing) = new_weights(), new_batch()
    padded = quantize(torch.cat([x, x[:3]]))
    got = run(start(*FLAG)(weights), torch.full_like(x, torch.nan), *routing, pre_quant_input=padded)
    assert_accurate(got, quantized_layer(x, *routing, *weights))


def test_torch_compile_traces_the_fused_function_whole(start):
    weights, (x, ids, router_weights) = new_weights(), new_batch()
    layer = start(*FLAG)(weights)
    batch = layer.dispatcher.dispatch(x, StandardTopKOutput(router_weights, ids, None))
    arguments = batch, layer.quant_method.get_triton_quant_info(layer), layer.moe_runner_config
    got = torch.compile(lambda: layer.runner.fused_func(*arguments).hidden_states, fullgraph=True, backend="eager")()
    assert_accurate(got, quantized_layer(x, ids, router_weights, *weights))


def sglangs_clamped(sums):
    from sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe import swiglu_no_interleaved_with_alpha_and_limit

    return swiglu_no_interleaved_with_alpha_and_limit(sums, 1.7, 2.0)


ACTIVATIONS = [
    ({"swiglu_limit": 2.0}, lambda sums: Gate(limit=2)(*sums.chunk(2, -1))),
    ({"gemm1_alpha": 1.7, "gemm1_clamp_limit": 2.0, "gate_up_interleaved": False}, sglangs_clamped),
    ({"activation": "gelu"}, lambda sums: torch.nn.functional.gelu(sums[:, :WIDTH]) * sums[:, WIDTH:]),
    ({"activation": "relu2", "is_gated": False}, lambda sums: sums.relu().square()),
]


@pytest.mark.parametrize(("options", "activation"), ACTIVATIONS)
def test_other_activations(start, options, activation):
    weights, (x, *routing) = new_weights(halves=1 + options.get("is_gated", True)), new_batch()
    got = run(start(*FLAG)(weights, **options), x.clone(), *routing)
    assert_accurate(got, quantized_layer(x, *routing, *weights, activation))


@pytest.mark.parametrize("in_fp8", [True, False])
def test_both_modes_of_deepep_without_deep_gemm(start, monkeypatch, in_fp8):
    """DeepEP itself needs a GPU, so the batches are made here, in SGLang's types."""
    monkeypatch.setattr("sglang.srt.layers.moe.fused_moe_triton.layer.create_moe_dispatcher", lambda *_, **__: None)
    weights, (x, ids, router_weights) = new_weights(), new_batch()
    layer = start(*FLAG, "--moe-a2a-backend", "deepep")(weights, routed_scaling_factor=2.5)
    rows = quantize(x) if in_fp8 else (x, None)
    got = layer.run_moe_core(deepep.DeepEPNormalDispatchOutput(*rows, ids.long(), router_weights, [128] * EXPERTS))
    assert isinstance(got, deepep.DeepEPNormalCombineInput) and got.topk_weights is router_weights
    assert_accurate(got.hidden_states, quantized_layer(x, ids, router_weights, *weights))

    x, counts = torch.randn(EXPERTS, 8, HIDDEN).bfloat16(), torch.tensor([3, 0, 8, 1]).int()
    values, scales = quantize(x.flatten(0, 1))
    rows = (values.view(x.shape), scales.view(EXPERTS, 8, -1).mT.contiguous().mT) if in_fp8 else (x, None)
    got = layer.run_moe_core(deepep.DeepEPLLDispatchOutput(*rows, ids, router_weights, counts, 3))
    assert isinstance(got, deepep.DeepEPLLCombineInput) and got.topk_ids is ids
    for expert in 0, 2, 3:
        want = quantized_mlp(x[expert, : counts[expert]], *((v[expert], s[expert]) for v, s in weights))
        assert_accurate(got.hidden_states[expert, : counts[expert]], want)


def with_a_new_option(layer):
    newer = dataclasses.make_dataclass("Newer", [("clip", float, 0.0)], bases=(type(layer.moe_runner_config),))
    layer.moe_runner_config = newer(**vars(layer.moe_runner_config), clip=3.0)


DECLINED = [
    ({"quantization": None}, "UnquantizedFusedMoEMethod"),
    ({"quantization": {"is_checkpoint_fp8_serialized": True}}, "block shape is None"),
    ({"quantization": BLOCK_FP8 | {"weight_block_size": [64, 64]}}, "block shape is [64, 64]"),
    ({"params_dtype": torch.float16}, "dtype is torch.float16"),
    ({"with_bias": True}, "b13"),
    ({"no_combine": True, "inplace": False}, "no_combine is True"),
    ({"apply_router_weight_on_input": True}, "apply_router_weight_on_input is True"),
    ({"activation": "situ"}, "'situ'"),
    ({"gemm1_alpha": 1.7, "gemm1_clamp_limit": 7.0}, "gemm1_alpha=1.7"),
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
    assert not is_ours(load()) and "leaves the experts to SGLang" in lines(caplog)[0]
    monkeypatch.setattr("moe_runtime.mlp.fused_experts.unsupported_reason", lambda device: None)
    assert is_ours(load()) and lines(caplog) == ["moe-runtime runs the experts (1 of 1 MoE layers)"]
    assert not is_ours(load(activation="gelu")) and "unfused" in lines(caplog)[0]
    assert not is_ours(start("--moe-runner-backend", "triton")()) and not lines(caplog)


def test_a_draft_model_follows_its_own_flag(start):
    assert is_ours(start(*FLAG)(is_draft=True))
    assert not is_ours(start(*FLAG, "--speculative-moe-runner-backend", "triton")(is_draft=True))
    load = start("--speculative-moe-runner-backend", "moe_runtime")
    assert is_ours(load(is_draft=True)) and not is_ours(load())
