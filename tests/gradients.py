"""Gradients of a layer, and of its FP32 oracle."""

import torch

from helpers import error, layer_oracle

GRADIENT_ERROR = 0.10


def leaves(*tensors):
    return [tensor.detach().requires_grad_() for tensor in tensors]


def gradients(layer, x, ids, weights, from_above, call=None, **options):
    """The output, then the gradients of x, the router weights and the layer's parameters."""
    x, weights = leaves(x, weights)
    out = (call or layer)(x, ids, weights, **options)
    return [out.detach(), *torch.autograd.grad(out, [x, weights, *layer.parameters()], from_above)]


def oracle_gradients(gate_up, down, x, ids, weights, from_above):
    x, weights, gate_up, down = inputs = leaves(x.float(), weights.float(), gate_up.float(), down.float())
    out = layer_oracle(x, ids, weights, gate_up, down)
    return [out.detach(), *torch.autograd.grad(out, inputs, from_above.float())]


def errors(got, want):
    return [error(a, b) for a, b in zip(got, want, strict=True)]


def close(got, want, limit=GRADIENT_ERROR):
    """Raises, or is true."""
    found = errors(got, want)
    assert all(value < limit for value in found), found
    return True
