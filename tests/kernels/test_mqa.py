import pytest
import torch

from helpers import CUDA, capture, same_bits, strided
from kernel_checks import all_logits, check_mqa, check_paged, close, paged, random_indexer
from moe_kernels import mqa_logits, paged_mqa_logits

sizes = pytest.mark.parametrize("heads, depth", [(heads, depth) for heads in (32, 64) for depth in (32, 64, 128)])


@sizes
@pytest.mark.parametrize("fill", [False, True])
def test_causal(device, heads, depth, fill):
    check_mqa([0] * 37, list(range(664, 701)), 700, heads, depth, device, fill=fill)


@pytest.mark.parametrize("relative", [False, True])
@pytest.mark.parametrize("columns", [1, 100, 300, 9000])
def test_odd_ranges_are_cut_to_the_keys_and_the_output(device, relative, columns):
    starts, ends = [0, 5, 64, 200, -4, 299, 300, 2**31 - 1, 7], [0, 3, 128, 2**31 - 1, 9, 300, 400, 5, -(2**31)]
    check_mqa(starts, ends, 300, 64, 128, device, columns, dtype=torch.bfloat16, relative=relative)


def test_less_work_than_sms(device):
    check_mqa([0], [1], 1, 64, 128, device)
    check_paged([1], 1, 64, 128, device)


def test_more_queries_than_threads(device):
    check_mqa([i // 100 * 3 for i in range(6000)], [i // 30 for i in range(6000)], 200, 64, 32, device)
    check_paged([i % 5 * 40 for i in range(700)], 1, 32, 32, device)


@sizes
@pytest.mark.parametrize("next_n, per_query", [(1, False), (2, True), (3, False), (7, True)])
def test_paged(device, heads, depth, next_n, per_query):
    check_paged([0, 64, 1, 128, 0, 65, 2600, 0], next_n, heads, depth, device, per_query, fill=next_n > 2)


def test_nothing_to_see(device):
    check_paged([0, 0], 2, 64, 128, device)
    q, weights, keys = random_indexer(3, 0, 32, 64, device)
    zeros = torch.zeros(3, dtype=torch.int32, device=device)
    assert mqa_logits(q[:0], keys, weights[:0], zeros[:0], zeros[:0]).shape == (0, 0)
    assert (mqa_logits(q, keys, weights, zeros, zeros + 2, torch.ones(3, 4, device=device)) == -torch.inf).all()


def test_any_strides_and_chunks_of_rows_give_the_same_bits(device):
    q, weights, keys = random_indexer(21, 200, 64, 64, device)
    ends = torch.arange(180, 201, device=device)
    want = mqa_logits(q, keys, weights, ends - 150, ends)
    out, keys = strided(torch.zeros_like(want)), tuple(map(strided, keys))
    for rows in slice(5), slice(5, None):
        mqa_logits(
            strided(q)[rows], keys, strided(weights)[rows], strided(ends.int() - 150)[rows], ends[rows], out[rows]
        )
    assert same_bits(out, want)
    q, cache, weights, table, _ = paged([70, 9], 2, 32, 32, device)
    inputs = q, cache, weights, torch.tensor([70, 9], dtype=torch.int32, device=device), table
    assert same_bits(paged_mqa_logits(*map(strided, inputs)), paged_mqa_logits(*inputs))


@pytest.mark.gpu
def test_a_graph_replays_with_other_lengths():
    q, cache, weights, table, want = paged([900, 900], 1, 64, 128, CUDA)
    lengths = torch.tensor([3, 3], dtype=torch.int32, device=CUDA)
    paged_mqa_logits(q, cache, weights, lengths, table)
    graph, out = capture(lambda: paged_mqa_logits(q, cache, weights, lengths, table))
    lengths.copy_(torch.tensor([0, 900]))
    graph.replay()
    assert close(out[1, :900], want[1, :900], 2e-3) and out.isfinite().sum() == 900


@pytest.mark.gpu
def test_wrong_pages_on_the_device_stay_inside_the_cache():
    q, cache, weights, table, want = paged([128, 128], 1, 64, 128, CUDA)
    table[0] = torch.tensor([-7, 2**31 - 1])
    out = paged_mqa_logits(q, cache, weights, torch.full((2,), 2**31 - 1, device=CUDA), table)
    assert out.isfinite().all() and close(out[1], want[1], 2e-3)


@pytest.mark.gpu
@pytest.mark.large
def test_an_output_past_2_to_the_31_elements():
    q, weights, keys = random_indexer(6000, 372_000, 64, 128, CUDA)
    ends = torch.arange(366_000, 372_000, device=CUDA)
    out = mqa_logits(q, keys, weights, torch.zeros_like(ends), ends)
    for row in 0, 4095, 5999:
        want = all_logits(q[row, None], weights[row, None], keys)[0]
        assert close(out[row, : ends[row]], want[: ends[row]], 2e-3) and (out[row, ends[row] :] == -torch.inf).all()


def test_errors_name_the_argument():
    q, cache, weights, table, _ = paged([70, 9], 1, 32, 32, "cpu")
    good = {"q": q, "cache": cache, "weights": weights, "context_lens": torch.tensor([70, 9]), "block_table": table}
    for change, message in [
        ({"q": q[:, :, :16]}, "q's number of heads is 16; it must be one of 32, 64"),
        ({"q": q[..., :8]}, "q's head size is 8"),
        ({"cache": cache[:, :32]}, r"cache has shape \[4, 32, 1, 36\]; it must be \[pages, 64, 1, 36\]"),
        ({"weights": weights[:1]}, r"weights has shape \[1, 32\]; it must be \[2, 32\]"),
        ({"context_lens": torch.tensor([129, 9])}, "context_lens holds 129; block_table has room for 128 keys"),
        ({"context_lens": torch.tensor([70, 65])}, r"block_table holds 1073741824 inside a context"),
        ({"out": torch.ones(3, 128)}, r"out has shape \[3, 128\]; it must be \[2, columns\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            paged_mqa_logits(**{**good, **change})
