"""Our router kernel in the layers whose experts are ours. It is one launch, which overlaps with the experts' first."""

import functools
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter

from moe_kernels import select_experts


def take(layer_name: str) -> None:
    """Only the choice is replaced. vLLM's router still records it, and maps it to EPLB's replicas."""
    runner = get_current_vllm_config().compilation_config.static_forward_context.get(layer_name)
    router: Any = getattr(runner, "router", None)
    if type(router) is FusedTopKRouter and router.scoring_func in ("softmax", "sigmoid"):
        router._compute_routing = functools.partial(_route, router, FusedTopKRouter._compute_routing)


def _route(
    router: Any, theirs: Any, hidden_states: Tensor, router_logits: Tensor, indices_type: Any, **options: Any
) -> tuple[Tensor, Tensor]:
    """vLLM's kernel gives the rows that pad a CUDA graph the id -1. Ours cannot, and experts would be read for them."""
    tokens = len(router_logits)
    may_be_padded = get_moe_padding_mask(tokens) is not None and (tokens > 1 or envs.VLLM_BATCH_INVARIANT)
    if may_be_padded or indices_type not in (None, torch.int32, torch.int64):
        return theirs(router, hidden_states, router_logits, indices_type, **options)
    ids, weights = select_experts(
        router_logits,
        router.top_k,
        scoring=router.scoring_func,
        renormalize=bool(router.renormalize),
        ids_dtype=indices_type or torch.int32,
    )
    return weights, ids
