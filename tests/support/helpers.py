"""Inputs, and oracles in plain FP32 that round nothing. accuracy.py has the oracle that quantises."""

import torch
from torch.nn.functional import silu

from moe_runtime.testing.accuracy import error, same_bits
from moe_runtime.testing.calls import capture, poison
from moe_runtime.testing.inputs import float_weights, fp8_weights, random_fp8, strided, tokens
from moe_runtime.testing.oracle import numbers

__all__ = [
    "capture",
    "error",
    "float_weights",
    "fp8_weights",
    "numbers",
    "poison",
    "random_fp8",
    "same_bits",
    "strided",
    "tokens",
]

FP8 = torch.float8_e4m3fn
CUDA = torch.device("cuda", 0)
FP8_ERROR = 0.075  # of a layer on random float weights: both weights and both activations are rounded
ACTIVATION_ERROR = 0.055  # the same, when the oracle has the rounded weights


def mlp_oracle(rows, gate_up, down):
    gate, up = (rows.float() @ gate_up.float().T).chunk(2, -1)
    return (silu(gate) * up) @ down.float().T


def layer_oracle(x, ids, weights, gate_up, down):
    out = torch.zeros(x.shape, device=x.device)
    for expert in range(len(down)):
        token, slot = (ids == expert).nonzero(as_tuple=True)
        out.index_add_(0, token, mlp_oracle(x[token], gate_up[expert], down[expert]) * weights[token, slot, None])
    return out
