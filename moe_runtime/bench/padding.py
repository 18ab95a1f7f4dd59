"""A model's tensors padded with zeros, for baselines that refuse its sizes. The layer's result stays the same."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from moe_kernels.formats import round_up
from moe_runtime.bench.random_experts import Inputs, Model, biases_of, weights_of


def padded_model(model: Model, hidden_step: int, intermediate_step: int) -> Model:
    hidden, intermediate = round_up(model.hidden, hidden_step), round_up(model.intermediate, intermediate_step)
    return model._replace(hidden=hidden, intermediate=intermediate)


def pad_to(tensor: Tensor, dim: int, size: int) -> Tensor:
    """Always a copy."""
    return pad(tensor, (0, 0) * (tensor.dim() - 1 - dim) + (0, size - tensor.shape[dim]))


def padded_inputs(inputs: Inputs, padded: Model) -> Inputs:
    return pad_to(inputs[0], 1, padded.hidden), *inputs[1:]


def padded_rows(padded: Model, tensors: Sequence[Tensor], interleaved: bool) -> list[Tensor]:
    """For two tensors [E, N, ..], of gate_up and of down. `interleaved` puts gate and up rows in turns."""
    gate_up, down = tensors
    gate_up = pad_to(gate_up.unflatten(1, (padded.halves, -1)), 2, padded.intermediate)
    return [(gate_up.transpose(1, 2) if interleaved else gate_up).flatten(1, 2), pad_to(down, 1, padded.hidden)]


def padded_biases(model: Model, padded: Model, device: torch.device, interleaved: bool) -> list[Any]:
    """In BF16, or twice None."""
    biases = biases_of(model, device)
    return [bias.bfloat16() for bias in padded_rows(padded, biases, interleaved)] if biases else [None, None]


def padded_four_bit(model: Model, padded: Model, device: torch.device, interleaved: bool) -> list[list[Tensor]]:
    """For gate_up and down: the packed values, and their scales or exponents."""
    weights, found = weights_of(model, device), []
    parts = [padded_rows(padded, [weight[part] for weight in weights], interleaved) for part in (0, 1)]
    for packed, scales, (*_, depth), (*_, new_depth) in zip(*parts, model.shapes, padded.shapes, strict=True):
        scales = pad_to(scales, 2, new_depth * scales.shape[2] // depth)
        if model.format == "mxfp4":  # Humming takes a slower path where exponents lie far apart
            scales = torch.where(scales == 0, scales.max(), scales)
        found.append([pad_to(packed, 2, new_depth // 2), scales])
    return found
