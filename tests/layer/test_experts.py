"""The layer on one rank."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from accuracy import (
    assert_accurate,
    quantized_layer,
)
from helpers import (
    FP8_ERROR,
    error,
    float_weights,
    fp8_weights,
    layer_oracle,
    poison,
    same_bits,
    strided,
    tokens,
)
from internals import idle_arenas, own_rows
from moe_runtime import Experts, Workspace

E, H, WIDTH, K = 6, 256, 128, 3


def make_layer(device, **options):
    torch.manual_seed(1)
    return Experts.from_weights(*float_weights(E, H, WIDTH, device), **{"top_k": K, "max_tokens": 512, **options})


@pytest.mark.parametrize("layout", ["auto", "contiguous", "masked"])
@pytest.mark.parametrize("count", [0, 1, 37, 400])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_matches_the_oracle_and_fp32(device, layout, count, dtype):
    weights, batch = float_weights(E, H, WIDTH, device), tokens(count, H, E, K, device, dtype)
    got = Experts.from_weights(*weights, top_k=K, max_tokens=512, layout=layout)(*batch)
    assert got.dtype == dtype and error(got, layer_oracle(*batch, *weights)) < FP8_ERROR
    assert_accurate(got, quantized_layer(*batch, *weights))


@pytest.mark.parametrize("seed", range(10))
def test_random_shapes_and_strides(device, seed):
    draw = random.Random(seed)
    experts, hidden, width, top_k = (draw.randint(*span) for span in [(1, 40), (16, 400), (16, 300), (1, 12)])
    weights, batch = (
        fp8_weights(experts, hidden, width, device),
        tokens(draw.randint(20, 200), hidden, experts, top_k, device),
    )
    layer = Experts.from_weights(*weights, top_k=top_k + seed % 2, max_tokens=200)
    got = layer(*batch)
    assert_accurate(got, quantized_layer(*batch, *weights))
    assert same_bits(layer(strided(batch[0]), strided(batch[1].int()), strided(batch[2])), got)


def test_minus_one_contributes_nothing_whatever_its_weight(device):
    layer, (x, ids, weights) = make_layer(device), tokens(300, H, E, K, device)
    ids[:256] = -1
    got = layer(x, ids, weights.masked_fill(ids < 0, torch.nan))
    assert not got[:256].any() and same_bits(got, layer(x, ids, weights))
    assert own_rows(layer) == 2 * int((ids >= 0).sum())
    assert not layer(x, ids[:, :0], weights[:, :0]).any()


def test_a_repeated_id_counts_each_time_at_the_limit(device):
    layer = make_layer(device, max_tokens=64, max_decode_tokens=64, layout="masked")
    x, ids, weights = tokens(64, H, E, K, device, torch.float32)
    once = layer(x, ids[:, :1].fill_(2), weights[:, :1].fill_(1))
    assert error(layer(x, ids.fill_(2), weights.fill_(1)), K * once) < 1e-2
    assert idle_arenas(layer.workspace, device)[0].used <= layer.workspace_bytes == layer.workspace.nbytes


def test_garbage_elsewhere_leaves_a_token_alone(device):
    layer, (x, ids, weights) = make_layer(device), tokens(200, H, E, K, device)
    ids[::2] = 0
    want = layer(x, ids, weights)
    x[::2] = torch.nan
    poison(layer.workspace, device)
    got = layer(x, ids, weights)
    poison(layer.workspace, device)  # no output aliases it
    assert same_bits(got[1::2], want[1::2]) and got[::2].isnan().all()


def test_bits_do_not_depend_on_batch_layout_chunks_or_placement(device):
    options = {"batch_invariant": device.type == "cpu"}
    layer, batch = make_layer(device, **options), tokens(500, H, E, K, device)
    want = layer(*batch)
    for part in (slice(1), slice(7, 40), slice(300, 428)):
        assert same_bits(layer(*(t[part] for t in batch), layout="masked"), want[part])
    assert same_bits(make_layer(device, max_tokens=70, max_decode_tokens=8, **options)(*batch), want)
    assert same_bits(make_layer(device, placement=[[5, 0, 3, 1, 2, 4]], **options)(*batch), want)


@pytest.mark.parametrize("bad", [E, -2, 2**32])
def test_a_bad_id_raises_and_the_layer_lives_on(device, bad):
    layer, (x, ids, weights) = make_layer(device), tokens(5, H, E, K, device)
    want, wrong = layer(x, ids, weights), ids.clone()
    wrong[3, 1] = bad
    for notice in (layer.check, lambda: layer(x, ids, weights)):
        if device.type == "cuda":
            layer(x, wrong, weights)
            torch.cuda.synchronize()
        with pytest.raises(ValueError, match=f"expert_ids held {bad}; each id must be -1 or from 0 to 5"):
            notice() if device.type == "cuda" else layer(x, wrong, weights)
        layer.check()
    assert same_bits(layer(x, ids, weights), want)


def test_torch_modes_change_nothing(device):
    batch = tokens(50, H, E, K, device)
    with torch.inference_mode():
        layer = make_layer(device)
        want = layer(*batch)
    assert same_bits(layer(*batch), want)
    with torch.autocast(device.type, torch.bfloat16):
        assert same_bits(layer(*batch), want)
    assert same_bits(torch.compile(lambda x, *routing: layer(x * 1, *routing) * 1, backend="eager")(*batch), want)
    torch.use_deterministic_algorithms(True)
    try:
        assert same_bits(make_layer(device)(*batch), want)
    finally:
        torch.use_deterministic_algorithms(False)


def test_layers_and_threads_share_a_workspace(device):
    workspace = Workspace()
    layers = [make_layer(device, workspace=workspace, max_tokens=limit) for limit in (512, 128)]
    assert workspace.nbytes == layers[0].workspace_bytes > layers[1].workspace_bytes
    calls = [(layers[i % 2], tokens(100, H, E, K, device)) for i in range(16)]
    want = [layer(*batch) for layer, batch in calls]
    assert len(idle_arenas(workspace, device)) == 1
    with ThreadPoolExecutor(4) as pool:
        got = list(pool.map(lambda call: call[0](*call[1]), calls))
    assert all(error(a, b) < 1e-3 for a, b in zip(got, want, strict=True))


@pytest.mark.parametrize(
    "options, message",
    [
        ({"top_k": 0}, "top_k is 0; it must be at least 1"),
        ({"max_tokens": 1.5}, "max_tokens is 1.5; it must be an integer"),
        ({"layout": "dense"}, "layout is 'dense'; it must be one of 'auto', 'contiguous', 'masked'"),
        ({"dispatcher": "mail"}, "dispatcher is 'mail'; it must be one of"),
        ({"dispatcher": "collective"}, "group is None"),
        ({"group": 2}, "group is 2"),
        ({"timeout": 0}, "timeout is 0"),
        ({"placement": [[0, 1, 2, 3, 4]]}, "placement names expert 5 0 times"),
        ({"placement": [[0, 1, 2], [3, 4, 5]]}, "placement lists 2 ranks"),
        ({"placement": [[0, 1, 2, 3, 4, 6]]}, "placement names expert 6"),
        ({"placement": [0, 1]}, "a list of expert ids for each rank"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make_layer("cpu", **options)


def test_bad_calls():
    layer, (x, ids, weights) = make_layer("cpu"), tokens(5, H, E, K)
    for args, message in [
        ((x[:, :9], ids, weights), r"x has shape \[5, 9\]; it must be \[T, 256\]"),
        ((x, ids[:4], weights), r"expert_ids has shape \[4, 3\]; it must be \[5, k\]"),
        ((x, ids.float(), weights), "expert_ids has dtype torch.float32"),
        ((x, ids, weights[:, :2]), "router_weights has shape"),
        ((x, ids.repeat(1, 2), weights.repeat(1, 2)), "expert_ids has 6 slots a token; top_k allows 3"),
        ((x.to("meta"), ids, weights), "x is on meta; it must be on cpu"),
        ((x, ids, weights, "packed"), "layout is 'packed'"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            layer(*args)
