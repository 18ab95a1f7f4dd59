"""The layer over real process groups: gloo on the CPU, NCCL between ranks that share a GPU."""

import pytest
import torch
import torch.distributed as dist

from helpers import CUDA, capture, error, float_weights, fp8_weights, poison, same_bits, tokens
from moe_dispatch.link import Link
from moe_runtime import Experts
from ranks import run_ranks

E, H, WIDTH, K = 7, 256, 128, 3
LIMITS = {"top_k": K, "max_tokens": 100, "max_decode_tokens": 16}
LAYOUTS = ("contiguous", "masked")
ROUNDING = 5e-3  # each rank's partial sum travels in BF16


def own_tokens(group, device, counts, hidden=H, experts=E, top_k=K):
    return [tokens(count, hidden, experts, top_k, device) for count in counts[: group.size()]][group.rank()]


def _matches_one_rank(group, device):
    for experts, hidden, width in [(E, H, WIDTH), (1, 101, 40)]:  # with one expert, some ranks hold none
        weights = fp8_weights(experts, hidden, width, device)
        shared, alone = (Experts.from_weights(*weights, g, **LIMITS) for g in (group, None))
        assert len(shared.local_experts) <= -(-experts // group.size())
        for layout, counts, top_k in [
            ("contiguous", (100, 37, 1), K),
            ("contiguous", (0, 5, 0), K - 1),
            ("contiguous", (0, 0, 0), K),
            ("auto", (3, 350, 101), K),  # in chunks, of which the ranks have different numbers
            ("masked", (16, 1, 7), K),
            ("masked", (0, 16, 0), K - 1),
            ("masked", (0, 0, 0), K),
        ]:
            batch = own_tokens(group, device, counts, hidden, experts, top_k)
            poison(shared.workspace, device)
            got = shared(*batch, layout=layout)
            assert error(got, alone(*batch)) < ROUNDING, (layout, counts)
            assert same_bits(got, shared(*batch, layout=layout))
        shared.check()
    _shared_expert(group, device, batch_invariant=False)


def _shared_expert(group, device, batch_invariant):
    weights, shared = float_weights(E, H, WIDTH, device), [w[0] for w in float_weights(1, H, 200, device)]
    options = {"shared": shared, "batch_invariant": batch_invariant, **LIMITS}
    spread = Experts.from_weights(*weights, group, dispatcher="collective", **options)
    alone = Experts.from_weights(*weights, **options)
    for layout, counts, top_k in [("contiguous", (150, 0, 9), K), ("masked", (16, 3, 0), K), ("masked", (2, 3, 4), 1)]:
        batch = own_tokens(group, device, counts, top_k=top_k)
        gate = batch[2][:, 0] if top_k == K else None
        got, want = spread(*batch, layout, shared_weights=gate), alone(*batch, shared_weights=gate)
        assert error(got, want) <= (0 if batch_invariant else ROUNDING), (layout, counts)
    spread.check()


@pytest.mark.parametrize("size", [2, 3])
def test_matches_one_rank(device, size):
    run_ranks(_matches_one_rank, size, device)


def _batch_invariant(group, device):
    weights = float_weights(E, 200, WIDTH, device)
    alone = Experts.from_weights(*weights, batch_invariant=True, **LIMITS)
    order = torch.randperm(E).tolist()
    for placement in (None, [order[rank :: group.size()] for rank in range(group.size())]):
        options = {"placement": placement, "dispatcher": "collective", "batch_invariant": True}
        shared = Experts.from_weights(*weights, group, **options, **LIMITS)
        for layout, counts, top_k in [
            ("contiguous", (150, 0, 9), K),
            ("masked", (16, 3, 0), K),
            ("masked", (2, 3, 4), 2),
        ]:
            batch = own_tokens(group, device, counts, 200, top_k=top_k)
            assert same_bits(shared(*batch, layout=layout), alone(*batch))
    _shared_expert(group, device, batch_invariant=True)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_batch_invariant_gives_one_ranks_bits(device, size):
    run_ranks(_batch_invariant, size, device)


def _hot_expert(group, device):
    weights = fp8_weights(E, H, WIDTH, device)
    for invariant in (False, True):
        limits = {"top_k": K, "max_tokens": 16, "max_decode_tokens": 16, "batch_invariant": invariant}
        shared, alone = (Experts.from_weights(*weights, g, **limits) for g in (group, None))
        x, ids, router = own_tokens(group, device, (16, 16))
        ids.fill_(0)
        x[3] = torch.nan
        for layout in LAYOUTS:
            got, want = shared(x, ids, router, layout), alone(x, ids, router)
            assert got[3].isnan().all() and error(got.nan_to_num(), want.nan_to_num()) < ROUNDING
        assert shared.workspace._idle[device][0].arena.used <= shared.workspace_bytes
        assert int(shared._dispatcher().load.sum()) == (2 * 32 * K if group.rank() == 0 else 0)


def test_every_token_picks_the_same_expert(device):
    run_ranks(_hot_expert, 2, device)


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


def _traffic(group, device):
    layer = Experts.from_weights(*float_weights(4, 1024, 128), group, top_k=4)
    sent, original = [], Link.all_to_all

    def counting(self, inbox, outbox, received, sizes):
        sent.append((sizes, outbox[0].nbytes))
        original(self, inbox, outbox, received, sizes)

    Link.all_to_all = counting
    layer(torch.randn(3, 1024), torch.tensor([[0, 1, 1, 0], [0, 2, 3, -1], [-1] * 4]), torch.ones(3, 4))
    assert sent[1] == ([2, 1], 1024 + 8 * 4 + 4 * 8)  # values, scales, routing


def test_a_token_travels_as_fp8_once_for_each_destination():
    run_ranks(_traffic, 2, torch.device("cpu"))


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


def _graphs(group, device):
    weights, pool = fp8_weights(E, H, WIDTH, device), torch.cuda.graph_pool_handle()
    alone = Experts.from_weights(*weights, **LIMITS)
    for invariant in (False, True):
        shared = Experts.from_weights(*weights, group, layout="masked", batch_invariant=invariant, **LIMITS)
        shared.warmup()
        sizes = [(16, 16), (4, 9), (1, 0)]
        batches = [own_tokens(group, device, counts) for counts in sizes]
        graphs = [capture(lambda b=batch, layer=shared: layer(*b), pool) for batch in batches]
        for index in (0, 2, 1, 2, 0, 1):
            for target, source in zip(batches[index], own_tokens(group, device, sizes[index]), strict=True):
                target.copy_(source)
            graphs[index][0].replay()
            assert error(graphs[index][1], alone(*batches[index])) <= (0 if invariant else ROUNDING)
            shared(*own_tokens(group, device, (250, 3)), layout="contiguous")
        torch.cuda.set_sync_debug_mode("error")
        shared(*batches[0])
        torch.cuda.set_sync_debug_mode("default")
        shared.check()
        pool = torch.cuda.graph_pool_handle()
    with pytest.raises(RuntimeError, match="it must be 'masked'"):
        capture(lambda: shared(*batches[0], layout="contiguous"))


@pytest.mark.gpu
def test_decode_replays_from_graphs_of_several_sizes_in_one_pool():
    run_ranks(_graphs, 2, CUDA)
