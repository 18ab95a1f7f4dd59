"""The router's last step: from logits to each token's experts and their weights."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from moe_kernels.backend import kernels_for
from moe_kernels.checks import check_choice, check_size, check_tensor
from moe_kernels.formats import FLOATS, INTEGERS
from moe_kernels.operators import define
from moe_kernels.reference.router import Rule, weigh


def _check_rule(
    experts: int, top_k: Any, scoring: Any, groups: Any, top_groups: Any, renormalize: Any, scale: Any
) -> Rule:
    check_size("top_k", top_k)
    check_choice("scoring", scoring, ("softmax", "sigmoid", "sqrtsoftplus"))
    check_size("groups", groups)
    top_groups = groups if top_groups is None else top_groups
    check_size("top_groups", top_groups)
    if experts % groups:
        raise ValueError(f"groups is {groups}; it must divide the number of experts, {experts}")
    if top_groups > groups:
        raise ValueError(f"top_groups is {top_groups}; it may not exceed groups, {groups}")
    if top_k > (candidates := experts // groups * top_groups):
        raise ValueError(f"top_k is {top_k}; it may not exceed the number of experts to choose from, {candidates}")
    if not isinstance(renormalize, bool):
        raise TypeError(f"renormalize is {renormalize!r}; it must be True or False")
    if isinstance(scale, bool) or not isinstance(scale, int | float):
        raise TypeError(f"scale is {scale!r}; it must be a number")
    if not abs(scale) <= torch.finfo(torch.float32).max:
        raise ValueError(f"scale is {scale}; it must be finite in FP32")
    if top_groups == groups:
        groups = top_groups = 1
    return Rule(top_k, scoring == "sigmoid", groups, top_groups, renormalize, float(scale), scoring == "sqrtsoftplus")


_known_rule = functools.lru_cache(256, typed=True)(_check_rule)


def _empty(logits: Tensor, top_k: int, dtypes: tuple[torch.dtype, ...]) -> tuple[Tensor, Tensor]:
    shape, device = (logits.shape[0], top_k), logits.device
    return torch.empty(shape, dtype=dtypes[0], device=device), torch.empty(shape, dtype=dtypes[1], device=device)


def _select(logits: Tensor, bias: Tensor | None, rule: Rule, *dtypes: torch.dtype) -> tuple[Tensor, Tensor]:
    ids, weights = _empty(logits, rule.top_k, dtypes)
    kernels_for(logits.device).select_experts(logits, bias, rule, ids, weights)
    return ids, weights


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(inputs[0], output[0])
    ctx.rule = Rule(*inputs[4:])


@once_differentiable
def _differentiate(ctx: Any, _: Any, gradient: Tensor) -> Any:
    logits, ids = ctx.saved_tensors
    with torch.enable_grad():
        logits = logits.detach().requires_grad_()
        return *torch.autograd.grad(weigh(logits, ids, ctx.rule), logits, gradient.float()), *[None] * 10


_operator = define(
    "select_experts",
    "(Tensor logits, Tensor? bias, ScalarType ids_dtype, ScalarType weights_dtype, int top_k, bool sigmoid, "
    "int groups, int top_groups, bool renormalize, float scale, bool sqrt_softplus) -> (Tensor, Tensor)",
    run=lambda logits, bias, *options: _select(logits, bias, Rule(*options[2:]), *options[:2]),
    fake=lambda logits, bias, *options: _empty(logits, options[2], options[:2]),
    autograd=(_save, _differentiate),
)


def select_experts(
    logits: Tensor,
    top_k: int,
    *,
    scoring: str = "softmax",
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int | None = None,
    renormalize: bool = True,
    scale: float = 1.0,
    ids_dtype: torch.dtype = torch.int32,
    weights_dtype: torch.dtype = torch.float32,
) -> tuple[Tensor, Tensor]:
    """Each token's best experts, in one launch. Ties go to the lower id, and NaN is above every number.

    Args:
        logits: [T, E].
        top_k: k, the experts that a token gets.
        scoring: "softmax", "sigmoid" or "sqrtsoftplus", which turns the logits into scores.
        bias: [E]. Added to the scores for choosing, and not for the weights.
        groups: The number of equal, consecutive groups of experts. A group's score is its best expert's, or with a
            bias the sum of its two best.
        top_groups: The best groups, from which a token's experts come. None is all.
        renormalize: Divide a token's weights by their sum.
        scale: Multiplies the weights last.
        ids_dtype, weights_dtype: The results' types. Weights are computed in FP32, and rounded once.

    Returns:
        Distinct ids, the best first, and weights that are differentiable in the logits. Both are [T, k].
    """
    experts, compiling = check_tensor("logits", logits, FLOATS, ("T", "E")).shape[1], torch.compiler.is_compiling()
    if bias is not None:
        check_tensor("bias", bias, FLOATS, (experts,), device=logits.device)
    options = top_k, scoring, groups, top_groups, renormalize, scale
    try:
        rule = None if compiling else _known_rule(experts, *options)
    except TypeError:  # the cache's own, for an option without a hash, would not name it
        rule = None
    rule = rule or _check_rule(experts, *options)
    check_choice("ids_dtype", ids_dtype, INTEGERS)
    check_choice("weights_dtype", weights_dtype, FLOATS)
    if (compiling or (logits.requires_grad and torch.is_grad_enabled())) and not logits.is_meta:
        return _operator(logits, None if bias is None else bias.detach(), ids_dtype, weights_dtype, *rule)
    return _select(logits, bias, rule, ids_dtype, weights_dtype)
