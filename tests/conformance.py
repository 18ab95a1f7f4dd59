"""What every transport has to do. On a cluster: torchrun OPTIONS tests/conformance.py DISPATCHER

Every rank draws all ranks' inputs from the same seed, and compares its results with those of a layer on one rank.
"""

import os
import sys
import time
from dataclasses import dataclass
from typing import Any

import pytest
import torch
import torch.distributed as dist

from gradients import all_same, close, gradients, oracle_gradients
from helpers import (
    FP8_ERROR,
    capture,
    error,
    float_weights,
    fp8_weights,
    layer_oracle,
    poison,
    same_bits,
    strided,
    tokens,
)
from internals import idle_arenas
from moe_runtime import Experts, PeerError
from moe_scheduling import plan_placement

E, WIDTH, K = 7, 128, 3
LIMITS = {"top_k": K, "max_tokens": 100, "max_decode_tokens": 16}
LAYOUTS = ("contiguous", "masked")
ROUNDING = 6e-3  # each rank's partial sum travels in BF16


@dataclass
class Subject:
    """A transport on a group, and what the docs say that it cannot do."""

    group: Any
    device: torch.device
    dispatcher: Any

    def __post_init__(self):
        self.rank, self.size, name = self.group.rank(), self.group.size(), self.dispatcher
        self.is_deepep = isinstance(name, str) and name.startswith("deepep")
        self.hidden = 2048 if name == "deepep-low-latency" else 256
        self.odd_hidden = self.hidden if self.is_deepep else 101
        self.is_invariant = name in ("local", "collective", "peer")
        self.trains = name != "deepep-elastic"
        self.waits_in_decode = name == "deepep" or not isinstance(name, str)
        self.tells_in_decode = name not in ("deepep-low-latency", "deepep-elastic")
        self.captures = self.device.type == "cuda" and not self.waits_in_decode

    def layer(self, weights, **options):
        return Experts.from_weights(*weights, self.group, dispatcher=self.dispatcher, **{**LIMITS, **options})

    def layers(self, weights, placement=None, **options):
        """One over the transport, and one on this rank alone."""
        return self.layer(weights, placement=placement, **options), Experts.from_weights(
            *weights, **{**LIMITS, **options}
        )

    def counts(self, counts):
        return [counts[rank % len(counts)] for rank in range(self.size)]

    def all_tokens(self, counts, hidden=None, experts=E, top_k=K):
        """All ranks' tokens together, and which are this rank's."""
        counts = self.counts(counts)
        first = sum(counts[: self.rank])
        whole = tokens(sum(counts), hidden or self.hidden, experts, top_k, self.device)
        return whole, slice(first, first + counts[self.rank])

    def tokens(self, *args, **options):
        whole, own = self.all_tokens(*args, **options)
        return [part[own].clone() for part in whole]

    def weights(self):
        return float_weights(E, self.hidden, WIDTH, self.device)


def any_sizes(s):
    for experts, hidden, width in [(E, s.hidden, WIDTH), (1, s.odd_hidden, 40)]:  # with one, some ranks hold none
        layer, alone = s.layers(fp8_weights(experts, hidden, width, s.device))
        assert len(layer.local_experts) <= -(-experts // s.size)
        for layout, counts, top_k in [
            ("contiguous", (100, 37, 1), K),
            ("contiguous", (0, 5, 0), K - 1),
            ("contiguous", (0,), K),
            ("auto", (3, 250, 101), K),  # in chunks, of which the ranks have different numbers
            ("masked", (16, 1, 7), K),
            ("masked", (0, 16, 0), K - 1),
            ("masked", (0,), K),
        ]:
            batch = s.tokens(counts, hidden, experts, top_k)
            poison(layer.workspace, s.device)
            got = layer(*batch, layout=layout)
            assert error(got, alone(*batch)) < ROUNDING, (layout, counts)
            assert same_bits(got, layer(*batch, layout=layout))
        layer.check()


def any_types_and_strides(s):
    weights = s.weights()
    layer = s.layer(weights)
    for layout, dtype in zip(LAYOUTS, (torch.float32, torch.float16), strict=True):
        x, ids, routed = s.tokens((16, 9))
        want = layer_oracle(x, ids, routed, *weights)
        routed = routed.masked_fill(ids < 0, torch.nan)
        got = layer(strided(x.to(dtype)), strided(ids.int()), strided(routed.to(dtype)), layout)
        assert got.dtype == dtype and error(got, want) < FP8_ERROR


def torchs_deterministic_mode(s):
    layer, batch = s.layer(s.weights()), s.tokens((16, 5))
    want = [layer(*batch, layout) for layout in LAYOUTS]
    torch._C._set_deterministic_algorithms(True)  # the public function imports the compiler, which takes seconds
    if s.is_deepep:
        with pytest.raises(RuntimeError, match="fill_uninitialized_memory is True"):
            layer(*batch)
    else:
        assert all_same([layer.start(*batch, layout).finish() for layout in LAYOUTS], want)
    torch._C._set_deterministic_algorithms(False)


def a_shared_expert(s, **options):
    shared = [w[0] for w in float_weights(1, s.hidden, 200, s.device)]
    layer, alone = s.layers(s.weights(), shared=shared, **options)
    for layout, counts, top_k in [("contiguous", (150, 0, 9), K), ("masked", (16, 3, 0), K), ("masked", (2, 3, 4), 1)]:
        batch = s.tokens(counts, top_k=top_k)
        gate = batch[2][:, 0] if top_k == K else None
        got, want = layer(*batch, layout, shared_weights=gate), alone(*batch, shared_weights=gate)
        assert error(got, want) <= (0 if options else ROUNDING), (layout, counts)
    layer.check()


def one_ranks_bits(s):
    if not s.is_invariant:
        with pytest.raises(ValueError, match="batch_invariant is True"):
            s.layer(s.weights(), batch_invariant=True).warmup()
        return
    weights, order = float_weights(E, 200, WIDTH, s.device), torch.randperm(E).tolist()
    replicas = plan_placement(list(range(E)), s.size, 2 * (s.size > 1))
    for placement in (None, [order[rank :: s.size] for rank in range(s.size)], replicas):
        layer, alone = s.layers(weights, placement, batch_invariant=True)
        for layout, counts, top_k in [("contiguous", (150, 0, 9), K), ("masked", (16, 3, 0), K), ("masked", (2, 3), 2)]:
            batch = s.tokens(counts, 200, top_k=top_k)
            assert same_bits(layer(*batch, layout=layout), alone(*batch))
    a_shared_expert(s, batch_invariant=True)


def one_hot_expert_and_a_nan_token(s):
    for invariant in range(1 + s.is_invariant):
        layer, alone = s.layers(fp8_weights(E, s.hidden, WIDTH, s.device), max_tokens=16, batch_invariant=invariant)
        x, ids, routed = s.tokens((16,))
        ids.fill_(0)
        x[3] = torch.nan
        for layout in LAYOUTS:
            got, want = layer(x, ids, routed, layout), alone(x, ids, routed)
            assert got[3].isnan().all() and error(got.nan_to_num(), want.nan_to_num()) < ROUNDING
        if s.is_invariant:
            assert idle_arenas(layer.workspace, s.device)[0].used <= layer.workspace_bytes
            assert layer.expert_load().tolist() == [2 * s.size * 16 * K] + [0] * (E - 1)


def backward(s):
    if not s.trains:
        with pytest.raises(ValueError, match="trainable is True"):
            s.layer(s.weights(), trainable=True)
        return
    worst, invariant = [0.0] * 5, {"batch_invariant": s.is_invariant}
    for experts, hidden, width, options in [
        (E, s.hidden, WIDTH, {}),
        (E, s.hidden, WIDTH, {**invariant, "cache_weights": True, "layout": "masked"}),
        (2, s.odd_hidden, 40, {}),  # a third rank holds no expert
    ]:
        masters = float_weights(experts, hidden, width, s.device)
        layer = s.layer(masters, trainable=True, max_tokens=230, **options)
        serving = s.layer(masters, max_tokens=230, **(invariant if options else {}))
        for counts, used in [
            ((230, 90, 140), experts - 1),  # the last expert is empty
            ((0, 200, 0), experts),  # ranks without tokens
            ((120, 0, 150), 1),  # ranks whose experts get nothing
            ((0,), experts),
        ]:
            whole, own = s.all_tokens(counts, hidden, used)
            whole = *whole, torch.randn(whole[0].shape).to(whole[0])
            batch, want = [t[own] for t in whole], oracle_gradients(*masters, *whole)
            got, want = (
                gradients(layer, *batch),
                [t[own] for t in want[:3]] + [t[layer.local_experts] for t in want[3:]],
            )
            worst = list(map(max, worst, close(got, want)))
            assert all_same(got, gradients(layer, *batch))
            assert same_bits(got[0], serving(*batch[:3]))
            if counts[0] == 230 and width == WIDTH:
                assert all_same(got[:3], gradients(serving, *batch))  # from its inputs alone
        layer.check()
    print(f"{s.dispatcher}, rank {s.rank} of {s.size}, worst errors:", [round(e, 4) for e in worst], flush=True)


def refusals(s):
    layer, (x, ids, routed), last = s.layer(s.weights()), s.tokens((8,)), s.size - 1
    cases = [("masked", (x[:, :5], ids, routed), "x has shape"), ("contiguous", (x, ids.float(), routed), "has dtype")]
    if s.dispatcher != "local":
        cases.append(("masked", s.tokens((17,)), "x has 17 tokens; max_decode_tokens allows a masked call 16"))
    if s.device.type == "cpu":
        cases.append(("contiguous", (x, ids + 50, routed), "expert_ids held"))
    for layout, bad, message in cases:
        want = layer(x, ids, routed, layout)
        for call in (layer, lambda *args: layer.start(*args).finish()):
            if s.rank == last:
                with pytest.raises((TypeError, ValueError), match=message):
                    call(*bad, layout)
            elif layout == "masked" and not s.tells_in_decode:
                assert same_bits(call(x, ids, routed, layout), want)
            else:
                with pytest.raises(PeerError, match=f"rank {last} refused its input"):
                    call(x, ids, routed, layout)
                    layer.check()
            layer.check()
            assert same_bits(layer(x, ids, routed, layout), want)
    if s.device.type == "cuda":
        layer(x, ids + 50 * (s.rank == last), routed)
        if s.rank == last:
            with pytest.raises(ValueError, match="expert_ids held"):
                layer.check()
        layer.check()


def two_micro_batches(layer, other, first, second, layout):
    """Each one's experts run while the other travels, and a plain call runs among them."""
    a, b = layer.start(*first, layout), layer.start(*second, layout)
    a.compute()
    between = other(*first, layout)
    b.compute()
    return a.finish(), b.finish(), between


def overlap(s):
    layer, other = s.layer(s.weights()), s.layer(s.weights())
    other.workspace = layer.workspace
    for layout, counts in [("masked", (16, 0, 5)), ("contiguous", (30, 100, 0)), ("contiguous", (250, 7))]:
        first, second = s.tokens(counts), s.tokens(counts[::-1])
        want = layer(*first, layout), layer(*second, layout), other(*first, layout)
        assert all_same(two_micro_batches(layer, other, first, second, layout), want)
    if s.trains:
        batch = s.tokens((60, 0, 33))
        batch.append(torch.ones_like(batch[0]))
        for tracked in (layer, s.layer(s.weights(), trainable=True)):
            started = gradients(tracked, *batch, call=lambda *args, on=tracked: on.start(*args).finish())
            assert all_same(started, gradients(tracked, *batch))
    layer.check()


def replicas_and_rebalancing(s):
    shared = [w[0] for w in float_weights(1, s.hidden, WIDTH, s.device)]
    first = plan_placement([1] * E, s.size, spare_slots=s.size * (s.size > 1))
    pairs = [s.layers(fp8_weights(E, s.hidden, WIDTH, s.device), first, shared=shared) for _ in range(2)]
    step = s.tokens((16, 11))
    for layer, _ in pairs:
        layer.warmup()
    graphs = [capture(lambda on=layer: on(*step, "masked")) for layer, _ in pairs if s.captures]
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
            assert not layer.expert_load().any() and error(layer(*batch), alone(*batch)) < ROUNDING
        for (graph, out), (_, alone) in zip(graphs, pairs, strict=False):
            graph.replay()
            assert error(out, alone(*step)) < ROUNDING


def replays(s):
    if not s.captures:
        return
    weights = fp8_weights(E, s.hidden, WIDTH, s.device)
    for invariant in range(1 + s.is_invariant):
        (layer, alone), pool = (
            s.layers(weights, layout="masked", batch_invariant=invariant),
            torch.cuda.graph_pool_handle(),
        )
        sizes, limit = [(16, 16), (4, 9), (1, 0)], 0 if invariant else ROUNDING
        batches = [s.tokens(counts) for counts in sizes]
        two_micro_batches(layer, layer, *batches[:2], None)
        graphs = [capture(lambda b=batch, on=layer: on(*b), pool) for batch in batches]
        overlapped, outs = capture(lambda on=layer, b=batches: two_micro_batches(on, on, *b[:2], None))
        for index in (0, 2, 1, 2, 0, 1):
            for target, source in zip(batches[index], s.tokens(sizes[index]), strict=True):
                target.copy_(source)
            graphs[index][0].replay()
            assert error(graphs[index][1], alone(*batches[index])) <= limit
            overlapped.replay()
            assert all(error(out, alone(*batches[i])) <= limit for out, i in zip(outs, (0, 1, 0), strict=True))
            layer(*s.tokens((250, 3)), layout="contiguous")
        torch.cuda.set_sync_debug_mode("error")
        layer(*batches[0])
        torch.cuda.set_sync_debug_mode("default")
        layer.check()


def other_streams(s):
    if s.device.type != "cuda":
        return
    layer, (x, ids, routed) = s.layer(s.weights()), s.tokens((16, 5))
    want, late_ids, outs = layer(x, ids, routed, "masked"), [torch.zeros_like(ids) for _ in range(3)], []
    torch.cuda.synchronize()
    for late in late_ids:
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(3_000_000 * (3 - len(outs)))
            outs.append(layer(x, late.copy_(ids), routed, "masked"))
    layer.check()
    assert all_same(outs, [want] * 3)


CHECKS = [
    any_sizes,
    any_types_and_strides,
    torchs_deterministic_mode,
    a_shared_expert,
    one_ranks_bits,
    one_hot_expert_and_a_nan_token,
    backward,
    refusals,
    overlap,
    replicas_and_rebalancing,
    replays,
    other_streams,
]


def conform(group, device, dispatcher):
    for check in CHECKS:
        torch.manual_seed(0)
        start = time.monotonic()
        check(Subject(group, device, dispatcher))
        if group.rank() == 0:
            print(
                f"{dispatcher} on {group.size()}: {check.__name__} passed in {time.monotonic() - start:.1f} s",
                flush=True,
            )


if __name__ == "__main__":
    on = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if torch.cuda.is_available() else torch.device("cpu")
    if on.type == "cuda":
        torch.cuda.set_device(on)
    dist.init_process_group("nccl" if on.type == "cuda" else "gloo")
    conform(dist.group.WORLD, on, sys.argv[1])
    dist.destroy_process_group()
