"""The layer with another family's sizes, activation and biases, beside vLLM's Triton experts."""

from types import ModuleType

import torch

from moe_runtime.bench import vllm_baseline
from moe_runtime.bench.random_experts import Model, our_trial, random_inputs
from moe_runtime.bench.trial import Trial, has_baseline


def family(model: Model, tokens: int, device: torch.device, deep_gemm: ModuleType | None) -> Trial:
    inputs = random_inputs(model, tokens, device)
    trial = our_trial(model, inputs)
    if has_baseline("vllm", device):
        trial.calls |= vllm_baseline.family(model, inputs)
        trial.note = vllm_baseline.family_note(model)
    return trial
