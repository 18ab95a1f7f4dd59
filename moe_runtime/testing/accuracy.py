"""Compares a result with the oracle's, in three ways that each see another kind of fault."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Bounds(NamedTuple):
    """Limits for a tensor of many rows. A row is along the last axis."""

    total: float  # of |got - want| / |want|: sees noise
    slope: float  # of |<got, want> / <want, want> - 1|, in which rounding averages out: sees a wrong factor
    row: float  # of each row's relative error: sees one wrong token
    floor: float = 0.0  # a row counts as at least this share of a typical one, where its terms may cancel


# A GPU adds in another order than the oracle, so some of its FP8 roundings flip by one step. An oracle whose sums are
# off by 3e-4 uses at most 40% of these limits.
OUTPUT = Bounds(total=0.02, slope=0.005, row=0.15)
TOKEN_GRADIENT = Bounds(total=0.035, slope=0.01, row=0.2)
ROUTER_GRADIENT = Bounds(total=0.035, slope=0.01, row=0.4, floor=1.0)
# The oracle leaves out two roundings here, which make 0.032 of the total. The slope needs some tens of tokens.
WEIGHT_GRADIENT = Bounds(total=0.06, slope=0.01, row=0.5, floor=1.0)
LAYER_GRADIENTS = OUTPUT, TOKEN_GRADIENT, ROUTER_GRADIENT, *[WEIGHT_GRADIENT] * 4


class Measure(NamedTuple):
    name: str
    value: float
    limit: float


def error(got: Tensor, want: Tensor) -> float:
    """The relative L2 error."""
    got, want = got.detach().float().cpu(), want.detach().float().cpu()
    assert got.shape == want.shape, f"the shape is {list(got.shape)}; it should be {list(want.shape)}"
    return float((got - want).norm() / want.norm().clamp(min=1e-30))


def same_bits(a: Tensor, b: Tensor) -> bool:
    a, b = (t.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).cpu() for t in (a, b))
    return torch.equal(a, b)


def all_same(got: Sequence[Tensor], want: Sequence[Tensor]) -> bool:
    return all(same_bits(a, b) for a, b in zip(got, want, strict=True))


def measure(got: Tensor, want: Tensor, bounds: Bounds) -> list[Measure]:
    """The three errors with their limits. `want` is not all zeros."""
    got, want = (t.detach().to(got.device, torch.float64).reshape(-1, t.shape[-1]) for t in (got, want))
    norms, errors = want.norm(dim=1), (got - want).norm(dim=1)
    energy = norms.square().sum()
    floor = bounds.floor * (energy / norms.count_nonzero()).sqrt()
    by_row = errors / norms.clamp(min=floor).clamp(min=1e-300)
    # One flipped rounding moves a whole row. Where few rows carry the tensor, that does not average out.
    noise = bounds.row * float(norms.pow(4).sum().sqrt() / energy)
    return [
        Measure("the total error", float(errors.norm() / energy.sqrt()), max(bounds.total, noise)),
        Measure("the slope's error", abs(float((got * want).sum() / energy) - 1), max(bounds.slope, noise / 4)),
        Measure(f"row {int(by_row.argmax())}'s error", float(by_row.max()), bounds.row),
    ]


def assert_accurate(got: Tensor, want: Tensor, bounds: Bounds = OUTPUT, what: str = "the result") -> None:
    """Raises an AssertionError with the measured values. A NaN fails."""
    assert got.shape == want.shape, f"{what} has the shape {list(got.shape)}; it should be {list(want.shape)}"
    if not want.any():
        assert not got.any(), f"{what} holds up to {float(got.abs().max())}; it should be all zeros"
        return
    measures = measure(got, want, bounds)
    verdicts = [
        f"{m.name} is {m.value:.3g}, {'within' if m.value <= m.limit else 'OVER'} {m.limit:.3g}" for m in measures
    ]
    assert all(m.value <= m.limit for m in measures), f"{what}, of shape {list(got.shape)}: {'; '.join(verdicts)}"


def assert_gradients_accurate(got: Sequence[Tensor], want: Sequence[Tensor]) -> None:
    """For a layer's output and gradients, in the order of `quantized_gradients`."""
    names: tuple[str, ...]
    names = "the output", "x's gradient", "the router weights' gradient", "gate_up's gradient", "down's gradient"
    names += "gate_up_bias's gradient", "down_bias's gradient"
    for index, (ours, wanted) in enumerate(zip(got, want, strict=True)):
        assert_accurate(ours, wanted, LAYER_GRADIENTS[index], names[index])
