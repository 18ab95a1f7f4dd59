"""Replicas and live moves. The conformance suite also rebalances on every transport, under captured graphs."""

import random

import pytest
import torch

from helpers import float_weights, fp8_weights, same_bits, tokens
from internals import communicator_of, own_rows
from moe_runtime import Experts, PeerError
from moe_runtime.testing.subject import LAYOUTS, E, Subject
from moe_scheduling import plan_placement
from moe_scheduling.moves import Move, moves_between
from moe_scheduling.placement import Placement
from ranks import run_ranks


def random_placement(rng, sizes):
    while True:
        placement = [rng.sample(range(E), size) for size in sizes]
        if len({expert for experts in placement for expert in experts}) == E:
            return placement


def _random_moves(group, device):
    s, rng, sizes = Subject(group, device, "auto"), random.Random(0), (4, 2, 3)
    pairs = [
        s.layers(fp8_weights(E, hidden, width, device), random_placement(rng, sizes), batch_invariant=True)
        for hidden, width in [(256, 128), (101, 40)]
    ]
    for turn in range(8):
        for layer, _ in pairs:
            layer.rebalance(placement := random_placement(rng, sizes))
            assert layer.placement == placement and layer.local_experts == placement[s.rank]
        for (layer, alone), hidden in zip(pairs, (256, 101), strict=True):
            batch = s.tokens((16, 9, 12), hidden)
            assert same_bits(layer(*batch, LAYOUTS[turn % 2]), alone(*batch))

    # What is saved or loaded afterwards follows the new placement.
    (layer, alone), batch, weights = pairs[0], s.tokens((30,)), s.weights()
    again = Experts(E, 256, 128, group, top_k=3, placement=layer.placement, batch_invariant=True, device=device)
    again.load_state_dict(layer.state_dict())
    assert same_bits(again(*batch), alone(*batch))
    for each in (layer, alone):
        each.load_weights(*weights)
    assert same_bits(layer(*batch), alone(*batch))


def test_outputs_keep_their_bits_across_random_moves_of_several_layers(device):
    run_ranks(_random_moves, 3, device)


def _level_load(group, device):
    s, experts = Subject(group, device, "auto"), 12
    spare = plan_placement([1] * experts, s.size, spare_slots=3)
    layer = s.layer(float_weights(experts, 128, 128, device), placement=spare, max_tokens=600)
    x, _, routed = s.tokens((600,), 128)
    ids = torch.multinomial(torch.arange(1.0, experts + 1).pow(-1.5).expand(600, -1), 3).roll(s.rank, 0).to(device)

    def imbalance():
        layer.expert_load(reset=True)
        layer(x, ids, routed)
        rows = communicator_of(layer).gather(own_rows(layer), device)
        return max(rows) * len(rows) / sum(rows)

    assert imbalance() > 1.2
    layer.rebalance()
    planned = layer.placement
    assert imbalance() < 1.05
    layer.rebalance()
    layer.rebalance()  # with no load counted
    assert layer.placement == planned


def test_a_rebalance_levels_the_rows_and_an_unchanged_load_moves_nothing(device):
    run_ranks(_level_load, 3, device)


def _refused(group, device):
    s = Subject(group, device, "auto")
    layer, batch, swapped = s.layer(s.weights()), s.tokens((20,)), [[4, 1, 2, 3], [0, 5, 6]]
    want, before = layer(*batch), layer.placement
    for bad, kind, message in [
        ([[0, 1, 2], [3, 4, 5, 6]], ValueError, r"gives the ranks \[3, 4\] experts; it must keep their \[4, 3\] slots"),
        ([[0, 1, 2, 3], [3, 5, 6]], ValueError, "names expert 4 0 times"),
        ("even", TypeError, "must hold a list"),
    ]:
        with pytest.raises(kind if s.rank else PeerError, match=message if s.rank else "rank 1 cannot rebalance"):
            layer.rebalance(bad if s.rank else swapped)
    with pytest.raises(ValueError, match=r"placement .* on rank 1"):
        layer.rebalance(None if s.rank else [[6, 5, 4, 3], [2, 1, 0]])
    assert layer.placement == before and layer.expert_load().any() and same_bits(layer(*batch), want)
    with pytest.raises(ValueError, match="placement has replicas; with trainable"):
        s.layer(s.weights(), trainable=True, placement=[[0, 1, 2, 3], [3, 4, 5, 6]])
    with pytest.raises(ValueError, match="the layer is trainable"):
        s.layer(s.weights(), trainable=True).rebalance()


def test_a_bad_rebalance_raises_on_every_rank_and_changes_nothing(device):
    run_ranks(_refused, 2, device)


def test_one_rank_counts_by_id_and_has_nothing_to_move(device):
    layer = Experts.from_weights(*float_weights(4, 128, 128, device), top_k=2, placement=[[2, 0, 3, 1]])
    batch = tokens(50, 128, 4, 2, device)
    want = layer(*batch)
    assert layer.expert_load().tolist() == batch[1][batch[1] >= 0].bincount().tolist()
    layer.rebalance()
    assert not layer.expert_load().any() and same_bits(layer(*batch), want)


def test_a_move_reads_the_nearest_and_least_busy_copy():
    old, new = Placement([[0, 1], [2, 3], [0, 4], [5, 0]]), Placement([[1, 0], [2, 0], [3, 4], [5, 0]])
    assert moves_between(old, new, [0, 1, 1, 2]) == [
        Move(0, 1, 0, 0),
        Move(0, 0, 0, 1),
        Move(2, 0, 1, 1),
        Move(1, 1, 2, 0),
    ]
    assert moves_between(old, old, [0] * 4) == []
