"""What `peer` does beyond the conformance suite. On the CPU the reference runs the same protocol in shared files."""

import contextlib
import os
import signal
import time
import warnings

import pytest
import torch

from gradients import all_same, gradients
from helpers import CUDA, capture, error, float_weights, same_bits
from internals import communicator_of, dispatch_memory_of
from moe_dispatch.communicator import Communicator
from moe_runtime import Experts, PeerError
from moe_runtime.bench.model_inputs import mild_routing
from moe_runtime.layer.runner import Runner
from moe_runtime.mlp import pipeline
from moe_runtime.testing.subject import LAYOUTS, E, K, Subject
from ranks import run_ranks


def with_gradient(batch):
    return [*batch, batch[0].flip(1)]


def _same_bits_as_collective(group, device):
    peer, collective = (Subject(group, device, name) for name in ("peer", "collective"))
    weights = peer.weights()
    for invariant in (False, True):
        layers = [s.layer(weights, trainable=True, batch_invariant=invariant) for s in (peer, collective)]
        batch, step = with_gradient(peer.tokens((100, 0, 61))), peer.tokens((16, 3))
        assert all_same(*(gradients(layer, *batch) for layer in layers))
        with torch.no_grad():
            outs = [layer(*step, layout) for layer in layers for layout in LAYOUTS]
            outs += [Experts.from_weights(*weights, top_k=K, batch_invariant=True)(*step)] * invariant
        assert all_same(outs, outs[:1] * len(outs))


@pytest.mark.parametrize("size", [1, 2, 4])
def test_peer_and_collective_give_the_same_bits(device, size):
    run_ranks(_same_bits_as_collective, size, device)


def _bytes_stored_here(layer, batch, layout, communicator):
    """Counts the bytes that a dispatch changes in this rank's memory. Each byte differs from one of two fillings."""
    block, changed = dispatch_memory_of(layer), False
    for filling in (0, 255):
        block.fill_(filling)
        layer.check()
        communicator.gather(None, block.device)
        layer(*batch, layout)
        changed = changed | (block != filling)
    return int(changed.sum()) + 36 * communicator.size  # and each rank's header and epoch


def _traffic(group, device):
    sent, start = [], Communicator.start

    def counting(self, inbox, outbox, *sizes):
        sent.append(outbox.nbytes)
        return start(self, inbox, outbox, *sizes)

    Communicator.start, large = counting, device.type == "cuda"
    for name, experts, hidden in [("granite", 32, 1024), ("qwen3", 128, 2048), ("deepseek-v3", 256, 7168)]:
        for layout, count in [("contiguous", 8192 if large else 64), ("masked", 128 if large else 32)]:
            ids, routed = mild_routing(group.size() * count, experts, device)
            batch = (
                torch.randn(count, hidden, device=device),
                *(t.chunk(group.size())[group.rank()] for t in (ids, routed)),
            )
            owners = ids // (experts // group.size())
            least = sum(int((owners == r).any(1).sum()) for r in range(group.size())) * (hidden + 4 * hidden // 128)
            options = {"max_tokens": count, "max_decode_tokens": count, "device": device}
            for dispatcher in ("peer", "collective")[: 1 + (layout == "contiguous")]:
                layer = Experts(experts, hidden, 1, group, dispatcher=dispatcher, **options)
                for expert in layer.local_experts:
                    layer.load_expert(expert, torch.ones(2, hidden), torch.ones(hidden, 1))
                layer.warmup()
                sent.clear()
                if dispatcher == "peer":
                    own = _bytes_stored_here(layer, batch, layout, communicator_of(layer))
                else:
                    layer(*batch)
                    own = sum(sent[:2])  # the sizes, then the tokens
                ratio = sum(communicator_of(layer).gather(own, device)) / least
                print(
                    f"{name}, {layout}, {dispatcher}: {ratio:.4f} of the least bytes\n" * (group.rank() == 0),
                    end="",
                    flush=True,
                )
                assert 1 <= ratio <= 1.05


@pytest.mark.large
def test_dispatch_sends_at_most_5_percent_more_than_the_rows(device):
    run_ranks(_traffic, 4 if device.type == "cuda" else 2, device)


def _limits(group, device):
    s = Subject(group, device, "peer")
    weights, batch = s.weights(), with_gradient(s.tokens((100, 40)))
    exact, stated = (s.layer(weights, trainable=True, max_rows=rows) for rows in (None, 300))
    want = gradients(exact, *batch)
    assert all_same(gradients(stated, *batch), want)

    # More rows than stated fail the call on every rank, and no later one.
    with pytest.raises(ValueError, match="the experts of rank 0 got 420 rows; max_rows allows 300"):
        out = stated(batch[0], torch.zeros_like(batch[1]), batch[2])
        assert out.isnan().all()
        stated.check()
    long = with_gradient(s.tokens((101, 5)))
    with pytest.raises(PeerError if s.rank else ValueError, match=r"rank 0 refused|max_tokens allows 100 in a call"):
        stated(*long[:3])
        stated.check()
    assert all_same(gradients(stated, *batch), want)

    # Without it, a call with gradients may be of any size.
    with warnings.catch_warnings(record=True, action="always") as caught:
        got = gradients(exact, *long)
    assert "goes over 'collective'" in str(caught[0].message)
    assert all_same(got, gradients(s.layer(weights, trainable=True, max_tokens=101), *long))

    # A rank that runs in chunks cannot make one follow that does not wait.
    serving = s.layer(weights)
    with pytest.raises(PeerError, match="a call above max_tokens on one rank"):
        serving(*long[:3], LAYOUTS[s.rank])
        serving.check()

    # One rank's experts fail.
    with pytest.MonkeyPatch.context() as patch, pytest.raises(RuntimeError, match=r"no memory|rank 1 failed before"):
        if s.rank:
            patch.setattr(pipeline, "run_experts", _no_memory)
        assert serving(*batch[:3]).isnan().all()
        serving.check()

    calls = [serving.start(*batch[:3]) for _ in range(5)]
    with pytest.raises(RuntimeError, match="4 calls are in flight"):
        calls.pop().finish()
    with pytest.raises(ValueError, match="in flight; finish it before a rebalance"):
        serving.rebalance()
    assert all(same_bits(call.finish(), want[0]) for call in calls)
    serving.check()


def _no_memory(*args, **options):
    raise torch.OutOfMemoryError("no memory")


def test_what_does_not_fit_raises_on_every_rank_and_the_group_lives_on(device):
    run_ranks(_limits, 2, device)


def _lost_peer(group, device, number, mode):
    s = Subject(group, device, "peer")
    layout = "masked" if mode == "masked" else "contiguous"
    s.layer(s.weights()).warmup()  # connecting may take longer than the limit below
    layer, batch = s.layer(s.weights(), timeout=5 if device.type == "cuda" else 2, layout=layout), s.tokens((8,))
    layer.warmup()

    def steps():
        return [layer(*batch) for _ in range(4)]  # only the first waits

    step, outs = capture(steps) if mode == "graph" else (steps, [])
    step = getattr(step, "replay", step)
    step()
    layer.check()
    time.sleep(0.5)
    if s.rank == 1:
        os.kill(os.getpid(), number)
    start = time.monotonic()
    with pytest.raises(PeerError, match=r"nothing came from rank 1$"):
        step()
        layer.check()
    assert time.monotonic() - start < (9 if device.type == "cuda" else 5) and all(out.isnan().all() for out in outs)
    with pytest.raises(PeerError, match="rank 1"):
        layer(*batch)


@pytest.mark.parametrize("number, mode", [(signal.SIGKILL, "contiguous"), (signal.SIGSTOP, "masked")])
def test_a_lost_peer_is_named(device, number, mode):
    run_ranks(_lost_peer, 3, device, number, mode, survivors=2)


@pytest.mark.gpu
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])
def test_a_lost_peer_is_named_under_graph_replay(number):
    run_ranks(_lost_peer, 3, CUDA, number, "graph", survivors=2)


def _replays(group, device, dispatcher, replays):
    s = Subject(group, device, dispatcher)
    weights, most_rows = s.weights(), s.size * 100 * K
    serving, alone = s.layers(weights, batch_invariant=True, max_rows=None if dispatcher == "peer" else most_rows)
    training = s.layer(weights, trainable=True, max_rows=most_rows)
    eager = s.layer(weights, trainable=True)

    def draw(turn):
        """The routing swings between even and all on few experts."""
        experts = (E, 1, 2, E, 4)[turn % 5]
        return [*s.tokens((16, 9, 0), experts=experts), *with_gradient(s.tokens((100, 0, 37, 64), experts=experts))]

    def step():
        return [serving(*inputs[:3], "masked"), serving(*inputs[3:6]), *gradients(training, *inputs[3:])]

    inputs = draw(0)
    step()
    torch.cuda.set_sync_debug_mode("error")
    gradients(training, *inputs[3:])
    torch.cuda.set_sync_debug_mode("default")
    (graph, outs), draws, seen = capture(step), [draw(turn) for turn in range(replays)], []
    for turn, new in enumerate(draws):  # no host waits here, so a rank runs as far ahead as the protocol lets it
        for target, source in zip(inputs, new, strict=True):
            target.copy_(source)
        if s.rank == 1:
            torch.cuda._sleep(20_000_000) if turn % 2 else time.sleep(0.02)
        graph.replay()
        seen.append([out.clone() for out in outs])
    for layer in (serving, training):
        layer.check()
    for new, got in zip(draws, seen, strict=True):
        assert all_same(got, [alone(*new[:3]), alone(*new[3:6]), *gradients(eager, *new[3:])])


@pytest.mark.gpu
@pytest.mark.parametrize("dispatcher, ranks", [("peer", 2), ("peer", 4), ("hierarchical", "aabb")])
def test_decode_prefill_and_backward_replay_200_times_with_a_late_rank(dispatcher, ranks):
    run_ranks(_replays, ranks, CUDA, dispatcher, 200)


def _warm_calls(group, device):
    s = Subject(group, device, "peer")
    layer, alone = s.layers(s.weights(), batch_invariant=True, max_tokens=4000, max_rows=24000)
    for layout, counts in [("masked", (16, 0)), ("masked", (3, 9)), ("contiguous", (4000, 50))]:
        for turn in range(3):
            batch = s.tokens(counts)
            with pytest.MonkeyPatch.context() as patch:
                if turn and len(batch[0]):
                    patch.setattr(Runner, "admit", None)  # only a call that is not warm gets there
                got = layer(*batch, layout)
            assert same_bits(got, alone(*batch))
    for refusing in (True, False):  # a warm call still raises what an earlier one has recorded
        batch = s.tokens((17 if refusing else 3, 9))
        with pytest.raises((ValueError, PeerError)) if refusing != s.rank else contextlib.nullcontext():
            layer(*batch, "masked")
        torch.cuda.synchronize()


@pytest.mark.gpu
def test_a_warm_call_that_does_not_wait_repeats_its_launches():
    run_ranks(_warm_calls, 2, CUDA)


def _real_sizes(group, device):
    weights, count = float_weights(8, 7168, 1152, device), 8192
    alone = Experts.from_weights(*weights, batch_invariant=True)
    ids, routed = (t.chunk(2)[group.rank()] for t in mild_routing(2 * count, 8, device))
    batch = torch.randn(count, 7168, device=device).bfloat16(), ids.masked_fill(routed < 0.1, -1), routed
    want = alone(*batch)
    for dispatcher in ("peer", "collective"):
        assert same_bits(
            Experts.from_weights(*weights, group, dispatcher=dispatcher, batch_invariant=True)(*batch), want
        )
    layer = Experts.from_weights(*weights, group, dispatcher="peer")
    eager = layer(*batch)
    graph, out = capture(lambda: layer(*batch))
    graph.replay()
    assert error(eager, want) < 6e-3 and same_bits(out, eager)


@pytest.mark.gpu
def test_a_full_prefill_whose_rows_are_copied():
    run_ranks(_real_sizes, 2, CUDA)
