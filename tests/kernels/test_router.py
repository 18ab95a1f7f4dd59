import random
from itertools import pairwise
from math import inf, nan

import pytest
import torch

import moe_kernels
import moe_runtime
from helpers import CUDA, capture, same_bits, strided
from moe_kernels import select_experts
from moe_kernels.backend import kernels_for
from moe_kernels.reference.router import Rule

DTYPES = torch.bfloat16, torch.float16, torch.float32
V3 = {"scoring": "sigmoid", "groups": 8, "top_groups": 4, "scale": 2.5}
# experts, top_k, whether there is a bias, options
CASES = {
    "qwen3": (128, 8, False, {}),
    "deepseek_v3": (256, 8, True, V3),
    "deepseek_v2": (160, 6, False, {"groups": 8, "top_groups": 3, "renormalize": False, "scale": 16}),
    "deepseek_v4": (384, 6, True, {"scoring": "sqrtsoftplus", "scale": 2.5}),
    "softplus_in_passes": (600, 6, True, {"scoring": "sqrtsoftplus", "renormalize": False}),
    "one_expert": (1, 1, False, {}),
    "all_experts": (70, 70, True, {"renormalize": False}),
    "widest_in_registers": (512, 10, True, {"scoring": "sigmoid"}),
    "three_groups": (21, 14, True, {"groups": 3, "top_groups": 2}),
    "groups_of_one": (32, 5, True, {"scoring": "sigmoid", "groups": 32, "top_groups": 5}),
    "many_groups": (120, 33, True, {"scoring": "sigmoid", "groups": 40, "top_groups": 11}),
    "many_experts": (1031, 40, False, {}),
}
SCORES = {
    "softmax": lambda logits: logits.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda logits: torch.nn.functional.softplus(logits).sqrt(),
}
every_case = pytest.mark.parametrize("experts, top_k, biased, options", CASES.values(), ids=CASES)


def oracle(row, top_k, scoring="softmax", bias=None, groups=1, top_groups=None, renormalize=True, scale=1.0):
    """One token's ids and weights in FP64, and the narrowest lead, other than a tie, that decided the ids."""
    row = row.double()
    scores = SCORES[scoring](row)
    values, size = (row if bias is None else scores + bias.double()).tolist(), len(row) // groups
    leaders = [sum(sorted(values[g * size : (g + 1) * size])[-1 if bias is None else -2 :]) for g in range(groups)]
    chosen = sorted(range(groups), key=lambda g: -leaders[g])[:top_groups]
    ids = sorted((i for i in range(len(row)) if i // size in chosen), key=lambda i: -values[i])
    lead = 1.0
    for ranked in sorted(leaders, reverse=True), [values[i] for i in ids[: top_k + 1]]:
        lead = min([lead, *(a - b for a, b in pairwise(ranked) if a != b)])
    weights = scores[ids[:top_k]]
    return ids[:top_k], weights / (weights.sum() if renormalize else 1) * scale, lead


def check(logits, top_k, bias=None, **options):
    """Returns the number of tokens that were compared: FP32 may round a narrow lead of biased scores away."""
    ids, weights = (t.cpu() for t in select_experts(logits, top_k, bias=bias, **options))
    assert (ids.dtype, weights.dtype) == (torch.int32, torch.float32)
    assert ids.shape == weights.shape == (len(logits), top_k)
    compared = 0
    for token, row in enumerate(logits.cpu()):
        want_ids, want, lead = oracle(row, top_k, bias=None if bias is None else bias.cpu(), **options)
        if bias is None or lead > 2e-6:
            assert ids[token].tolist() == want_ids
            torch.testing.assert_close(weights[token].double(), want, rtol=2e-5, atol=1e-12)
            compared += 1
    return compared


def inputs(tokens, experts, biased, device, dtype=torch.float32):
    logits = (2 * torch.randn(tokens, experts)).to(device, dtype)
    return logits, (torch.randn(experts) / 4 - 0.5).to(device) if biased else None


def test_both_packages_export_it():
    assert moe_runtime.select_experts is moe_kernels.select_experts


@every_case
def test_it_matches_the_oracle(device, experts, top_k, biased, options):
    for dtype in DTYPES:
        logits, bias = inputs(9, experts, biased, device, dtype)
        assert check(logits, top_k, bias, **options) > 4
    assert check(logits[:0], top_k, bias, **options) == 0


@every_case
def test_other_types_hold_the_same_results(device, experts, top_k, biased, options):
    logits, bias = inputs(9, experts, biased, device)
    ids, weights = select_experts(logits, top_k, bias=bias, **options)
    for dtype in DTYPES:
        got = select_experts(logits, top_k, bias=bias, ids_dtype=torch.int64, weights_dtype=dtype, **options)
        assert same_bits(got[0], ids.long()) and same_bits(got[1], weights.to(dtype))
    with pytest.raises(ValueError, match=r"ids_dtype is torch\.int8"):
        select_experts(logits, top_k, ids_dtype=torch.int8)


def test_random_shapes_match_the_oracle(device):
    compared = total = 0
    for seed in range(400 if device.type == "cuda" else 40):
        draw = random.Random(seed)
        groups = draw.choice([1, 1, 2, 8, draw.randint(1, 40)])
        size, top_groups = draw.randint(1, draw.choice([64, 256, 512, 1200]) // groups), draw.randint(1, groups)
        top_k = draw.randint(1, min(size * top_groups, draw.choice([8, 8, 80])))
        logits, bias = inputs(draw.randint(1, 9), groups * size, draw.random() < 0.5, device, draw.choice(DTYPES))
        logits = draw.choice([logits, strided(logits), logits.T.contiguous().T, logits[:1].expand_as(logits)])
        if bias is not None:
            bias = draw.choice([bias, bias.half(), strided(bias), strided(bias.bfloat16())])
        options = {"scoring": draw.choice(list(SCORES)), "renormalize": draw.random() < 0.5}
        compared += check(logits, top_k, bias, groups=groups, top_groups=top_groups, scale=draw.random(), **options)
        total += len(logits)
    assert compared > 0.85 * total


@every_case
def test_ties_go_to_the_lower_id(device, experts, top_k, biased, options):
    logits = torch.randint(-1, 2, (6, experts)).float()
    logits[0], logits[0, ::2] = 0.0, -0.0
    bias = torch.zeros(experts, device=device) if biased else None
    assert check(logits.to(device), top_k, bias, **options) == 6


@every_case
def test_ids_are_distinct_and_in_range_for_any_values(device, experts, top_k, biased, options):
    odd = torch.tensor([nan, -nan, inf, -inf, 3e38, -3e38, 0.0])
    logits = torch.cat([odd[:, None].expand(-1, experts), odd[torch.randint(7, (20, experts))]]).to(device)
    for bias in (torch.zeros(experts, device=device), *logits[[0, 3, 7]]) if biased else [None]:
        ids = select_experts(logits, top_k, bias=bias, **options)[0].tolist()
        assert all(len(set(row) & set(range(experts))) == top_k for row in ids)


@pytest.mark.parametrize("scoring", SCORES)
@pytest.mark.parametrize("experts", [8, 600])
def test_nan_shows_in_the_weights_and_minus_infinity_masks(device, scoring, experts):
    logits = torch.full((2, experts), -inf, device=device)
    logits[:, 3], logits[0, 5] = 1.0, nan
    ids, weights = select_experts(logits, 2, scoring=scoring)
    assert ids.tolist() == [[5, 3], [3, 0]] and weights[0].isnan().all()
    assert weights[1].tolist() == pytest.approx([1, 0])


@every_case
def test_a_tokens_bits_do_not_depend_on_its_batch(device, experts, top_k, biased, options):
    logits, bias = inputs(5003 if device.type == "cuda" else 67, experts, biased, device)
    logits[1] = nan
    whole = select_experts(logits, top_k, bias=bias, **options)
    for part in slice(0, 1), slice(2, 9), slice(-1, None), slice(3, None, 5):
        alone = select_experts(strided(logits[part]), top_k, bias=bias, **options)
        assert all(same_bits(a, b[part]) for a, b in zip(alone, whole, strict=True))


@pytest.mark.parametrize("options", [{}, {"renormalize": False}, V3, {"scoring": "sqrtsoftplus"}])
def test_the_weights_are_differentiable(device, options):
    logits, direction = torch.randn(3, 32), torch.randn(3, 4)
    ours, theirs = logits.to(device, copy=True).requires_grad_(), logits.requires_grad_()
    weights = select_experts(ours, 4, **options)[1]
    assert same_bits(weights.detach(), select_experts(ours.detach(), 4, **options)[1])
    weights.backward(direction.to(device))
    torch.stack([oracle(row, 4, **options)[1] for row in theirs]).backward(direction.double())
    torch.testing.assert_close(ours.grad.cpu(), theirs.grad)


def test_a_sqrt_softplus_and_its_gradient_are_fp64s_for_logits_of_any_size(device):
    logits = torch.cat([torch.linspace(-80, 40, 1201), torch.tensor([1e3, 1e30])])[:, None]
    ours, exact = logits.to(device, copy=True).requires_grad_(), logits.double().requires_grad_()
    got, want = select_experts(ours, 1, scoring="sqrtsoftplus", renormalize=False)[1], SCORES["sqrtsoftplus"](exact)
    (got.sum() + want.sum().to(device)).backward()
    torch.testing.assert_close((got.cpu().double(), ours.grad.cpu().double()), (want, exact.grad), rtol=1e-5, atol=0)


def test_a_masked_expert_leaves_a_sqrt_softpluss_gradient_finite(device):
    logits = torch.tensor([[2, 1, -300, -inf]], device=device, requires_grad=True)
    select_experts(logits, 4, scoring="sqrtsoftplus")[1][0, 1].backward()
    assert logits.grad.isfinite().all() and logits.grad[0, 1] > 0 > logits.grad[0, 0]


@pytest.mark.parametrize(
    "changes, kind, message",
    [
        ({"logits": [1.0]}, TypeError, "logits has type list"),
        ({"logits": torch.zeros(8)}, ValueError, r"logits has shape \[8\]; it must be \[T, E\]"),
        ({"logits": torch.zeros(1, 8).double()}, TypeError, "logits has dtype torch.float64"),
        ({"logits": torch.zeros(1, 8, device="meta")}, ValueError, "meta device"),
        ({"top_k": 0}, ValueError, "top_k is 0; it must be at least 1"),
        ({"top_k": 2.0}, TypeError, "top_k is 2.0; it must be an integer"),
        ({"top_k": [2]}, TypeError, r"top_k is \[2\]; it must be an integer"),
        ({"top_k": 9}, ValueError, "top_k is 9; .* to choose from, 8"),
        ({"groups": 8, "top_groups": 1}, ValueError, "top_k is 2; .* to choose from, 1"),
        ({"groups": 3}, ValueError, "groups is 3; it must divide the number of experts, 8"),
        ({"top_groups": 2}, ValueError, "top_groups is 2; it may not exceed groups, 1"),
        ({"scoring": "tanh"}, ValueError, "scoring is 'tanh'; it must be one of"),
        ({"bias": torch.zeros(7)}, ValueError, r"bias has shape \[7\]; it must be \[8\]"),
        ({"bias": torch.zeros(8, device="meta")}, ValueError, "bias is on meta; it must be on cpu"),
        ({"renormalize": "no"}, TypeError, "renormalize is 'no'"),
        ({"scale": None}, TypeError, "scale is None; it must be a number"),
        ({"scale": nan}, ValueError, "scale is nan; it must be finite"),
    ],
)
def test_bad_arguments_are_named(changes, kind, message):
    good = {"logits": torch.zeros(1, 8), "top_k": 2}
    select_experts(**good)
    with pytest.raises(kind, match=message):
        select_experts(**{**good, **changes})


@pytest.mark.gpu
@every_case
def test_a_graph_replays_on_new_logits(experts, top_k, biased, options):
    logits, bias = inputs(5, experts, biased, CUDA)

    def run():
        return select_experts(logits * 2, top_k, bias=bias, **options)

    run()
    graph, out = capture(run)
    for _ in range(3):
        logits.normal_()
        graph.replay()
        assert all(same_bits(got, want) for got, want in zip(out, run(), strict=True))


@pytest.mark.gpu
@pytest.mark.large
def test_large_strides_reach_past_32_bits():
    store = torch.empty(2**31 + 8, dtype=torch.bfloat16, device=CUDA)
    for shape, strides in ((3, 8), (2**30, 1)), ((8, 3), (1, 2**30)):
        logits = store.as_strided(shape, strides).copy_(torch.randn(shape))
        assert check(logits, 2) == len(logits)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("experts, top_k", [(128, 8), (1031, 40)])
def test_tokens_that_are_padding_get_no_experts(experts, top_k, dtype, device):
    logits, padding = torch.randn(7, experts, device=device), torch.arange(7, device=device) % 3 == 0
    want_ids, want = select_experts(logits, top_k, ids_dtype=dtype)
    ids, weights = torch.zeros_like(want_ids), torch.zeros_like(want)
    kernels_for(logits.device).select_experts(logits, None, Rule(top_k, False, 1, 1, True, 1.0), ids, weights, padding)
    assert torch.equal(ids, want_ids.masked_fill(padding[:, None], -1)) and same_bits(weights, want)
