"""Weights that have arrived only in part are never served."""

import copy
import os
from unittest import mock

import pytest
import torch
from torch import nn

from helpers import CUDA, capture, float_weights, same_bits, tokens
from moe_runtime import Experts, PeerError, sync_weights
from ranks import run_ranks


def new_model(device, seed, **options):
    torch.manual_seed(seed)
    layers = [Experts.from_weights(*float_weights(4, 128, 128, device), top_k=2, **options) for _ in range(2)]
    return nn.ModuleList([*layers, nn.Linear(2, 2, device=device)])


def failing(owner, method, after, failure):
    """Calls `failure` in place of the method, once that has run so often."""
    real, calls = getattr(owner, method), iter(range(1 << 30))
    return mock.patch.object(owner, method, lambda *a, **k: real(*a, **k) if next(calls) < after else failure())


def interrupt():
    raise KeyboardInterrupt


def assert_refuses_until_synced(target, source, batch):
    for layer in target[:2]:
        for call in layer, lambda *inputs, layer=layer: layer.start(*inputs).finish():
            with pytest.raises(ValueError, match="have no weights"):
                call(*batch)
        with pytest.raises(RuntimeError, match="sync_weights has failed half-way"):
            layer.check()
    with pytest.raises(ValueError, match="lacks weights"):
        sync_weights(target, copy.deepcopy(target))
    sync_weights(source, target)
    for ours, theirs in zip(target[:2], source[:2], strict=True):
        assert same_bits(ours(*batch), theirs(*batch).detach())
        ours.check()


def _loses_its_trainer(group, device):
    source, target, batch = new_model(device, 0, trainable=True), new_model(device, 1), tokens(9, 128, 4, 2, device)
    if group.rank() == 1:
        with failing(source[1].down, "detach", 0, lambda: os._exit(1)):  # between the two layers
            sync_weights(source, None, group)
    for _ in range(4):  # on a GPU the last of these are replays
        for layer in target[:2]:
            layer(*batch)
    with pytest.raises(PeerError):
        sync_weights(None, target, group, timeout=20)
    assert_refuses_until_synced(target, source, batch)


def test_a_target_that_loses_its_trainer_raises_until_a_sync_completes(device):
    run_ranks(_loses_its_trainer, 2, device, survivors=1)


def test_an_interrupt_after_the_last_expert_counts_too(device):
    source, target, batch = new_model(device, 0, trainable=True), new_model(device, 1), tokens(9, 128, 4, 2, device)
    with failing(source[2].bias, "detach", 0, interrupt), pytest.raises(KeyboardInterrupt):
        sync_weights(source, target)
    assert_refuses_until_synced(target, source, batch)


@pytest.mark.parametrize("trainable", [False, True])
def test_an_interrupted_load_leaves_no_mix_that_runs(device, trainable):
    layer, batch = new_model(device, 0, trainable=trainable)[0], tokens(9, 128, 4, 2, device)
    weights = float_weights(4, 128, 128, device)
    with failing(type(layer._store), "load", 2, interrupt), pytest.raises(KeyboardInterrupt):
        layer.load_weights(*weights)
    with pytest.raises(ValueError, match=r"experts \[2, 3\] have no weights"):
        layer(*batch)
    layer.load_weights(*weights)
    assert same_bits(layer(*batch).detach(), Experts.from_weights(*weights, top_k=2)(*batch))


@pytest.mark.gpu
def test_a_graph_gives_nan_until_a_sync_completes():
    source, target, batch = new_model(CUDA, 0, trainable=True), new_model(CUDA, 1), tokens(9, 128, 4, 2, CUDA)
    target[0](*batch)
    graph, out = capture(lambda: target[0](*batch))
    with failing(Experts, "load_expert", 2, interrupt), pytest.raises(KeyboardInterrupt):
        sync_weights(source, target)
    graph.replay()
    assert out[(batch[1] >= 0).any(1)].isnan().all()
    sync_weights(source, target)
    graph.replay()
    assert same_bits(out, source[0](*batch).detach())
