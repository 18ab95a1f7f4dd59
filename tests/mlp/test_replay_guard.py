"""A replay repeats only a call's launches. These tests check on the CPU that the launches are all that the call did.

The real launchers and the real launch cache run on a fake device. While a call is recorded, any PyTorch operation
other than a view has to be marked, and every pointer that it launches with has to be one that a later call brings.
"""

import struct
from contextlib import contextmanager
from itertools import product
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import moe_kernels
from fake_device import fake_device
from helpers import float_weights, fp8_weights, poison, random_fp8, strided, tokens
from moe_dispatch.communicator import Communicator
from moe_dispatch.peer.dispatcher import PeerDispatcher
from moe_kernels import deep_gemm, launch_cache, operators
from moe_kernels.launch_cache import CachedCall, key_of
from moe_runtime import Experts, Gate, Workspace, expert_mlp, fused_experts
from moe_runtime.mlp.pipeline import LocalPipeline
from ranks import run_ranks

E, H, WIDTH, K = 6, 256, 128, 3


class Watcher(TorchDispatchMode):
    """Notes on each recording the operations that did work or allocated."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        if recording := launch_cache.current.get():
            given, made = (
                {t.untyped_storage().data_ptr() for t in tree_leaves(tree) if isinstance(t, torch.Tensor)}
                for tree in ((args, kwargs), result)
            )
            if operation._schema.is_mutable or not made or made - given - {0} or (made == {0} and not given):
                vars(recording).setdefault("operations", []).append(str(operation))
        return result


@contextmanager
def guarded():
    """Fails if the cache has kept a call that ran a PyTorch operation."""
    with fake_device() as device:
        # A dispatch mode would get each of our operators as a whole, and not see inside it.
        with mock.patch.object(operators, "_is_watched", lambda arguments: False), Watcher():
            yield device
        unmarked = [name for call in launch_cache.recordings() for name in getattr(call, "operations", ())]
        assert not unmarked, f"these ran in a recorded call without mark_not_replayable(): {unmarked}"


def replayed():
    return sum(recording.replay is not None for recording in launch_cache.recordings())


def repeat(call, times=4):
    for _ in range(times):
        call()


def same_memory(monkeypatch):
    """Unlike a GPU's allocator, the CPU's need not give a block that was just freed. This gives one for each size."""
    blocks, allocate = {}, torch.empty

    def empty(*sizes, **options):
        if options.get("dtype") != torch.uint8 or not isinstance(sizes[0], int) or len(sizes) > 1:
            return allocate(*sizes, **options)
        return blocks.setdefault(sizes, allocate(*sizes, **options))

    monkeypatch.setattr(torch, "empty", empty)


def unaligned(pair):
    return strided(pair[0].view(torch.uint8)).view(pair[0].dtype), pair[1]


def layers(hidden, width):
    """Each with whether its calls are replayed."""
    weights, (ungated, down) = fp8_weights(E, hidden, width), float_weights(E, hidden, width)
    biases, options = (torch.randn(E, 2 * width), torch.randn(E, hidden)), {"top_k": K, "max_tokens": 1024}
    yield Experts.from_weights(*weights, **options), True
    yield Experts.from_weights(*weights, placement=[[5, 0, 3, 1, 2, 4]], **options), True
    yield Experts.from_weights(*weights, gate=Gate(limit=7), biases=biases, **options), True
    yield Experts.from_weights(ungated[:, :width], down, activation="relu2", **options), True
    yield Experts.from_local(*float_weights(E + 1, hidden, width), shared_intermediate=width, **options), True
    yield Experts.from_local(*map(unaligned, weights), **options), False


@pytest.mark.parametrize("count", [1, 900])
@pytest.mark.parametrize("hidden, width", [(H, WIDTH), (100, 72)])
def test_a_layers_replay_is_the_call_on_the_new_inputs(count, hidden, width):
    for layer, is_replayed in layers(hidden, width):
        batches = [tokens(count, hidden, E, K) for _ in range(2)]
        with guarded() as device:
            first = layer(*batches[0])
            cold, device.launches = device.launches, []
            second = layer(*batches[1])
            assert replayed() == is_replayed
            layer(batches[0][0], strided(batches[0][1]), batches[0][2])
        if is_replayed:
            pairs = zip((*batches[0], first), (*batches[1], second), strict=True)
            moved = {old.data_ptr(): new.data_ptr() for old, new in pairs}
            want = [[moved.get(word, word) for word in words_of(launch)] for launch in cold]
            assert [words_of(launch) for launch in device.launches[: len(cold)]] == want
            assert not [word for words in want for word in words if points_into(word, (*batches[0], first))]


def words_of(launch):
    return list(struct.unpack_from(f"{len(launch.params) // 8}Q", launch.params))


def points_into(word, tensors):
    return any(tensor.data_ptr() <= word < tensor.data_ptr() + tensor.nbytes for tensor in tensors)


@pytest.mark.parametrize("hidden, width", [(H, WIDTH), (100, 72), (101, 128)])
@pytest.mark.parametrize("cache_weights", [False, True])
def test_training_passes(hidden, width, cache_weights, monkeypatch):
    same_memory(monkeypatch)
    layer = Experts.from_weights(*float_weights(E, hidden, width), top_k=K, trainable=True, cache_weights=cache_weights)
    frozen, (x, ids, weights) = Experts.from_weights(*fp8_weights(E, hidden, width)), tokens(500, hidden, E, K)
    layer.accumulate_into(*(torch.zeros_like(parameter) for parameter in layer.parameters()))
    with guarded():
        for module in (layer, frozen):
            repeat(lambda: module(x.requires_grad_(), ids, weights).backward(x.detach()))  # noqa: B023
        assert replayed() >= 2


@pytest.mark.parametrize("width", [WIDTH, 72, 77])
@pytest.mark.parametrize("activation, halves", [(Gate(limit=7), 2), ("relu2", 1)])
@pytest.mark.parametrize("row_scales", [False, True])
def test_training_passes_with_biases(width, activation, halves, row_scales, monkeypatch):
    same_memory(monkeypatch)
    (x, ids, routed), shapes = tokens(500, H, E, K), [(E, halves * width, H), (E, H, width)]
    weights = [torch.randn(shape, requires_grad=True) for shape in shapes]
    if row_scales:
        weights = [(random_fp8(*shape)[0], torch.ones(*shape[:2], 1)) for shape in shapes]
    options = {"activation": activation, "biases": [torch.randn(shape[:2], requires_grad=True) for shape in shapes]}
    with guarded():
        repeat(lambda: fused_experts(x.requires_grad_(), *weights, ids, routed, **options).backward(x.detach()))
        assert replayed() or width != WIDTH


@pytest.mark.parametrize("shape", [(90,), (E, 15)])
def test_expert_mlp(shape):
    rows, pairs, floats = torch.randn(*shape, H), fp8_weights(E, H, WIDTH), float_weights(E, H, WIDTH)
    counts, row_weights, out = torch.full((E,), 15, dtype=torch.int32), torch.rand(shape), rows.bfloat16()
    biases = torch.randn(E, 2 * WIDTH), torch.randn(E, H)
    good = {
        "rows": rows,
        "gate_up": pairs[0],
        "down": pairs[1],
        "counts": counts,
        "row_weights": row_weights,
        "out": out,
    }
    for change, is_replayed in [
        ({}, True),
        ({"rows": random_fp8(*shape, H)}, True),
        ({"biases": biases, "activation": "geglu"}, True),
        ({"biases": tuple(bias.half() for bias in biases)}, False),
        ({"down": floats[1]}, False),
        ({"counts": counts.long()}, False),
        ({"counts": strided(counts)}, False),
        ({"row_weights": row_weights.half()}, False),
        ({"rows": unaligned(random_fp8(*shape, H))}, False),
        ({"rows": strided(rows)}, len(shape) == 1),
        ({"out": strided(out)}, False),
    ]:
        with guarded():
            workspace = Workspace()
            repeat(lambda: expert_mlp(**good | change, workspace=workspace))  # noqa: B023
            assert replayed() == is_replayed, list(change)


@pytest.mark.parametrize("count", [2, 900])
def test_fused_experts(count, monkeypatch):
    same_memory(monkeypatch)
    (x, ids, weights), (gate_up, down) = tokens(count, H, E, K), fp8_weights(E, H, WIDTH)
    good = {"x": x, "gate_up": gate_up, "down": down, "expert_ids": ids, "router_weights": weights}
    table = torch.tensor([-1, 3, 2, 1, 0, -1], dtype=torch.int32)
    for change, is_replayed in [
        ({}, True),
        ({"workspace": Workspace()}, True),
        ({"workspace": Workspace.over(torch.empty(1 << 23))}, True),
        ({"out": x}, True),
        ({"out": strided(x.float())}, True),
        ({"x": random_fp8(count, H)}, True),
        ({"expert_map": table}, True),
        ({"activation": Gate(limit=7)}, True),
        ({"gate_up": (gate_up[0], torch.ones(E, 2 * WIDTH, 1)), "down": (down[0], torch.ones(E, H, 1))}, True),
        ({"biases": (strided(torch.ones(E, 2 * WIDTH)), torch.ones(E, H))}, False),
        ({"x": unaligned(random_fp8(count, H))}, False),
        ({"expert_map": strided(table)}, False),
        ({"expert_ids": strided(ids)}, False),
        ({"down": float_weights(E, H, WIDTH)[1]}, False),
    ]:
        with guarded():
            repeat(lambda: fused_experts(**good | change))  # noqa: B023
            assert replayed() == is_replayed, list(change)


def test_the_gemms():
    x, by_block, by_row = random_fp8(128, 256), random_fp8(1, 256, 256, block_rows=128), random_fp8(256, 256)
    dense, rows, ids = (by_block[0][0], by_block[1][0]), torch.tensor([128]).int(), torch.zeros(128).int()
    calls = [
        lambda x, out, int_: moe_kernels.dense_gemm(x, dense, out),
        lambda x, out, int_: moe_kernels.grouped_gemm(x, by_block, int_(rows), out),
        lambda x, out, int_: moe_kernels.weight_gradient(x, by_row, out),
        lambda x, out, int_: moe_kernels.grouped_weight_gradient(x, by_row, int_(rows), out[None]),
        lambda x, out, int_: deep_gemm.m_grouped_fp8_gemm_nt_contiguous(x, by_block, out, int_(ids)),
    ]
    out, plain = torch.empty(128, 256, dtype=torch.bfloat16), lambda indices: indices
    for call in calls:
        with guarded():
            call(x, out, plain)
            assert len(launch_cache.recordings()) == 1
            call(unaligned(x), out, plain), call(x, strided(out), plain)
            call(x, out, torch.Tensor.long), call(x, out, strided)


class Subclass(PeerDispatcher):
    pass


def _over_a_group(group, device):
    weights, batch = fp8_weights(E, H, WIDTH), tokens(9, H, E, K)
    for dispatcher, is_replayed in [("peer", True), (Subclass, False)]:
        layer = Experts.from_weights(*weights, group, top_k=K, max_tokens=16, dispatcher=dispatcher, layout="masked")
        with guarded():
            repeat(lambda: layer(*batch))  # noqa: B023
            assert replayed() == is_replayed


def test_peer_is_replayed_and_a_subclass_of_it_is_not():
    run_ranks(_over_a_group, 1, torch.device("cpu"))


def _with_host_steps(group, device):
    weights, batches = fp8_weights(E, H, WIDTH), [tokens(9, H, E, K) for _ in range(2)]
    for dispatcher, invariant in product(("collective", "hierarchical"), (False, True)):
        options = {"top_k": K, "max_tokens": 16, "dispatcher": dispatcher, "batch_invariant": invariant}
        layer = Experts.from_weights(*weights, dist.new_group(), layout="masked", **options)
        with guarded() as fake, mock.patch.object(Communicator, "is_nccl", lambda *_: True):
            layer.warmup()
            poison(layer.workspace, device)  # no kernel fills the tables, which are then all -1
            fake.launches.clear()
            first = layer(*batches[0])
            cold, fake.launches = fake.launches, []
            second = layer(*batches[1])
            assert replayed() == 1
            pairs = zip((*batches[0], first), (*batches[1], second), strict=True)
            moved = {old.data_ptr(): new.data_ptr() for old, new in pairs}
            want = [[moved.get(word, word) for word in words_of(launch)] for launch in cold]
            assert [words_of(launch) for launch in fake.launches] == want
            steps = [step for recording in launch_cache.recordings() for _, step in recording.steps]
            held = tree_leaves([(getattr(step.func, "__self__", None), step.args) for step in steps])
            held = [tensor.data_ptr() for tensor in held if isinstance(tensor, torch.Tensor)]
            assert held and not [address for address in held if points_into(address, (*batches[0], first))]


def test_a_replay_with_host_steps_has_the_same_launches_and_no_step_holds_an_input():
    run_ranks(_with_host_steps, 1, torch.device("cpu"))


@pytest.mark.parametrize("operation", [lambda t: t.mul_(1), torch.clone, lambda t: t.new_empty(3)])
@pytest.mark.parametrize("step", ["serving", "forward", "backward"])
def test_the_guard_sees_an_unmarked_operation(operation, step, monkeypatch):
    start = LocalPipeline.start_combine

    def faulty(pipeline, exchange, y, slot_values=None):
        if (slot_values is not None) == (step == "backward"):
            operation(y)
        start(pipeline, exchange, y, slot_values)

    monkeypatch.setattr(LocalPipeline, "start_combine", faulty)
    layer = Experts.from_weights(*float_weights(E, H, WIDTH), max_tokens=16, trainable=step != "serving")
    x, ids, weights = tokens(9, H, E, K)
    with pytest.raises(AssertionError, match="without mark_not_replayable"), guarded():
        repeat(lambda: layer(x.requires_grad_(), ids, weights).backward(x.detach()))


def test_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(launch_cache, "_MOST_ENTRIES", 8)
    x, weights = random_fp8(40, 128), random_fp8(128, 128, block_rows=128)
    with guarded():
        for rows in range(1, 40):
            moe_kernels.dense_gemm((x[0][:rows], x[1][:rows]), weights)
            assert len(launch_cache.recordings()) <= 8


def test_arguments_that_are_no_tensors_match_nothing():
    for fixed in ([[torch.ones(1)]], ["x"], [(1, 2)]):
        assert not CachedCall(key_of(("options",), fixed)).replay()
