"""Ranks that do not make the same calls in the same order are told what differed, and get no wrong numbers."""

import copy
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from runpy import run_path

import pytest
import torch
import torch.distributed as dist

import moe_runtime
from helpers import CUDA, capture, float_weights, same_bits, tokens
from moe_runtime import Experts, PeerError
from ranks import run_ranks

E, H, WIDTH, K = 4, 128, 128, 2
LIMITS = {"top_k": K, "max_tokens": 32, "max_decode_tokens": 8, "timeout": 30}
CPU, OURS, LAYOUTS = torch.device("cpu"), ["peer", "collective"], ["contiguous", "masked"]
# Over "hierarchical" rank 1 shares a node with rank 2, and never relays for rank 0.
OURS_ON = [("peer", 2), ("collective", 2), ("hierarchical", "abb")]
SWAPPED = "rank 0 calls layer 0.*, and rank 1 calls layer 1"


def new_layers(device, dispatcher, count=2, **options):
    """On a new group, since a group does not outlive its ranks' falling out of step."""
    if dispatcher == "own":
        example = Path(moe_runtime.__file__).parents[1] / "examples/own_dispatcher.py"
        dispatcher = run_path(str(example))["AllGatherDispatcher"]
    options = {**LIMITS, "group": dist.new_group(), "dispatcher": dispatcher, **options}
    return [Experts.from_weights(*float_weights(E, H, WIDTH, device), **options) for _ in range(count)]


def own_batch(device, count=8):
    x, ids, weights = [tokens(count, H, E, K, device) for _ in range(dist.get_world_size())][dist.get_rank()]
    return x, ids.clamp(min=0), weights


def two_batches(device):
    """With the same routing, so that nothing but a tag tells their exchanges apart."""
    x, ids, weights = own_batch(device)
    return [(x, ids, weights), (-x, ids, weights)]


def in_own_order(pair):
    """Rank 1 takes them the other way round."""
    return pair[::-1] if dist.get_rank() == 1 else pair


@contextmanager
def told(layer, difference):
    """The block or `check()` raises, long before the timeout. What was put in the list by then is NaN."""
    results, began = [], time.monotonic()
    with pytest.raises(PeerError, match=f"out of step: {difference}"):
        yield results
        layer.check()
    assert time.monotonic() - began < 20 and all(result.isnan().all() for result in results)
    with pytest.raises(PeerError, match=f"out of step: {difference}"):
        layer.warmup()


def _other_orders(group, device, dispatcher):
    for layout, earlier_calls in zip(LAYOUTS * 2, (0, 3, 3, 0), strict=True):  # the third is a warm call
        layers, batch = new_layers(device, dispatcher, layout=layout), own_batch(device)
        for layer in layers * earlier_calls:
            layer(*batch)
        layer = in_own_order(layers)[0]
        with told(layer, SWAPPED) as results:
            results.append(layer(*batch))


@pytest.mark.parametrize("dispatcher, size", [("peer", 3), ("collective", 3), ("hierarchical", "abb"), ("own", 2)])
def test_layers_in_different_orders(device, dispatcher, size):
    run_ranks(_other_orders, 2 if device.type == "cuda" and size == 3 else size, device, dispatcher)


def _backward_passes(group, device, dispatcher):
    for options in [{}, {"max_rows": 64}][: 1 + (dispatcher in ("peer", "hierarchical"))]:
        (layer,) = new_layers(device, dispatcher, 1, trainable=True, **options)
        outs = [layer(*batch) for batch in two_batches(device)]
        with told(layer, "rank 0 runs the backward pass of layer 0 for exchange 1, .* for exchange 2") as results:
            results += torch.autograd.grad(in_own_order(outs)[0].sum(), layer.down)

    for trainable, doing in [(False, "begins a backward pass"), (True, "runs the backward pass")]:
        (layer,), batch = new_layers(device, dispatcher, 1, trainable=trainable), own_batch(device)
        out = layer(batch[0].clone().requires_grad_(), *batch[1:])
        with told(layer, f"rank 0 {doing} of layer 0.*, and rank 1 calls layer 0"):
            layer(*batch) if group.rank() else out.sum().backward()


@pytest.mark.parametrize("dispatcher, ranks", OURS_ON)
def test_a_backward_pass_that_is_skipped_or_of_another_call(device, dispatcher, ranks):
    run_ranks(_backward_passes, ranks, device, dispatcher)


def test_a_backward_pass_over_a_users_dispatcher():
    run_ranks(_backward_passes, 2, CPU, "own")


def _threads(group, device, dispatcher):
    def at_once(calls):
        """Each rank's threads set out in its own order, the second while the first is under way."""
        began = threading.Event()

        def run(index, layer, batch):
            began.wait() if index else began.set()
            return layer(*batch)

        with ThreadPoolExecutor(2) as pool:
            time.sleep(0.2 * group.rank())
            return [pool.submit(run, index, *call) for index, call in enumerate(calls)]

    layers, batches = new_layers(device, dispatcher), [own_batch(device, count) for count in (8, 20)]
    wants = [layers[0](*batch) for batch in batches]
    layers[1].warmup()
    for _ in range(3):  # calls of one layer serve each other, in any order
        futures = at_once([(layers[0], batch) for batch in in_own_order(batches)])
        assert all(same_bits(future.result(), want) for future, want in zip(futures, in_own_order(wants), strict=True))
    for future in at_once([(layers[group.rank()], batch) for batch in batches]):
        with pytest.raises(PeerError, match=SWAPPED):
            future.result()


@pytest.mark.parametrize("dispatcher", OURS)
def test_two_threads_take_turns(device, dispatcher):
    run_ranks(_threads, 2, device, dispatcher)


def _overlapped(group, device, dispatcher):
    for layout in LAYOUTS:
        layers, batch = new_layers(device, dispatcher, layout=layout), own_batch(device)
        with told(layers[0], ".*layer 0.*, and rank 1 .*layer 1") as results:
            calls = [layer.start(*batch) for layer in in_own_order(layers)]
            results += [call.finish() for call in calls]

        (layer,), batches = new_layers(device, dispatcher, 1, layout=layout), two_batches(device)
        wants, calls = [layer(*batch) for batch in batches], [layer.start(*batch) for batch in batches]
        for call in in_own_order(calls):
            call.compute()
        if dispatcher == "peer":  # each call has its own buffer
            assert all(same_bits(call.finish(), want) for call, want in zip(calls, wants, strict=True))
            continue
        with told(layer, "rank 0 computes a call of layer 0 ahead of 1 that started later, and .* of 0") as results:
            results += in_own_order([call.finish() for call in calls])[:1]  # that of the exchange whose tags differ


@pytest.mark.parametrize("dispatcher, ranks", OURS_ON)
def test_overlapped_steps_in_different_orders(device, dispatcher, ranks):
    run_ranks(_overlapped, ranks, device, dispatcher)


def _as_on_nccl(group, device, dispatcher):
    from moe_dispatch.steps import StepCheck

    StepCheck.host_waits = property(lambda _: False, lambda *_: None)
    layers, batch = new_layers(device, dispatcher, layout="masked"), own_batch(device)
    assert same_bits(layers[0](*batch), layers[0].start(*batch).finish())
    with told(in_own_order(layers)[0], SWAPPED):
        in_own_order(layers)[0](*batch)
    _overlapped(group, device, dispatcher)

    (layer,) = new_layers(device, dispatcher, 1, trainable=True)
    outs = [layer(*batch) for _ in range(2)]
    with told(layer, "rank 0 runs the backward pass of layer 0 for exchange 1, .* for exchange 2"):
        in_own_order(outs)[0].sum().backward()


@pytest.mark.parametrize("dispatcher, ranks", OURS_ON[1:])
def test_the_tags_that_only_the_device_reads_on_nccl(dispatcher, ranks):
    run_ranks(_as_on_nccl, ranks, CPU, dispatcher)


def _other_differences(group, device):
    (layer,), batch = new_layers(device, "collective", 1), own_batch(device)
    with told(layer, "rank 0 calls layer 0, and rank 1 calls layer 0 in the masked layout"):
        layer(*batch, LAYOUTS[group.rank()])

    layers = new_layers(device, "peer")
    with told(layers[group.rank()], "rank 0 reads the load of layer 0.*, and rank 1 reads the load of layer 1"):
        layers[group.rank()].expert_load()

    (layer,) = new_layers(device, "peer", 1)
    layer = copy.deepcopy(layer) if group.rank() else layer
    with told(layer, "rank 0 calls layer 0, and rank 1 calls copy 1 of layer 0"):
        layer(*batch)


def test_another_layout_another_layers_load_and_a_copy():
    run_ranks(_other_differences, 2, CPU)


def _still_in_step(group, device, dispatcher):
    alone, batch = dist.new_group([0]), own_batch(device)
    (first,) = new_layers(device, dispatcher, 1)
    if group.rank() == 0:  # layers on other groups take no number here
        Experts(E, H, WIDTH, alone, dispatcher=dispatcher, device=device)
    options = {**LIMITS, "dispatcher": dispatcher, "trainable": True}
    layer = Experts.from_weights(*float_weights(E, H, WIDTH, device), first.group, **options)

    def gradient():
        return torch.autograd.grad(layer(*batch).sum(), layer.down)[0]

    want = gradient()
    with torch.set_grad_enabled(group.rank() == 0):  # the rank without gradients runs in chunks
        layer(*own_batch(device, 80)) if group.rank() else layer(*batch)
    with pytest.raises((ValueError, PeerError), match=r"x has shape|rank 1 refused"):
        layer(batch[0][:, : H - (group.rank() == 1)], *batch[1:])
    for layout in LAYOUTS:
        first.start(*batch, layout).finish() if group.rank() else first(*batch, layout)
    first.warmup() if group.rank() else first(*batch, "masked")
    if dispatcher == "peer":
        with torch.no_grad():
            layer(*batch, LAYOUTS[group.rank()])
    assert same_bits(gradient(), want)
    layer.check()


@pytest.mark.parametrize("dispatcher, ranks", OURS_ON)
def test_ranks_may_differ_in_gradients_chunks_refusals_and_overlap(device, dispatcher, ranks):
    run_ranks(_still_in_step, ranks, device, dispatcher)


def _replays(group, device, dispatcher):
    layers, batch = new_layers(device, dispatcher, layout="masked"), own_batch(device)
    wants = [layer(*batch) for layer in layers]
    graphs = [capture(lambda layer=layer: layer(*batch)) for layer in layers]
    torch.cuda.set_sync_debug_mode("error")
    outs = []
    for turn in range(4):  # one rank replays what the other runs eagerly
        for layer, (graph, out) in zip(layers, graphs, strict=True):
            outs.append((graph.replay() or out.clone()) if turn % 2 == group.rank() else layer(*batch))
    torch.cuda.set_sync_debug_mode("default")
    layers[0].check()
    assert all(map(same_bits, outs, wants * 4))
    with told(layers[0], SWAPPED) as results:
        graph, out = in_own_order(graphs)[0]
        graph.replay()
        results.append(out)

    if dispatcher == "peer":
        (layer,) = new_layers(device, dispatcher, 1, trainable=True, max_rows=64)

        def step(which):
            outs = [layer(*batch) for _ in range(2)]
            return torch.autograd.grad(outs[which].sum(), layer.down)[0]

        want, graphs = step(0), [capture(lambda which=which: step(which)) for which in range(2)]
        got = (graphs[0][0].replay() or graphs[0][1]) if group.rank() else step(0)
        assert same_bits(got, want)
        with told(layer, "rank 0 runs the backward pass of layer 0 for exchange 7, .* for exchange 8") as results:
            graph, out = in_own_order(graphs)[0]
            graph.replay()
            results.append(out)


@pytest.mark.gpu
@pytest.mark.parametrize("dispatcher", OURS)
def test_graphs_that_replay_in_different_orders(dispatcher):
    run_ranks(_replays, 2, CUDA, dispatcher)
