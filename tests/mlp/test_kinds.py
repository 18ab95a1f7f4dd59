"""Every kind of experts, forward and backward: activations, biases, formats and sizes that end inside a block."""

import random

import pytest
import torch

from accuracy import (
    TOKEN_GRADIENT,
    WEIGHT_GRADIENT,
    assert_accurate,
    assert_gradients_accurate,
    away_from_the_limit,
    quantized_gradients,
    quantized_layer,
)
from fake_device import fake_device
from gradients import all_same, backend
from helpers import poison, same_bits, strided, tokens
from kinds import GATE, Kind, each_kind, experts_of
from moe_kernels import quantize_weights
from moe_kernels.formats import group_of
from moe_kernels.jit.programs import LAYER_PROGRAMS
from moe_runtime import Workspace, expert_mlp, fused_experts


def gradients_of(weights, options, x, ids, routed, grad_output, function=fused_experts):
    def leaf(t):
        return t.detach().requires_grad_() if isinstance(t, torch.Tensor) else t

    x, routed, gate_up, down, *biases = inputs = [leaf(t) for t in (x, routed, *weights, *(options["biases"] or ()))]
    out = function(x, gate_up, down, ids, routed, activation=options["activation"], biases=biases or None)
    return [out.detach(), *torch.autograd.grad(out, [t for t in inputs if isinstance(t, torch.Tensor)], grad_output)]


def problem(kind, device, count=400):
    torch.manual_seed(0)
    hidden = 320 + -320 % group_of(kind.format)
    (x, ids, routed), (weights, options) = tokens(count, hidden, 4, 2, device), experts_of(kind, 5, hidden, 1, device)
    ids = away_from_the_limit(x, ids, weights[0], **options)
    return weights, options, (x, ids, routed, torch.randn_like(x))


@each_kind
def test_random_shapes_have_one_result_in_every_kernel(device, kind):
    """The expected rows pick the one launch or the two, and the counts each tile's accumulator."""
    for seed in range(24 if device.type == "cuda" else 2):
        torch.manual_seed(seed)
        draw = random.Random(seed)
        experts, hidden = draw.randint(1, 9), draw.randint(1, draw.choice([200, 1500]))
        hidden += -hidden % max(group_of(kind.format), draw.choice([1, 16, 16, 128]))
        weights, options = experts_of(kind, experts, hidden, draw.randint(0, 4), device)
        x, ids, routed = tokens(
            draw.choice([1, 20, 60, 200, 700, 3000 if device.type == "cuda" else 9]), hidden, experts, 1, device
        )
        workspace, note = Workspace(1 << 25), f"seed {seed}"
        poison(workspace, device)
        got = fused_experts(x, *weights, ids, routed, workspace=workspace, **options)
        assert_accurate(got, quantized_layer(x, ids, routed, *weights, **options), what=note)

        live = (ids[:, 0] >= 0).nonzero()[:, 0]
        order = live[ids[live, 0].argsort(stable=True)]
        counts = ids[live, 0].bincount(minlength=experts)
        for expected in (1, None) if device.type == "cuda" else ():
            poison(workspace, device)
            rows = expert_mlp(
                x[order], *weights, counts, routed[order, 0], None, workspace, expected_rows=expected, **options
            )
            assert torch.equal(rows, got[order]), note
        if device.type == "cuda":
            assert same_bits(fused_experts(x[-1:], *weights, ids[-1:], routed[-1:], **options), got[-1:]), note
            assert same_bits(
                fused_experts(x.clone().requires_grad_(), *weights, ids, routed, **options).detach(), got
            ), note


@each_kind
@pytest.mark.parametrize("count", [60, 700])
def test_gradients(device, kind, count):
    weights, options, batch = problem(kind, device, count)
    got = gradients_of(weights, options, *batch)
    assert_gradients_accurate(got, quantized_gradients(*weights, *batch, **options))
    assert all_same(gradients_of(weights, options, *batch), got)


def test_a_clamps_gradient_has_the_forward_passes_mask(device):
    """The sums are the biases, and lie so near the limit that FP8 gives those on either side of it one code."""
    sides = torch.tensor([1.001, 0.999, -1.001, -0.999], device=device).repeat(32) * GATE.limit
    bias = torch.cat([sides, sides.roll(1)])[None].requires_grad_()
    weights = torch.zeros(1, 256, 128, device=device), torch.ones(1, 128, 128, device=device)
    for count in (3, 200):
        x, ids = torch.zeros(count, 128, device=device), torch.zeros(count, 1, dtype=torch.int32, device=device)
        out = fused_experts(x, *weights, ids, x[:, :1] + 1, activation=GATE, biases=(bias, x[:1]))
        (gradient,) = torch.autograd.grad(out.sum(), bias)
        clamped = torch.cat([sides, sides.roll(1).abs()]) > GATE.limit
        assert torch.equal(gradient[0] == 0, clamped)


def test_the_bounds_see_a_gradient_that_ignores_the_clamp(monkeypatch):
    weights, options, batch = problem(Kind(GATE, True), "cpu")
    monkeypatch.setattr(torch.Tensor, "masked_fill", lambda self, mask, value: self)
    with pytest.raises(AssertionError, match=r"x's gradient.*OVER"):
        assert_gradients_accurate(
            gradients_of(weights, options, *batch), quantized_gradients(*weights, *batch, **options)
        )


@pytest.mark.parametrize(
    "kind", [Kind(GATE, True, past_blocks=64), Kind("relu2", True, "fp8_rows", 45), Kind(format="mxfp4")], ids=str
)
def test_a_compiled_call_has_the_same_gradients(device, kind):
    weights, options, batch = problem(kind, device, 50)
    compiled = torch.compile(fused_experts, fullgraph=True, backend=backend(device))
    assert all_same(gradients_of(weights, options, *batch, compiled), gradients_of(weights, options, *batch))


@pytest.mark.parametrize("masked", [False, True])
def test_expert_mlp_has_the_biases_gradients(device, masked):
    weights, options = experts_of(Kind(GATE, True, past_blocks=64), 3, 200, 0, device)
    counts, (x, ids, routed) = torch.tensor([150, 0, 40], device=device), tokens(190, 200, 3, 1, device)
    ids, grad_output = torch.arange(3, device=device).repeat_interleave(counts)[:, None], torch.randn_like(x)
    live = torch.arange(160, device=device) < counts[:, None]

    def by_rows(x, gate_up, down, ids, routed, **options):
        if not masked:
            return expert_mlp(x, gate_up, down, counts, routed[:, 0], **options)
        rows, row_weights = (t.new_full((3, 160, t.shape[1]), torch.nan).index_put((live,), t) for t in (x, routed))
        return expert_mlp(rows, gate_up, down, counts, row_weights[..., 0], **options)[live]

    got = gradients_of(weights, options, x, ids, routed, grad_output, by_rows)
    assert_gradients_accurate(got, quantized_gradients(*weights, x, ids, routed, grad_output, **options))


def test_biases_may_have_any_type_and_strides(device):
    weights, options, batch = problem(Kind(GATE, True, past_blocks=64), device)
    options["biases"] = [bias.bfloat16().float() for bias in options["biases"]]
    want = gradients_of(weights, options, *batch)
    assert all_same(gradients_of(weights, options | {"biases": [*map(strided, options["biases"])]}, *batch), want)
    got = gradients_of(weights, options | {"biases": [bias.bfloat16() for bias in options["biases"]]}, *batch)
    assert all_same(got, [*want[:5], *(gradient.bfloat16() for gradient in want[5:])])


def test_gate_and_up_may_be_apart_in_training(device):
    weights, options, (x, ids, routed, grad_output) = problem(Kind("geglu_tanh"), device)
    gate, up = (half.clone().requires_grad_() for half in weights[0].chunk(2, 1))
    out = fused_experts(x.requires_grad_(), (gate, up), weights[1], ids, routed, **options)
    grad_x, *halves = torch.autograd.grad(out, (x, gate, up), grad_output)
    want = quantized_gradients(*weights, x, ids, routed, grad_output, **options)
    assert_accurate(grad_x, want[1], TOKEN_GRADIENT), assert_accurate(torch.cat(halves, 1), want[3], WEIGHT_GRADIENT)


def test_weights_of_two_formats_are_refused():
    (gate_up, down), _, (x, ids, routed, _) = problem(Kind(format="fp8_rows"), "cpu")
    with pytest.raises(ValueError, match="gate_up has the format fp8_rows; it must have down's, fp8"):
        fused_experts(x, gate_up, quantize_weights(down[0].float()), ids, routed)


@each_kind
def test_only_the_variants_that_a_call_can_launch_are_compiled(kind):
    weights, options, (x, ids, routed, _) = problem(kind, "cpu", 900)
    with fake_device() as device:
        for count in (1, 200, 900):
            fused_experts(x[:count], *weights, ids[:count], routed[:count], **options)
        expert_mlp(x, *weights, torch.tensor([900, 0, 0, 0, 0]), **options)
    launched = {launch.program for launch in device.launches}
    assert launched - {*LAYER_PROGRAMS} == device.programs - {*LAYER_PROGRAMS}
