"""Each kernel on one shape against FP32, with NaN in all padding and in the output, and twice for the same bits."""

import torch
from torch.nn.functional import silu

from helpers import FP8, numbers, random_fp8, same_bits
from moe_kernels import (
    deep_gemm,
    dense_gemm,
    grouped_gemm,
    grouped_swiglu,
    grouped_weight_gradient,
    mqa_logits,
    paged_mqa_logits,
    weight_gradient,
)


def close(got, want, tolerance):
    """In relative L2, and element by element, so that a few wrong ones cannot hide. Few elements average less."""
    assert got.shape == want.shape
    if not want.numel():
        return True
    wrong, typical = (got.float() - want).abs(), want.square().mean(-1, keepdim=True).sqrt().max()
    each = (wrong <= 2 * tolerance * (want.abs() + typical) + 1e-3 * (want.numel() < 64)).all()
    return bool(each and (want.numel() < 256 or wrong.norm() <= tolerance * want.norm()))


def twice(run, shape, dtype, device, start=torch.nan):
    """`run(out)` on a window of a larger tensor, which has to stay as it was around it."""
    *lead, rows, columns = shape
    store = torch.empty((*lead, rows + 1, columns + 8), dtype=dtype, device=device)
    out, results = store[..., :rows, :columns], []
    for _ in range(2):
        store.fill_(7)
        out[...] = start
        run(out)
        results.append(store.clone())
    assert same_bits(*results) and (store[..., rows:, :] == 7).all() and (store[..., columns:] == 7).all()
    return out


def with_nan_after_rows(pair):
    values, scales = pair
    k = values.shape[-1]
    padded = torch.full((*values.shape[:-1], k + 32 - k % 16), 255, dtype=torch.uint8, device=values.device).view(FP8)
    return padded[..., :k].copy_(values), scales


def laid_out(counts, k, masked, device):
    """Random rows with NaN in all padding, and the index of each expert's rows."""
    if masked:
        shape, index = (len(counts), max(*counts, 1), k), [(e, slice(n)) for e, n in enumerate(counts)]
    else:
        ends = torch.tensor(counts).cumsum(0).tolist()
        shape, index = (ends[-1] + 3, k), [slice(end - n, end) for end, n in zip(ends, counts, strict=True)]
    live = torch.zeros(shape[:-1], dtype=torch.bool, device=device)
    for rows in index:
        live[rows] = True
    values, scales = random_fp8(*shape, device=device)
    values = values.view(torch.uint8).masked_fill(~live[..., None], 255).view(FP8)
    return with_nan_after_rows((values, scales.masked_fill(~live[..., None], torch.nan))), index, live


def products(x, index, weights):
    rows = numbers(x)
    return torch.cat([rows[at] @ matrix.T for at, matrix in zip(index, numbers(weights, 128), strict=True)])


def check_gemm(counts, n, k, masked, device, **options):
    x, index, live = laid_out(counts, k, masked, device)
    weights = random_fp8(len(counts), n, k, block_rows=128, device=device)
    counts = torch.tensor(counts, dtype=torch.int32, device=device)
    out = twice(lambda out: grouped_gemm(x, weights, counts, out, **options), (*live.shape, n), torch.bfloat16, device)
    assert close(out[live], products(x, index, weights), 4e-3) and out[~live].isnan().all()


def check_swiglu(counts, n, k, masked, device):
    x, index, live = laid_out(counts, k, masked, device)
    gate_up = random_fp8(len(counts), 2 * n, k, block_rows=128, device=device)
    row_weights = torch.randn(live.shape, device=device).masked_fill(~live, torch.nan)
    first, again = (
        (values.view(torch.uint8)[live].view(FP8), scales[live])
        for values, scales in (
            grouped_swiglu(x, gate_up, torch.tensor(counts, device=device), row_weights) for _ in "12"
        )
    )
    gate, up = products(x, index, gate_up).chunk(2, 1)
    assert close(numbers(first), silu(gate) * up * row_weights[live][:, None], 0.035)
    assert all(map(same_bits, first, again))


def check_dense(m, n, k, device, **options):
    x = with_nan_after_rows(random_fp8(m, k, device=device))
    weights = with_nan_after_rows(random_fp8(n, k, block_rows=128, device=device))
    out = twice(lambda out: dense_gemm(x, weights, out, **options), (m, n), torch.bfloat16, device)
    assert close(out, numbers(x) @ numbers(weights, 128).T, 4e-3)


def check_padded(counts, n, k, by_ends, device, step=128):
    """DeepGEMM's contiguous layouts. By ids, the experts come in reverse and with steps of padding between."""
    order, ids, ends = list(range(len(counts)))[:: 1 if by_ends else -1], [], []
    for expert in order:
        ids += [-1] * (-len(ids) % step + step * (expert % 3 == 1 and not by_ends)) + [expert] * counts[expert]
        ends.append(len(ids))
    ids = torch.tensor([*ids, -1, -1, -1], dtype=torch.int32, device=device)
    values, scales = random_fp8(len(ids), k, device=device)
    x, weights = (
        (values, scales.masked_fill(ids[:, None] < 0, torch.nan)),
        random_fp8(len(counts), n, k, block_rows=128, device=device),
    )
    layout = torch.tensor(ends, dtype=torch.int32, device=device) if by_ends else ids

    def run(out):
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous(x, weights, out, layout, use_psum_layout=by_ends)

    out = twice(run, (len(ids), n), torch.bfloat16, device)
    index = [slice(end - counts[e], end) for e, end in sorted(zip(order, ends, strict=True))]
    assert close(torch.cat([out[at] for at in index]), products(x, index, weights), 4e-3)
    cleared = max(ends) + -max(ends) % step if by_ends else len(ids)
    assert (out[:cleared][ids[:cleared] < 0] == 0).all() and out[cleared:].isnan().all()


def _check_gradient(run, want, mode, device):
    start = torch.randn_like(want) if mode == "add" else torch.nan
    dtype = torch.bfloat16 if mode == "bf16" else torch.float32
    out = twice(lambda out: run(out, accumulate=mode == "add"), want.shape, dtype, device, start)
    assert close(out, want + start if mode == "add" else want, 4e-3 if mode == "bf16" else 1e-3)
    return out, start


def check_wgrad(m, n, k, mode, device, **options):
    a, b = (with_nan_after_rows(random_fp8(rows, k, device=device)) for rows in (m, n))
    want = numbers(a) @ numbers(b).T
    _check_gradient(lambda out, **how: weight_gradient(a, b, out, **how, **options), want, mode, device)


def k_grouped(rows, sizes, flat, device):
    """An operand with NaN between its groups, and each group's numbers."""
    widths = [size + -size % 128 for size in sizes]
    values, scales = random_fp8(rows, sum(widths), device=device)
    dense = [group[:, :size] for group, size in zip(numbers((values, scales)).split(widths, 1), sizes, strict=True)]
    live = torch.cat([torch.arange(width) < size for width, size in zip(widths, sizes, strict=True)])
    codes = values.view(torch.uint8).masked_fill(~live.to(device), 255)
    if flat:
        groups = zip(codes.split(widths, 1), sizes, strict=True)
        codes = torch.cat([group[:, : size + -size % 16].flatten() for group, size in groups])
    return (codes.view(FP8), scales), dense


def check_grouped_wgrad(sizes, m, n, flat, mode, device, **options):
    (a, left), (b, right) = (k_grouped(rows, sizes, flat, device) for rows in (m, n))
    want = torch.stack([x @ y.T for x, y in zip(left, right, strict=True)])
    sizes = torch.tensor(sizes, dtype=torch.int32, device=device)
    run = lambda out, **how: grouped_weight_gradient(a, b, sizes, out, **how, **options)  # noqa: E731
    out, start = _check_gradient(run, want, mode, device)
    assert (out == (start if mode == "add" else 0))[sizes == 0].all()


def random_indexer(queries, keys, heads, depth, device):
    """q, weights, and keys with their scales."""
    values, scales = random_fp8(keys, depth, device=device)
    q = random_fp8(queries, heads, depth, device=device)[0]
    return q, torch.randn(queries, heads, device=device) / 100, (values, scales[:, 0])


def all_logits(q, weights, keys):
    return torch.einsum("ihj,ih->ij", (q.float() @ keys[0].float().T).relu(), weights) * keys[1]


def _check_logits(out, want, inside, fill):
    assert close(out[inside], want[inside], 4e-3 if out.dtype == torch.bfloat16 else 2e-3)
    assert (out[~inside] == -torch.inf).all() if fill else out[~inside].isnan().all()


def check_mqa(starts, ends, length, heads, depth, device, columns=None, fill=True, dtype=torch.float32, **options):
    q, weights, keys = random_indexer(len(starts), length, heads, depth, device)
    starts, ends = (torch.tensor(bounds, dtype=torch.int32, device=device) for bounds in (starts, ends))
    columns = length if columns is None else columns

    def run(out):
        mqa_logits(q, keys, weights, starts, ends, out, fill=fill, **options)

    key = torch.arange(columns, device=device) + starts[:, None].clamp(min=0) * options.get("relative", False)
    inside = (key >= starts[:, None]) & (key < ends[:, None].clamp(max=length))
    want = all_logits(q, weights, keys).gather(1, key.clamp(max=length - 1))
    _check_logits(twice(run, want.shape, dtype, device), want, inside, fill)


def paged(lengths, next_n, heads, depth, device):
    """Inputs with shuffled pages, NaN after each context and junk in the table's unused entries; and all logits."""
    batch, pages = len(lengths), max(-(-max(lengths) // 64), 1)
    q, weights, (values, scales) = random_indexer(batch * next_n, batch * pages * 64, heads, depth, device)
    own = zip(q.chunk(batch), weights.chunk(batch), values.chunk(batch), scales.chunk(batch), strict=True)
    want = torch.cat([all_logits(q, weights, keys) for q, weights, *keys in own])
    dead = (torch.arange(pages * 64) >= torch.tensor(lengths)[:, None]).flatten().to(device)
    parts = (
        values.view(torch.uint8).masked_fill(dead[:, None], 255),
        scales.masked_fill(dead, torch.nan).view(torch.uint8),
    )
    order = torch.randperm(batch * pages, device=device)
    cache = torch.cat([part.view(batch * pages, -1) for part in parts], 1)[order.argsort()].view(-1, 64, 1, depth + 4)
    table = order.masked_fill(dead[::64], 2**30).view(batch, pages).int()
    return q.view(batch, next_n, heads, depth), cache, weights, table, want


def check_paged(lengths, next_n, heads, depth, device, per_query=False, fill=True, dtype=torch.float32, **options):
    q, cache, weights, table, want = paged(lengths, next_n, heads, depth, device)
    last = torch.tensor(lengths, dtype=torch.int32, device=device)
    ends = last[:, None] - (torch.arange(next_n) * 40 % 70 if per_query else torch.arange(next_n).flip(0)).to(device)
    context_lens = ends.clamp(min=0).int() if per_query else last

    def run(out):
        paged_mqa_logits(q, cache, weights, context_lens, table, out, fill=fill, **options)

    inside = torch.arange(want.shape[1], device=device) < ends.view(-1, 1)
    _check_logits(twice(run, want.shape, dtype, device), want, inside, fill)
