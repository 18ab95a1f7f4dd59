import pytest
import torch

from helpers import CUDA, capture, numbers, random_fp8, same_bits, strided
from kernel_checks import check_grouped_wgrad, check_wgrad, close, k_grouped
from moe_kernels import grouped_weight_gradient, weight_gradient
from moe_kernels.backend import kernels_for

modes = pytest.mark.parametrize("mode", ["add", "fp32", "bf16"])


@modes
@pytest.mark.parametrize("m, n, k", [(1, 1, 1), (256, 128, 128), (300, 2112, 576), (2400, 520, 130), (5, 8, 0)])
def test_dense(device, mode, m, n, k):
    check_wgrad(m, n, k, mode, device)


@pytest.mark.parametrize("m", [16, 27, 32])
def test_few_rows(device, m):
    check_wgrad(m, 5744, 7936 if device.type == "cuda" else 256, "add", device)


@modes
@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize(
    "sizes, m, n",
    [
        ([0, 0], 8, 8),
        ([1, 0, 127, 128, 129, 0, 16, 700], 300, 264),
        ([256] * 8, 16, 2048),
        ([3, 0, 200, 17] * 20, 40, 33),
    ],
)
def test_grouped(device, mode, flat, sizes, m, n):
    check_grouped_wgrad(sizes, m, n, flat, mode, device)


def test_one_pair_of_ctas_walks_many_groups(device):
    check_grouped_wgrad([5, 130, 0, 64] * 30, 24, 24, True, "fp32", device, max_sms=2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_operands_by_k_blocks_give_the_same_bits(device, dtype):
    operands = random_fp8(300, 1024, device=device), random_fp8(136, 1024, device=device)
    sizes = torch.tensor([256, 0, 128, 512], dtype=torch.int32, device=device)
    want = grouped_weight_gradient(*operands, sizes, torch.empty(4, 300, 136, dtype=dtype, device=device))
    a, b = ((values.unflatten(1, (8, 128)).transpose(0, 1).contiguous(), scales) for values, scales in operands)
    kernels_for(device).weight_gradient(a, b, sizes, got := torch.full_like(want, torch.nan), False)
    assert same_bits(got, want)


def test_the_last_group_needs_no_padding(device):
    a, b = random_fp8(8, 133, device=device), random_fp8(16, 133, device=device)
    out = grouped_weight_gradient(a, b, torch.tensor([100, 5, 0], device=device))
    assert out.dtype == torch.float32 and close(out[1], numbers(a)[:, 128:] @ numbers(b)[:, 128:].T, 1e-3)


@pytest.mark.parametrize("flat", [False, True])
def test_any_strides_give_the_same_bits(device, flat):
    (a, _), (b, _) = (k_grouped(rows, [70, 300], flat, device) for rows in (40, 136))
    sizes = torch.tensor([70, 300], dtype=torch.int32, device=device)
    want = grouped_weight_gradient(a, b, sizes)
    out = strided(torch.zeros_like(want))
    grouped_weight_gradient(tuple(map(strided, a)), tuple(map(strided, b)), strided(sizes), out, accumulate=True)
    assert same_bits(out, want)


@pytest.mark.gpu
def test_a_hundred_repeats_give_the_same_bits():
    sizes = [128, 128, 256, 256, 128, 256, 256, 256]
    (a, _), (b, _) = (k_grouped(rows, sizes, True, CUDA) for rows in (768, 2048))
    sizes, start = torch.tensor(sizes, dtype=torch.int32, device=CUDA), torch.randn(8, 768, 2048, device=CUDA)
    first, *others = (grouped_weight_gradient(a, b, sizes, start.clone(), accumulate=True) for _ in range(100))
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.gpu
def test_a_graph_replays_with_other_sizes():
    a, b = random_fp8(300, 1024, device=CUDA), random_fp8(256, 1024, device=CUDA)
    sizes = torch.tensor([128, 300, 200], dtype=torch.int32, device=CUDA)
    grouped_weight_gradient(a, b, sizes)
    graph, out = capture(lambda: grouped_weight_gradient(a, b, sizes))
    for new in [0, 1000, 0], [5, 6, 700]:
        sizes.copy_(torch.tensor(new))
        graph.replay()
        on_cpu = [tuple(part.cpu() for part in pair) for pair in (a, b)]
        assert close(out.cpu(), grouped_weight_gradient(*on_cpu, sizes.cpu()), 1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("flat", [False, True])
def test_wrong_sizes_on_the_device_are_cut_to_the_tensors(flat):
    (a, (left,)), (b, (right,)) = (k_grouped(rows, [256], flat, CUDA) for rows in (8, 16))
    out = grouped_weight_gradient(a, b, torch.tensor([-5, 2**31 - 1, 2**31 - 1], dtype=torch.int32, device=CUDA))
    assert close(out[1], left @ right.T, 1e-3) and not out[::2].any()


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize("flat", [False, True])
def test_operands_and_an_output_past_2_to_the_31_elements(flat):
    (a, left), (b, right) = ((pair, numbers(pair)) for pair in (random_fp8(r, 4096, device=CUDA) for r in (7168, 4096)))
    a, b = (((v.flatten() if flat else v).view(torch.uint8).tile(80).view(v.dtype), s.tile(80)) for v, s in (a, b))
    out = grouped_weight_gradient(a, b, torch.full((80,), 4096, device=CUDA))
    assert min(out.numel(), a[0].numel()) > 2**31 and close(out[0], left @ right.T, 1e-3)
    assert all(torch.equal(out[0], other) for other in out)


FLAT = k_grouped(4, [16, 16], True, "cpu")[0]


@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"sizes": [-1, 2]}, ValueError, "sizes holds -1"),
        ({"sizes": [129, 1]}, ValueError, "sizes needs a K of 257, as groups start on multiples of 128; a has 256"),
        ({"b": random_fp8(8, 128)}, ValueError, r"b\[0\] has shape \[8, 128\]; it must be \[N, 256\]"),
        ({"out": None, "accumulate": True}, ValueError, "out is None"),
        ({"out": torch.ones(2, 4, 8).bfloat16(), "accumulate": True}, TypeError, "it must be torch.float32"),
        ({"a": FLAT}, ValueError, r"b\[0\] has shape \[8, 256\]; it must be \[size\]"),
        ({"a": (FLAT[0][:-4], FLAT[1])}, ValueError, "a multiple of 16 times its 4 rows"),
        ({"a": FLAT, "b": (FLAT[0][:64], FLAT[1])}, ValueError, r"b\[0\] has shape \[64\]; it must be \[128\]"),
    ],
)
def test_errors_name_the_argument_and_leave_the_output(change, error, message):
    out = torch.ones(2, 4, 8)
    arguments = {"a": random_fp8(4, 256), "b": random_fp8(8, 256), "sizes": [1, 1], "out": out, **change}
    with pytest.raises(error, match=message):
        grouped_weight_gradient(**{**arguments, "sizes": torch.tensor(arguments["sizes"])})
    assert (out == 1).all()


def test_only_groups_may_be_flat():
    with pytest.raises(ValueError, match=r"it must be \[M, K\]"):
        weight_gradient(FLAT, FLAT)
