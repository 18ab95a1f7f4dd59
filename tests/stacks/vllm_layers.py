"""vLLM's own MoE layer, with weights that come through its own loaders.

It is on the GPU where vLLM finds one. Checkpoints, inputs and results are on the CPU either way.
"""

import dataclasses
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from torch.nn.functional import silu
from vllm import _custom_ops, distributed
from vllm.config import (
    DeviceConfig,
    KernelConfig,
    ParallelConfig,
    VllmConfig,
    get_current_vllm_config,
    set_current_vllm_config,
)
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.layers.fused_moe.oracle import base
from vllm.model_executor.layers.fused_moe.prepare_finalize.batched import BatchedPrepareAndFinalize
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.utils import fp8_utils
from vllm.model_executor.model_loader.reload import layerwise
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins
from vllm.v1.worker import workspace

from helpers import FP8, numbers, random_fp8
from moe_kernels import quantize

E, H, TOP_K = 6, 256, 2
ON_A_GPU = current_platform.is_cuda()
DEVICE = torch.device("cuda:0" if ON_A_GPU else "cpu")


def vllm_config(backend="auto", **parallel):
    """Without the platform's own step, which prepares a whole engine and needs a Triton for CPUs."""
    with patch.object(type(current_platform), "check_and_update_config"):
        return VllmConfig(
            device_config=DeviceConfig(DEVICE.type),
            kernel_config=KernelConfig(moe_backend=backend),
            parallel_config=ParallelConfig(**parallel),
        )


@contextmanager
def configured(backend="moe_runtime", **parallel):
    load_general_plugins()
    with set_current_vllm_config(config := vllm_config(backend, **parallel)), torch.no_grad():
        yield config


@contextmanager
def in_world(store, rank=0, ranks=1, **parallel):
    with configured(**parallel) as config:
        distributed.init_distributed_environment(ranks, rank, f"file://{store}", rank, "gloo")
        distributed.initialize_model_parallel(config.parallel_config.tensor_parallel_size)
    workspace.init_workspace_manager(DEVICE)
    yield
    workspace.reset_workspace_manager()
    distributed.destroy_model_parallel()
    distributed.destroy_distributed_environment()


@pytest.fixture
def config(tmp_path, monkeypatch):
    quantize_on_the_cpu(monkeypatch)
    with in_world(tmp_path / "store"), configured() as config:
        yield config


def by_rows(matrix, *args, **options):
    scales = matrix.float().abs().amax(-1, keepdim=True).clamp(min=1e-12) / 448
    return (matrix / scales).to(FP8), scales


def quantize_on_the_cpu(monkeypatch):
    """vLLM's quantisers are GPU kernels."""
    from vllm.model_executor.layers.fused_moe import utils

    if not ON_A_GPU:
        monkeypatch.setattr(_custom_ops, "scaled_fp8_quant", by_rows)
        for module in utils, fp8_utils:
            monkeypatch.setattr(module, "per_token_group_quant_fp8", lambda x, *args, **options: quantize(x))


def exchange_on_the_cpu(monkeypatch):
    """vLLM's CPU communicator lacks the two collectives for batches that differ between ranks."""
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

    def gather(group, tensors, dim, sizes):
        every = [None] * group.world_size
        torch.distributed.all_gather_object(every, [t.contiguous().view(torch.uint8) for t in tensors], group.cpu_group)
        return [torch.cat(parts).view(tensor.dtype) for tensor, *parts in zip(tensors, *every, strict=True)]

    def reduce_and_scatter(group, tensor, dim, sizes):
        return group.all_reduce(tensor.clone()).split(sizes)[group.rank_in_group]

    monkeypatch.setattr(CpuCommunicator, "all_gatherv", gather)
    monkeypatch.setattr(CpuCommunicator, "reduce_scatterv", reduce_and_scatter)


def block_fp8(block=128):
    return Fp8Config(is_checkpoint_fp8_serialized=True, weight_block_size=[block, block])


def row_fp8():
    """As llm-compressor's FP8_DYNAMIC scheme writes it."""
    both = {"num_bits": 8, "type": "float", "symmetric": True}
    weights, tokens = both | {"strategy": "channel", "dynamic": False}, both | {"strategy": "token", "dynamic": True}
    group = {"targets": ["Linear"], "weights": weights, "input_activations": tokens}
    return CompressedTensorsConfig.from_config({"format": "float-quantized", "config_groups": {"group_0": group}})


def online(method):
    """Quantises a BF16 checkpoint as it loads."""
    quantization = SimpleNamespace(online_quantization_config=None, get_name=lambda: "online")
    quantization.get_quant_method = lambda layer, prefix: method(moe=layer.moe_config)
    return quantization


def build(intermediate=256, top_k=TOP_K, hidden=H, **options):
    options = {"quant_config": block_fp8(), "params_dtype": torch.bfloat16, "prefix": "mlp.experts"} | options
    get_current_vllm_config().quant_config = options["quant_config"]
    with DEVICE:
        layer = FusedMoEFactory(E, top_k, hidden, intermediate, **options)
        layerwise.record_metadata_for_reloading(layer)
    return layer


def checkpoint(intermediate=256, hidden=H, scales="blocks"):
    """`scales` is "blocks", "rows", or None for BF16."""

    def weight(rows, columns):
        if scales == "blocks":
            return random_fp8(E, rows, columns, block_rows=128)
        floats = torch.randn(E, rows, columns) * (0.2 + 1.6 * torch.rand(E, rows, 1)) / columns**0.5
        return by_rows(floats) if scales else floats.bfloat16()

    wide = intermediate, hidden
    return {"gate_proj": weight(*wide), "up_proj": weight(*wide), "down_proj": weight(hidden, intermediate)}


def _has_row_scales(pair):
    return pair[0].shape[-2] == pair[1].shape[-2]


def named(weights):
    for name, weight in weights.items():
        parts = {"weight": weight}
        if isinstance(weight, tuple):
            parts = {"weight": weight[0], "weight_scale" if _has_row_scales(weight) else "weight_scale_inv": weight[1]}
        for expert in range(E):
            for part, tensor in parts.items():
                yield f"{expert}.{name}.{part}", tensor[expert]


def load(layer, tensors):
    experts = layer.routed_experts
    assert list(experts.load_weights(tensors))
    experts.quant_method.process_weights_after_loading(experts)
    return layer


@contextmanager
def loading_layerwise(layer):
    """As vLLM reloads weights, and loads those that it quantises."""
    with DEVICE, torch.compiler.set_stance("force_eager"):  # vLLM would compile its quantiser
        yield
        layerwise.finalize_layerwise_processing(layer, None)


def load_layerwise(layer, tensors):
    with loading_layerwise(layer):
        assert list(layer.routed_experts.load_weights(tensors))


def kernel_of(layer):
    return layer.routed_experts.quant_method.moe_kernel


def batched(layer):
    """As for DeepEP's low-latency mode, but with the one exchange of that format that needs no second GPU."""
    method = layer.routed_experts.quant_method
    low_latency = {"use_ep": True, "dp_size": 2, "all2all_backend": "deepep_low_latency"}
    parallel = dataclasses.replace(method.moe.moe_parallel_config, **low_latency)
    moe = dataclasses.replace(method.moe, moe_parallel_config=parallel)
    with patch.object(base, "maybe_make_prepare_finalize", lambda **_: BatchedPrepareAndFinalize(64, E, 1, 0)):
        kernel = base.make_moe_kernel(method.moe_quant_config, moe, method.experts_cls)
    assert type(kernel.fused_experts).__name__ == "MoeRuntimeBatchedExperts"
    return kernel


def inputs(tokens, hidden=H):
    return torch.randn(tokens, hidden).bfloat16(), torch.randn(tokens, E)


def run(layer, config, x, logits, **context):
    with set_forward_context(None, config, **context):
        return layer(x.to(DEVICE, copy=True), logits.to(DEVICE)).cpu()


def apply(layer, x, ids, gates, kernel=None):
    """The experts alone, with a routing that is given."""
    experts, (x, ids, gates) = layer.routed_experts, (t.to(DEVICE, copy=True) for t in (x, ids, gates))
    options = experts.activation, E, experts.expert_map, experts.apply_router_weight_on_input
    return (kernel or kernel_of(layer)).apply(x, experts.w13_weight, experts.w2_weight, gates, ids, *options).cpu()


def routing(logits, top_k=TOP_K):
    chosen, ids = logits.topk(top_k)
    return ids.int(), chosen.softmax(1)


def _floats(weight):
    if not isinstance(weight, tuple):
        return weight.float()
    return weight[0].float() * weight[1] if _has_row_scales(weight) else numbers(weight, 128)


def oracle(x, ids, gates, weights, activation=lambda gate, up: silu(gate) * up, biases=None):
    """In FP32. `weights` are FP8 pairs or float tensors."""
    gate, up, down = map(_floats, weights.values())
    first, second = biases or (torch.zeros(E, 2 * gate.shape[1]), torch.zeros(E, x.shape[1]))
    out = torch.zeros(x.shape)
    for expert in range(E):
        token, slot = (ids == expert).nonzero(as_tuple=True)
        halves = (x[token].float() @ torch.cat([gate[expert], up[expert]]).T + first[expert]).chunk(2, 1)
        out.index_add_(0, token, (activation(*halves) @ down[expert].T + second[expert]) * gates[token, slot, None])
    return out
