"""Gradients of a layer, and of its FP32 oracle."""

from contextlib import contextmanager
from unittest import mock

import torch

from helpers import error, float_weights, layer_oracle, tokens
from moe_kernels.backend import kernels_for
from moe_runtime import Experts
from moe_runtime.testing.accuracy import all_same
from moe_runtime.testing.calls import gradients, leaves

__all__ = ["all_same", "gradients", "leaves"]

GRADIENT_ERROR = 0.10
E, H, WIDTH, K = 6, 256, 128, 3


def problem(device, count=150, experts=E, hidden=H, width=WIDTH, top_k=K, dtype=torch.bfloat16, **options):
    """A layer whose last expert gets no token, and a batch with the gradient of its output."""
    weights = (w.to(dtype) for w in float_weights(experts, hidden, width, device))
    layer = Experts.from_weights(*weights, top_k=top_k, trainable=True, **options)
    x, ids, routed = tokens(count, hidden, max(experts - 1, 1), top_k, device, dtype)
    return layer, (x, ids, routed, torch.randn_like(x))


@contextmanager
def weight_reads(device):
    """Counts the launches that quantise or transpose weights. A filling of the cache takes one for each weight."""
    kernels, reads = kernels_for(device), mock.Mock()

    def counted(name):
        launch = getattr(kernels, name)
        return mock.patch.object(kernels, name, lambda *arguments: (reads(), launch(*arguments)))

    with counted("quantize_blocks"), counted("transpose_blocks"):
        yield reads


def backend(device):
    return "inductor" if device.type == "cuda" else "aot_eager"  # on the CPU, inductor needs a C++ compiler


def oracle_gradients(gate_up, down, x, ids, weights, grad_output):
    x, weights, gate_up, down = inputs = leaves(x.float(), weights.float(), gate_up.float(), down.float())
    out = layer_oracle(x, ids, weights, gate_up, down)
    return [out.detach(), *torch.autograd.grad(out, inputs, grad_output.float())]


def close(got, want, limit=GRADIENT_ERROR):
    """Raises, or returns the errors."""
    errors = [error(a, b) for a, b in zip(got, want, strict=True)]
    assert all(value < limit for value in errors), errors
    return errors
