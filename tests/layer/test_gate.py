"""Experts with biases and a clamped gate."""

import copy
import math

import pytest
import torch

from accuracy import (
    assert_accurate,
    quantized_layer,
)
from helpers import CUDA, capture, float_weights, poison, same_bits, tokens
from internals import idle_arenas
from moe_runtime import Experts, Gate, parallelize
from moe_runtime.models.model_experts import form_of
from moe_runtime.models.parallelize import experts_modules
from ranks import run_ranks
from tiny_models import tiny_model

GATE = Gate(alpha=1.702, limit=1.5, shift=1)  # a limit that many values pass


def random_weights(experts, hidden, width, device="cpu"):
    biases = torch.randn(experts, 2 * width).to(device), torch.randn(experts, hidden).to(device)
    return *float_weights(experts, hidden, width, device), biases


@pytest.mark.parametrize("gate, has_biases", [(GATE, True), (GATE, False), (None, True)])
@pytest.mark.parametrize("hidden, width, count", [(128, 128, 0), (100, 72, 1), (320, 192, 150)])
def test_a_layer_matches_the_oracle(device, gate, has_biases, hidden, width, count):
    gate_up, down, biases = random_weights(5, hidden, width, device)
    biases = biases if has_biases else None
    layer = Experts.from_weights(gate_up, down, biases=biases, gate=gate, top_k=3, max_tokens=64)
    inputs = tokens(count, hidden, 5, 3, device)
    poison(layer.workspace, device)
    got = layer(*inputs)
    assert_accurate(got, quantized_layer(*inputs, gate_up, down, gate, biases))
    assert idle_arenas(layer.workspace, device)[0].peak <= layer.workspace_bytes
    assert same_bits(layer(*inputs), got)


def test_every_way_to_load_gives_the_same_layer(device):
    (gate_up, down, biases), inputs = random_weights(4, 96, 40, device), tokens(9, 96, 4, 2, device)
    first = Experts.from_weights(gate_up, down, biases=biases, gate=GATE)
    by_expert, by_state = (Experts(4, 96, 40, gate=GATE, bias=True, device=where) for where in ("meta", device))
    for expert in range(4):
        by_expert.load_expert(expert, gate_up[expert], down[expert], [bias[expert] for bias in biases])
    by_state.load_state_dict(first.state_dict())
    local = Experts.from_local(gate_up, down, biases=biases, gate=GATE)
    for layer in (by_expert, by_state, local, copy.deepcopy(first).bfloat16()):
        assert same_bits(layer(*inputs), first(*inputs))


def _two_ranks(group, device):
    torch.manual_seed(0)
    gate_up, down, biases = random_weights(4, 128, 72, device)
    options = {"biases": biases, "gate": GATE, "batch_invariant": True, "top_k": 2, "max_tokens": 32}
    alone, sharded = (Experts.from_weights(gate_up, down, g, **options) for g in (None, group))
    inputs = tokens(5 + 9 * group.rank(), 128, 4, 2, device)
    for placement in ([[0, 1], [2, 3]], [[3, 0], [1, 2]]):
        sharded.rebalance(placement)
        assert all(same_bits(sharded(*inputs, layout), alone(*inputs)) for layout in ("contiguous", "masked"))
    with pytest.raises(ValueError, match=r"activation is .*Gate.* on rank 0 and .* on rank 1"):
        Experts(4, 128, 72, group, gate=Gate(limit=1 + group.rank()), device=device)


def test_two_ranks_give_the_bits_of_one_and_a_rebalance_moves_the_biases(device):
    run_ranks(_two_ranks, 2, device)


@pytest.mark.gpu
def test_a_graph_replays_with_new_routing_at_the_size_of_gpt_oss():
    gate_up, down, biases = random_weights(32, 2880, 2880, CUDA)
    layer = Experts.from_weights(gate_up, down, biases=biases, gate=GATE, top_k=4, max_tokens=512)
    inputs = tokens(512, 2880, 32, 4, CUDA)
    layer(*inputs)
    graph, out = capture(lambda: layer(*inputs))
    for old, new in zip(inputs, tokens(512, 2880, 32, 4, CUDA), strict=True):
        old.copy_(new)
    graph.replay()
    assert_accurate(out, quantized_layer(*inputs, gate_up, down, GATE, biases))


@pytest.mark.parametrize("settings", [{"alpha": math.nan}, {"limit": 0}, {"shift": "1"}, {"alpha": True}])
def test_a_bad_gate_is_refused(settings):
    with pytest.raises(ValueError, match=f"{next(iter(settings))} is "):
        Gate(**settings)


def test_bad_biases_are_refused_and_change_nothing():
    (gate_up, down, biases), inputs = random_weights(2, 32, 8), tokens(4, 32, 2, 2)
    layer = Experts.from_weights(gate_up, down, biases=biases)
    want = layer(*inputs)
    for bad, message in [(None, "must be a pair"), (biases[::-1], r"biases\[0\] has shape"), (biases[0], "has type")]:
        with pytest.raises((TypeError, ValueError), match=message):
            layer.load_weights(-gate_up, down, bad)
    assert same_bits(layer(*inputs), want)
    with pytest.raises(ValueError, match="bias=True"):
        Experts(2, 32, 8).load_weights(gate_up, down, biases)


def test_a_models_gate_is_read_from_it_and_tried():
    model = tiny_model("gpt_oss")
    module = experts_modules(model)[0]
    assert form_of(module).gate == Gate(1.702, 7, 1)
    own = module._apply_gate
    module._apply_gate = lambda gate_up: own(gate_up).clamp(max=20)
    with pytest.raises(ValueError, match="a gate function of its own"):
        parallelize(model)
