"""Gives the routers of known transformers models a `forward` that calls `select_experts`.

The module itself stays, with its class and tensors: state dicts and `output_router_logits` rely on them. Its results
keep their types too, for hooks that are added later.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from moe_kernels import select_experts
from moe_runtime.models.unmodified import is_untouched, unmodified_class_name

Routed = tuple[Tensor, Tensor, Tensor]  # logits, weights, ids
Forward = Callable[[Any, Tensor], Routed]


def _route(router: Any, logits: Tensor, **options: Any) -> Routed:
    logits = logits.flatten(0, -2) if logits.dim() > 1 else logits[None]
    ids, weights = select_experts(logits, router.top_k, ids_dtype=torch.int64, **options)
    return logits, weights, ids


def _qwen(router: Any, hidden_states: Tensor) -> Routed:
    logits = linear(hidden_states, router.weight)
    return _route(router, logits, renormalize=bool(router.norm_topk_prob), weights_dtype=logits.dtype)


def _mixtral(router: Any, hidden_states: Tensor) -> Routed:
    return _route(router, linear(hidden_states, router.weight))


def _granite(router: Any, hidden_states: Tensor) -> Routed:
    return _route(router, linear(hidden_states, router.weight).float(), weights_dtype=hidden_states.dtype)


def _granite_ids_first(router: Any, hidden_states: Tensor) -> Routed:
    """As in transformers 5.17."""
    return _granite(router, hidden_states)[::-1]


def _deepseek_v2(router: Any, hidden_states: Tensor) -> Routed:
    logits = linear(hidden_states.float(), router.weight.float())
    limits = {} if router.topk_method == "greedy" else {"groups": router.num_group, "top_groups": router.topk_group}
    return _route(router, logits, renormalize=False, scale=router.routed_scaling_factor, **limits)


def _deepseek_v3(router: Any, hidden_states: Tensor) -> Routed:
    return _route(
        router,
        linear(hidden_states.float(), router.weight.float()),
        scoring="sigmoid",
        bias=router.e_score_correction_bias,
        groups=router.num_group,
        top_groups=router.topk_group,
        renormalize=bool(router.norm_topk_prob),
        scale=router.routed_scaling_factor,
    )


_FORWARDS: dict[str | None, tuple[Forward, ...]] = {
    "DeepseekV2TopkRouter": (_deepseek_v2,),
    "DeepseekV3TopkRouter": (_deepseek_v3,),
    "Glm4MoeTopkRouter": (_deepseek_v3,),
    "GraniteMoeTopKRouter": (_granite, _granite_ids_first),
    "MixtralTopKRouter": (_mixtral,),
    "OlmoeTopKRouter": (_qwen,),
    "Qwen2MoeTopKRouter": (_qwen,),
    "Qwen3MoeTopKRouter": (_qwen,),
}


def _by_expert(routed: Routed) -> Tensor:
    """The logits and each expert's weight, whatever the order of a token's slots."""
    logits, weights, ids = routed if routed[0].is_floating_point() else routed[::-1]
    return torch.stack([logits, torch.zeros_like(logits).scatter(1, ids.long(), weights)])


@torch.no_grad()
def _reproduces(forward: Forward, router: Any) -> bool:
    """Tries both on a small copy on the CPU, since a release of transformers may change a router and keep its name."""
    experts, trial = len(router.weight), copy.copy(router)
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    trial.hidden_dim, x = 16, draw(16, 16)
    trial._parameters = {"weight": draw(experts, 16) / 4}
    trial._buffers = {name: draw(experts) / 8 for name in router._buffers}
    try:
        with torch.autocast("cpu", enabled=False):
            got, want = forward(trial, x), trial.forward(x)
            trial._parameters["weight"] = trial.weight.bfloat16()
            halves = forward(trial, x.bfloat16()), trial.forward(x.bfloat16())
        kinds = [[(t.shape, t.dtype) for t in (*a, *b)] for a, b in zip((got, want), halves, strict=True)]
        return kinds[0] == kinds[1] and torch.allclose(_by_expert(got), _by_expert(want), rtol=1e-4, atol=1e-7)
    except Exception:  # another attribute, signature or result, or sizes that `select_experts` refuses
        return False


def fuse_router_of(block: nn.Module) -> None:
    """Does nothing unless the block and its router are known."""
    if not unmodified_class_name(block) or "forward" in vars(block):
        return
    for router in block.children():
        forwards = _FORWARDS.get(unmodified_class_name(router), ()) if is_untouched(router) else ()
        if forward := next((forward for forward in forwards if _reproduces(forward, router)), None):
            router.forward = partial(forward, router)  # a deep copy binds it to the new router
