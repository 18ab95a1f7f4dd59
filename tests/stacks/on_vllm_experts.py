"""The experts backend in the real vLLM's MoE layer. See test_stacks.py."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import modular_kernel
from vllm.model_executor.model_loader.reload import layerwise
from vllm.platforms import current_platform
from vllm.v1.worker import workspace
from vllm_four_bit import FORMATS, rounded
from vllm_layers import (
    DEVICE,
    ON_A_GPU,
    E,
    H,
    apply,
    batched,
    block_fp8,
    build,
    checkpoint,
    configured,
    exchange_on_the_cpu,
    in_world,
    inputs,
    kernel_of,
    load,
    load_layerwise,
    named,
    oracle,
    quantize_on_the_cpu,
    routing,
    row_fp8,
    run,
)
from vllm_layers import config as config

from helpers import ACTIVATION_ERROR, capture, error, same_bits


@pytest.mark.parametrize("tokens", [1, 37])
def test_a_block_fp8_checkpoint_runs_where_it_lies(config, tokens):
    layer, weights, (x, logits) = build(), checkpoint(), inputs(tokens)
    addresses = [parameter.data_ptr() for parameter in layer.parameters()]
    load(layer, named(weights))
    assert type(kernel_of(layer).fused_experts).__name__ == "MoeRuntimeStandardExperts"
    assert addresses == [parameter.data_ptr() for parameter in layer.parameters()]
    assert error(run(layer, config, x, logits), oracle(x, *routing(logits), weights)) < ACTIVATION_ERROR


@pytest.mark.parametrize("tokens", [1, 64])
def test_the_batched_format(config, tokens):
    weights, (x, logits) = checkpoint(), inputs(tokens)
    logits[:, 1] = -9  # an expert without rows
    layer, route = load(build(), named(weights)), routing(logits)
    assert error(apply(layer, x, *route, batched(layer)), oracle(x, *route, weights)) < ACTIVATION_ERROR


def test_a_shared_expert_is_added(config):
    shared = torch.nn.Linear(H, H, dtype=torch.bfloat16, device=DEVICE)
    layer, weights, (x, logits) = build(shared_experts=shared), checkpoint(), inputs(9)
    want = oracle(x, *routing(logits), weights) + shared(x.to(DEVICE)).cpu()
    assert error(run(load(layer, named(weights)), config, x, logits), want) < ACTIVATION_ERROR


def test_padding_rows_may_hold_anything(config):
    layer, (x, logits) = load(build(), named(checkpoint())), inputs(9)
    ids, gates = routing(logits)
    want = apply(layer, x, ids, gates)[:5]
    x[5:], ids[5:], gates[5:] = torch.nan, -1, torch.nan
    assert same_bits(apply(layer, x, ids.long(), gates)[:5], want)


def test_moved_experts_and_reloaded_weights_take_effect(config):
    layer, weights, (x, logits) = build(), checkpoint(), inputs(9)
    before = run(load(layer, named(checkpoint())), config, x, logits)
    for tensor in layer.routed_experts.get_expert_weights():  # those that EPLB moves
        tensor.view(torch.uint8).copy_(tensor.view(torch.uint8).roll(1, 0))
    assert error(run(layer, config, x, logits.roll(1, 1)), before) < 0.004
    layerwise.initialize_layerwise_reload(layer)
    load_layerwise(layer, named(weights))
    assert error(run(layer, config, x, logits), oracle(x, *routing(logits), weights)) < ACTIVATION_ERROR


@pytest.mark.skipif(not ON_A_GPU, reason="vLLM maps experts to their replicas only on a GPU")
def test_a_graph_follows_the_experts_that_eplb_moves(config):
    weights, (x, logits) = checkpoint(), inputs(9)
    layer, places = load(build(enable_eplb=True), named(weights)), torch.arange(E, device=DEVICE)
    loads, state = torch.zeros(1, E, dtype=torch.int32, device=DEVICE), layer.router.eplb_state
    layer.set_eplb_state(0, loads, places.view(1, E, 1), torch.ones_like(places).view(1, E))
    state.should_record_tensor = torch.ones((), dtype=torch.bool, device=DEVICE)
    state.num_unpadded_tokens_tensors = [torch.tensor(len(x), dtype=torch.int32, device=DEVICE)]
    before = run(layer, config, x, logits)
    assert error(before, oracle(x, *routing(logits), weights)) < ACTIVATION_ERROR
    counts, given = routing(logits)[0].flatten().bincount(minlength=E), (x.to(DEVICE), logits.to(DEVICE))
    with set_forward_context(None, config):
        graph, out = capture(lambda: layer(*given))
    for tensor in layer.routed_experts.get_expert_weights():
        tensor.view(torch.uint8).copy_(tensor.view(torch.uint8).roll(1, 0))
    graph.replay()
    assert error(out, before) > 0.5
    places.add_(1).remainder_(E)
    loads.zero_()
    graph.replay()
    assert error(out, before) < 0.004 and loads[0].tolist() == counts.roll(1).tolist()


@pytest.mark.parametrize("is_batched", [False, True])
def test_scratch_is_vllms_and_its_profile_covers_every_smaller_batch(config, is_batched, monkeypatch):
    layer, weights = build(), checkpoint()
    load(layer, named(weights))
    kernel = batched(layer) if is_batched else kernel_of(layer)
    as_on_a_gpu = SimpleNamespace(is_cpu=lambda: False, is_rocm=current_platform.is_rocm)
    monkeypatch.setattr(modular_kernel, "current_platform", as_on_a_gpu)
    manager = workspace.current_workspace_manager()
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
    (256, "blocks", {"tensor_parallel_size": 2}),
    (384, "blocks", {"tensor_parallel_size": 2}),  # half of it is no whole number of blocks
    (256, "blocks", {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
    (256, "blocks", {"data_parallel_size": 2}),
    (384, "blocks", {"data_parallel_size": 2}),
    (256, "blocks", {"data_parallel_size": 2, "enable_expert_parallel": True}),
    (192, "rows", {"data_parallel_size": 2}),
    (256, "deepseek", {"data_parallel_size": 2, "enable_expert_parallel": True}),
    (256, "gptq_zeros", {"tensor_parallel_size": 2}),
]


def _errors_of_a_rank(rank, folder):
    errors = []
    for index, (intermediate, scales, parallel) in enumerate(LAYOUTS):
        torch.manual_seed(index)
        is_data = "data_parallel_size" in parallel
        parallel = parallel | {"distributed_executor_backend": "external_launcher"}
        if scales in FORMATS:
            (tensors, weights), quantization = rounded(FORMATS[scales][0], intermediate), FORMATS[scales][1]
        else:
            weights, quantization = checkpoint(intermediate, scales=scales), row_fp8 if scales == "rows" else block_fp8
            tensors = named(weights)
        x, logits = [inputs(5), inputs(11)][rank if is_data else 0]
        counts = {"num_tokens": len(x), "num_tokens_across_dp": torch.tensor([5, 11])} if is_data else {}
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("RANK", str(rank))
            quantize_on_the_cpu(patch)
            exchange_on_the_cpu(patch)
            with in_world(folder / str(index), rank, 2, **parallel), configured(**parallel) as config:
                layer = load(build(intermediate, quant_config=quantization()), tensors)
                # With 384, vLLM would quantise them in half blocks.
                travel_as_fp8 = is_data and intermediate != 384 and scales not in FORMATS
                assert kernel_of(layer).fused_experts.expects_unquantized_inputs != travel_as_fp8
                got = run(layer, config, x, logits, **counts)
        errors.append(error(got, oracle(x, *routing(logits), weights)))
    return errors


@pytest.mark.skipif(ON_A_GPU, reason="benchmarks/vllm_agreement.py runs two ranks on a GPU")
def test_two_ranks_in_each_layout(tmp_path):
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        for errors in pool.map(_errors_of_a_rank, range(2), [tmp_path] * 2):
            assert max(errors) < ACTIVATION_ERROR, errors
