"""`expert_load()` counts a call's rows once, however often a backward pass repeats the call."""

from functools import partial
from itertools import product

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from helpers import float_weights, tokens
from moe_runtime import Experts
from ranks import run_ranks

E, H, WIDTH, K, ROWS = 4, 128, 128, 2, 140
WAYS = {
    "plain": lambda call, *batch: call(*batch),
    "reentrant": partial(checkpoint, use_reentrant=True),
    "not reentrant": partial(checkpoint, use_reentrant=False),
}


def _counts(group, device, dispatchers):
    ranks, counted = 1 if group is None else group.size(), {}
    x, ids, weights = tokens(ROWS // K // ranks, H, E, K, device)
    ids, options = ids.clamp(min=0), {"top_k": K, "max_tokens": ROWS}
    want = (ranks * ids.flatten().bincount(minlength=E)).tolist()
    for dispatcher, trainable in product(dispatchers, (False, True)):
        masters = float_weights(E, H, WIDTH, device)
        layer = Experts.from_weights(*masters, group, dispatcher=dispatcher, trainable=trainable, **options)
        calls = {"whole": layer, "in steps": lambda *batch, layer=layer: layer.start(*batch).finish()}
        for way, call in product(WAYS, calls):
            for _ in range(3 if x.is_cuda else 1):  # the launch cache replays the last
                WAYS[way](calls[call], x.requires_grad_(), ids, weights).sum().backward()
                if (load := layer.expert_load(reset=True).tolist()) != want:
                    counted[dispatcher, trainable, way, call] = sum(load)
    assert sum(want) == ROWS and counted == {}


def test_recomputed_rows_count_once_on_one_rank(device):
    _counts(None, device, ["local"])


def test_recomputed_rows_count_once_over_a_group(device):
    run_ranks(_counts, 2, device, ["peer", "collective"])


@pytest.mark.gpu
def test_the_load_moves_with_its_layer():
    layer, batch = Experts.from_weights(*float_weights(E, H, WIDTH), top_k=K), tokens(9, H, E, K)
    layer(*batch)
    want = layer.expert_load()
    assert want.any() and torch.equal(layer.cuda().expert_load(), want)
