"""Experts whose outputs are each normalised before the router's weights sum them, as in Ergo and Muse Spark.

A layer returns only a token's sum. So each slot goes through it as a token of its own, and the norm follows.
"""

import inspect
from typing import Any

import torch
from torch import Tensor

from moe_kernels.checks import check_size
from moe_runtime.layer.experts import Experts


def options_for_slots(options: dict[str, Any]) -> dict[str, Any]:
    """From `Experts`' options for the model's tokens."""
    check_size("top_k", top_k := options["top_k"])
    limits, defaults = {}, inspect.signature(Experts).parameters
    for name in "max_tokens", "max_decode_tokens":
        check_size(name, tokens := options.get(name, defaults[name].default))
        limits[name] = tokens * top_k
    return options | limits | {"top_k": 1}


def forward(module: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    rows, slots = x[:, None].expand(-1, ids.shape[1], -1).flatten(0, 1), ids.reshape(-1, 1)
    outputs = module.parallel(rows, slots, torch.ones_like(slots, dtype=torch.float32))
    normed = module._apply_post_expert_norm(outputs, slots[:, 0]).unflatten(0, ids.shape)
    return (normed * weights[..., None]).sum(1).to(x.dtype)
