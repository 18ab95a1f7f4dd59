"""Each activation's layer and training step beside SwiGLU's, for the same operations."""

import functools
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from moe_kernels.formats import part_of
from moe_runtime.bench import training_trial
from moe_runtime.bench.random_experts import (
    GPT_OSS_GATE,
    Inputs,
    Model,
    bf16_layer,
    biases_of,
    random_inputs,
    serving_call,
    serving_error,
    shared,
    weights_of,
    work_of,
)
from moe_runtime.bench.trial import LAYER_TOLERANCE, OURS, Trial, variant
from moe_runtime.layer.experts import Experts
from moe_scheduling import Workspace

_NOTE = (
    f"{OURS} is plain SwiGLU. ReLU² has two weights where the others have three, so it gets 1.5 times the "
    "intermediate size, for the same operations and weight bytes."
)


def _variants(model: Model) -> dict[str, Model]:
    return {
        OURS: model,
        variant("GeGLU"): model._replace(activation="geglu"),
        variant("tanh GeGLU"): model._replace(activation="geglu_tanh"),
        variant("Gate"): model._replace(activation=GPT_OSS_GATE),
        variant("Gate with biases"): model._replace(activation=GPT_OSS_GATE, bias=True),
        variant("ReLU²"): model._replace(activation="relu2", intermediate=model.intermediate * 3 // 2),
    }


def layers(model: Model, tokens: int, device: torch.device, deep_gemm: ModuleType | None) -> Trial:
    inputs = random_inputs(model, tokens, device)
    models = _variants(model) | {variant("FP8 row scales"): model._replace(format="fp8_rows")}
    calls = {name: serving_call(each, inputs) for name, each in models.items()}
    errors = {name: partial(serving_error, each, inputs) for name, each in models.items()}
    return Trial(calls, errors.pop(OURS), LAYER_TOLERANCE, *work_of(model, inputs), own_errors=errors, note=_NOTE)


def _masters(model: Model, device: torch.device) -> list[Tensor]:
    """BF16 gate_up and down that FP8 blocks hold almost exactly, then any biases."""

    def build() -> list[Tensor]:
        return [
            torch.stack([part_of(weight, expert).dequantize().bfloat16() for expert in range(model.experts)])
            for weight in weights_of(model, device)
        ]

    masters = shared(model, device, ("masters", *model.shapes), build)
    return [*masters, *(bias.bfloat16() for bias in biases_of(model, device) or ())]


def _gradients(out: Tensor, inputs: Inputs, parameters: list[Any]) -> tuple[Tensor, ...]:
    x, _, router_weights = inputs
    return torch.autograd.grad(out, [x, router_weights, *parameters], x.detach().to(out.dtype))


def _step(model: Model, inputs: Inputs, workspace: Workspace) -> Callable[[], Any]:
    """Forward and backward, with cached FP8 weights as in the suite `training`."""

    @functools.cache
    def layer() -> Experts:
        gate_up, down, *biases = _masters(model, inputs[0].device)
        options: dict[str, Any] = {"top_k": model.top_k, "max_tokens": len(inputs[0]), "activation": model.activation}
        options |= {"trainable": True, "cache_weights": True, "workspace": workspace}
        return Experts.from_local(gate_up, down, biases=(biases[0], biases[1]) if biases else None, **options)

    return lambda: _gradients(layer()(*inputs), inputs, list(layer().parameters()))


def _step_error(model: Model, inputs: Inputs, got: tuple[Tensor, ...]) -> float:
    """That of the worst gradient."""
    parameters = [master.detach().requires_grad_() for master in _masters(model, inputs[0].device)]
    by_expert = list(zip(*parameters, strict=True))
    want = _gradients(bf16_layer(model.activation, inputs, lambda expert: list(by_expert[expert])), inputs, parameters)
    norm = partial(torch.linalg.vector_norm, dtype=torch.float32)  # FP32 copies of the gradients would take gigabytes
    return float(torch.stack([norm(a - b) / norm(b) for a, b in zip(got, want, strict=True)]).max())


def steps(model: Model, tokens: int, device: torch.device, deep_gemm: ModuleType | None) -> Trial:
    x, _, router_weights = inputs = random_inputs(model, tokens, device)
    x.requires_grad_(), router_weights.requires_grad_()
    models, workspace = _variants(model), Workspace()
    calls = {name: _step(each, inputs, workspace) for name, each in models.items()}
    errors = {name: partial(_step_error, each, inputs) for name, each in models.items()}
    flops, moved = work_of(model, inputs)
    work = 3 * flops, 4 * moved - 8 * x.numel()  # FP8 weights twice and their BF16 gradient; tokens in and out twice
    return Trial(calls, errors.pop(OURS), training_trial.TOLERANCE, *work, own_errors=errors, note=_NOTE, eager=True)
