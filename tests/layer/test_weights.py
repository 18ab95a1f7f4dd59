"""The ways in which a layer gets its weights."""

import copy

import pytest
import torch

from helpers import float_weights, fp8_weights, same_bits, strided, tokens
from moe_runtime import Experts

E, H, WIDTH, K = 4, 200, 136, 2
LIMITS = {"top_k": K, "max_tokens": 32}


@pytest.fixture
def batch(device):
    return tokens(20, H, E, K, device)


def test_pairs_are_stored_bit_for_bit(device):
    gate_up, down = fp8_weights(E, H, WIDTH, device)
    state = Experts.from_weights(gate_up, down, **LIMITS).state_dict()
    held = [state[f"_weights.{name}_{part}"] for name in ("gate_up", "down") for part in ("values", "scales")]
    assert all(same_bits(a, b) and a.data_ptr() != b.data_ptr() for a, b in zip(held, (*gate_up, *down), strict=True))


@pytest.mark.parametrize("rearrange", [lambda t: t, strided], ids=["dense", "strided"])
def test_from_local_aliases_its_shards(device, batch, rearrange):
    gate_up, down = (tuple(map(rearrange, pair)) for pair in fp8_weights(E, H, WIDTH, device))
    layer = Experts.from_local(gate_up, down, **LIMITS)
    before = layer(*batch)
    assert same_bits(before, Experts.from_weights(gate_up, down, **LIMITS)(*batch))
    down[1].mul_(2)
    assert same_bits(layer(*batch), 2 * before)


def test_from_local_quantises_float_shards(device, batch):
    weights = float_weights(E, H, WIDTH, device)
    assert same_bits(Experts.from_local(*weights, **LIMITS)(*batch), Experts.from_weights(*weights, **LIMITS)(*batch))


@pytest.mark.parametrize("to_empty", [False, True])
def test_meta_layer_loads_expert_by_expert_and_names_what_is_missing(device, batch, to_empty):
    gate_up, down = float_weights(E, H, WIDTH, "cpu" if to_empty else device)
    with torch.device("meta"):
        layer = Experts(E, H, WIDTH, **LIMITS)
    with pytest.raises(ValueError, match="meta device"):
        layer(*batch)
    if to_empty:
        layer.to_empty(device=device)
    for expert in (0, 1, 3):
        layer.load_expert(expert, gate_up[expert], down[expert])
    with pytest.raises(ValueError, match=r"experts \[2\] have no weights"):
        layer(*batch)
    layer.load_expert(2, gate_up[2], down[2])
    assert same_bits(layer(*batch), Experts.from_weights(gate_up, down, device=device, **LIMITS)(*batch))


def test_a_large_layer_tells_its_workspace_without_allocating():
    layer = Experts(256, 7168, 2048, device="meta")
    assert 2**30 < layer.workspace_bytes < 2**31
    assert all(buffer.is_meta for buffer in layer.buffers())


def test_a_refused_load_changes_nothing(device, batch):
    layer = Experts.from_weights(*fp8_weights(E, H, WIDTH, device), **LIMITS)
    want, (gate_up, down) = layer(*batch), fp8_weights(E, H, WIDTH, device)
    for args, message in [
        ((gate_up, (down[0], torch.ones(E, H, 1, device=device))), "down has the format fp8_rows"),
        ((gate_up, (down[0], torch.ones(E, H, 2, device=device))), r"down\[1\] \(one scale per 128x128 block\)"),
        ((gate_up, down[0]), "down is an FP8 tensor without scales"),
        (float_weights(E - 1, H, WIDTH), r"gate_up has shape \[3, 272, 200\]; it must be \[4, 272, 200\]"),
        (float_weights(E, H, WIDTH, "meta"), "meta device"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            layer.load_weights(*args)
    with pytest.raises(ValueError, match="expert is 4; it must be from 0 to 3"):
        layer.load_expert(E, torch.zeros(2 * WIDTH, H), torch.zeros(H, WIDTH))
    assert same_bits(layer(*batch), want)


def test_casts_moves_copies_and_state_dicts_keep_the_bits(device, batch):
    weights = fp8_weights(E, H, WIDTH)
    layer = Experts.from_weights(*weights, device=device, **LIMITS)
    want = layer(*batch)
    assert same_bits(Experts.from_weights(*weights, **LIMITS).to(device, torch.bfloat16).half()(*batch), want)
    assert same_bits(copy.deepcopy(layer)(*batch), want)
    fresh = Experts(E, H, WIDTH, device=device, **LIMITS)
    fresh.load_state_dict(layer.state_dict())
    assert same_bits(fresh(*batch), want)


def test_a_state_dict_with_other_or_unloaded_experts_is_refused():
    layer = Experts(E, H, WIDTH, **LIMITS)
    moved = Experts.from_weights(*fp8_weights(E, H, WIDTH), placement=[[1, 0, 2, 3]], **LIMITS)
    for source in (moved, layer):
        with pytest.raises(RuntimeError, match=r"it must hold this rank's, \[0, 1, 2, 3\]"):
            layer.load_state_dict(source.state_dict())
