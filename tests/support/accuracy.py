"""Accuracy against an oracle that quantises. The conformance suite is installed, so the code lies beside it.

assert_accurate(layer(x, ids, weights), quantized_layer(x, ids, weights, gate_up, down, activation, biases))
assert_gradients_accurate(gradients(layer, *batch), quantized_gradients(gate_up, down, *batch))
"""

import torch

from moe_runtime.testing.accuracy import (
    OUTPUT,
    ROUTER_GRADIENT,
    TOKEN_GRADIENT,
    WEIGHT_GRADIENT,
    Bounds,
    assert_accurate,
    assert_gradients_accurate,
)
from moe_runtime.testing.oracle import part_of, quantized_gradients, quantized_layer, quantized_mlp, rounded

__all__ = [
    "OUTPUT",
    "ROUTER_GRADIENT",
    "TOKEN_GRADIENT",
    "WEIGHT_GRADIENT",
    "Bounds",
    "assert_accurate",
    "assert_gradients_accurate",
    "away_from_the_limit",
    "part_of",
    "quantized_gradients",
    "quantized_layer",
    "quantized_mlp",
]


def away_from_the_limit(x, ids, gate_up, activation, biases):
    """The ids, with -1 for slots of which a sum lies so near a Gate's limit that the order of addition picks its side.

    The gradient jumps there, so two right results can differ by a whole term.
    """
    if not hasattr(activation, "limit"):
        return ids
    ids = ids.clone()
    for expert in ids[ids >= 0].unique().tolist():
        sums = rounded(x.detach()) @ rounded(part_of(gate_up, expert), 128).T + (biases[0][expert] if biases else 0)
        is_near = torch.isclose(sums.abs(), torch.tensor(activation.limit, device=x.device), rtol=5e-4).any(1)
        ids.masked_fill_((ids == expert) & is_near[:, None], -1)
    return ids
