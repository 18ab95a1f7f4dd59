"""Runs a model's RMSNorms as torch's one kernel, where transformers' own take up to eight."""

import inspect
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm

_ROUNDINGS = 2  # by which the two may differ: most of transformers' norms also round before their weight


def _fused(plain: Callable[[Tensor], Tensor], weight: Tensor, epsilon: float, x: Tensor) -> Tensor:
    return rms_norm(x, weight.shape, weight, epsilon) if x.dtype == weight.dtype else plain(x)


def _agrees(plain: Callable[[Tensor], Tensor], fused: Callable[[Tensor], Tensor], weight: Tensor) -> bool:
    """The rows' sizes would show another epsilon, and the columns' a norm that is taken in groups."""
    x = torch.randn(6, len(weight), generator=torch.Generator().manual_seed(0))
    x = (x * torch.logspace(-4, 1, len(x))[:, None] * torch.linspace(0.1, 2, len(weight))).to(weight)[None]
    got, want = fused(x), plain(x)
    tolerance = max(_ROUNDINGS * torch.finfo(x.dtype).eps, 1e-5)
    is_alike = isinstance(want, Tensor) and (got.shape, got.dtype) == (want.shape, want.dtype)
    return is_alike and torch.allclose(got, want, rtol=tolerance, atol=torch.finfo(x.dtype).tiny)


@torch.inference_mode()
def fuse_norms(model: nn.Module) -> int:
    """Returns how many it has fused. Those that compute anything else, such as with 1 + weight, stay as they are."""
    count = 0
    for norm in model.modules():
        weight, plain = getattr(norm, "weight", None), norm.forward
        epsilon = getattr(norm, "variance_epsilon", getattr(norm, "eps", None))
        if not type(norm).__name__.endswith("RMSNorm") or weight is None or weight.dim() != 1 or epsilon is None:
            continue
        fused = partial(_fused, plain, weight, epsilon)
        if len(inspect.signature(plain).parameters) == 1 and _agrees(plain, fused, weight):
            vars(norm)["forward"] = fused
            count += 1
    return count
