"""Hands a loaded model's experts to `Experts`, layer by layer, and logs the outcome."""

import functools
import logging
from collections import Counter
from types import SimpleNamespace
from typing import Any

from sglang.srt.layers import deep_gemm_wrapper
from sglang.srt.layers.moe import get_moe_a2a_backend
from sglang.srt.layers.moe.ep_moe import layer as deepep_layer
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.token_dispatcher import deepep
from sglang.srt.plugins.hook_registry import HookRegistry

from moe_runtime.stacks.four_bit import only_by_flag
from moe_runtime.stacks.sglang import BACKEND, features, four_bit, hook, log, request, support
from moe_runtime.stacks.sglang.experts import Experts
from moe_runtime.stacks.sglang.four_bit_layouts import has_layout
from moe_runtime.stacks.sglang.weights import storage_of


@functools.cache
def install() -> None:
    hook("sglang.srt.model_executor.model_runner.ModelRunner.load_model", "AROUND", _load_model)
    hook("sglang.srt.layers.quantization.fp8.Fp8MoEMethod.create_moe_runner", "AROUND", _create_runner)
    hook("sglang.srt.layers.moe.fused_moe_triton.layer.FusedMoE.__init__", "AFTER", four_bit.watch)
    HookRegistry.apply_hooks()


def _load_model(theirs: Any, runner: Any, *args: Any, **options: Any) -> Any:
    """Layers are judged once the model is whole, as some models change a layer's options after building it."""
    asker = request(runner.server_args, runner.is_draft_worker)
    if asker and not deep_gemm_wrapper.ENABLE_JIT_DEEPGEMM and get_moe_a2a_backend().is_deepep():
        _allow_deepep_without_deep_gemm()
    with four_bit.taking(asker == BACKEND) as judged:
        result = theirs(runner, *args, **options)
    if asker:
        take_layers(runner.model, only_tuned=asker != BACKEND, judged=judged)
    return result


def _create_runner(theirs: Any, *args: Any, **options: Any) -> Any:
    """Under DeepEP, `auto` is the DeepGEMM runner, which asserts that it has the activation. Triton's takes any."""
    try:
        return theirs(*args, **options)
    except AssertionError:
        if not (deep_gemm_wrapper.ENABLE_JIT_DEEPGEMM and get_moe_a2a_backend().is_deepep()):
            raise
    deep_gemm_wrapper.ENABLE_JIT_DEEPGEMM = False
    try:
        return theirs(*args, **options)
    finally:
        deep_gemm_wrapper.ENABLE_JIT_DEEPGEMM = True


def _allow_deepep_without_deep_gemm() -> None:
    """These two modules call nothing of DeepGEMM's. They ask for it because SGLang's only runner for them does."""
    as_if_there = SimpleNamespace(**vars(deep_gemm_wrapper) | {"ENABLE_JIT_DEEPGEMM": True})
    deepep.deep_gemm_wrapper = deepep_layer.deep_gemm_wrapper = as_if_there


def take_layers(model: Any, only_tuned: bool, judged: four_bit.Outcomes) -> None:
    """The variable asks for speed, and gets only the tuned kernels. The flag gets any, and on a CPU the reference."""
    outcomes: Counter[tuple[int, str]] = Counter()
    for layer in model.modules():
        if isinstance(layer, FusedMoE):
            outcomes[_take(layer, only_tuned, judged)] += 1
    for (level, outcome), layers in outcomes.items():
        log.log(level, "moe-runtime %s (%d of %d MoE layers)", outcome, layers, outcomes.total())


def _take(layer: Any, only_tuned: bool, judged: four_bit.Outcomes) -> tuple[int, str]:
    if layer in judged:
        if not (reason := judged[layer]):
            return logging.INFO, "runs the experts, with 4-bit weights and FP8 activations"
    elif only_tuned and has_layout(support.owner_of(layer)):
        reason = only_by_flag(f"--moe-runner-backend {BACKEND}")
    elif not (reason := support.unsupported_layer(layer)):
        config = layer.moe_runner_config
        experts = Experts(features.activation_for(config), storage_of(support.weights_of(layer), config))
        reason = support.untuned_reason(layer, experts)
        if not (reason and only_tuned):
            support.owner_of(layer).runner.fused_func = experts
            return logging.INFO, "runs the experts" + (f", but not on its tuned kernels: {reason}" if reason else "")
    return logging.WARNING, f"leaves the experts to SGLang: {reason}"
