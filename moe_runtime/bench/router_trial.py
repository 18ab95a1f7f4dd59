"""`select_experts` beside the PyTorch operations that models use for the same."""

from collections.abc import Callable
from functools import partial
from types import ModuleType

import torch
from torch import Tensor

from moe_kernels import select_experts
from moe_runtime.bench.model_inputs import TOP_K
from moe_runtime.bench.trial import OURS, Trial, relative_error

_GROUPS, _TOP_GROUPS, _SCALE = 8, 4, 2.5  # DeepSeek-V3's


def _softmax(logits: Tensor) -> Tensor:
    weights = logits.softmax(1).topk(TOP_K).values
    return weights / weights.sum(1, keepdim=True)


def _grouped(logits: Tensor, bias: Tensor) -> Tensor:
    scores = logits.sigmoid()
    biased = (scores + bias).unflatten(1, (_GROUPS, -1))
    worst = biased.topk(2).values.sum(2).topk(_GROUPS - _TOP_GROUPS, largest=False, sorted=False).indices
    biased.scatter_(1, worst[:, :, None].expand(-1, -1, biased.shape[2]), -torch.inf)
    weights = scores.gather(1, biased.flatten(1).topk(TOP_K).indices)
    return weights * (_SCALE / weights.sum(1, keepdim=True))


def router(experts: int, grouped: bool, tokens: int, device: torch.device, deep_gemm: ModuleType | None) -> Trial:
    """From FP32 logits to ids and weights. The weights, best first, are what is compared."""
    logits, bias = torch.randn(tokens, experts, device=device), torch.randn(experts, device=device) / 8
    ours, baseline = partial(select_experts, logits, TOP_K), partial(_softmax, logits)
    if grouped:
        ours = partial(ours, scoring="sigmoid", bias=bias, groups=_GROUPS, top_groups=_TOP_GROUPS, scale=_SCALE)
        baseline = partial(_grouped, logits, bias)
    calls: dict[str, Callable[[], Tensor]] = {OURS: lambda: ours()[1], "torch eager": baseline}
    return Trial(calls, partial(relative_error, want=baseline()), 0.01, 0, logits.nbytes + 8 * TOP_K * tokens)
