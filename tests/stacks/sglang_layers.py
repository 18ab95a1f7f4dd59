"""Builds the real SGLang's MoE layers as its scheduler does, on a GPU if there is one.

Inputs and oracles stay on the CPU: `run` and `on_device` move a batch.
"""

import argparse
import contextlib
import functools
import importlib
import json
import logging
import pickle
from types import SimpleNamespace
from unittest.mock import Mock

import cpu_torchvision  # noqa: F401
import pytest
import torch
from sglang.srt import runtime_context
from sglang.srt.distributed import init_distributed_environment, initialize_model_parallel
from sglang.srt.layers.moe import initialize_moe_config
from sglang.srt.layers.moe.ep_moe.layer import get_moe_impl_class
from sglang.srt.layers.moe.token_dispatcher import standard
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.quantization.fp8 import Fp8Config
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import ServerArgs

from moe_runtime.stacks import switch
from moe_runtime.testing.accuracy import Bounds

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"
FLAG = "--moe-runner-backend", "moe_runtime"
EXPERTS, TOP_K, HIDDEN, WIDTH, TOKENS = 4, 2, 256, 256, 9
BLOCK_FP8 = {"is_checkpoint_fp8_serialized": True, "weight_block_size": [128, 128]}
BOUNDS = Bounds(total=0.04, slope=0.01, row=0.1)  # the oracle rounds the tokens, and not the activations


def from_sglang(module, name):
    return getattr(importlib.import_module(f"sglang.srt.{module}"), name)


@functools.cache
def _model_folder(base):
    """Once in a process, whichever files it runs."""
    (folder := base / "model").mkdir()
    config = {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "dtype": "bfloat16"}
    (folder / "config.json").write_text(json.dumps(config))
    ModelRunner.load_model = lambda runner: setattr(runner, "model", runner.build())  # the real one needs a whole model
    load_plugins()
    _publish(folder)
    init_distributed_environment(1, 0, f"file://{folder}/store", 0, backend="gloo")
    initialize_model_parallel()
    return folder


def resolve(folder, *flags):
    """As a launcher does."""
    ServerArgs.add_cli_args(parser := argparse.ArgumentParser())
    words = "--model-path", str(folder), "--device", DEVICE.type, *flags
    arguments = ServerArgs.from_cli_args(parser.parse_args(words))
    arguments.resolve_once()
    return arguments


def _publish(folder, *flags):
    """As a launcher and then a scheduler do."""
    arguments = pickle.loads(pickle.dumps(resolve(folder, *flags)))
    runtime_context.publish(arguments, role="scheduler", ranks=runtime_context.SpawnRanks(0, gpu_id=0))
    initialize_moe_config()
    return arguments


def _no_dispatcher(*args, **options):
    return Mock(["set_quant_config"])


@pytest.fixture(name="start")
def start_fixture(tmp_path_factory, caplog, monkeypatch):
    """Starts a scheduler with some flags, and gives its function that loads a model of one layer."""
    caplog.set_level(logging.INFO, "moe_runtime")
    monkeypatch.delenv(switch.VARIABLE, raising=False)
    folder = _model_folder(tmp_path_factory.getbasetemp())
    torch.manual_seed(0)

    def start(*flags):
        arguments = _publish(folder, *flags)
        if "deepep" in flags:  # its dispatcher needs several GPUs, so tests make its batches themselves
            monkeypatch.setattr("sglang.srt.layers.moe.fused_moe_triton.layer.create_moe_dispatcher", _no_dispatcher)

        def load(weights=None, quantization=BLOCK_FP8, is_draft=False, change=lambda layer: None, **options):
            def build():
                config = Fp8Config(**quantization) if isinstance(quantization, dict) else quantization
                sizes = {"num_experts": EXPERTS, "top_k": TOP_K, "hidden_size": HIDDEN, "intermediate_size": WIDTH}
                sizes |= {"layer_id": 0, "params_dtype": torch.bfloat16, "quant_config": config, "prefix": "experts"}
                with DEVICE:
                    layer = get_moe_impl_class(config)(**sizes | options)
                if weights:
                    fill(layer, *weights)
                change(layer)
                return layer

            caplog.clear()
            runner = SimpleNamespace(server_args=arguments, is_draft_worker=is_draft, build=build)
            ModelRunner.load_model(runner)
            return runner.model

        return load

    return start


@contextlib.contextmanager
def as_rank(axis, rank, ranks):
    """Lets one process be each rank in turn. `axis` is "tp" or "ep"."""
    place = {"tp_size": ranks, "tp_rank": rank, "attn_tp_size": ranks, "attn_tp_rank": rank}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runtime_context, "_validate_parallel", lambda *_: None)  # its groups have one rank
        patch.setattr(standard, "get_device", lambda: DEVICE.type)
        with runtime_context.get_parallel().override(**place, **{f"moe_{axis}_size": ranks, f"moe_{axis}_rank": rank}):
            yield


def fill(layer, gate_up, down):
    """Through SGLang's loader, which takes this rank's share. A matrix's one scale is that of both its halves.

    A weight is (values, scales), or (floats,) for SGLang to quantise.
    """
    shards = {"w13": ("w1", "w3")[: 1 + layer.moe_runner_config.is_gated], "w2": ("w2",)}
    scales = "weight_scale_inv" if hasattr(layer, "w2_weight_scale_inv") else "weight_scale"
    for (prefix, names), pair in zip(shards.items(), (gate_up, down), strict=True):
        for name, stack in zip((f"{prefix}_weight", f"{prefix}_{scales}"), pair, strict=False):
            parameter = getattr(layer, name)
            for expert, whole in enumerate(stack):
                for shard, part in zip(names, whole.chunk(len(names)) if whole.dim() else [whole] * 2, strict=False):
                    parameter.weight_loader(parameter, part, name, shard, expert)


def new_batch(tokens=TOKENS, hidden=HIDDEN, top_k=TOP_K):
    """The last token is padding."""
    router_weights, ids = torch.rand(tokens, EXPERTS).topk(top_k)
    ids[-1] = -1
    return torch.randn(tokens, hidden).bfloat16(), ids.int(), router_weights


def on_device(*tensors):
    """Copies, with the same strides."""
    return tuple(None if tensor is None else tensor.to(DEVICE, copy=True) for tensor in tensors)


def call(layer, x, ids, router_weights, **options):
    return layer(x, StandardTopKOutput(router_weights, ids, None), **options)


def run(layer, *batch, **options):
    return call(layer, *on_device(*batch), **options).cpu()


def runner_of(layer):
    owner = layer.scheme or layer.quant_method
    return getattr(owner, "kernel", owner).runner


def is_ours(layer):
    function = vars(layer.quant_method).get("apply") or type(runner_of(layer).fused_func)
    return function.__module__.startswith("moe_runtime")


def lines(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "moe_runtime"]
