import pytest
import torch
from torch.nn.functional import silu

from helpers import CUDA, FP8, error, numbers, random_fp8, same_bits, strided
from kernel_checks import check_gemm, check_swiglu, laid_out, products
from moe_kernels import grouped_gemm, grouped_swiglu, tiles

# (counts, N, K). The counts reach every accumulator, both kinds of pair and the edges between them.
CASES = [
    ([1], 1, 1),
    ([0, 0], 128, 128),
    ([5, 0, 16, 17, 32, 33, 64, 65], 256, 256),
    ([128, 129, 192, 193, 256, 257, 700], 384, 640),
    ([8, 3, 0, 8], 512, 576),
    ([30, 300, 1], 100, 200),
    ([70, 2, 400], 200, 96),
    ([2500, 90], 520, 128),
    ([0, 1, 2, 20] * 50, 136, 136),
]


@pytest.mark.parametrize("check", [check_gemm, check_swiglu])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("counts, n, k", CASES)
def test_case_table(device, check, masked, counts, n, k):
    check(counts, n, k, masked, device)


@pytest.mark.parametrize("capacity", [8, 16, 32, 7])
def test_small_masked_capacities(device, capacity):
    for check in (check_gemm, check_swiglu):
        check([capacity, 1, capacity], 256, 384, True, device)


def test_depth_that_is_no_multiple_of_128(device):
    check_gemm([4096], 7168, 576, False, device)


def test_128_groups(device):
    check_gemm([16] * 128, *((768, 4096) if device.type == "cuda" else (96, 512)), False, device)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("rearrange", [strided, lambda t: t.mT.contiguous().mT], ids=["strided", "transposed"])
def test_any_strides_give_the_same_bits(device, masked, rearrange):
    x, _, live = laid_out([140, 9], 256, masked, device)
    weights, counts = random_fp8(2, 272, 256, block_rows=128, device=device), torch.tensor([140, 9], device=device)
    want = grouped_gemm(x, weights, counts)
    out = rearrange(torch.zeros_like(want))
    grouped_gemm(tuple(map(rearrange, x)), tuple(map(rearrange, weights)), strided(counts.int()), out)
    assert same_bits(out[live], want[live]) and not out[~live].any()


def test_output_rows_without_alignment(device):
    x, weights = random_fp8(200, 128, device=device), random_fp8(1, 257, 128, block_rows=128, device=device)
    out = grouped_gemm(x, weights, torch.tensor([200], device=device))
    assert out.is_contiguous() and error(out, numbers(x) @ numbers(weights, 128)[0].T) < 4e-3


@pytest.mark.parametrize("n", [256, 200])
def test_separate_gate_and_up(device, n):
    x, counts = random_fp8(150, 256, device=device), torch.tensor([150], device=device)
    gate, up = (random_fp8(1, n, 256, block_rows=128, device=device) for _ in range(2))
    want = silu(products(x, [slice(None)], gate)) * products(x, [slice(None)], up)
    assert error(numbers(grouped_swiglu(x, (gate, up), counts)), want) < 0.035


def test_every_fp8_code_and_scale_is_used_exactly(device):
    codes = torch.arange(256, dtype=torch.uint8, device=device)
    codes[127::128] = 0  # the two NaNs
    weights = codes.view(FP8).view(1, 256, 1), torch.tensor([[[0.3], [1.7]]], device=device)
    x = torch.ones(1, 1, device=device).to(FP8), torch.ones(1, 1, device=device)
    out = grouped_gemm(x, weights, torch.tensor([1], device=device))
    assert torch.equal(out[0], numbers(weights, 128).flatten().bfloat16())


@pytest.mark.gpu
@pytest.mark.parametrize("n", [256, 200])
def test_a_row_has_the_same_bits_in_every_kind_of_tile(n):
    x, weights = random_fp8(512, 1024, device=CUDA), random_fp8(1, 2 * n, 1024, block_rows=128, device=CUDA)

    def run(rows):
        part, counts = (x[0][:rows], x[1][:rows]), torch.tensor([rows], device=CUDA)
        return grouped_gemm(part, weights, counts), *grouped_swiglu(part, weights, counts)

    whole = run(512)
    for rows in (1, 16, 30, 64, 100, 140):
        assert all(same_bits(got, want[:rows]) for got, want in zip(run(rows), whole, strict=True))


@pytest.mark.gpu
@pytest.mark.parametrize("width", tiles.WIDTHS)
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("max_sms", [None, 2, 6])
def test_every_width_gives_the_same_bits(width, masked, max_sms, monkeypatch):
    """On few SMs a CTA goes from each kind of tile to the others, at every place in its ring of stages."""
    sizes = [700, 0, 130, 9, 64, 190, 300, 25, 79, 275]
    counts = torch.tensor(sizes, device=CUDA)
    for k in 100, 256, 384, 400, 640, 896:
        x, index, live = laid_out(sizes, k, masked, CUDA)
        weights = random_fp8(len(sizes), 1480, k, block_rows=128, device=CUDA)
        want = grouped_gemm(x, weights, counts)
        with monkeypatch.context() as patch:
            patch.setattr(tiles, "tile_costs", lambda _: [1 if w == width else 1e6 for w in tiles.WIDTHS] + [1])
            got = grouped_gemm(x, weights, counts, torch.zeros_like(want), max_sms=max_sms)
        assert error(got[live], products(x, index, weights)) < 4e-3
        assert same_bits(got[live], want[live]) and not got[~live].any()


@pytest.mark.gpu
@pytest.mark.parametrize("n, k", [(4096, 7168), (7168, 2048), (7168, 1920), (4096, 128)])
@pytest.mark.parametrize("sizes", [[1021], [1060], [530, 547], [255, 297, 192, 199]])
def test_two_widths_in_a_launch_give_the_same_bits_on_every_repeat(sizes, n, k):
    """All SMs store at once here, which is when a copy could start before its results are in shared memory."""
    x, _, live = laid_out(sizes, k, True, CUDA)
    weights = random_fp8(len(sizes), n, k, block_rows=128, device=CUDA)
    counts = torch.tensor(sizes, dtype=torch.int32, device=CUDA)
    want = grouped_gemm(x, weights, counts, max_sms=2)[live]
    out = torch.empty((*live.shape, n), dtype=torch.bfloat16, device=CUDA)
    for _ in range(100):
        assert same_bits(grouped_gemm(x, weights, counts, out.zero_())[live], want)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(120, 128), (3, 40, 128)])
def test_wrong_counts_on_the_device_stay_inside_the_tensors(shape):
    x, weights = random_fp8(*shape, device=CUDA), random_fp8(3, 128, 128, block_rows=128, device=CUDA)
    store = torch.zeros(3, *shape, dtype=torch.bfloat16, device=CUDA)
    grouped_gemm(x, weights, torch.tensor([-5, 2**31 - 1, 2**31 - 1], dtype=torch.int32, device=CUDA), store[1])
    assert store[1].any() and not store[0].any() and not store[2].any()


@pytest.mark.parametrize(
    "counts, shape, message",
    [
        ([-1, 2], (4, 128), "counts holds -1"),
        ([3, 2], (4, 128), "counts sums to 5"),
        ([5, 0], (2, 4, 128), "counts holds 5; no count may exceed the capacity, 4"),
        ([1, 1], (3, 4, 128), r"masked rows must be \[2, capacity"),
        ([1], (4, 128), r"counts has shape \[1\]; it must be \[2\]"),
        ([1, 1], (4, 64), r"weights\[0\] has shape \[2, 8, 128\]; it must be \[E, N, 64\]"),
    ],
)
def test_errors_name_the_argument(counts, shape, message):
    with pytest.raises(ValueError, match=message):
        grouped_gemm(random_fp8(*shape), random_fp8(2, 8, 128, block_rows=128), torch.tensor(counts))
