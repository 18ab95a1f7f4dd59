import pytest
import torch

from helpers import same_bits, strided
from moe_kernels import quantize
from moe_kernels.backend import kernels_for
from moe_kernels.formats import PROGRESS_WORDS, empty_quantized, empty_rows
from moe_kernels.records import PermutedRows, Routing

SHAPES = [(0, 2, 4), (1, 1, 1), (7, 3, 5), (300, 8, 128), (1100, 11, 3), (40, 2, 700)]  # tokens, slots, groups


def sort_by_expert(ids, groups, **options):
    slot_to_row = torch.full(ids.shape, -9, dtype=torch.int32, device=ids.device)
    counts = torch.full((groups,), -9, dtype=torch.int32, device=ids.device)
    kernels_for(ids.device).sort_by_expert(ids, slot_to_row, counts, **options)
    return slot_to_row, counts


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("tokens, slots, groups", SHAPES)
def test_route_is_a_stable_sort(device, tokens, slots, groups, dtype):
    ids = torch.randint(-1, groups, (tokens, slots), dtype=dtype)
    flat = ids.flatten().tolist()
    sizes = [flat.count(group) for group in range(groups)]
    free, want = [sum(sizes[:group]) for group in range(groups)], []
    for group in flat:
        want.append(free[group] if group >= 0 else -1)
        free[group] += group >= 0
    load = torch.ones(groups, dtype=torch.int64, device=device)
    slot_to_row, counts = sort_by_expert(strided(ids.to(device)), groups, load=load)
    assert slot_to_row.flatten().tolist() == want and counts.tolist() == sizes == (load - 1).tolist()


@pytest.mark.parametrize("bad", [-2, 4, 2**32 + 1, -(2**63)])
def test_a_bad_id_is_skipped_and_recorded(device, bad):
    ids, table = torch.tensor([[1, bad, -1, 0]], device=device), torch.arange(10, 14, device=device).int()
    faults = torch.zeros(2, dtype=torch.int64, pin_memory=device.type == "cuda")
    assert sort_by_expert(ids, 4, fault=faults[:1])[0].tolist() == [[1, -1, -1, 0]]
    kernels_for(device).look_up(ids, table, found := torch.empty_like(ids, dtype=torch.int32), faults[1:])
    assert found.tolist() == [[11, -1, -1, 10]]
    assert faults.tolist() == [bad, bad]


@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize("slots, hidden", [(1, 5), (8, 1024), (19, 100)])
def test_spread_copies_each_token_and_weight_to_its_rows(device, slots, hidden, quantized):
    x, weights = torch.randn(9, hidden, device=device).bfloat16(), torch.rand(9, slots, device=device).half()
    slot_to_row, _ = sort_by_expert(torch.randint(-1, 3, (9, slots), device=device), 3)
    out, row_weights = empty_quantized((9 * slots, hidden), device), torch.zeros(9 * slots, device=device)
    kernels_for(device).quantize_scatter(
        quantize(x) if quantized else x, out, slot_to_row, (strided(weights), row_weights)
    )
    token, slot = (slot_to_row >= 0).nonzero(as_tuple=True)
    rows = slot_to_row[token, slot]
    for got, want in zip(out, quantize(x[token]), strict=True):
        assert same_bits(got.view(torch.uint8)[rows], want)
    assert torch.equal(row_weights[rows], weights[token, slot].float())


@pytest.mark.parametrize("gathers", [False, True])
@pytest.mark.parametrize("shared", [0, 2])
@pytest.mark.parametrize("tokens, slots, groups", [*SHAPES, (256, 8, 9), (3, 300, 5), (5, 0, 2)])
def test_permute_gives_each_slot_its_row(device, tokens, slots, groups, shared, gathers):
    hidden, rows = 4200 if tokens < 10 else 40, tokens * (slots + shared)
    x, weights = torch.randn(tokens, hidden, device=device).bfloat16(), torch.rand(tokens, slots + 1, device=device)
    ids, new = torch.randint(-1, groups, (tokens, slots), device=device), torch.empty(0, device=device).int().new_full
    values = empty_quantized((tokens if gathers else rows, hidden), device)
    tables = new((groups + shared,), -9), torch.zeros(rows, device=device), new((PROGRESS_WORDS,), -9)
    out, slot_to_row = (
        PermutedRows(values, *tables, row_to_token=new((rows,), 0) if gathers else None),
        new((tokens, slots + shared), -9),
    )
    kernels_for(device).permute(x, Routing(ids, weights[:, :-1], shared, weights[:, -1]), out, slot_to_row, None, None)

    ids = torch.cat([ids, torch.arange(groups, groups + shared, device=device).expand(tokens, -1)], 1)
    want_positions, want_counts = sort_by_expert(ids, groups + shared)
    assert torch.equal(slot_to_row, want_positions) and torch.equal(out.counts, want_counts) and not out.progress.any()
    token, slot = (slot_to_row >= 0).nonzero(as_tuple=True)
    used = slot_to_row[token, slot]
    assert torch.equal(out.row_weights[used], weights[token, slot.clamp(max=slots)])
    for got, want in zip(values, quantize(x[token]), strict=True):
        assert same_bits(got.view(torch.uint8)[out.row_to_token[used] if gathers else used], want)


@pytest.mark.parametrize(
    "tokens, slots, groups, hidden, id_type, x_type",
    [
        (777, 5, 37, 208, torch.int64, torch.float32),
        (3001, 1, 500, 400, torch.int32, torch.bfloat16),
        (20001, 10, 512, 128, torch.int64, None),
        (32768, 8, 1, 16, torch.int32, torch.float16),
    ],
)
def test_permute_of_many_gathered_slots_counts_and_reports(device, tokens, slots, groups, hidden, id_type, x_type):
    x = torch.randn(tokens, hidden, device=device).to(x_type or torch.float32)
    ids = torch.randint(-1, groups, (tokens, slots), dtype=id_type, device=device)
    ids[-1, 0] = groups
    weights, new = torch.rand(tokens, slots, device=device), torch.empty(0, device=device).int().new_zeros
    values, slot_to_row = empty_quantized((tokens, hidden), device), new((tokens, slots))
    tables = new(groups), new(ids.numel()).float(), new(PROGRESS_WORDS) + 1
    out, fault, load = PermutedRows(values, *tables, row_to_token=new(ids.numel())), new(1).long(), new(groups).long()
    kernels_for(device).permute(x if x_type else quantize(x), Routing(ids, weights), out, slot_to_row, fault, load)

    ids[-1, 0] = -1
    want_rows, want_counts = sort_by_expert(ids, groups)
    assert torch.equal(slot_to_row, want_rows) and fault.item() == groups and not out.progress.any()
    assert out.counts.tolist() == load.tolist() == want_counts.tolist()
    used = slot_to_row >= 0
    assert torch.equal(out.row_weights[slot_to_row[used]], weights[used])
    assert torch.equal(out.row_to_token[slot_to_row[used]].long(), used.nonzero()[:, 0])
    assert all(same_bits(got, want) for got, want in zip(values, quantize(x), strict=True))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("slots, hidden", [(1, 5), (8, 1024), (19, 100)])
def test_combine_sums_in_fp32_in_slot_order(device, slots, hidden, dtype):
    y = empty_rows((50, hidden), torch.bfloat16, device).normal_()
    y[0] = y[-1] = torch.nan
    slot_to_row = torch.randint(1, 49, (9, slots), dtype=torch.int32, device=device)
    slot_to_row[torch.rand(9, slots, device=device) < 0.3] = -1
    want = sum(torch.where(rows[:, None] < 0, 0, y[rows].float()) for rows in slot_to_row.T)
    out = torch.full((9, hidden), torch.nan, dtype=dtype, device=device)
    kernels_for(device).combine_rows(y, slot_to_row, out)
    assert torch.equal(out, want.to(dtype))
