"""A program need not know that its FP8 checkpoint has a scale for each row.

Version 0.1.0 loaded every such checkpoint into blocks, with the bits that `weight_format="fp8"` gives.
"""

import pytest
import torch
from test_load_model import logits, rewrite, to_fp8

from helpers import CUDA, capture, error, float_weights, same_bits, tokens
from internals import pretend_captured, weight_addresses
from moe_kernels import quantize_weights
from moe_runtime import Experts, load_model, parallelize, sync_weights
from moe_runtime.models.parallelize import layers_of
from ranks import run_ranks
from tiny_models import tiny_model
from weight_formats import in_format

pytestmark = pytest.mark.filterwarnings("ignore:.*quantised again")
E, H, WIDTH = 6, 128, 64
OPTIONS = {"batch_invariant": True, "max_tokens": 64}
WAYS = {
    "floats": lambda layer, source, floats: layer.load_weights(*floats),
    "blocks": lambda layer, source, floats: layer.load_weights(*map(quantize_weights, floats)),
    "one by one": lambda layer, source, floats: [layer.load_expert(*each) for each in source.export_weights()],
    "state dict": lambda layer, source, floats: layer.load_state_dict(source.state_dict()),
    "sync": lambda layer, source, floats: sync_weights(Experts.from_weights(*floats, trainable=True, **OPTIONS), layer),
}


@pytest.fixture(scope="module", params=["channel", "tensor"])
def folder(request, tmp_path_factory):
    tiny_model("glm4_moe").save_pretrained(path := tmp_path_factory.mktemp("rows"))
    return rewrite(path, lambda t: to_fp8(t, request.param, "_scale"), quantization_config={"quant_method": "fp8"})


def loaded(folder, device, **options):
    """In rows, and in blocks."""
    rows, blocks = (
        load_model(folder, device=device, **OPTIONS, **options, **f) for f in ({}, {"weight_format": "fp8"})
    )
    assert [layers_of(model)[0].weight_format for model in (rows, blocks)] == ["fp8_rows", "fp8"]
    return rows, blocks


def same_state(first, second):
    ours, theirs = first.state_dict(), second.state_dict()
    return ours.keys() == theirs.keys() and all(same_bits(ours[key], theirs[key]) for key in ours)


def row_layer(device, group=None, **options):
    torch.manual_seed(1)
    weights = (in_format(weight, "fp8_rows") for weight in float_weights(E, H, WIDTH, device))
    return Experts.from_weights(*weights, group, **OPTIONS, **options)


@pytest.mark.parametrize("way", WAYS)
def test_new_weights_in_blocks_or_floats_give_the_bits_of_a_layer_in_blocks(way, device):
    layer, floats, batch = row_layer(device), float_weights(E, H, WIDTH, device), tokens(9, H, E, 2, device)
    for _ in range(4):  # on a GPU the last of these are replays
        layer(*batch)
    WAYS[way](layer, source := Experts.from_weights(*floats, **OPTIONS), floats)
    assert layer.weight_format == "fp8" and same_state(layer, source) and same_bits(layer(*batch), source(*batch))


@pytest.mark.parametrize("way", WAYS)
def test_under_a_graph_they_are_written_in_place(way, device):
    layer, floats, batch = row_layer(device), float_weights(E, H, WIDTH, device), tokens(9, H, E, 2, device)
    source, places = Experts.from_weights(*floats, **OPTIONS), weight_addresses(layer)
    assert error(layer(*batch), source(*batch)) > 1
    graph, out = capture(lambda: layer(*batch)) if device == CUDA else (pretend_captured(layer), None)
    WAYS[way](layer, source, floats)
    assert layer.weight_format == "fp8_rows" and weight_addresses(layer) == places
    assert error(layer(*batch), source(*batch)) < 0.1
    if graph:
        graph.replay()
        assert same_bits(out, layer(*batch))


def test_one_expert_leaves_the_others_as_they_were_in_blocks(folder, device):
    models, (gate_up, down) = loaded(folder, device), float_weights(1, H, WIDTH, device)
    layers_of(models[1])[0].load_expert(2, gate_up[0], down[0])
    with pytest.warns(UserWarning, match="weights in 'fp8_rows' are quantised again, to 'fp8'"):
        layers_of(models[0])[0].load_expert(2, gate_up[0], down[0])
    assert same_state(*models)


def test_the_export_is_in_blocks_unless_it_is_asked_for_as_stored(folder, device):
    rows, blocks = (layers_of(model)[0] for model in loaded(folder, device))
    for ours, theirs in zip(rows.export_weights(), blocks.export_weights(), strict=True):
        assert all(map(same_bits, (*ours.gate_up, *ours.down), (*theirs.gate_up, *theirs.down)))
    assert rows.weight_format == "fp8_rows" and next(rows.export_weights(as_stored=True)).down[1].shape == (H, 1)


@pytest.mark.parametrize("fuse_shared", [False, True])
def test_a_state_dict_opens_whole_in_either_direction(folder, fuse_shared, device):
    for target in range(2):
        models = loaded(folder, device, fuse_shared=fuse_shared)
        source = models[1 - target]
        models[target].load_state_dict(source.state_dict())
        assert same_state(*models) and same_bits(logits(models[target]), logits(source))


def test_a_refused_state_dict_leaves_the_format(device):
    layer = row_layer(device)
    stored = Experts.from_weights(*float_weights(E, H, WIDTH, device), placement=[[5, 4, 3, 2, 1, 0]]).state_dict()
    with pytest.raises(RuntimeError, match="it must hold this rank's"):
        layer.load_state_dict(stored)
    assert same_state(layer, row_layer(device))


@pytest.mark.parametrize("is_captured", [False, True])
def test_the_shared_expert_is_fused_and_takes_an_unfused_state_dict(folder, is_captured, device):
    fused, want = loaded(folder, device, fuse_shared=True)
    assert not any("shared_experts" in key for key in fused.state_dict())
    source = load_model(folder, device=device, weight_format="fp8", **OPTIONS)
    block, x = fused.model.layers[1].mlp, torch.randn(1, 40, H, device=device)
    with torch.no_grad():
        assert error(block(x), source.model.layers[1].mlp(x)) < 0.1
        for tensor in layers_of(fused)[0].buffers():
            tensor.zero_()
        if is_captured:
            pretend_captured(layers_of(fused)[0])
        fused.load_state_dict(source.state_dict())
        assert error(block(x), source.model.layers[1].mlp(x)) < 0.1 and same_state(fused, want) != is_captured


def test_a_trainer_feeds_it(folder, device):
    trainer = parallelize(tiny_model("glm4_moe").to(device), trainable=True, **OPTIONS)
    sync_weights(trainer, server := loaded(folder, device)[0])
    assert same_bits(logits(server), logits(trainer))


def _two_ranks(group, device):
    layer, want, batch = row_layer(device, group), row_layer(device), tokens(9, H, E, 2, device)
    floats = float_weights(E, H, WIDTH, device)
    for each in [want, layer][: 1 + group.rank()]:  # only the rank that holds it
        each.load_expert(4, floats[0][4], floats[1][4])
    layer.rebalance([[4, 1, 5], [0, 2, 3]])
    assert same_bits(layer(*batch), want(*batch))

    trainer = Experts.from_weights(*floats, trainable=True, **OPTIONS)
    layer = row_layer(device, group)
    layer.warmup()
    if group.rank():
        pretend_captured(row_layer(device, workspace=layer.workspace))
    sync_weights(None if group.rank() else trainer, layer, group)
    assert error(layer(*batch), trainer(*batch).detach()) < 0.1
    assert layer.weight_format == ("fp8", "fp8_rows")[group.rank()]
    with pytest.raises(ValueError, match="weight_format is 'fp8' on rank 0 and 'fp8_rows' on rank 1"):
        layer.rebalance([[4, 1, 5], [0, 2, 3]])


def test_ranks_whose_formats_have_come_apart(device):
    run_ranks(_two_ranks, 2, device)
