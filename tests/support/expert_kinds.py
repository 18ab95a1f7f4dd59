"""Random experts of any activation and weight format."""

import torch

from helpers import FP8
from moe_kernels.formats import empty_weight
from moe_runtime import Gate

GATE = Gate(alpha=1.702, limit=1.5, shift=1)  # a limit that many values pass
ACTIVATIONS = {"swiglu": "swiglu", "geglu": "geglu", "geglu_tanh": "geglu_tanh", "relu2": "relu2", "gate": GATE}


def random_weight(weight_format, shape, device):
    """An operand whose values have a variance of about 1 / K, with scales that differ. None is a float tensor."""
    if weight_format is None:
        return (torch.randn(shape) / shape[-1] ** 0.5).to(device)
    first, *others = weight = empty_weight(weight_format, shape, torch.device("cpu"))
    if first.dtype == FP8:
        first.copy_(4 * torch.randn(shape))
    else:
        first.random_(256)
    scales = (0.5 + torch.rand(others[0].shape)) / (4 * shape[-1] ** 0.5)
    if weight_format == "mxfp4":
        weight.exponents.copy_(scales.log2().round() + 127)
    elif weight_format == "nvfp4":
        weight.row_scales.uniform_(1 / 2048, 1 / 512)
        weight.scales.copy_(scales / weight.row_scales)
    else:
        weight.scales.copy_(scales)
    if weight_format.endswith("_zeros"):
        weight.zeros.random_(6, 10)
    tensors = [None if tensor is None else tensor.to(device) for tensor in weight]
    return tuple(tensors) if first.dtype == FP8 else weight._make(tensors)


def random_experts(lead, hidden, width, device, activation="swiglu", bias=True, weight_format=None):
    """gate_up, down and the biases or None. `lead` is (E,), or () for one expert."""
    shapes = (*lead, width if activation == "relu2" else 2 * width, hidden), (*lead, hidden, width)
    biases = tuple(torch.randn(shape[:-1]).to(device) / 2 for shape in shapes) if bias else None
    return *(random_weight(weight_format, shape, device) for shape in shapes), biases
