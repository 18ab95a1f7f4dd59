"""Chooses each token's experts from the router's logits."""

from typing import NamedTuple

import torch
from torch import Tensor

_SMALL, _LARGE = -30.0, 20.0  # logits


class Rule(NamedTuple):
    top_k: int
    sigmoid: bool  # without this or `sqrt_softplus`, the scores are a softmax
    groups: int  # 1 where all groups take part
    top_groups: int
    renormalize: bool
    scale: float
    sqrt_softplus: bool = False


def _sqrt_softplus(logits: Tensor) -> Tensor:
    """Beyond the limits a softplus is exp or the identity in FP32. A root of its underflow would have no gradient."""
    large = logits > _LARGE  # a clamp would do, but newer releases of torch give it no gradient at its limits
    softplus = torch.where(large, logits, logits.masked_fill(large | (logits < _SMALL), 0).exp().log1p())
    return torch.where(logits < _SMALL, (logits.clamp(max=_SMALL) / 2).exp(), softplus.sqrt())


def _scores(logits: Tensor, rule: Rule) -> Tensor:
    logits = logits.float().contiguous()
    if rule.sqrt_softplus:
        return _sqrt_softplus(logits)
    if not rule.sigmoid:
        return logits.softmax(1)
    # The CPU's own sigmoid rounds differently at different positions in a batch. The limit keeps the gradient finite.
    scores = 1 / (1 + (-logits.clamp(min=-87)).exp())
    if not scores.requires_grad:
        return scores
    # The quotient's gradient goes through its square, which underflows. Down there the sigmoid is exp to the last bit.
    return torch.where(logits < _SMALL, logits.clamp(max=_SMALL).exp(), scores)


def _order(values: Tensor) -> Tensor:
    """The best first. NaN is above all, and of equal values the earlier wins."""
    return values.sort(dim=1, descending=True, stable=True).indices


def weigh(logits: Tensor, ids: Tensor, rule: Rule) -> Tensor:
    """The weights of the chosen experts. Differentiable."""
    weights = _scores(logits, rule).gather(1, ids.long())
    if rule.renormalize:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    return weights * rule.scale


@torch.no_grad()
def select_experts(
    logits: Tensor, bias: Tensor | None, rule: Rule, ids: Tensor, weights: Tensor, padding: Tensor | None = None
) -> None:
    """Fills the contiguous `ids` and `weights`, [T, k], with each token's best expert first.

    With a bias, experts compete by score plus bias, and groups by the sum of their two best. Without, both compete by
    their best logit: that is the order of the scores, less the ties that rounding would add.
    `padding` is a contiguous bool [T], and marks the tokens whose ids are all -1.
    """
    values = logits.float() if bias is None else _scores(logits, rule) + bias.float()
    if rule.groups == 1:
        ids.copy_(_order(values)[:, : rule.top_k])
    else:
        size = values.shape[1] // rule.groups
        leaders = values.unflatten(1, (rule.groups, size)).topk(1 if bias is None else min(size, 2)).values
        groups = _order(leaders.sum(2))[:, : rule.top_groups].sort().values
        members = (groups[:, :, None] * size + torch.arange(size, device=values.device)).flatten(1)
        ids.copy_(members.gather(1, _order(values.gather(1, members))[:, : rule.top_k]))
    weights.copy_(weigh(logits, ids, rule))
    if padding is not None:
        ids.masked_fill_(padding[:, None], -1)
