"""What a large training step does differently changes no bit. Here small layers are made to do the same."""

from itertools import pairwise

import pytest

from fake_device import fake_device
from gradients import all_same, gradients, problem
from helpers import CUDA, capture
from moe_kernels import launch_cache, tiles


@pytest.mark.parametrize("count, hidden, width", [(700, 256, 256), (150, 400, 512), (9, 128, 208)])
def test_gathering_the_output_gradient(device, count, hidden, width, monkeypatch):
    layer, (x, ids, *rest) = problem(device, count, hidden=hidden, width=width)
    ids[::5, 1] = -1
    want = gradients(layer, x, ids, *rest)
    monkeypatch.setattr(tiles, "_GATHERING_TILES", 0)
    launch_cache.clear()
    assert tiles.gathers_gradient(ids.numel(), hidden, width)
    assert all_same(gradients(layer, x, ids, *rest), want)


def feed(monkeypatch, ctas, left):
    monkeypatch.setattr(tiles, "plan_feeders", lambda *_: tiles.Feeders(ctas, left))
    launch_cache.clear()


def test_each_feeder_comes_just_before_its_gemm_and_leaves_it_the_other_sms(monkeypatch):
    feed(monkeypatch, 20, 5)
    with fake_device() as device:
        layer, batch = problem("cpu")
        gradients(layer, *batch)
    pairs = [pair for pair in pairwise(device.launches) if pair[0].program == "feeder"]
    assert [feeder.kernel for feeder, _ in pairs] == ["feed_plain", "feed_transposed", "feed_transposed"]
    for feeder, gemm in pairs:
        assert (feeder.ctas, gemm.ctas) == (132, 112) and gemm.fields["w_map.0"].address == feeder.fields["out"][0]
        assert gemm.fields["feed.finished"] == feeder.fields["feed.finished"] != 0


@pytest.mark.gpu
@pytest.mark.parametrize("ctas, left", [(2, 40), (28, 39), (6, 11), (2, 0)])
@pytest.mark.parametrize("count, live", [(3000, 3000), (3000, 500), (5, 5), (5, 0)])
def test_quantising_the_masters_beside_their_gemms(ctas, left, count, live, monkeypatch):
    """The masters change between the replays, so a GEMM that ran ahead of its feeder would find the wrong ones."""
    layer, batch = problem(CUDA, count, experts=40, hidden=640, width=384)
    batch[1][live:] = -1

    def change():
        for master in layer.parameters():
            master.detach().copy_(master.detach().flip(0))

    wanted = []
    for _ in range(2):
        wanted.append(gradients(layer, *batch))
        change()
    feed(monkeypatch, ctas, left)
    assert all_same(gradients(layer, *batch), wanted[0])
    graph, got = capture(lambda: gradients(layer, *batch))
    for want in wanted * 5:
        graph.replay()
        assert all_same(got, want)
        change()
