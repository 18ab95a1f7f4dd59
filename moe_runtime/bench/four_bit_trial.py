"""The layer with 4-bit weights, beside our FP8 layer of the same shape and the baselines that take such weights."""

from functools import partial
from types import ModuleType

import torch

from moe_kernels.formats import BLOCK, group_of
from moe_runtime.bench import humming_layer, vllm_four_bit
from moe_runtime.bench.padding import padded_model
from moe_runtime.bench.random_experts import Model, our_trial, random_inputs, serving_call, serving_error
from moe_runtime.bench.trial import Trial, has_baseline, variant

# INT4 in small groups is rounded to E4M3. With random experts of gpt-oss's shape, that alone moves a result by 5%.
_ROUNDED_TOLERANCE = 0.08


def four_bit(model: Model, tokens: int, device: torch.device, deep_gemm: ModuleType | None) -> Trial:
    inputs = random_inputs(model, tokens, device)
    trial, fp8 = our_trial(model, inputs), model._replace(format="fp8")
    if model.format != "mxfp4" and group_of(model.format) < BLOCK:
        trial.tolerance = _ROUNDED_TOLERANCE
    trial.calls[variant("FP8")] = serving_call(fp8, inputs)
    trial.own_errors = {variant("FP8"): partial(serving_error, fp8, inputs)}
    has_humming, has_vllm = (has_baseline(package, device) for package in ("humming", "vllm"))
    trial.calls |= humming_layer.layer(model, inputs) if has_humming else {}
    trial.calls |= vllm_four_bit.layer(model, inputs) if has_vllm else {}
    if padded_model(model, BLOCK, BLOCK) != model:
        notes = [f"H x I = {model.hidden} x {model.intermediate} is no multiple of {BLOCK}."]
        notes += [f"INT4 has groups of {group_of(model.format)} there."] * (model.format != "mxfp4")
        notes += ["Humming and Marlin get it padded with zeros beforehand."] * (has_humming or has_vllm)
        trial.note = " ".join(notes)
    return trial
