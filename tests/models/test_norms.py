"""The runner's fused RMSNorms, against the norms of each family as transformers has written them."""

import copy

import pytest
import torch
from torch import nn

from families import installed_families, tiny_family
from helpers import error
from moe_runtime.generation.norms import fuse_norms
from tiny_models import tiny_model


def norms_of(model, device):
    """With weights that differ, as a trained model's do."""
    torch.manual_seed(0)
    norms = nn.ModuleList(module for module in model.modules() if "RMSNorm" in type(module).__name__)
    for parameter in norms.parameters():
        parameter.data.uniform_(0.5, 1.5)
    return norms.to(device, torch.bfloat16)


@torch.no_grad()
def test_a_fused_norm_of_any_family_gives_its_own_result(device):
    kinds = {type(norm): norm for family in installed_families() for norm in norms_of(tiny_family(family), device)}
    fused = copy.deepcopy(plain := nn.ModuleList(kinds.values()))
    assert len(plain) / 2 < fuse_norms(fused) < len(plain)
    for ours, theirs in zip(fused, plain, strict=True):
        for dtype in (torch.bfloat16, torch.float32) if "forward" in vars(ours) else ():
            x = 3 * torch.randn(5, 2, len(ours.weight), dtype=dtype, device=device).transpose(0, 1)
            assert ours(x).dtype == theirs(x).dtype and error(ours(x), theirs(x)) < 0.005, type(ours)


def test_all_of_qwen3s_are_fused():
    assert fuse_norms(norms := norms_of(tiny_model("qwen3_moe"), "cpu")) == len(norms) > 0


@pytest.mark.parametrize(
    "other",
    [
        lambda x, weight: nn.functional.rms_norm(x, [64], 1 + weight, 1e-6),
        lambda x, weight: nn.functional.rms_norm(x, [64], weight, 1e-5),
        lambda x, weight: nn.functional.rms_norm(x.unflatten(-1, (2, 32)), [32], None, 1e-6).flatten(-2) * weight,
        lambda x, weight: nn.functional.rms_norm(x, [64], weight, 1e-6).float(),
    ],
)
def test_a_norm_that_computes_something_else_stays(other):
    class OtherRMSNorm(nn.RMSNorm):
        def forward(self, x):
            return other(x, self.weight)

    assert fuse_norms(nn.RMSNorm(64, 1e-6).bfloat16()) == 1
    assert fuse_norms(OtherRMSNorm(64, 1e-6).bfloat16()) == 0
