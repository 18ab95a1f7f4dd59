"""What `hierarchical` does beyond the conformance suite. A letter names each rank's node."""

import logging
import os
import signal
import tempfile
import time
import warnings
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _resolve_process_group
from torch.utils._python_dispatch import TorchDispatchMode

from fake_device import fake_device
from gradients import all_same, gradients
from helpers import CUDA, capture, error, same_bits
from moe_dispatch import choice, ep_group, topology
from moe_dispatch.communicator import Communicator
from moe_dispatch.hierarchical.routes import Routes
from moe_dispatch.peer.symmetric import node_group_name
from moe_kernels import launch_cache, operators
from moe_runtime import Experts, PeerError
from moe_runtime.bench.model_inputs import mild_routing
from moe_runtime.layer.runner import runner_of
from moe_runtime.mlp import pipeline
from moe_runtime.testing.subject import LAYOUTS, ROUNDING, E, Subject
from moe_scheduling.workspace import Arena
from ranks import as_on_nccl, run_ranks

CPU = torch.device("cpu")


def with_gradient(batch):
    return [*batch, batch[0].flip(1)]


@pytest.mark.parametrize("nodes", [[0, 0, 1, 1], [0, 1, 0, 1], [0, 1, 1, 1], [0, 0, 0, 1, 1, 2, 0, 0], [0], [0, 1]])
def test_every_rank_has_one_relay_on_each_node_which_expects_it(nodes):
    every = [Routes(nodes, rank) for rank in range(len(nodes))]
    for rank, routes in enumerate(every):
        assert sorted(nodes[relay] for relay in routes.relays) == sorted(set(nodes)) and rank in routes.relays
        assert routes.sources == [other for other, theirs in enumerate(every) if rank in theirs.relays]
        assert [nodes[routes.relays[index]] for index in routes.relay_indices] == nodes
        loads = [len(every[other].sources) for other in routes.neighbours]
        assert max(loads) == routes.most_sources(routes.node)
        if len(set(Counter(nodes).values())) == 1:
            assert {every[relay].index for relay in routes.relays} == {routes.index}


def _bytes_between_nodes(group, device, nodes):
    far, start = [nodes[rank] != nodes[group.rank()] for rank in range(group.size())], Communicator.start
    sent = []

    def counting(self, inbox, outbox, received, rows, *rest):
        sent.append(sum(count for count, is_far in zip(rows, far, strict=True) if is_far) * outbox[:1].nbytes)
        return start(self, inbox, outbox, received, rows, *rest)

    def ratios(layer, batch, layout, least):
        """Out, back and together, headers included."""
        layer.warmup()
        sent.clear()
        layer(*batch, layout)
        sent[:] = filter(None, sent)
        dist.all_reduce(totals := torch.tensor([sum(sent[:2]), sum(sent[2:])], device=device))
        return *(totals.cpu() / least).tolist(), float(totals.sum().cpu() / least.sum())

    Communicator.start, count, node_of = counting, 128, torch.tensor(list(map(ord, nodes)), device=device)
    for name, experts, hidden in [("granite", 32, 1024), ("qwen3", 128, 2048), ("deepseek-v3", 256, 7168)]:
        ids, routed = mild_routing(group.size() * count, experts, device)
        batch = torch.randn(count, hidden, device=device), *(t.chunk(group.size())[group.rank()] for t in (ids, routed))
        homes, targets = node_of.repeat_interleave(count), node_of[ids.long() // (experts // group.size())]
        crossings = sum(int(((targets == node).any(1) & (homes != node)).sum()) for node in node_of.unique())
        least, found = crossings * torch.tensor([hidden + 4 * hidden // 128, 2 * hidden]), {}
        for dispatcher in ("hierarchical", "collective"):
            options = {"max_tokens": count, "max_decode_tokens": count, "device": device, "dispatcher": dispatcher}
            layer = Experts(experts, hidden, 1, group, **options)
            for expert in layer.local_experts:
                layer.load_expert(expert, torch.ones(2, hidden), torch.ones(hidden, 1))
            for layout in LAYOUTS:
                found[dispatcher, layout] = out, back, both = ratios(layer, batch, layout, least)
                line = f"{name}, {dispatcher}, {layout}: {out:.3f} out, {back:.3f} back, {both:.3f} together\n"
                print(line * (group.rank() == 0), end="", flush=True)
        assert all(1 <= ratio <= 1.05 for ratio in found["hierarchical", "contiguous"]), found
        assert min(found["collective", "contiguous"]) > 1.5  # so the bound does see a token that crosses twice
        assert found["hierarchical", "masked"][2] < 0.51 * found["collective", "masked"][2]


def test_bytes_between_nodes_are_at_most_5_percent_more_than_a_row_each_way(device):
    run_ranks(_bytes_between_nodes, "aabb", device, "aabb")


def _limits(group, device):
    s = Subject(group, device, "hierarchical")
    weights, batch = s.weights(), with_gradient(s.tokens((100, 40, 0, 7)))
    for invariant in (True, False):
        options = {"trainable": True, "batch_invariant": invariant}
        exact, stated = (s.layer(weights, max_rows=rows, **options) for rows in (None, 300))
        want = gradients(exact, *batch)
        assert all_same(gradients(stated, *batch), want)

    # More rows than stated fail the call on every node, and no later one.
    with pytest.raises(ValueError, match="the experts of rank 3 got 441 rows; max_rows allows 300"):
        out = stated(batch[0], torch.full_like(batch[1], E - 1), batch[2])
        assert out.isnan().all()
        stated.check()
    long = with_gradient(s.tokens((5, 101, 5, 5)))
    with pytest.raises(ValueError if s.rank == 1 else PeerError, match=r"rank 1 refused|max_tokens allows 100 in a"):
        stated(*long[:3])
        stated.check()
    assert all_same(gradients(stated, *batch), want)

    # Without it, a call with gradients may be of any size.
    with warnings.catch_warnings(record=True, action="always") as caught:
        got = gradients(exact, *long)
    assert "goes over 'collective'" in str(caught[0].message)
    assert all_same(got, gradients(Subject(group, device, "collective").layer(weights, trainable=True), *long))

    # One rank's experts fail.
    serving = s.layer(weights)
    for layout, tokens in [("contiguous", batch[:3]), ("masked", s.tokens((9,)))]:
        with pytest.MonkeyPatch.context() as patch, pytest.raises(RuntimeError) as failure:
            if s.rank == 2:
                patch.setattr(pipeline, "run_experts", _no_memory)
            assert serving(*tokens, layout).isnan().all()
            serving.check()
        assert str(failure.value).startswith("no memory" if s.rank == 2 else "rank 2 failed before it replied")

    calls = [serving.start(*batch[:3]) for _ in range(6)]  # more than `peer` takes
    assert all(same_bits(call.finish(), want[0]) for call in calls)
    serving.check()


def _no_memory(*args, **options):
    raise torch.OutOfMemoryError("no memory")


def test_what_does_not_fit_raises_on_every_node_and_the_group_lives_on(device):
    run_ranks(_limits, "abab", device)


class HostReads(TorchDispatchMode):
    """Lists the operations that make a GPU's host wait."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.overloadpacket.__name__
        has_mask = name.startswith("index") and any(getattr(i, "dtype", None) == torch.bool for i in args[1])
        if has_mask or name in ("_local_scalar_dense", "nonzero", "masked_select", "repeat_interleave"):
            self.found.append(name)
        return operation(*args, **kwargs or {})


@contextmanager
def host_reads():
    with pytest.MonkeyPatch.context() as patch, HostReads() as mode:
        patch.setattr(torch.Tensor, "tolist", lambda tensor, real=torch.Tensor.tolist: note(mode, tensor, real))
        yield mode.found


def note(mode, tensor, tolist):
    if tensor.dim() > 1:  # the sizes that a forward pass saves are on the host anyway
        mode.found.append("tolist")
    return tolist(tensor)


def _as_on_a_gpu(group, device):
    """The real launchers take the transport's tensors, and the device's work is left out."""
    as_on_nccl()
    operators._is_watched = lambda arguments: False  # or the mode would not see inside our operators
    s = Subject(group, device, "hierarchical")
    batch = with_gradient(s.tokens((16, 3, 0)))
    with fake_device() as fake, pytest.MonkeyPatch.context() as patch:
        patch.setattr("moe_runtime.layer.runner.check_routing", lambda *_: None)  # on a GPU a kernel checks the ids
        patch.setattr("moe_runtime.layer.operators.runner_of", lambda h: runner_of(h.numpy()))  # always on the host
        patch.setattr(Arena, "dense", lambda *args, dense=Arena.dense: dense(*args).zero_())  # no kernel fills them
        for invariant in (False, True):
            layer = s.layer(s.weights(), trainable=True, max_rows=200, batch_invariant=invariant)
            serving = s.layer(s.weights(), batch_invariant=invariant)
            layer.warmup(), serving.warmup()
            with host_reads() as reads:
                gradients(layer, *batch)
                serving(*batch[:3], "masked")
            assert not reads, reads
        with host_reads() as reads:
            s.layer(s.weights())(*(part[:0] for part in batch[:3]))
        assert "tolist" in reads  # so a wait is seen
        assert {"send_rows", "place_rows", "peer_barrier", "reply_rows"} <= {call.kernel for call in fake.launches}


def test_with_a_stated_capacity_the_host_reads_nothing():
    run_ranks(_as_on_a_gpu, "aab", CPU)


def _lost_peer(group, device, number, layout, backend):
    """Rank 2 is lost while its neighbour, rank 1, waits for its replies."""
    if backend == "nccl" and device.type == "cpu":
        as_on_nccl()
    s, is_announced = Subject(group, device, "hierarchical"), (number, backend) == (signal.SIGKILL, "gloo")
    s.layer(s.weights()).warmup()  # connecting may take longer than the limit below
    timeout = 5 if device.type == "cuda" else 60 if is_announced else 2
    layer, batch = s.layer(s.weights(), timeout=timeout, layout=layout), s.tokens((8,))
    layer(*batch)
    layer.check()
    if s.rank == 2:
        launch_cache.clear()  # a warm call would not get there
        pipeline.run_experts = lambda *_: (time.sleep(0.5), os.kill(os.getpid(), number))
    start, is_named = time.monotonic(), s.rank and backend == "nccl" and device.type == "cpu"
    with pytest.raises(PeerError, match=r"nothing came from rank 2$" if is_named else "a peer of rank"):
        layer(*batch)
        layer.check()
    assert time.monotonic() - start < (14 if device.type == "cuda" else 8)
    with pytest.raises(PeerError):
        layer(*batch)


@pytest.mark.parametrize(
    "number, layout, backend",
    [(signal.SIGKILL, "contiguous", "gloo"), (signal.SIGSTOP, "masked", "gloo"), (signal.SIGKILL, "masked", "nccl")],
)
def test_a_lost_rank_is_an_exception_on_both_nodes(device, number, layout, backend):
    run_ranks(_lost_peer, "abb", device, number, layout, backend, survivors=2)


def _choice(group, device):
    records, handler, logger = [], logging.Handler(), logging.getLogger("moe_runtime")
    handler.emit = records.append
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    s = Subject(group, device, "collective")
    weights, batch = s.weights(), s.tokens((9, 20))
    want = s.layer(weights)(*batch)

    def picked(on, **options):
        layer = Subject(on, device, "auto").layer(weights, **options)
        assert error(layer(*batch), want) < ROUNDING
        return layer.dispatcher, records.pop().getMessage()

    assert picked(group)[0] == "hierarchical" and picked(group, max_rows=999)[0] == "collective"
    with pytest.MonkeyPatch.context() as patch:
        if s.rank == 2:  # it is in another container than its neighbour
            patch.setattr(topology, "_container", lambda: "another")
        apart = dist.new_group()
        assert picked(apart)[0] == "collective"
    with pytest.raises(ValueError, match="'hierarchical' but the ranks of a node do not share their temporary folder"):
        Subject(apart, device, "hierarchical").layer(weights).warmup()

    with pytest.MonkeyPatch.context() as patch:  # one node's failure decides for both
        patch.setattr(ep_group, "discover_topology", lambda *_: topology.Topology([0, 1, 1], "apart", "apart"))
        if s.rank == 2:
            patch.setattr(tempfile, "tempdir", "/missing")
        name, message = picked(dist.new_group())
        assert name == "collective" and "rank 2 cannot share its memory" in message
        on_gpus = SimpleNamespace(group=group, device=CUDA, experts_per_rank=3, timeout=1, max_rows=None)
        assert choice._best(on_gpus)[0] == "hierarchical"
        unlinked = topology.Topology([0, 1, 1], "apart", "apart", no_node_nvlink_reason="no NVLink")
        patch.setattr(ep_group.EPGroup, "topology", lambda *_: unlinked)
        assert choice._best(on_gpus) == ("collective", "apart, and no NVLink")

    # On GPUs torch finds a node's ranks by this name, and exchanges the handles of their memory through its store.
    ranks = [1, 2] if s.rank else [0]
    node = _resolve_process_group(node_group_name(group, ranks))
    node.get_group_store().set(str(node.rank()), str(s.rank))
    assert [int(node.get_group_store().get(str(index))) for index in range(node.size())] == ranks


def test_auto_picks_it_where_a_nodes_ranks_share_memory():
    run_ranks(_choice, "abb", CPU)


def _choice_on_a_gpu(group, device):
    s = Subject(group, device, "auto")
    weights, batch = s.weights(), s.tokens((9, 20))
    want, layer = Subject(group, device, "collective").layer(weights)(*batch), s.layer(weights)
    assert error(layer(*batch), want) < ROUNDING and layer.dispatcher == "hierarchical"


@pytest.mark.gpu
def test_auto_picks_it_on_gpus():
    run_ranks(_choice_on_a_gpu, "aabb", CUDA)


def _capture_without_a_capacity(group, device):
    s = Subject(group, device, "hierarchical")
    layer, batch = s.layer(s.weights()), s.tokens((9,))
    layer.warmup()
    with pytest.raises(RuntimeError, match="max_rows is None in a CUDA graph's capture"):
        capture(lambda: layer(*batch))


@pytest.mark.gpu
def test_a_capture_that_would_wait_is_refused():
    """test_peer.py has the 200 replays."""
    run_ranks(_capture_without_a_capacity, "aabb", CUDA)
