"""`plan_placement`: valid, level, few moves, and settled after one plan."""

import itertools
import random
import time
from collections import Counter

import numpy as np
import pytest
import torch

from moe_scheduling import plan_placement
from moe_scheduling.placement import even_placement


def plan(*args, **options):
    return plan_placement(*args, **options).experts_by_rank


def peak(placement, load):
    copies = Counter(itertools.chain(*placement))
    return max(sum(load[expert] / copies[expert] for expert in experts) for experts in placement)


def arrivals(old, new, ranks_a_node=1):
    nodes = [set().union(*old[first : first + ranks_a_node]) for first in range(0, len(old), ranks_a_node)]
    return sum(len(set(experts) - nodes[rank // ranks_a_node]) for rank, experts in enumerate(new))


def skewed(seed, experts=256):
    return np.random.default_rng(seed).lognormal(0, 1, experts)


def random_load(draw, experts):
    kinds = [lambda: 0, lambda: 7, lambda: draw.randrange(3), lambda: draw.paretovariate(0.5), draw.random]
    kind, scale = draw.choice(kinds), draw.choice([1, 1, 1e-200, 1e200])
    return [kind() * scale for _ in range(experts)]


def test_random_plans_are_valid_in_place_no_worse_and_settled():
    for seed in range(400):
        draw = random.Random(seed)
        experts, nodes = draw.randint(1, 24), draw.randint(1, 3)
        ranks, spare = nodes * draw.randint(1, 4), 0
        current = [[] for _ in range(ranks)]
        for expert in range(experts):
            draw.choice(current).append(expert)
        for _ in range(3):
            load, before = random_load(draw, experts), [list(ids) for ids in current]
            more = min(draw.choice([0, 0, 1, ranks, 1000]), experts * (ranks - 1) - spare)
            spare += more
            new = plan(load, ranks, spare, nodes, current)
            assert current == before, seed
            assert set().union(*new) == set(range(experts)) and sum(map(len, new)) == experts + spare, seed
            for old, ids in zip(current, new, strict=True):
                assert len(set(ids)) == len(ids) >= len(old), seed
                assert all(ids.index(expert) == old.index(expert) for expert in set(ids) & set(old)), seed
            assert more or new == current or peak(new, load) < peak(current, load), seed
            assert plan(load, ranks, spare, nodes, new) == new, seed
            current = new


@pytest.mark.parametrize("experts, ranks, spare", [(32, 4, 4), (256, 8, 0), (256, 32, 32), (256, 64, 64), (250, 7, 3)])
def test_a_skewed_load_is_levelled_with_even_memory(experts, ranks, spare):
    for seed in range(5):
        load = skewed(seed, experts)
        new = plan(load, ranks, spare)
        assert peak(new, load) <= 1.05 * load.sum() / ranks
        assert max(map(len, new)) - min(map(len, new)) <= 1


def test_small_plans_are_near_the_best_of_all():
    ratios = []
    for seed in range(30):
        load = skewed(seed, 6)
        placements = itertools.combinations_with_replacement(itertools.combinations(range(6), 3), 3)
        best = min(peak(placement, load) for placement in placements if len(set().union(*placement)) == 6)
        ratios.append(peak(plan(load, 3, 3), load) / best)
    assert np.mean(ratios) < 1.05 and max(ratios) < 1.25


def test_replicas_follow_the_hot_expert():
    current = None
    for hot in (0, 5):
        current = plan([100 if expert == hot else 1 for expert in range(8)], 4, 4, current=current)
        assert all(hot in experts for experts in current)


def test_a_small_change_moves_little_and_a_level_load_nothing():
    assert plan([3] * 8, 4) == plan([0] * 8, 4) == even_placement(8, 4).experts_by_rank
    assert arrivals([[0, 1], [2, 3], [4, 5]], plan([3, 3, 2, 2, 1, 1], 3)) == 2
    load = skewed(0)
    current = plan(load, 8, 8)
    assert plan(load * 1000, 8, 8, current=current) == current
    load[current[0]] *= 1.1
    new = plan(load, 8, 8, current=current)
    assert 0 < arrivals(current, new) <= 12 and peak(new, load) <= 1.02 * load.sum() / 8


def test_experts_leave_their_node_only_for_a_gain():
    assert arrivals([[0, 1], [2, 3], [4, 5], [6, 7]], plan([3, 3, 1, 1] * 2, 4, nodes=2), 2) == 0
    assert peak(plan(load := [3] * 4 + [1] * 4, 4, nodes=2), load) == 4
    even = even_placement(256, 32).experts_by_rank
    aware, unaware = (sum(arrivals(even, plan(skewed(s), 32, 32, nodes), 8) for s in range(5)) for nodes in (4, 1))
    assert aware < 0.6 * unaware


@pytest.mark.parametrize("spare", [0, 64])
def test_256_experts_on_64_ranks_take_under_50_ms(spare):
    seconds = []
    for seed in range(9):
        start = time.thread_time()
        plan(skewed(seed), 64, spare, 8)
        seconds.append(time.thread_time() - start)
    assert np.median(seconds) < 0.05


def test_a_load_is_a_list_an_array_or_a_tensor():
    load = [9, 8, 1, 0, 2, 3]
    forms = tuple(load), np.array(load), list(np.array(load)), torch.tensor(load), torch.tensor(load).bfloat16()
    assert all(plan(form, 2, 1) == plan(load, 2, 1) for form in forms)
    assert plan(load, 2, current=plan_placement(load, 2)) == plan(load, 2)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"load": None}, "load is None; it must be a list"),
        ({"load": []}, "load is empty"),
        ({"load": torch.ones(2, 4)}, r"load\[0\] has the type list"),
        ({"load": [1, -1]}, r"load\[1\] is -1"),
        ({"load": [1, float("nan")]}, r"load\[1\] is nan"),
        ({"load": [float("inf")]}, r"load\[0\] is inf"),
        ({"ranks": 0}, "ranks is 0"),
        ({"nodes": 3}, "nodes is 3; it must divide the 2 ranks"),
        ({"spare_slots": -1}, "spare_slots is -1"),
        ({"spare_slots": 4}, "spare_slots is 4; it must be at most 3"),
        ({"current": [[0, 1], [1, 2]]}, "spare_slots is 0; it must be at least 1"),
        ({"current": [[0, 1, 2]]}, "current lists 1 ranks"),
        ({"current": [[0], [2]]}, "current names expert 1 0 times"),
        ({"current": [[0, 1], [[2]]]}, r"current names expert \[2\]"),
        ({"current": [[0, 0], [1, 2]], "spare_slots": 1}, "a rank may hold each only once"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        plan_placement(**{"load": [1, 2, 3], "ranks": 2} | options)
