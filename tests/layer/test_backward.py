"""The layer's gradients on one rank."""

import gc
import random

import pytest
import torch

from accuracy import (
    assert_gradients_accurate,
    quantized_gradients,
)
from gradients import WIDTH, E, H, K, all_same, close, gradients, leaves, oracle_gradients, problem
from helpers import (
    CUDA,
    capture,
    error,
    float_weights,
    fp8_weights,
    layer_oracle,
    mlp_oracle,
    numbers,
    poison,
    same_bits,
    strided,
    tokens,
)
from moe_runtime import Experts, Workspace


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize(
    "count, experts, hidden, width, dtype",
    [
        (600, E, H, WIDTH, torch.bfloat16),
        (150, 40, 384, 256, torch.float32),
        (300, 3, 101, 40, torch.float16),
        (260, 3, 200, 328, torch.bfloat16),
        (500, 3, 128, 1152, torch.bfloat16),  # rows are copied, not gathered
    ],
)
def test_gradients_match_autograd_and_the_output_is_servings(device, count, experts, hidden, width, dtype, cached):
    layer, batch = problem(device, count, experts, hidden, width, dtype=dtype, cache_weights=cached)
    got = gradients(layer, *batch)
    assert_gradients_accurate(got, quantized_gradients(layer.gate_up, layer.down, *batch))
    assert close(got, oracle_gradients(layer.gate_up, layer.down, *batch))
    assert [t.dtype for t in got] == [dtype, dtype, torch.float32, dtype, dtype]
    assert not got[3][-1].any() and not got[4][-1].any() and not got[2][batch[1] < 0].any()
    assert all_same(got, gradients(layer, *batch))
    serving = Experts.from_weights(layer.gate_up, layer.down, top_k=K)
    with torch.no_grad():
        assert same_bits(got[0], serving(*batch[:3])) and same_bits(got[0], layer(*batch[:3]))


def test_random_shapes(device):
    draw = random.Random(0)
    for _ in range(60 if device.type == "cuda" else 4):
        hidden, width = (draw.choice([draw.randint(48, 400), 128 * draw.randint(1, 5)]) for _ in range(2))
        layer, batch = problem(device, draw.randint(150, 700), draw.randint(1, 70), hidden, width, draw.randint(2, 6))
        torch.full((1 << 24,), 255, dtype=torch.uint8, device=device)  # freed at once: NaN in what is allocated next
        assert_gradients_accurate(gradients(layer, *batch), quantized_gradients(layer.gate_up, layer.down, *batch))


@pytest.mark.parametrize("count, unused", [(0, False), (5, True)])
def test_no_rows_give_zeros(device, count, unused):
    layer, (x, ids, weights, grad_output) = problem(device, count)
    got = gradients(layer, x, ids.fill_(-1) if unused else ids, weights, grad_output)
    assert got[3].shape == layer.gate_up.shape and not any(t.any() for t in got)


def test_strides_limits_layouts_and_the_cache_change_no_bit(device):
    layer, batch = problem(device)
    options = {"max_tokens": 7, "max_decode_tokens": 7, "cache_weights": True, "layout": "masked"}
    other = Experts.from_weights(layer.gate_up, layer.down, top_k=K + 2, trainable=True, **options)
    assert all_same(gradients(layer, *batch), gradients(other, *map(strided, batch)))


def test_garbage_stays_where_it_is(device):
    layer, (x, ids, weights, grad_output) = problem(device)
    ids[::5] = -1
    want = gradients(layer, x, ids, weights, grad_output)
    x[::5] = grad_output[::5] = weights[ids < 0] = torch.nan
    torch.use_deterministic_algorithms(True)  # new tensors hold NaN
    try:
        assert all_same(gradients(layer, x, ids, weights, grad_output), want)
    finally:
        torch.use_deterministic_algorithms(False)
    ids[::5, 0] = E - 1  # NaN tokens that all pick one expert
    got, others = gradients(layer, x, ids, weights, grad_output), torch.arange(len(x)) % 5 > 0
    assert all_same([t[others] for t in got[:3]], [t[others] for t in want[:3]])
    assert all_same([t[:-1] for t in got[3:]], [t[:-1] for t in want[3:]]) and got[3][-1].isnan().all()


def test_many_calls_are_in_flight_and_save_little(device):
    workspace, saved = Workspace(), []
    problems = [problem(device, count, workspace=workspace) for count in (200, 90)]
    want = [gradients(layer, *batch)[3:] for layer, batch in problems]
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        outs = [layer(*batch[:3]) for layer, batch in problems]
    poison(workspace, device)
    nbytes = sum(t.nbytes for t in saved if not isinstance(t, torch.nn.Parameter))
    assert nbytes < 1.15 * 290 * (H + K * 2 * WIDTH)  # a byte for each value of a token, and of each row's gate and up
    parameters, grad_output = [list(layer.parameters()) for layer, _ in problems], [batch[3] for _, batch in problems]
    del problems
    gc.collect()
    torch.autograd.backward(outs, grad_output)
    assert all(all_same([p.grad for p in own], wanted) for own, wanted in zip(parameters, want, strict=True))


@pytest.mark.parametrize("only", range(4))
def test_any_one_gradient_alone(device, only):
    layer, (x, ids, weights, grad_output) = problem(device)
    want = gradients(layer, x, ids, weights, grad_output)[1 + only]
    leaf = [x, weights, *layer.requires_grad_(False).parameters()][only].requires_grad_()
    out = layer(x, ids, weights)
    out += 1
    assert same_bits(torch.autograd.grad(out, leaf, grad_output)[0], want)


@pytest.mark.parametrize("hidden, width", [(H, WIDTH), (200, 72)])
def test_an_fp8_layer_passes_gradients_on(device, hidden, width):
    pairs, shared = fp8_weights(E, hidden, width, device), [w[0] for w in float_weights(1, hidden, 200, device)]
    layer = Experts.from_weights(*pairs, shared=shared, top_k=K + 1, max_tokens=100)
    x, ids, weights = tokens(250, hidden, E, K, device)
    inputs, grad_output = leaves(x, weights, torch.rand(250, device=device)), torch.randn_like(x)
    out = layer(inputs[0], ids, inputs[1], shared_weights=inputs[2])
    exact = leaves(*(t.float() for t in inputs))
    want = layer_oracle(exact[0], ids, exact[1], *(numbers(pair, 128) for pair in pairs))
    want = want + mlp_oracle(exact[0], *shared) * exact[2][:, None]
    assert close(torch.autograd.grad(out, inputs, grad_output), torch.autograd.grad(want, exact, grad_output.float()))
    batch = x, ids, weights, grad_output
    assert_gradients_accurate(gradients(Experts.from_weights(*pairs), *batch), quantized_gradients(*pairs, *batch))


def test_accumulation_into_fp32_buffers(device):
    layer, batch = problem(device, dtype=torch.float32, gradient_scale=0.25)
    plain = Experts.from_weights(layer.gate_up, layer.down, top_k=K, trainable=True)
    want, buffers = gradients(plain, *batch)[3:], [torch.ones_like(p) for p in layer.parameters()]
    layer.accumulate_into(*buffers)
    torch.autograd.backward([layer(*batch[:3]) for _ in range(2)], [batch[3]] * 2)
    assert layer.down.grad is None and close(buffers, [1 + 0.5 * gradient for gradient in want], 1e-6)
    with pytest.raises(TypeError, match=r"down has dtype torch\.bfloat16"):
        layer.accumulate_into(buffers[0], buffers[1].bfloat16())
    layer.accumulate_into(None, None)
    assert close(gradients(layer, *batch)[3:], [0.25 * gradient for gradient in want], 1e-6)


@pytest.mark.gpu
@pytest.mark.parametrize("cached", [False, True])
def test_forward_and_backward_replay_with_new_routing_and_weights(cached):
    layer, batch = problem(CUDA, 700, cache_weights=cached)
    layer.warmup()
    torch.cuda.synchronize()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        gradients(layer, *batch)
    side.synchronize()
    graph, got = capture(lambda: gradients(layer, *batch))
    for experts in (E, 2, 1):
        for static, new in zip(batch, tokens(700, H, experts, K, CUDA), strict=False):
            static.copy_(new)
        layer.down.data.mul_(-1.1)
        layer.refresh_weights()
        graph.replay()
        assert_gradients_accurate(got, quantized_gradients(layer.gate_up, layer.down, *batch))
        assert all_same(got, gradients(layer, *batch))


@pytest.mark.gpu
def test_the_host_never_waits():
    layer, batch = problem(CUDA)
    want = gradients(layer, *batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        got = gradients(layer, *batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all_same(got, want)


@pytest.mark.gpu
@pytest.mark.parametrize("hidden, width", [(384, 256), (200, 72)])
def test_the_kernels_agree_with_the_reference(hidden, width):
    layer, batch = problem(torch.device("cpu"), 700, hidden=hidden, width=width)
    want = gradients(layer, *batch)
    got = gradients(layer.cuda(), *(t.cuda() for t in batch))
    assert close(got, want, 0.015)
    assert_gradients_accurate(got, want)


@pytest.mark.gpu
@pytest.mark.large
def test_past_two_to_the_31_elements():
    count, hidden, width, top_k = 40_000, 7168, 128, 8
    layer, (x, ids, weights, grad_output) = problem(CUDA, 1000, 5, hidden, width, top_k)
    batch = x, ids.clamp(min=0), weights, grad_output
    want, got = gradients(layer, *batch), gradients(layer, *(t.repeat(count // 1000, 1) for t in batch))
    assert all_same([t[-1000:] for t in got[:3]], want[:3])
    assert all(error(a, b.float() * count / 1000) < 0.06 for a, b in zip(got[3:], want[3:], strict=True))
