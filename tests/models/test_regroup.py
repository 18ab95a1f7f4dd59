"""`regroup`, on real process groups: a rank leaves, the others go on, and one joins."""

import random
import shutil
from functools import partial
from itertools import chain

import pytest
import torch
import torch.distributed as dist

from helpers import error, float_weights, same_bits, tokens
from moe_runtime import Experts, load_model, regroup
from moe_runtime.layer.regrouping import placement_near
from moe_runtime.models.parallelize import layers_of
from ranks import run_ranks
from tiny_models import save_checkpoint

OPTIONS = {"batch_invariant": True, "max_tokens": 16, "max_decode_tokens": 4}


def test_a_placement_is_even_and_complete_and_moves_few_experts():
    rng = random.Random(0)
    for _ in range(300):
        experts, ranks = rng.randint(1, 12), rng.randint(1, 5)
        spare = rng.randint(0, experts * (ranks - 1))
        held = [rng.sample(range(experts), rng.randint(0, experts)) for _ in range(ranks)]
        placement = placement_near(held, experts, spare)
        sizes = list(map(len, placement))
        assert set(chain(*placement)) == set(range(experts)) and sum(sizes) == experts + spare
        assert max(sizes) - min(sizes) <= 1
    assert placement_near([[0, 1], [4, 5]], 6, 0) == [[0, 1, 2], [3, 4, 5]]
    assert placement_near([[0, 1, 2], [], [3, 4, 5]], 6, 0) == [[0, 1], [2, 5], [3, 4]]


@torch.no_grad()
def logits_of(model, rank):
    return model(torch.arange(3 + rank, device=model.device)[None] * 7).logits


def _lose_and_gain(world, device, folder, options):
    """Rank 0 is lost, and comes back as a new rank. The checkpoint is read only while it is away."""
    rank, pair, again = world.rank(), dist.new_group([1, 2]), dist.new_group([0, 1, 2])
    want, move = logits_of(load_model(folder, device=device, **options), rank), partial(regroup, optimizers=[])
    model = load_model(folder, world, device=device, **options)
    assert same_bits(logits_of(model, rank), want)
    if rank:
        before = layers_of(model)[0].local_experts
        with pytest.raises(ValueError, match=r"no rank holds layer 0's experts \[0, 1\]; pass a checkpoint"):
            move(model, pair)
        move(model, pair, folder)
        assert set(before) < set(layers_of(model)[0].local_experts) and same_bits(logits_of(model, rank), want)
    else:
        model = load_model(folder, device=device, without_experts=True, **options)
        assert all(buffer.is_meta for layer in layers_of(model) for buffer in layer.buffers())
    layers_of(model)[0].layout = "masked" if rank else "auto"
    move(model, again, spare_slots=0 if options.get("trainable") else 3, joining=rank == 0)
    layers_of(model)[0].layout = "auto"
    assert same_bits(logits_of(model, rank), want) and layers_of(model)[0].group is again
    if not options.get("trainable"):
        for layer in layers_of(model):
            layer.rebalance()
        assert same_bits(logits_of(model, rank), want)
    move(model, None, folder)
    assert same_bits(logits_of(model, rank), want) and layers_of(model)[0].dispatcher == "local"


@pytest.mark.parametrize(
    "family, options", [("qwen2_moe", {"fuse_shared": True}), ("gpt_oss", {}), ("qwen3_moe", {"trainable": True})]
)
def test_a_model_gives_the_same_bits_without_a_rank_and_with_a_new_one(tmp_path, device, family, options):
    run_ranks(_lose_and_gain, 3, device, save_checkpoint(tmp_path, family), OPTIONS | options)


def _from_replicas(world, device):
    rank, pair, weights = world.rank(), dist.new_group([0, 2]), [w.to(device) for w in float_weights(4, 128, 128)]
    batch = [part.to(device) for part in tokens(5, 128, 4, 2)]
    layer = Experts.from_weights(*weights, world, placement=[[0, 1], [1, 2], [2, 3]], **OPTIONS)
    want = layer(*batch)
    if rank != 1:
        with pytest.raises(Exception, match="spare_slots is 5"):  # on one rank only, and the other does not hang
            regroup(layer, pair, spare_slots=5 * (rank == 0))
        regroup(layer, pair)
        assert layer.placement == [[0, 1], [2, 3]] and same_bits(layer(*batch), want)


def test_replicas_need_no_checkpoint(device):
    run_ranks(_from_replicas, 3, device)


def _training(world, device):
    """Rank 0 trains alone, and then rank 1 joins. Together they take the steps that one rank would."""
    rank, weights = world.rank(), [w.to(device) for w in float_weights(4, 128, 128)]
    batch = [part.to(device) for part in tokens(5, 128, 4, 4)]
    alone, layer = (Experts.from_weights(*weights, trainable=True, **OPTIONS) for _ in range(2))
    optimizers = {each: torch.optim.AdamW(each.parameters(), 0.01) for each in (alone, layer)}

    def step(each, count=5):
        optimizers[each].zero_grad()
        each(*(part[:count] for part in batch)).square().sum().backward()
        optimizers[each].step()

    for each in [alone, layer][: 2 - rank] * 2:
        step(each)
    with pytest.raises(ValueError, match="optimizers is None"):
        regroup(layer, world, joining=rank == 1)
    regroup(layer, world, joining=rank == 1, optimizers=[optimizers[layer]])
    before = layer.down.detach().clone()
    assert same_bits(before, alone.down.detach()[layer.local_experts])
    step(alone), step(layer, 5 * (rank == 0))
    assert error(layer.down - before, alone.down[layer.local_experts] - before) < 0.02

    factored = torch.optim.Adafactor(layer.parameters())
    factored.step()
    with pytest.raises(ValueError, match="neither a tensor like the experts' weights"):
        regroup(layer, world, optimizers=[factored])


def test_a_joining_rank_gets_the_trained_weights_and_the_optimisers_state(device):
    run_ranks(_training, 2, device)


def test_a_failed_regroup_loses_nothing(tmp_path):
    folder = save_checkpoint(tmp_path / "model")
    want, model = logits_of(load_model(folder), 0), load_model(folder, without_experts=True)
    with pytest.raises(ValueError, match="it must have the model's 2"):
        regroup(model, None, save_checkpoint(tmp_path / "other", num_hidden_layers=1))
    regroup(model, None, folder)
    shutil.rmtree(folder)
    for arguments, message in [((model, 3), "group is 3"), ((torch.nn.ReLU(), None), "without Experts")]:
        with pytest.raises((TypeError, ValueError), match=message):
            regroup(*arguments)
    regroup(model, None, folder)
    assert same_bits(logits_of(model, 0), want)
