"""Gives the routers of known transformers models a `forward` that calls `select_experts`.

The module itself stays, with its class and tensors: state dicts and `output_router_logits` rely on them. Its results
keep their types too, for hooks that are added later.
"""

import copy
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from moe_kernels import select_experts
from moe_runtime.models.unmodified import is_untouched, unmodified_class_name

Routed = tuple[Tensor, Tensor, Tensor]  # logits, weights, ids
Forward = Callable[..., Routed]

_TRIAL_HIDDEN = 16


def _route(router: Any, logits: Tensor, **options: Any) -> Routed:
    logits = logits.flatten(0, -2) if logits.dim() > 1 else logits[None]
    ids, weights = select_experts(logits, router.top_k, ids_dtype=torch.int64, **options)
    return logits, weights, ids


def _qwen(router: Any, hidden_states: Tensor) -> Routed:
    logits = linear(hidden_states, router.weight)
    return _route(router, logits, renormalize=bool(router.norm_topk_prob), weights_dtype=logits.dtype)


def _qwen3_5(router: Any, hidden_states: Tensor) -> Routed:
    logits = linear(hidden_states, router.weight)
    return _route(router, logits, weights_dtype=logits.dtype)


def _gpt_oss(router: Any, hidden_states: Tensor) -> Routed:
    logits = linear(hidden_states, router.weight, router.bias)
    return _route(router, logits, weights_dtype=logits.dtype)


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


def _deepseek_v4(router: Any, hidden_states: Tensor) -> Routed:
    logits, bias, scale = (
        linear(hidden_states, router.weight),
        router.e_score_correction_bias,
        router.routed_scaling_factor,
    )
    return _route(router, logits, scoring="sqrtsoftplus", bias=bias, scale=scale, weights_dtype=logits.dtype)


def _minimax_m2(router: Any, hidden_states: Tensor, e_score_correction_bias: Tensor) -> Routed:
    logits = linear(hidden_states.to(router.weight.dtype), router.weight)
    return _route(router, logits, scoring="sigmoid", bias=e_score_correction_bias)


def _minimax_m3(router: Any, hidden_states: Tensor) -> Routed:
    return _minimax_m2(router, hidden_states, router.e_score_correction_bias)


def _hy_v3(router: Any, hidden_states: Tensor, e_score_correction_bias: Tensor) -> Routed:
    logits = linear(hidden_states.float(), router.weight.float())
    return _route(router, logits, scoring="sigmoid", bias=e_score_correction_bias, scale=router.router_scaling_factor)


def _gemma4(router: Any, hidden_states: Tensor) -> Routed:
    """It returns all experts' scores in place of the logits."""
    logits = router.proj(router.norm(hidden_states) * router.scale * router.scalar_root_size)
    ids, weights = select_experts(logits, router.config.top_k_experts, ids_dtype=torch.int64)
    return logits.softmax(-1, dtype=torch.float32), weights * router.per_expert_scale[ids], ids


# The names of the routers' classes. Only a reading of their code shows what a trial cannot, such as a rare clamp.
_CLASSES: dict[tuple[Forward, ...], str] = {
    (_qwen,): """FlexOlmoTopKRouter MellumTopKRouter OlmoeTopKRouter Qwen2MoeTopKRouter Qwen3MoeTopKRouter
        Qwen3NextTopKRouter Qwen3OmniMoeTalkerTextTopKRouter Qwen3OmniMoeThinkerTextTopKRouter Qwen4ExpTextTopKRouter
        Qwen4MoeTextTopKRouter""",
    (_qwen3_5,): "AriaTextTopKRouter Qwen3_5MoeTopKRouter Qwen3VLMoeTextTopKRouter",
    (_gpt_oss,): "GptOssTopKRouter",
    (_mixtral,): "MiniMaxTopKRouter MixtralTopKRouter",
    (_granite, _granite_ids_first): """GraniteMoeHybridTopKRouter GraniteMoeSharedTopKRouter GraniteMoeSWATopKRouter
        GraniteMoeTopKRouter""",
    (_deepseek_v2,): "DeepseekOcr2TextTopkRouter DeepseekV2TopkRouter UnlimitedOcrTextTopkRouter",
    (_deepseek_v3,): """AXK1TopkRouter BailingHybridTopkRouter DeepseekV32TopkRouter DeepseekV3TopkRouter
        Dots1TopkRouter Dots3NoteTextTopkRouter ExaoneMoeTopkRouter Glm4MoeLiteTopkRouter Glm4MoeTopkRouter
        Glm4vMoeTextTopkRouter Glm5NextTextTopkRouter GlmMoeDsaTopkRouter HYV4TopkRouter HYV4VLTopkRouter
        KimiLinearTopkRouter MiMoV2FlashTopkRouter NemotronHTopkRouter SolarOpenTopkRouter""",
    (_deepseek_v4,): "DeepseekV4TopKRouter",
    (_minimax_m2,): "MiniMaxM2TopKRouter",
    (_minimax_m3,): "MiniMaxM3VLTopKRouter Step3p7TopKRouter",
    (_hy_v3,): "Dots3NoteVisionTopKRouter HYV3TopKRouter",
    (_gemma4,): "DiffusionGemmaTextRouter Gemma4TextRouter",
}
_FORWARDS: dict[str | None, tuple[Forward, ...]] = {
    name: forwards for forwards, names in _CLASSES.items() for name in names.split()
}


def _by_expert(routed: Routed) -> Tensor:
    """The logits and each expert's weight, whatever the order of a token's slots."""
    logits, weights, ids = routed if routed[0].is_floating_point() else routed[::-1]
    return torch.stack([logits, torch.zeros_like(logits).scatter(1, ids.long(), weights)])


def _small_copy(module: Any, draw: Callable[..., Tensor], dtype: torch.dtype) -> Any:
    """With random tensors on the CPU, for a small hidden size. Matrices have `dtype`."""

    def drawn(name: str, tensor: Tensor | None) -> Tensor | None:
        if tensor is None:
            return None
        if tensor.dim() == 2:
            return (draw(len(tensor), _TRIAL_HIDDEN) / 4).to(dtype)
        if name == "e_score_correction_bias":
            return draw(len(tensor)) / 8
        return draw(_TRIAL_HIDDEN if name == "scale" else len(tensor)).to(dtype)  # Gemma's scales the input

    trial = copy.copy(module)
    trial.hidden_dim = _TRIAL_HIDDEN
    for table in "_parameters", "_buffers":
        vars(trial)[table] = {name: drawn(name, tensor) for name, tensor in vars(module)[table].items()}
    trial._modules = {name: _small_copy(child, draw, dtype) for name, child in module._modules.items()}
    return trial


def _trial(forward: Forward, router: Any, dtype: torch.dtype) -> tuple[Routed, Routed]:
    """Our results and the router's own."""
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    trial, inputs = _small_copy(router, draw, dtype), [draw(16, _TRIAL_HIDDEN).to(dtype)]
    if "e_score_correction_bias" in inspect.signature(forward).parameters:  # the block holds it
        inputs.append(draw(len(router.weight)) / 8)
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        return forward(trial, *inputs), trial.forward(*inputs)


def _reproduces(forward: Forward, router: Any) -> bool:
    """Tries both on a small copy on the CPU, since a release of transformers may change a router and keep its name."""
    try:
        (got, want), halves = (_trial(forward, router, dtype) for dtype in (torch.float32, torch.bfloat16))
        kinds = [[(t.shape, t.dtype) for t in (*a, *b)] for a, b in zip((got, want), halves, strict=True)]
        return kinds[0] == kinds[1] and torch.allclose(_by_expert(got), _by_expert(want), rtol=1e-4, atol=1e-7)
    except Exception:  # another attribute, signature or result, or sizes that `select_experts` refuses
        return False


def fuse_router_of(block: nn.Module) -> None:
    """Does nothing unless the block and its router are known."""
    if not unmodified_class_name(block) or "forward" in vars(block):
        return
    for router in block.children():
        forwards = _FORWARDS.get(unmodified_class_name(router), ())
        if not forwards or not all(map(is_untouched, router.modules())):
            continue
        if forward := next((forward for forward in forwards if _reproduces(forward, router)), None):
            router.forward = partial(forward, router)  # a deep copy binds it to the new router
