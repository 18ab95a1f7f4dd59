"""vLLM's own MoE layer on its CPU platform, with weights that come through its own loaders."""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.nn.functional import silu
from vllm import distributed
from vllm.config import DeviceConfig, KernelConfig, ParallelConfig, VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.utils import fp8_utils
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins

from helpers import numbers, random_fp8
from moe_kernels import quantize

E, H, TOP_K = 6, 256, 2


def cpu_config(backend="auto", **parallel):
    """Without the platform's own step, which prepares a whole engine and needs a Triton for CPUs."""
    with patch.object(type(current_platform), "check_and_update_config"):
        return VllmConfig(
            device_config=DeviceConfig("cpu"),
            kernel_config=KernelConfig(moe_backend=backend),
            parallel_config=ParallelConfig(**parallel),
        )


@contextmanager
def configured(backend="moe_runtime", **parallel):
    load_general_plugins()
    with set_current_vllm_config(config := cpu_config(backend, **parallel)), torch.no_grad():
        yield config


@contextmanager
def in_world(store, rank=0, ranks=1, **parallel):
    with configured(**parallel) as config:
        distributed.init_distributed_environment(ranks, rank, f"file://{store}", rank, "gloo")
        distributed.initialize_model_parallel(config.parallel_config.tensor_parallel_size)
    yield
    distributed.destroy_model_parallel()
    distributed.destroy_distributed_environment()


def quantize_on_the_cpu(monkeypatch):
    """vLLM's quantiser for tokens that travel is a GPU kernel."""
    from vllm.model_executor.layers.fused_moe import utils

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


def build(intermediate=256, top_k=TOP_K, **options):
    options = {"quant_config": block_fp8(), "params_dtype": torch.bfloat16, "prefix": "mlp.experts"} | options
    return FusedMoEFactory(E, top_k, H, intermediate, **options)


def checkpoint(intermediate=256):
    shapes = {"gate_proj": (intermediate, H), "up_proj": (intermediate, H), "down_proj": (H, intermediate)}
    return {name: random_fp8(E, *shape, block_rows=128) for name, shape in shapes.items()}


def named(weights):
    for name, pair in weights.items():
        for expert in range(E):
            for part, tensor in zip(("weight", "weight_scale_inv"), pair, strict=True):
                yield f"{expert}.{name}.{part}", tensor[expert]


def load(layer, tensors):
    experts = layer.routed_experts
    assert list(experts.load_weights(tensors))
    experts.quant_method.process_weights_after_loading(experts)
    return layer


def kernel_of(layer):
    return layer.routed_experts.quant_method.moe_kernel


def inputs(tokens):
    return torch.randn(tokens, H).bfloat16(), torch.randn(tokens, E)


def run(layer, config, x, logits, **context):
    with set_forward_context(None, config, **context):
        return layer(x.clone(), logits)


def routing(logits, top_k=TOP_K):
    chosen, ids = logits.topk(top_k)
    return ids.int(), chosen.softmax(1)


def oracle(x, ids, gates, weights, activation=lambda gate, up: silu(gate) * up, biases=None):
    """In FP32. `weights` are FP8 pairs or float tensors."""
    gate, up, down = (numbers(w, 128) if isinstance(w, tuple) else w.float() for w in weights.values())
    first, second = biases or (torch.zeros(E, 2 * gate.shape[1]), torch.zeros(E, H))
    out = torch.zeros(x.shape)
    for expert in range(E):
        token, slot = (ids == expert).nonzero(as_tuple=True)
        halves = (x[token].float() @ torch.cat([gate[expert], up[expert]]).T + first[expert]).chunk(2, 1)
        out.index_add_(0, token, (activation(*halves) @ down[expert].T + second[expert]) * gates[token, slot, None])
    return out
