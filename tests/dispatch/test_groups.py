"""What a layer does with its group whatever the transport: shards, subgroups, and the choice of transport."""

import logging
import socket
import tempfile
from itertools import product
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from helpers import CUDA, capture, error, float_weights, fp8_weights, same_bits, tokens
from internals import idle_arenas
from moe_dispatch import communicator, ep_group, topology
from moe_dispatch.peer import symmetric
from moe_runtime import Experts
from ranks import run_ranks

E, H, WIDTH, K = 7, 256, 128, 3
LIMITS = {"top_k": K, "max_tokens": 100, "max_decode_tokens": 16}
OURS = "collective", "peer", "hierarchical"
ROUNDING = 5e-3  # each rank's partial sum travels in BF16


def own_tokens(group, device, counts, hidden=H, experts=E, top_k=K):
    return [tokens(count, hidden, experts, top_k, device) for count in counts[: group.size()]][group.rank()]


def _shards(group, device):
    gate_up, down = float_weights(E, H, WIDTH, device)
    whole, batch = Experts.from_weights(gate_up, down, group, **LIMITS), own_tokens(group, device, (9, 20))
    want, mine = whole(*batch), whole.local_experts
    assert mine == [[0, 1, 2, 3], [4, 5, 6]][group.rank()]
    assert same_bits(Experts.from_local(gate_up[mine], down[mine], group, num_experts=E, **LIMITS)(*batch), want)
    by_expert, by_shard = (Experts(E, H, WIDTH, group, device="meta", **LIMITS) for _ in range(2))
    for expert in range(E):
        by_expert.load_expert(expert, gate_up[expert], down[expert])
    by_shard.load_weights(gate_up[mine], down[mine])
    assert same_bits(by_expert(*batch), want) and same_bits(by_shard(*batch), want)


def test_local_shards_and_meta_device(device):
    run_ranks(_shards, 2, device)


def _all_rows_on_one_rank(group, device):
    for dispatcher, invariant, layout in product(OURS, (False, True), ("contiguous", "masked")):
        options = {**LIMITS, "max_tokens": 16, "dispatcher": dispatcher, "batch_invariant": invariant}
        layer = Experts.from_weights(*fp8_weights(E, H, WIDTH, device), group, **options)
        x, ids, routed = tokens(16, H, E, K, device)
        layer(x, ids.fill_(0), routed, layout)
        assert 0 < idle_arenas(layer.workspace, device)[0].used <= layer.workspace_bytes, options


def test_the_workspace_holds_every_ranks_rows_on_one_expert(device):
    run_ranks(_all_rows_on_one_rank, 3, device)


def _many_experts(group, device):
    """Their addresses need 32 bits."""
    experts = 1 << 15
    layer = Experts.from_local(*fp8_weights(experts // 2, 16, 8, device), group, dispatcher="collective", **LIMITS)
    x, _, routed = own_tokens(group, device, (4, 4), 16)
    assert layer(x, torch.full_like(routed, experts - 1).long(), routed).ne(0).any(1).all()
    assert layer.expert_load().nonzero().tolist() == [[experts - 1]]


def test_more_experts_than_16_bits_can_name(device):
    run_ranks(_many_experts, 2, device)


def _subgroup(group, device):
    pair, weights, batch = dist.new_group([1, 2]), float_weights(E, H, WIDTH), tokens(9, H, E, K)
    if group.rank() == 0:
        with pytest.raises(TypeError, match="holds this rank"):
            Experts.from_weights(*weights, pair, **LIMITS)
    else:
        shared, alone = (Experts.from_weights(*weights, g, **LIMITS) for g in (pair, None))
        assert error(shared(*batch), alone(*batch)) < ROUNDING


def test_a_subgroup():
    run_ranks(_subgroup, 3, torch.device("cpu"))


def _choice(group, device):
    weights, batch, records = float_weights(E, H, WIDTH, device), own_tokens(group, device, (9, 20)), []
    handler, logger = logging.Handler(), logging.getLogger("moe_runtime")
    handler.emit = records.append
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    want = Experts.from_weights(*weights, group, dispatcher="collective", **LIMITS)(*batch)

    def picked(on):
        layers = [Experts.from_weights(*weights, on, **LIMITS) for _ in range(2)]
        assert layers[0].dispatcher == "auto" and all(same_bits(layer(*batch), want) for layer in layers)
        assert len(records) == 1
        return layers[0].dispatcher, records.pop().getMessage()

    name, message = picked(group)
    assert name == ("peer" if device.type == "cuda" else "collective") and f"picks {name!r}" in message

    # What only one rank sees decides for both.
    with pytest.MonkeyPatch.context() as patch:
        if group.rank():
            patch.setattr(socket, "gethostname", lambda: "elsewhere")
        apart = dist.new_group()
        assert picked(apart) == ("collective", "dispatcher='auto' picks 'collective': the ranks are on 2 nodes")
    with pytest.raises(ValueError, match="dispatcher is 'peer' but the ranks are on 2 nodes"):
        Experts.from_weights(*weights, apart, dispatcher="peer", **LIMITS).warmup()

    for status, want_name in [(0, "peer"), (5 * group.rank(), "collective")] * (device.type == "cuda"):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(topology, "_uuid", lambda _: f"gpu {group.rank()}")
            patch.setattr(topology, "nvlink_status", lambda *_, answer=status: answer)
            name, message = picked(dist.new_group())
        assert name == want_name and (name == "peer" or "on rank 1, there is no NVLink to rank 0" in message)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ep_group, "discover_topology", lambda *_: topology.Topology([0, 0], None, None))
        if group.rank():
            patch.setattr(tempfile, "tempdir", "/missing")
            patch.setattr(symmetric, "_SymmetricMemory", SimpleNamespace(empty_strided_p2p=_out_of_memory))
        name, message = picked(dist.new_group())
    assert name == "collective" and "rank 1 cannot share its memory" in message


def _out_of_memory(*args):
    raise torch.OutOfMemoryError("no memory")


def test_auto_picks_the_same_on_every_rank_and_says_why_once(device):
    run_ranks(_choice, 2, device)


@pytest.mark.parametrize("nodes, even", [([0, 0, 1, 1], 2), ([0, 1, 0, 1], 1), ([0, 0, 0, 1], 1), ([0, 1, 2], 3)])
def test_a_plan_counts_only_even_nodes(nodes, even):
    assert topology.Topology(nodes, None, None).even_nodes == even


@pytest.mark.gpu
def test_nvml_answers_for_torchs_uuid_and_not_for_an_unknown_one():
    own = str(torch.cuda.get_device_properties(CUDA).uuid)
    assert topology.nvlink_status(own, own) is not None
    assert topology.nvlink_status(own, "00000000-0000-0000-0000-000000000000") is None


@pytest.mark.parametrize("backend", ["nccl", "nccl2", "nccl-lazy", "nccl-legacy"])
def test_every_nccl_backend_is_known_and_so_is_the_gpu_that_it_is_bound_to(backend, monkeypatch):
    monkeypatch.setattr(dist, "get_backend_config", lambda _: f"cpu:gloo,cuda:{backend}")
    monkeypatch.setattr(communicator, "Watchdog", lambda device, *_: device)
    bound = torch.device("cuda", 3)
    group = SimpleNamespace(rank=lambda: 3, size=lambda: 8, bound_device_id=bound, _get_backend=lambda _: None)
    ours = communicator.Communicator(group, 1)
    assert ours.is_nccl(CUDA) and not ours.is_nccl(torch.device("cpu")) and ours.device_for_bulk() == bound
    with pytest.raises(ValueError, match=r"on cuda:0, but their group is bound to cuda:3; .* device_id"):
        ours.check_device(CUDA)


def _captures_that_would_wait(group, device):
    weights, batch = float_weights(E, H, WIDTH, device), own_tokens(group, device, (9, 20))
    layer = Experts.from_weights(*weights, group, dispatcher="collective", **LIMITS)
    with pytest.raises(RuntimeError, match="call warmup"):
        capture(lambda: layer(*batch))
    layer.warmup()
    with pytest.raises(RuntimeError, match="it must be 'masked'"):
        capture(lambda: layer(*batch))


@pytest.mark.gpu
def test_a_capture_that_would_wait_is_refused():
    run_ranks(_captures_that_would_wait, 2, CUDA)


@pytest.mark.parametrize(
    "dispatcher, message",
    [("peer", "'peer' but group is None"), ("nvlink", "one of 'auto', .* or a subclass"), (dict, "or a subclass")],
)
def test_a_bad_dispatcher_is_named(dispatcher, message):
    with pytest.raises(ValueError, match=message):
        Experts(E, H, WIDTH, dispatcher=dispatcher)
