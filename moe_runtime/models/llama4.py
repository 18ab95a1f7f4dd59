"""Llama-4, whose experts lack transformers' interface, and whose router's weight multiplies their input."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from moe_kernels import select_experts
from moe_runtime.models.unmodified import is_untouched, unmodified_class_name


def is_llama4_experts(module: Any) -> bool:
    return unmodified_class_name(module) == "Llama4TextExperts"


def check_block(block: Any) -> None:
    if unmodified_class_name(block) != "Llama4TextMoe" or "forward" in vars(block):
        raise ValueError(f"{type(block).__name__} around Llama4TextExperts must be transformers' own, with its forward")
    if block.top_k != 1:
        raise ValueError(f"num_experts_per_tok is {block.top_k}; in Llama-4 it must be 1, as in the published models")


def _route(router: Any, x: Tensor, fuses: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Logits, weights and ids. The router gives a weight for every expert, so the fused way cannot be its `forward`.

    Hence each call looks for hooks and adapters, even transformers' own for `output_router_logits`.
    """
    if fuses and unmodified_class_name(router) == "Llama4Router" and is_untouched(router) and not router._forward_hooks:
        logits = linear(x, router.weight, router.bias)
        ids, weights = select_experts(logits, 1, scoring="sigmoid", renormalize=False, weights_dtype=logits.dtype)
        return logits, weights, ids
    scores, logits = router(x)  # zero but for the chosen expert
    return logits, *scores.max(-1, keepdim=True)


def _forward(children: dict[str, Any], fuse_router: bool, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    x = hidden_states.reshape(-1, hidden_states.shape[-1])
    logits, weights, ids = _route(children["router"], x, fuse_router)
    routed = children["experts"](x * weights, ids, torch.ones_like(weights))
    return children["shared_expert"](x) + routed, logits


def _call_layer(children: dict[str, Any], x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    return children["parallel"](x, ids, weights)


def route_to_layer(block: Any, experts: Any, fuse_router: bool) -> None:
    """transformers' own `forward` sends every token to every expert."""
    block.forward = partial(_forward, block._modules, fuse_router)  # bound to the block, it would form a cycle
    experts.forward = partial(_call_layer, experts._modules)
