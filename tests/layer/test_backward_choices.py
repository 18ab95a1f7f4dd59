"""What a large training step does differently changes no bit. Here small layers are made to do the same."""

import pytest

from gradients import all_same, gradients, problem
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
