import random

import pytest
import torch

from helpers import CUDA, random_fp8, same_bits, strided
from kernel_checks import check_dense
from moe_kernels import dense_gemm, grouped_gemm, tiles


@pytest.mark.parametrize(
    "m, n, k",
    [(1, 1, 1), (1, 2112, 7168), (4096, 7168, 576), (128, 2112, 640), (65, 100, 129), (256, 24, 300), (257, 520, 16)],
)
def test_case_table(device, m, n, k):
    check_dense(m, n, k, device)


@pytest.mark.parametrize("m, n, k", [(0, 8, 128), (8, 0, 128), (8, 8, 0)])
def test_empty_operands(device, m, n, k):
    out = dense_gemm(random_fp8(m, k, device=device), random_fp8(n, k, block_rows=128, device=device))
    assert out.shape == (m, n) and not out.any()


@pytest.mark.parametrize("m", [3, 300])
@pytest.mark.parametrize("rearrange", [strided, lambda t: t.mT.contiguous().mT], ids=["strided", "transposed"])
def test_any_strides_give_the_same_bits(device, m, rearrange):
    x, weights = random_fp8(m, 256, device=device), random_fp8(272, 256, block_rows=128, device=device)
    want = dense_gemm(x, weights)
    out = rearrange(torch.zeros_like(want))
    assert dense_gemm(tuple(map(rearrange, x)), tuple(map(rearrange, weights)), out) is out
    assert same_bits(out, want)


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 40, 100, 256])
def test_every_tile_gives_the_grouped_kernels_bits(m, monkeypatch):
    x, weights = random_fp8(m, 1400, device=CUDA), random_fp8(1, 1000, 1400, block_rows=128, device=CUDA)
    want = grouped_gemm(x, weights, torch.tensor([m], device=CUDA))
    outs = torch.zeros(len(tiles.skinny_choices(m)), m, 1000, dtype=torch.bfloat16, device=CUDA)
    for tile, out in zip(tiles.skinny_choices(m), outs, strict=True):
        monkeypatch.setattr(tiles, "choose_dense", lambda *_, tile=tile: tile)
        assert same_bits(dense_gemm(x, (weights[0][0], weights[1][0]), out, max_sms=3), want), tile


def test_any_shape_gets_a_tile_that_exists_and_fits():
    """test_compile shows that each of SKINNY_KERNELS is a kernel."""
    draw = random.Random(0)
    for m in [*range(1, 300), 2**31 - 1]:
        for n in 1, 2112, 2**31 - 1, draw.randint(1, 40000):
            tile = tiles.choose_dense(m, n, draw.choice([2, 78, 114, 132]))
            if tile is None:
                assert m > 64
                continue
            assert (tile.wgmma_n, tile.blocks) in tiles.SKINNY_KERNELS and tile.rows % 8 == 0 and 0 < tile.rows <= 128
            assert tile.width == tile.wgmma_n or (tile.width == 2 * tile.wgmma_n and tile.rows <= 64)
            assert 2 <= tile.stages(m) <= 8 and tile.stages(m) * tile.stage_bytes <= 180 * 1024
            row_tiles, column_tiles = tile.grid(m, n)
            assert 0 <= row_tiles * tile.rows - m < tile.rows and 0 <= column_tiles * tile.width - n < tile.width


@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"weights": random_fp8(8, 64, block_rows=128)}, ValueError, r"weights\[0\] has shape \[8, 64\]"),
        ({"weights": random_fp8(8, 128)}, ValueError, "one scale per 128x128 block"),
        ({"x": torch.ones(4, 128)}, TypeError, "x has type Tensor"),
        ({"out": torch.ones(4, 8)}, TypeError, "out has dtype torch.float32"),
        ({"out": "out"}, TypeError, "out has type str"),
        ({"max_sms": 1}, ValueError, "max_sms is 1; it must be at least 2"),
        ({"max_sms": []}, TypeError, r"max_sms is \[\]"),
    ],
)
def test_errors_name_the_argument(change, error, message):
    with pytest.raises(error, match=message):
        dense_gemm(**{"x": random_fp8(4, 128), "weights": random_fp8(8, 128, block_rows=128), **change})
