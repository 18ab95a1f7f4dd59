"""With `cache_weights`, a call sees the master weights as they are, or an error follows."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

from gradients import all_same, backend, close, gradients, problem, weight_reads
from helpers import CUDA, capture, float_weights, same_bits, strided, tokens
from moe_runtime import Experts

cached = partial(problem, count=20, experts=3, hidden=128, top_k=2, cache_weights=True)


def uncached(layer):
    return Experts.from_weights(layer.gate_up.detach(), layer.down.detach(), top_k=2, trainable=True)


def stepping(kind, wrap=lambda step: step, **options):
    def step(layer):
        for parameter in layer.parameters():
            parameter.grad = torch.randn_like(parameter)
        wrap(kind(layer.parameters(), 0.01, **options).step)()

    return step


class WritesToData(torch.optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data[1, 5, 7] += 1  # one value, which no sample would find


SEEN_BY_THE_HOST = {
    "fused AdamW": stepping(torch.optim.AdamW, fused=True),
    "SGD": stepping(torch.optim.SGD),
    "an optimiser that writes to .data": stepping(WritesToData),
    "a compiled step": stepping(WritesToData, partial(torch.compile, backend="eager")),
    "in place": lambda layer: layer.down.detach()[1, 5, 7].add_(1),
    "new data": lambda layer: setattr(layer.down, "data", layer.down.data * 2),
    "new parameter": lambda layer: setattr(layer, "gate_up", nn.Parameter(layer.gate_up.detach() * 2)),
}


@pytest.mark.parametrize("change", SEEN_BY_THE_HOST)
def test_the_next_call_follows_a_change(device, change):
    original, batch = cached(device)
    for layer in original, copy.deepcopy(original):
        layer.refresh_weights()
        for _ in range(2):
            before = gradients(uncached(layer), *batch)
            SEEN_BY_THE_HOST[change](layer)
            got = gradients(layer, *batch)
            assert all_same(got, gradients(uncached(layer), *batch)) and not all_same(got, before)
        layer.check()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name, part", [("gate_up", ...), ("gate_up", (1, slice(128, None))), ("down", 0)])
def test_a_write_to_data_is_followed_on_the_cpu_and_reported_on_a_gpu(device, dtype, name, part):
    layer, batch = cached(device, dtype=dtype)
    data = getattr(layer, name).data
    gradients(layer, *batch)
    for report in layer.check, lambda: layer(*batch[:3]):
        data[part].copy_(data[part] * 1.5)
        if device.type == "cuda":
            with pytest.raises(RuntimeError, match=r"older than the master weights.*refresh_weights\(\)"):
                layer(*batch[:3])
                torch.cuda.synchronize()
                report()
        assert all_same(gradients(layer, *batch), gradients(uncached(layer), *batch))
        layer.check()


def test_nan_weights_are_not_taken_for_a_change(device):
    layer, batch = cached(device)
    layer.down.data.fill_(torch.nan)
    with weight_reads(device) as quantised:
        for _ in range(3):
            layer(*batch[:3])
    layer.check()
    assert quantised.call_count == 2


def test_weights_given_for_one_call_are_used_and_leave_the_cache_alone(device):
    (layer, batch), (other, _) = cached(device), cached(device)
    want, theirs = gradients(layer, *batch), gradients(uncached(other), *batch)
    for wrap in (lambda p: p), (lambda p: p * 1):
        x = batch[0].clone().requires_grad_()
        given = {name: wrap(parameter) for name, parameter in other.named_parameters()}
        outs = layer(x, *batch[1:3]), functional_call(layer, given, (x, *batch[1:3]))
        for out, expected in zip(outs, (want, theirs), strict=True):  # both backward passes after both calls
            assert all_same([out.detach(), *torch.autograd.grad(out, x, batch[3])], expected[:2])
    assert all_same(gradients(layer, *batch), want)


def test_a_parametrisation_is_followed(device):
    layer, batch = cached(device)
    layer(*batch[:3])
    parametrize.register_parametrization(layer, "gate_up", activation := nn.LeakyReLU())
    for activation.negative_slope in 0.5, 2.0:
        with torch.no_grad():
            assert same_bits(layer(*batch[:3]), uncached(layer)(*batch[:3]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(
    "hidden, intermediate, activation, reads",
    [(256, 384, "swiglu", 2), (200, 128, "swiglu", 2), (144, 72, "relu2", 2), (144, 192, "swiglu", 4)],
)
def test_the_cache_gives_the_uncached_bits_at_any_size(device, dtype, hidden, intermediate, activation, reads):
    gate_up, down = (weight.to(dtype) for weight in float_weights(3, hidden, intermediate, device))
    weights = strided(gate_up[:, : intermediate if activation == "relu2" else None]), down
    options = {"top_k": 2, "trainable": True, "activation": activation}
    layer, plain = (Experts.from_weights(*weights, cache_weights=on, **options) for on in (True, False))
    batch = *tokens(40, hidden, 3, 2, device), torch.randn(40, hidden, device=device).bfloat16()
    for _ in range(2):  # the second filling is in place
        for parameter in (*layer.parameters(), *plain.parameters()):
            parameter.detach().mul_(0.9)
        with weight_reads(device) as counted:
            got = gradients(layer, *batch)
        assert counted.call_count == reads and all_same(got, gradients(plain, *batch))


@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize("way", ["eager", "recomputed", "compiled", "started"])
def test_each_step_quantises_once_and_trains_as_without_a_cache(device, way, by_hand):
    layer, (x, ids, weights, grad_output) = cached(device, dtype=torch.float32)
    plain, bystander = uncached(layer), torch.optim.SGD([nn.Parameter(torch.ones(1))])
    call = {
        "eager": lambda: layer,
        "recomputed": lambda: partial(checkpoint, layer, use_reentrant=False),
        "compiled": lambda: torch.compile(layer, fullgraph=True, backend=backend(device)),
        "started": lambda: lambda *inputs: layer.start(*inputs).finish(),
    }[way]()

    def train(call, layer):
        optimizer = torch.optim.AdamW(layer.parameters(), 0.01, fused=True)
        for _ in range(3):
            for _ in range(2):
                call(x, ids, weights).backward(grad_output)
                bystander.step()
            optimizer.step()
            optimizer.zero_grad()
            if by_hand:
                layer.refresh_weights()

    torch._dynamo.reset()
    with weight_reads(device) as quantised:
        train(call, layer)
    train(plain, plain)
    layer.check()
    assert quantised.call_count == 2 * (3 + by_hand)
    assert all_same([p.detach() for p in layer.parameters()], [p.detach() for p in plain.parameters()])


@pytest.mark.gpu
def test_following_the_weights_never_waits_for_the_device():
    layer, batch = cached(CUDA)
    optimizer = torch.optim.AdamW(layer.parameters(), 0.01, fused=True)
    try:
        for mode in "default", "error", "error":
            torch.cuda.set_sync_debug_mode(mode)
            for _ in range(2):
                layer(*batch[:3]).backward(batch[3])
            optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all_same(gradients(layer, *batch), gradients(uncached(layer), *batch))


def captured(layer, call):
    layer.warmup()
    torch.cuda.synchronize()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        call()
        call()
    side.synchronize()
    return capture(call)


@pytest.mark.gpu
@pytest.mark.parametrize("by_hand", [False, True])
def test_replays_follow_an_optimiser_outside_the_graph(by_hand):
    layer, batch = cached(CUDA)
    graph, got = captured(layer, lambda: gradients(layer, *batch))
    for step in range(3):
        with weight_reads(CUDA) as quantised:
            stepping(torch.optim.AdamW, fused=True)(layer)
            if by_hand:
                layer.refresh_weights()
        graph.replay()
        assert all_same(got, gradients(uncached(layer), *batch)) and (quantised.call_count == 2 or not step)
    layer.check()
    layer.down.data.mul_(2)
    graph.replay()
    with pytest.raises(RuntimeError, match="older than the master weights"):
        layer.check()


@pytest.mark.gpu
@pytest.mark.parametrize("by_hand", [False, True])
def test_replays_follow_an_optimiser_inside_the_graph(by_hand):
    layer, batch = cached(CUDA, dtype=torch.float32)
    optimizer = torch.optim.AdamW(layer.parameters(), 0.01, fused=True, capturable=True)

    def step():
        out, _, _, layer.gate_up.grad, layer.down.grad = gradients(layer, *batch)
        optimizer.step()
        if by_hand:
            layer.refresh_weights()
        return out

    graph, out = captured(layer, step)
    for _ in range(3):
        want = uncached(layer)(*batch[:3]).detach()
        graph.replay()
        assert same_bits(out, want)
    assert close(gradients(layer, *batch), gradients(uncached(layer), *batch), 1e-6)
    layer.check()
