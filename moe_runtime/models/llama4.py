"""Llama-4, whose experts lack transformers' interface, and whose router's weight multiplies their input."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from moe_runtime.models.unmodified import unmodified_class_name


def is_llama4_experts(module: Any) -> bool:
    return unmodified_class_name(module) == "Llama4TextExperts"


def check_block(block: Any) -> None:
    if unmodified_class_name(block) != "Llama4TextMoe" or "forward" in vars(block):
        raise ValueError(f"{type(block).__name__} around Llama4TextExperts must be transformers' own, with its forward")
    if block.top_k != 1:
        raise ValueError(f"num_experts_per_tok is {block.top_k}; in Llama-4 it must be 1, as in the published models")


def _forward(children: dict[str, Any], hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    x = hidden_states.reshape(-1, hidden_states.shape[-1])
    scores, logits = children["router"](x)  # zero but for the chosen expert
    weights, ids = scores.max(-1, keepdim=True)
    routed = children["experts"].parallel(x * weights, ids, torch.ones_like(weights))
    return children["shared_expert"](x) + routed, logits


def route_to_layer(block: Any) -> None:
    """transformers' own `forward` sends every token to every expert."""
    block.forward = partial(_forward, block._modules)  # bound to the block, it would form a cycle
