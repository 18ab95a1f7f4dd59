"""A layer's call with LoRA adapters on its experts, for autograd."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from moe_kernels.backend import expert_kernels_for
from moe_kernels.checks import is_tracked
from moe_kernels.operators import only_needed
from moe_runtime.layer.runner import Runner
from moe_runtime.layer.store import NO_MASTERS, WEIGHT_NAMES, MasterTensors
from moe_runtime.mlp.compute import Adapters, Factors
from moe_runtime.mlp.pipeline import Batch
from moe_runtime.mlp.saved import SavedActivations
from moe_runtime.mlp.torch_guards import not_compiled

Active = Sequence[tuple[str, Factors]]  # each adapter's weight, and its factors for the rank's own experts


def _adapters(tensors: Sequence[Any]) -> Adapters:
    pairs = tensors[:2], tensors[2:]
    return Adapters(tuple(None if a is None else Factors(a, b) for a, b in pairs), [None, None])


class _Adapted(torch.autograd.Function):
    """Takes the runner, the call's four inputs, the four masters and the four factors."""

    @staticmethod
    def forward(ctx: Any, runner: Runner, *tensors: Any) -> Tensor:
        (x, ids, weights, shared_weights), masters, factors = tensors[:4], tensors[4:8], tensors[8:]
        runner.store.before_forward(masters)
        batch = Batch(x, ids, weights, shared_weights, saves=True, adapters=_adapters(factors))
        out, saved = runner.run(batch, masters)
        runner.store.check()
        assert saved is not None
        ctx.runner, ctx.top_k = runner, ids.shape[1]
        ctx.save_for_backward(*saved.pack(), *masters, *factors)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> Any:
        block, header, *tensors = ctx.saved_tensors
        runner, top_k, masters, factors = ctx.runner, ctx.top_k, tuple(tensors[:4]), tensors[4:]
        saved, adapters = SavedActivations.unpack(block, header), _adapters(factors)
        with torch.autocast(block.device.type, enabled=False):
            grad_x, grad_slots = runner.backward(grad_output.contiguous(), saved, masters, adapters=adapters)
        grad_factors = [gradient for pair in adapters.gradients for gradient in pair or (None, None)]
        grad_factors = [
            torch.zeros_like(factor) if gradient is None and factor is not None else gradient  # no row came here
            for factor, gradient in zip(factors, grad_factors, strict=True)
        ]
        grad_shared = grad_slots[:, top_k : top_k + runner.config.shared].sum(1)
        return only_needed(ctx, None, grad_x, None, grad_slots[:, :top_k], grad_shared, *NO_MASTERS, *grad_factors)


def _joined(active: Active, name: str, shared: int) -> tuple[Tensor | None, Tensor | None]:
    """One weight's adapters as a single one, with zeros for the shared expert's pieces."""
    if not (each := [factors for weight, factors in active if weight == name]):
        return None, None
    a, b = torch.cat([factors.a for factors in each], 1), torch.cat([factors.b for factors in each], 2)
    return pad(a, (0, 0, 0, 0, 0, shared)), pad(b, (0, 0, 0, 0, 0, shared))


@not_compiled
def call_adapted(runner: Runner, inputs: tuple[Any, ...], masters: MasterTensors, active: Active) -> Tensor:
    """It goes the way of a call with gradients, in any layout."""
    if is_tracked(*masters):
        raise ValueError("the experts have adapters, and master weights that require gradients; freeze those")
    device = runner.pipeline(masters).device
    expert_kernels_for(device, runner.config.kind, training=True)  # compiles now, never inside an exchange
    factors = [factor for name in WEIGHT_NAMES for factor in _joined(active, name, runner.config.shared)]
    with torch.autocast(device.type, enabled=False):
        return _Adapted.apply(runner, *inputs, *masters, *factors)
