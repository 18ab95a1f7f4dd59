"""Accuracy against an oracle that quantises. The conformance suite is installed, so the code lies beside it.

assert_accurate(layer(x, ids, weights), quantized_layer(x, ids, weights, gate_up, down, activation, biases))
assert_gradients_accurate(gradients(layer, *batch), quantized_gradients(gate_up, down, *batch))
"""

from moe_runtime.testing.accuracy import (
    OUTPUT,
    ROUTER_GRADIENT,
    TOKEN_GRADIENT,
    WEIGHT_GRADIENT,
    Bounds,
    assert_accurate,
    assert_gradients_accurate,
)
from moe_runtime.testing.oracle import part_of, quantized_gradients, quantized_layer, quantized_mlp

__all__ = [
    "OUTPUT",
    "ROUTER_GRADIENT",
    "TOKEN_GRADIENT",
    "WEIGHT_GRADIENT",
    "Bounds",
    "assert_accurate",
    "assert_gradients_accurate",
    "part_of",
    "quantized_gradients",
    "quantized_layer",
    "quantized_mlp",
]
