"""Our router kernel in the layers whose experts are ours. It is one launch, which overlaps with the experts' first."""

import functools
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter

from moe_kernels.backend import kernels_for
from moe_kernels.reference.router import Rule


def take(layer_name: str) -> None:
    """Only the choice is replaced. vLLM's router still records it, and maps it to EPLB's replicas."""
    runner = get_current_vllm_config().compilation_config.static_forward_context.get(layer_name)
    router: Any = getattr(runner, "router", None)
    if type(router) is FusedTopKRouter and router.scoring_func in ("softmax", "sigmoid"):
        router._compute_routing = functools.partial(_route, router)


def _route(
    router: Any, hidden_states: Tensor, router_logits: Tensor, indices_type: Any, **unused: Any
) -> tuple[Tensor, Tensor]:
    """Rows that pad a CUDA graph get the id -1, so that no expert is read for them."""
    shape = len(router_logits), router.top_k
    ids = router_logits.new_empty(shape, dtype=indices_type or torch.int32)
    weights = router_logits.new_empty(shape, dtype=torch.float32)
    rule = Rule(router.top_k, router.scoring_func == "sigmoid", 1, 1, bool(router.renormalize), 1.0)
    kernels_for(ids.device).select_experts(router_logits, None, rule, ids, weights, get_moe_padding_mask(len(ids)))
    return weights, ids
