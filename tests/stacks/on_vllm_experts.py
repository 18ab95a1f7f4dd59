"""The experts backend in the real vLLM's MoE layer, on the CPU. See test_stacks.py."""

import dataclasses
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import gelu, silu
from vllm.model_executor.layers.fused_moe import modular_kernel
from vllm.model_executor.layers.fused_moe.oracle import base
from vllm.model_executor.layers.fused_moe.prepare_finalize.batched import BatchedPrepareAndFinalize
from vllm.model_executor.layers.quantization.online.fp8 import Fp8PerBlockOnlineMoEMethod
from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8Dynamic128Sym
from vllm.model_executor.model_loader.reload import layerwise
from vllm.platforms import current_platform
from vllm.v1.worker import workspace
from vllm_layers import (
    E,
    H,
    build,
    checkpoint,
    configured,
    exchange_on_the_cpu,
    in_world,
    inputs,
    kernel_of,
    load,
    named,
    oracle,
    quantize_on_the_cpu,
    routing,
    run,
)

from helpers import ACTIVATION_ERROR, FP8_ERROR, error, same_bits


@pytest.fixture
def config(tmp_path):
    with in_world(tmp_path / "store"), configured() as config:
        yield config


def apply(layer, x, ids, gates, kernel=None):
    experts = layer.routed_experts
    weights = experts.w13_weight, experts.w2_weight
    return (kernel or kernel_of(layer)).apply(x, *weights, gates, ids, experts.activation, E, experts.expert_map, False)


@pytest.mark.parametrize("tokens", [1, 37])
def test_a_block_fp8_checkpoint_runs_where_it_lies(config, tokens):
    layer, weights, (x, logits) = build(), checkpoint(), inputs(tokens)
    addresses = [parameter.data_ptr() for parameter in layer.parameters()]
    load(layer, named(weights))
    assert type(kernel_of(layer).fused_experts).__name__ == "MoeRuntimeStandardExperts"
    assert addresses == [parameter.data_ptr() for parameter in layer.parameters()]
    assert error(run(layer, config, x, logits), oracle(x, *routing(logits), weights)) < ACTIVATION_ERROR


def load_layerwise(layer, tensors):
    assert list(layer.routed_experts.load_weights(tensors))
    layerwise.finalize_layerwise_processing(layer, None)


def test_a_bf16_checkpoint_is_quantised_on_load(config):
    online = SimpleNamespace(online_quantization_config=None, get_name=lambda: "online")
    online.get_quant_method = lambda layer, prefix: Fp8PerBlockOnlineMoEMethod(moe=layer.moe_config)
    shapes = {"gate_proj": (192, H), "up_proj": (192, H), "down_proj": (H, 192)}  # which vLLM pads
    weights = {name: (torch.randn(E, *shape) / shape[1] ** 0.5).bfloat16() for name, shape in shapes.items()}
    tensors = [(f"{expert}.{name}.weight", weights[name][expert]) for name in weights for expert in range(E)]
    layer, (x, logits) = build(192, quant_config=online), inputs(20)
    layerwise.record_metadata_for_reloading(layer)
    with torch.compiler.set_stance("force_eager"):  # vLLM would compile its quantiser
        load_layerwise(layer, tensors)
    assert error(run(layer, config, x, logits), oracle(x, *routing(logits), weights)) < FP8_ERROR


def clamped(gate, up, alpha=1, shift=0):
    gate = gate.clamp(max=0.5)
    return gate * torch.sigmoid(alpha * gate) * (up.clamp(-0.5, 0.5) + shift)


@pytest.mark.parametrize(
    ("options", "activation"),
    [
        ({"activation": "gelu"}, lambda gate, up: gelu(gate) * up),
        ({"activation": "gelu_tanh"}, lambda gate, up: gelu(gate, approximate="tanh") * up),
        (
            {"activation": "relu2_no_mul", "ckpt_names": ("gate_proj", "down_proj", None)},
            lambda gate, up: gate.relu() ** 2,
        ),
        ({"swiglu_limit": 0.5}, clamped),
        ({"swiglu_alpha": 3.0}, lambda gate, up: silu(gate) * up),  # as in vLLM's own kernels
        (
            {"activation": "swigluoai_uninterleave", "swiglu_limit": 0.5, "swiglu_alpha": 1.7, "swiglu_beta": 1.0},
            lambda gate, up: clamped(gate, up, 1.7, 1),
        ),
    ],
)
@pytest.mark.parametrize("has_bias", [False, True])
def test_activations_and_biases_in_both_formats(config, options, activation, has_bias, monkeypatch):
    layer, weights, (x, logits) = build(**options, has_bias=has_bias), checkpoint(), inputs(20)
    is_gated, experts, biases = layer.moe_config.is_act_and_mul, layer.routed_experts, None
    if has_bias:
        biases = experts.w13_bias.normal_().repeat(1, 1 if is_gated else 2), experts.w2_bias.normal_(std=0.3)
    load(layer, ((name, tensor) for name, tensor in named(weights) if is_gated or "up_proj" not in name))
    want = oracle(x, *routing(logits), weights, activation, biases)
    assert error(run(layer, config, x, logits), want) < FP8_ERROR
    quantize_on_the_cpu(monkeypatch)
    assert error(apply(layer, x, *routing(logits), batched(layer)), want) < FP8_ERROR


def batched(layer):
    """As for DeepEP's low-latency mode, but with the one exchange of that format that needs no GPU."""
    method = layer.routed_experts.quant_method
    low_latency = {"use_ep": True, "dp_size": 2, "all2all_backend": "deepep_low_latency"}
    parallel = dataclasses.replace(method.moe.moe_parallel_config, **low_latency)
    moe = dataclasses.replace(method.moe, moe_parallel_config=parallel)
    keys = method.weight_quant_key, kFp8Dynamic128Sym
    assert method.experts_cls.is_supported_config(method.experts_cls, moe, *keys, moe.activation_format)[0]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(base, "maybe_make_prepare_finalize", lambda **_: BatchedPrepareAndFinalize(64, E, 1, 0))
        kernel = base.make_moe_kernel(method.moe_quant_config, moe, method.experts_cls)
    assert type(kernel.fused_experts).__name__ == "MoeRuntimeBatchedExperts"
    return kernel


def test_router_weights_on_the_input_count_once(config):
    layer, weights = build(top_k=1, renormalize=False, apply_router_weight_on_input=True), checkpoint()
    x, logits = inputs(9)
    gates, ids = logits.softmax(1).topk(1)
    want = oracle(x * gates, ids, torch.ones(9, 1), weights)
    assert error(run(load(layer, named(weights)), config, x, logits), want) < ACTIVATION_ERROR


def test_a_shared_expert_is_added(config):
    shared = torch.nn.Linear(H, H, dtype=torch.bfloat16)
    layer, weights, (x, logits) = build(shared_experts=shared), checkpoint(), inputs(9)
    want = oracle(x, *routing(logits), weights) + shared(x)
    assert error(run(load(layer, named(weights)), config, x, logits), want) < ACTIVATION_ERROR


def test_padding_rows_may_hold_anything(config):
    layer, (x, logits) = load(build(), named(checkpoint())), inputs(9)
    ids, gates = routing(logits)
    want = apply(layer, x, ids, gates)[:5]
    x[5:], ids[5:], gates[5:] = torch.nan, -1, torch.nan
    assert same_bits(apply(layer, x, ids.long(), gates)[:5], want)


def test_moved_experts_and_reloaded_weights_take_effect(config):
    layer, weights, (x, logits) = build(), checkpoint(), inputs(9)
    layerwise.record_metadata_for_reloading(layer)
    before = run(load(layer, named(checkpoint())), config, x, logits)
    for tensor in layer.routed_experts.get_expert_weights():  # those that EPLB moves
        tensor.view(torch.uint8).copy_(tensor.view(torch.uint8).roll(1, 0))
    assert error(run(layer, config, x, logits.roll(1, 1)), before) < 0.004
    layerwise.initialize_layerwise_reload(layer)
    load_layerwise(layer, named(weights))
    assert error(run(layer, config, x, logits), oracle(x, *routing(logits), weights)) < ACTIVATION_ERROR


@pytest.mark.parametrize("is_batched", [False, True])
def test_scratch_is_vllms_and_its_profile_covers_every_smaller_batch(config, is_batched, monkeypatch):
    layer, weights = build(), checkpoint()
    load(layer, named(weights))
    kernel = batched(layer) if is_batched else kernel_of(layer)
    quantize_on_the_cpu(monkeypatch)
    as_on_a_gpu = SimpleNamespace(is_cpu=lambda: False, is_rocm=current_platform.is_rocm)
    monkeypatch.setattr(modular_kernel, "current_platform", as_on_a_gpu)
    monkeypatch.setattr(workspace, "_manager", manager := workspace.WorkspaceManager(torch.device("cpu")))
    monkeypatch.setattr(torch.accelerator, "empty_cache", lambda: None)
    for tokens in 64, 63, 17, 1:
        x, logits = inputs(tokens)
        assert error(apply(layer, x, *routing(logits), kernel), oracle(x, *routing(logits), weights)) < ACTIVATION_ERROR
        memory = manager._current_workspaces[0]
        assert memory[-len(memory) // 2 :].ne(255).any() or tokens < 64
        memory.fill_(255)  # as sleep or another layer may
        manager.lock()
    experts = kernel.fused_experts
    sizes = [experts.workspace_shapes(m, 1536, 2048, 8, 128, 128, None, None)[1] for m in range(1, 8193, 7)]
    assert sizes == sorted(sizes)


def test_elastic_expert_parallelism_can_rebuild_the_experts(config):
    from vllm.model_executor.layers.fused_moe.eep_reconfigure import _make_eep_experts

    layer = load(build(), named(checkpoint()))
    for kernel in kernel_of(layer), batched(layer):
        method, experts = layer.routed_experts.quant_method, kernel.fused_experts
        assert type(_make_eep_experts(method, experts, kernel.prepare_finalize, kernel.moe_config)) is type(experts)


def test_a_hook_before_the_sum_is_refused(config):
    with pytest.raises(NotImplementedError, match="--moe-backend triton"):
        kernel_of(load(build(), named(checkpoint()))).fused_experts.post_gemm2_hook = print


LAYOUTS = [
    (256, {"tensor_parallel_size": 2}),
    (384, {"tensor_parallel_size": 2}),  # half of it is no whole number of blocks
    (256, {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
    (256, {"data_parallel_size": 2}),
    (256, {"data_parallel_size": 2, "enable_expert_parallel": True}),
]


def _errors_of_a_rank(rank, folder):
    errors = []
    for index, (intermediate, parallel) in enumerate(LAYOUTS):
        torch.manual_seed(index)
        is_data = "data_parallel_size" in parallel
        parallel = parallel | {"distributed_executor_backend": "external_launcher"}
        weights, batches = checkpoint(intermediate), [inputs(5), inputs(11)]
        x, logits = batches[rank if is_data else 0]
        counts = {"num_tokens": len(x), "num_tokens_across_dp": torch.tensor([5, 11])} if is_data else {}
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("RANK", str(rank))
            quantize_on_the_cpu(patch)
            exchange_on_the_cpu(patch)
            with in_world(folder / str(index), rank, 2, **parallel), configured(**parallel) as config:
                layer = load(build(intermediate), named(weights))
                assert kernel_of(layer).fused_experts.expects_unquantized_inputs != is_data
                got = run(layer, config, x, logits, **counts)
        errors.append(error(got, oracle(x, *routing(logits), weights)))
    return errors


def test_two_ranks_in_each_layout(tmp_path):
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        for errors in pool.map(_errors_of_a_rank, range(2), [tmp_path] * 2):
            assert max(errors) < ACTIVATION_ERROR, errors
