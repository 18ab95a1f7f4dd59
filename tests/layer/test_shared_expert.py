"""A shared expert in the routed experts' launches."""

import copy

import pytest
import torch

from accuracy import (
    assert_accurate,
    quantized_layer,
    quantized_mlp,
)
from helpers import (
    FP8_ERROR,
    error,
    float_weights,
    fp8_weights,
    layer_oracle,
    mlp_oracle,
    same_bits,
    strided,
    tokens,
)
from internals import own_rows
from moe_runtime import Experts

E, H, K = 5, 256, 3


def shared_floats(width, device):
    return tuple(weight[0] for weight in float_weights(1, H, width, device))


def shared_pairs(width, device):
    return tuple((values[0], scales[0]) for values, scales in fp8_weights(1, H, width, device))


@pytest.mark.parametrize("intermediate, width", [(128, 128), (128, 256), (128, 40), (72, 200)])
@pytest.mark.parametrize("count", [1, 700])
def test_its_output_is_added(device, intermediate, width, count):
    routed, shared = float_weights(E, H, intermediate, device), shared_floats(width, device)
    layer = Experts.from_weights(*routed, shared=shared, top_k=K, max_tokens=700)
    batch, gate = tokens(count, H, E, K, device), 2 * torch.rand(count, device=device).half()
    sparse, dense = layer_oracle(*batch, *routed), mlp_oracle(batch[0], *shared)
    assert error(layer(*batch), sparse + dense) < FP8_ERROR
    assert error(layer(*batch, shared_weights=strided(gate)), sparse + dense * gate[:, None]) < FP8_ERROR
    assert error(layer(batch[0], batch[1][:, :0], batch[2][:, :0]), dense) < FP8_ERROR
    assert own_rows(layer) == 2 * int((batch[1] >= 0).sum())
    if not intermediate % 128 and not width % 128:  # otherwise the pieces have other blocks than the whole
        want = quantized_layer(*batch, *routed) + quantized_mlp(batch[0], *shared, gate)
        assert_accurate(layer(*batch, shared_weights=gate), want)


@pytest.mark.parametrize("intermediate, width", [(72, 72), (128, 384), (256, 384)])
def test_quantised_weights_keep_their_scales(device, intermediate, width):
    shared, (x, ids, weights) = shared_pairs(width, device), tokens(20, H, E, K, device)
    layer = Experts.from_weights(*fp8_weights(E, H, intermediate, device), shared=shared, top_k=K, max_tokens=20)
    assert_accurate(layer(x, ids.fill_(-1), weights), quantized_mlp(x, *shared))


def test_every_way_to_build_or_call_it_gives_the_same_bits(device):
    routed, shared = float_weights(E, H, 128, device), shared_floats(128, device)
    options = {"top_k": K, "max_tokens": 600, "batch_invariant": True}
    batch, gate = tokens(600, H, E, K, device), torch.rand(600, device=device)
    first = Experts.from_weights(*routed, shared=shared, **options)
    want = first(*batch, shared_weights=gate)
    assert same_bits(first(*(t[:9] for t in batch), shared_weights=gate[:9]), want[:9])

    loaded, restored = (Experts(E, H, 128, shared_intermediate=128, device=d, **options) for d in ("meta", device))
    loaded.load_shared(*shared)
    loaded.load_weights(*routed)
    restored.load_state_dict(first.state_dict())
    shards = (torch.cat([whole, own[None]]) for whole, own in zip(routed, shared, strict=True))
    for layer in (
        loaded,
        restored,
        copy.deepcopy(first),
        Experts.from_local(*shards, shared_intermediate=128, **options),
        Experts.from_weights(*routed, shared=shared, **{**options, "max_tokens": 250}),
        Experts.from_weights(*routed, shared=shared, placement=[[4, 0, 3, 1, 2]], **options),
    ):
        assert sorted(layer.local_experts) == list(range(E))
        assert same_bits(layer(*batch, shared_weights=gate), want)


@pytest.mark.parametrize("count", [2, 600])
def test_no_id_names_it(device, count):
    layer = Experts.from_weights(*float_weights(E, H, 128, device), shared=shared_floats(128, device), top_k=K)
    x, ids, weights = tokens(count, H, E, K, device)
    ids[1, 1] = E
    with pytest.raises(ValueError, match="expert_ids held 5; each id must be -1 or from 0 to 4"):
        layer(x, ids, weights)
        layer.check()


def test_bad_input():
    routed, shared, batch = float_weights(E, H, 128), shared_floats(128, "cpu"), tokens(4, H, E, K)
    plain, both = (Experts.from_weights(*routed, shared=pair, top_k=K) for pair in (None, shared))
    for call, message in [
        (lambda: Experts.from_weights(*routed, shared=shared[0]), r"it must be a \(gate_up, down\) pair"),
        (lambda: Experts.from_weights(*routed, shared=(shared[0], shared[1][:, :9])), r"it must be \[256, 128\]"),
        (lambda: Experts.from_weights(*routed, shared=shared_pairs(200, "cpu")), "both multiples of 128"),
        (lambda: Experts.from_weights(*routed, shared_intermediate=-1), "shared_intermediate is -1"),
        (lambda: Experts.from_weights(*routed, shared_intermediate=64)(*batch), "load them with load_shared"),
        (lambda: plain.load_shared(*shared), "no shared expert"),
        (lambda: plain(*batch, shared_weights=torch.ones(4)), "no shared expert"),
        (lambda: both.load_shared(*shared_floats(64, "cpu")), r"it must be \[256, 256\]"),
        (lambda: both(*batch, shared_weights=torch.ones(3)), r"shared_weights has shape \[3\]; it must be \[4\]"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    with pytest.raises(RuntimeError, match="holds experts"):
        both.load_state_dict(plain.state_dict())
