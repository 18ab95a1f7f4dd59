"""The router's gradient where its scores are far from 1."""

import pytest
import torch

from moe_runtime import select_experts


@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("centre", [-80, -60, -50, -45, -30, -10, 0])
def test_a_sigmoids_gradient_is_fp64s(device, centre, renormalize):
    logits, direction = (centre + torch.randn(16, 32)).to(device).requires_grad_(), torch.randn(16, 4, device=device)
    ids, weights = select_experts(logits, 4, scoring="sigmoid", renormalize=renormalize)
    (got,) = torch.autograd.grad(weights, logits, direction)

    exact = logits.detach().double().requires_grad_()
    scores = exact.sigmoid().gather(1, ids.long())
    scores = scores / (scores.sum(1, keepdim=True) + 1e-20) if renormalize else scores
    (want,) = torch.autograd.grad(scores, exact, direction.double())
    assert (got - want).norm() < 1e-5 * want.norm()


def test_infinite_logits_leave_the_gradient_finite(device):
    logits = torch.tensor([[torch.inf, 1, -50, -torch.inf]], device=device, requires_grad=True)
    select_experts(logits, 4, scoring="sigmoid")[1][0, 1].backward()
    assert logits.grad.isfinite().all() and logits.grad[0, 1] > 0 > logits.grad[0, 2]
