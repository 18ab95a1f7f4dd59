"""DeepGEMM's calls, as its users write them."""

import pytest
import torch

from helpers import CUDA, FP8, capture, numbers, random_fp8, same_bits
from kernel_checks import all_logits, check_padded, close, k_grouped, laid_out, paged, products, random_indexer
from moe_kernels import deep_gemm


@pytest.fixture(autouse=True)
def default_settings():
    yield
    deep_gemm.set_num_sms(0)
    deep_gemm.set_mk_alignment_for_contiguous_layout(128)


def empty(*shape, device, dtype=torch.bfloat16):
    return torch.full(shape, torch.nan, dtype=dtype, device=device)


def ints(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("c_is", ["absent", "d", "a view of d", "another"])
@pytest.mark.parametrize(
    "block_rows, recipe", [(128, {}), (1, {"recipe": (1, 1, 128)}), (1, {"recipe_a": (1, 128), "recipe_b": (1, 128)})]
)
def test_dense(device, dtype, c_is, block_rows, recipe):
    a, b = random_fp8(27, 576, device=device), random_fp8(200, 576, block_rows=block_rows, device=device)
    d = torch.randn(27, 200, device=device).to(dtype)
    c = {"absent": None, "d": d, "a view of d": d[:], "another": torch.randn_like(d)}[c_is]
    want = numbers(a) @ numbers(b, block_rows).T + (0 if c is None else c)
    deep_gemm.fp8_gemm_nt((a[0], deep_gemm.get_mn_major_tma_aligned_tensor(a[1])), b, d, c, alpha=None, **recipe)
    assert close(d, want, 4e-3)


@pytest.mark.parametrize("by_ends", [False, True])
@pytest.mark.parametrize("step", [128, 48])
@pytest.mark.parametrize("counts", [[0, 0], [128, 0, 1, 300, 256], [5000, 70], [1] * 140])
def test_contiguous(device, by_ends, step, counts):
    deep_gemm.set_mk_alignment_for_contiguous_layout(step)
    check_padded(counts, 136, 200, by_ends, device, step)


@pytest.mark.parametrize("ensure_zero_padding", [False, True])
@pytest.mark.parametrize("by_ends", [False, True])
def test_an_experts_last_tile_is_written_whole_and_a_worst_case_buffer_is_not(device, by_ends, ensure_zero_padding):
    a, b = random_fp8(640, 128, device=device), random_fp8(2, 64, 128, block_rows=128, device=device)
    ids, d = ints([0] * 100 + [-1] * 28 + [1] * 130 + [-1] * 382, device), empty(640, 64, device=device)
    options = {"use_psum_layout": by_ends, "ensure_zero_padding": ensure_zero_padding, "epilogue": None}
    deep_gemm.m_grouped_fp8_gemm_nt_contiguous(a, b, d, ints([100, 258], device) if by_ends else ids, **options)
    assert close(d[ids >= 0], products(a, [slice(100), slice(128, 258)], b), 4e-3)
    assert (d[:384][ids[:384] < 0] == 0).all()
    assert (d[384:] == 0).all() if ensure_zero_padding and not by_ends else d[384:].isnan().all()


@pytest.mark.gpu
def test_a_contiguous_graph_replays_with_another_layout():
    a, b, d = (
        random_fp8(384, 128, device=CUDA),
        random_fp8(2, 64, 128, block_rows=128, device=CUDA),
        empty(384, 64, device=CUDA),
    )
    ids = ints([0] * 384, CUDA)
    deep_gemm.m_grouped_fp8_gemm_nt_contiguous(a, b, d, ids)
    graph, _ = capture(lambda: deep_gemm.m_grouped_fp8_gemm_nt_contiguous(a, b, d, ids))
    ids.copy_(torch.tensor([99] * 128 + [1] * 200 + [-1] * 56))  # a wrong expert counts as padding
    graph.replay()
    assert close(d[128:328], products(a, [slice(0), slice(128, 328)], b), 4e-3) and not d[ids != 1].any()


@pytest.mark.parametrize("name", ["m_grouped_fp8_gemm_nt_masked", "fp8_m_grouped_gemm_nt_masked"])
def test_masked(device, name):
    a, index, live = laid_out([3, 0, 7], 256, True, device)
    b, d = random_fp8(3, 72, 256, block_rows=128, device=device), empty(3, 7, 72, device=device)
    getattr(deep_gemm, name)(a, b, d, ints([3, 0, 7], device), 4096, disable_ue8m0_cast=True)
    assert close(d[live], products(a, index, b), 4e-3)


@pytest.mark.parametrize("sizes", [[256, 0, 128], [5, 0, 200]])
def test_weight_gradients(device, sizes):
    def flat(rows):
        (values, scales), groups = k_grouped(rows, sizes, False, device)
        parts = zip(values.view(torch.uint8).split([k + -k % 128 for k in sizes], 1), sizes, strict=True)
        return (torch.cat([part[:, :k].flatten() for part, k in parts]).view(FP8), scales), groups

    (a, left), (b, right) = flat(16), flat(136)
    want = torch.stack([x @ y.T for x, y in zip(left, right, strict=True)])
    d = empty(3, 16, 136, device=device, dtype=torch.float32)
    deep_gemm.k_grouped_fp8_gemm_nt_contiguous(a, b, d, sizes, ints(sizes, device), torch.ones_like(d))
    deep_gemm.k_grouped_fp8_gemm_nt_contiguous(a, b, d, sizes, ints(sizes, device), d)
    deep_gemm.k_grouped_wgrad_gemm_fp8_fp8_fp32_nt((a[0], a[1].T.contiguous()), (b[0], b[1].T.contiguous()), d, sizes)
    assert close(d, 1 + 3 * want, 1e-3)
    a, b = random_fp8(16, 300, device=device), random_fp8(136, 300, device=device)
    deep_gemm.wgrad_gemm_fp8_fp8_fp32_nt(a, b, d[1])
    assert close(d[1], 1 + numbers(a) @ numbers(b).T, 1e-3)


def test_logits(device):
    q, weights, kv = random_indexer(2, 301, 32, 64, device)
    ranges, want = (ints([7, 100], device), ints([57, 130], device)), all_logits(q, weights, kv)
    out = deep_gemm.fp8_mqa_logits(q, kv, weights, *ranges)
    assert out.shape == (2, 301) and out.isfinite().sum() == 80 and close(out[1, 100:130], want[1, 100:130], 2e-3)
    short = deep_gemm.fp8_fp4_mqa_logits((q, None), kv, weights, *ranges, False, 50, logits_dtype=torch.bfloat16)
    newer = deep_gemm.fp8_fp4_mqa_logits((q, None), kv, weights, *ranges, 50, torch.bfloat16)
    newest = deep_gemm.fp8_fp4_mqa_logits((q, None), kv, weights, *ranges, 50, torch.bfloat16, ranges[0])
    named = deep_gemm.fp8_fp4_mqa_logits((q, None), kv, weights, *ranges, 50, torch.bfloat16, schedule_meta=ranges[0])
    assert all(other.shape == short.shape and same_bits(other[0], short[0]) for other in (newer, newest, named))
    assert short.shape == (2, 50) and same_bits(short[0], out[0, 7:57].bfloat16())


def test_paged_logits(device):
    q, cache, weights, table, want = paged([70, 2], 2, 64, 128, device)
    lengths = ints([[69, 70], [1, 2]], device)
    schedule = deep_gemm.get_paged_mqa_logits_metadata(lengths, 64, deep_gemm.get_num_sms())
    assert schedule.shape == (deep_gemm.get_num_sms() + 1, 2) and schedule.dtype == torch.int32
    old = deep_gemm.fp8_paged_mqa_logits(q, cache, weights, lengths[:, 1], table, schedule, 1000, clean_logits=True)
    new = deep_gemm.fp8_fp4_paged_mqa_logits((q, None), cache, weights, lengths, table, schedule, 1000)
    assert old.shape == (4, 1000) and old.isfinite().sum(1).tolist() == [69, 70, 1, 2]
    assert close(old[1, :70], want[1, :70], 2e-3) and same_bits(new[old.isfinite()], old[old.isfinite()])


def test_scale_layouts():
    scales = torch.rand(2, 5, 3)
    aligned = deep_gemm.transform_sf_into_required_layout(scales, 5, 300, (1, 128, 128), 2, is_sfa=True)
    assert aligned.stride() == (24, 1, 8) and torch.equal(aligned, scales)
    assert deep_gemm.utils.layout.get_mn_major_tma_aligned_tensor(aligned) is aligned
    assert deep_gemm.transform_sf_into_required_layout(scales, 600, 300, (1, 128, 128), 2, is_sfa=False) is scales
    assert deep_gemm.get_theoretical_mk_alignment_for_contiguous_layout() == 128
    with pytest.raises(ValueError, match=r"sf has shape \[2, 5, 3\]; it must be \[5, 3\]"):
        deep_gemm.transform_sf_into_required_layout(scales, 5, 300, (1, 128))


@pytest.mark.gpu
def test_the_sm_limit_reaches_every_kernel(monkeypatch):
    from moe_kernels.jit.launch import Device

    grids, launch = {}, Device.launch

    def record(self, program, kernel, params, ctas, *rest):
        grids[program] = max(ctas, grids.get(program, 0))
        return launch(self, program, kernel, params, ctas, *rest)

    monkeypatch.setattr(Device, "launch", record)
    deep_gemm.set_num_sms(2)
    test_dense(CUDA, torch.bfloat16, "absent", 128, {})
    test_masked(CUDA, "m_grouped_fp8_gemm_nt_masked")
    test_weight_gradients(CUDA, [256, 0, 128])
    test_logits(CUDA)
    test_paged_logits(CUDA)
    check_padded([300, 500], 136, 200, False, CUDA)
    assert deep_gemm.get_num_sms() == 2 and len(grids) == 6 and set(grids.values()) == {2}


@pytest.mark.parametrize(
    "layout, by_ends, message",
    [
        ([0] * 100 + [1] * 100, False, "starts an expert at row 100; that must be a multiple of 128"),
        ([2] * 200, False, "grouped_layout holds 2"),
        ([100, 50], True, r"grouped_layout\[1\] is 50"),
        ([100, 201], True, r"grouped_layout\[1\] is 201"),
    ],
)
def test_a_wrong_layout_is_named_and_nothing_is_written(layout, by_ends, message):
    a, b, d = random_fp8(200, 128), random_fp8(2, 8, 128, block_rows=128), empty(200, 8, device="cpu")
    with pytest.raises(ValueError, match=message):
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous(a, b, d, ints(layout, "cpu"), use_psum_layout=by_ends)
    assert d.isnan().all()


def test_a_wrong_operand_leaves_d_as_it_was():
    d = torch.ones(4, 8)
    with pytest.raises(ValueError, match=r"b\[0\] has shape"):
        deep_gemm.fp8_gemm_nt(random_fp8(4, 128), random_fp8(8, 256), d, torch.zeros(4, 8), (1, 1, 128))
    assert (d == 1).all()
