"""Adds a LoRA adapter to a layer's weights, one expert at a time."""

from typing import Any

import torch
from torch import Tensor

from moe_kernels.formats import FP8, weight_of
from moe_runtime.layer.fp8_formats import FP8_FORMATS
from moe_runtime.layer.store import WEIGHT_NAMES
from moe_runtime.mlp.compute import Factors


def check_mergeable(layer: Any) -> None:
    if layer.weight_format not in FP8_FORMATS:
        raise ValueError(
            f"the experts are {layer.weight_format}, whose rounding would erase the adapter; save the adapter, and "
            "merge it into the model from load_model(..., trainable=True), which has float weights"
        )


def _rounded_at_random(values: Tensor, seed: int) -> Tensor:
    """To FP8, and right on average. To the nearest value, any change of less than half a step would be lost."""
    steps = torch.exp2(values.abs().log2().floor().clamp(min=-6) - 3)
    noise = torch.rand(values.shape, generator=torch.Generator(values.device).manual_seed(seed), device=values.device)
    largest = torch.finfo(FP8).max
    return ((values / steps + noise).floor() * steps).clamp(-largest, largest).to(FP8)


@torch.no_grad()
def add_to_experts(layer: Any, name: str, factors: Factors) -> None:
    """`factors` are those of this rank's experts. Replicas of an expert get the same bits."""
    check_mergeable(layer)
    which = WEIGHT_NAMES.index(name)
    masters, export = (layer._masters.gathered(), None) if layer.trainable else ([], layer._store.exporter(None))
    for index, expert in enumerate(layer.local_experts):
        with torch.autocast(factors.a.device.type, enabled=False):
            change = factors.b[index].float() @ factors.a[index].float()
        if export is None:
            layer._masters.write(name, index, masters[which][index] + change)
            continue
        values, scales = export(expert)[1 + which]  # views of the layer's own
        each_scale = weight_of(torch.ones_like(values), scales).dequantize()
        with torch.inference_mode():  # the layer may have been made in it
            values.copy_(_rounded_at_random(values.float() + (change / each_scale).nan_to_num(), 2 * expert + which))
    layer._store.finish_load()
