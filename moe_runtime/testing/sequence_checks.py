"""Checks of calls that depend on one another: in flight together, around a rebalance, in graphs, on other streams."""

import warnings
from functools import partial
from typing import Any

import torch
from torch import Tensor

from moe_runtime.testing.accuracy import all_same
from moe_runtime.testing.calls import capture, gradients, in_steps
from moe_runtime.testing.inputs import float_weights, fp8_weights
from moe_runtime.testing.subject import WIDTH, E, Skipped, Subject, assert_as_on_one_rank
from moe_scheduling import plan_placement


def _two_micro_batches(
    layer: Any, other: Any, first: list[Tensor], second: list[Tensor], layout: str | None
) -> list[Tensor]:
    """Each one's experts run while the other travels, and a plain call runs among them."""
    a, b = layer.start(*first, layout), layer.start(*second, layout)
    a.compute()
    between = other(*first, layout)
    b.compute()
    return [a.finish(), b.finish(), between]


def overlap(s: Subject) -> None:
    layer, other = s.layer(s.weights()), s.layer(s.weights())
    other.workspace = layer.workspace
    for layout, counts in [("masked", (16, 0, 5)), ("contiguous", (30, 100, 0)), ("contiguous", (250, 7))]:
        first, second = s.tokens(counts), s.tokens(counts[::-1])
        want = layer(*first, layout), layer(*second, layout), other(*first, layout)
        assert all_same(_two_micro_batches(layer, other, first, second, layout), want)
    if s.trains:
        batch = s.tokens((60, 0, 33))
        batch.append(torch.ones_like(batch[0]))
        for tracked in (layer, s.layer(s.weights(), trainable=True)):
            started = gradients(tracked, *batch, call=partial(in_steps, tracked))
            assert all_same(started, gradients(tracked, *batch))
    layer.check()


def replicas_and_rebalancing(s: Subject) -> None:
    shared = [w[0] for w in float_weights(1, s.hidden, WIDTH, s.device)]
    first = plan_placement([1] * E, s.size, spare_slots=s.size * (s.size > 1))
    pairs = [s.layers(fp8_weights(E, s.hidden, WIDTH, s.device), first, shared=shared) for _ in range(2)]
    step = s.tokens((16, 11))
    for layer, _ in pairs:
        layer.warmup()
    graphs = [capture(partial(layer, *step, "masked")) for layer, _ in pairs if s.captures]
    for hot in (0, E - 1):
        whole, own = s.all_tokens((100,))
        whole[1][:, 0], whole[1][:, 1:] = hot, torch.where(whole[1][:, 1:] == hot, -1, whole[1][:, 1:])
        whole[1][:, 2].masked_fill_(whole[1][:, 1] == whole[1][:, 2], -1)  # DeepEP's later modes count a repeat once
        batch, load = [part[own] for part in whole], whole[1][whole[1] >= 0].bincount(minlength=E).cpu()
        for layer, alone in pairs:
            layer.expert_load(reset=True)
            layer(*batch)
            assert torch.equal(layer.expert_load(), load)
            layer.rebalance()
            assert sum(hot in experts for experts in layer.placement) >= min(s.size, 2)
            assert not layer.expert_load().any()
            assert_as_on_one_rank(layer(*batch), alone(*batch), "the output after a rebalance")
        for (graph, out), (_, alone) in zip(graphs, pairs, strict=False):
            graph.replay()
            assert_as_on_one_rank(out, alone(*step), "a replay after a rebalance")


def replays(s: Subject) -> None:
    if not s.captures:
        raise Skipped("it needs a GPU, and a built-in transport that does not wait in decode")
    weights = fp8_weights(E, s.hidden, WIDTH, s.device)
    for invariant in range(1 + s.is_invariant):
        layer, alone = s.layers(weights, layout="masked", batch_invariant=invariant)
        sizes, pool = [(16, 16), (4, 9), (1, 0)], torch.cuda.graph_pool_handle()
        batches = [s.tokens(counts) for counts in sizes]
        both = partial(_two_micro_batches, layer, layer, batches[0], batches[1], None)
        both()
        graphs = [capture(partial(layer, *batch), pool) for batch in batches]
        overlapped, outs = capture(both)
        for index in (0, 2, 1, 2, 0, 1):
            for target, source in zip(batches[index], s.tokens(sizes[index]), strict=True):
                target.copy_(source)
            graphs[index][0].replay()
            assert_as_on_one_rank(graphs[index][1], alone(*batches[index]), "a replay", exactly=bool(invariant))
            overlapped.replay()
            for out, which in zip(outs, (0, 1, 0), strict=True):
                assert_as_on_one_rank(out, alone(*batches[which]), "an overlapped replay", exactly=bool(invariant))
            layer(*s.tokens((250, 3)), layout="contiguous")
        with warnings.catch_warnings(action="ignore"):  # torch calls the mode a prototype
            torch.cuda.set_sync_debug_mode("error")
        layer(*batches[0])
        torch.cuda.set_sync_debug_mode("default")
        layer.check()


def other_streams(s: Subject) -> None:
    if s.device.type != "cuda":
        raise Skipped("it needs a GPU")
    layer, (x, ids, routed) = s.layer(s.weights()), s.tokens((16, 5))
    want, late_ids = layer(x, ids, routed, "masked"), [torch.zeros_like(ids) for _ in range(3)]
    outs: list[Tensor] = []
    torch.cuda.synchronize()
    for late in late_ids:
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(3_000_000 * (3 - len(outs)))
            outs.append(layer(x, late.copy_(ids), routed, "masked"))
    layer.check()
    assert all_same(outs, [want] * 3)
