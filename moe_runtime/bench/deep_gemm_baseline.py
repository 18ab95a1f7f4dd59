"""DeepGEMM as a baseline, in every setting that can change its speed. Importing this needs `deep_gemm` and Triton."""

import functools
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import deep_gemm
import torch
import torch.distributed as dist
import triton
from torch import Tensor

from moe_kernels.formats import BLOCK, FP8, PAGE_KEYS, Quantized, round_up
from moe_runtime.bench import triton_slots
from moe_runtime.bench import triton_steps as steps
from moe_runtime.bench.timing import Calls
from moe_runtime.bench.trial import aligned_places

_SWIGLU_ROWS = 16  # in one tile of the activation kernel


def _with_and_without_pdl(calls: Calls) -> Calls:
    def call(run: Callable[[], Tensor], pdl: bool) -> Tensor:
        deep_gemm.set_pdl(pdl)
        return run()

    return {name + "+pdl" * pdl: partial(call, run, pdl) for name, run in calls.items() for pdl in (False, True)}


def _gemm(function: Any, x: Quantized, weights: Quantized, *args: Any, **options: Any) -> Callable[[], Tensor]:
    out = torch.full((*x[0].shape[:-1], weights[0].shape[-2]), torch.nan, dtype=torch.bfloat16, device="cuda")

    def run() -> Tensor:
        function(x, weights, out, *args, **options)
        return out

    return run


def dense(x: Quantized, weights: Quantized) -> Calls:
    gemm = partial(_gemm, deep_gemm.fp8_gemm_nt, x, weights)
    return _with_and_without_pdl({f"DeepGEMM/compiled {dims}": gemm(compiled_dims=dims) for dims in ("nk", "mnk")})


def weight_gradient(a: Quantized, b: Quantized, out: Tensor) -> Calls:
    def run(dims: str) -> Tensor:
        deep_gemm.fp8_gemm_nt(a, b, out, out, recipe=(1, 1, BLOCK), compiled_dims=dims)
        return out

    return _with_and_without_pdl({f"DeepGEMM/compiled {dims}": partial(run, dims) for dims in ("mn", "mnk")})


def k_grouped(a: Quantized, b: Quantized, sizes: Tensor, out: Tensor) -> Calls:
    on_host = sizes.tolist()

    def run() -> Tensor:
        deep_gemm.k_grouped_fp8_gemm_nt_contiguous(a, b, out, on_host, sizes, out)
        return out

    return _with_and_without_pdl({"DeepGEMM/k-grouped": run})


def logits(q: Tensor, keys: Quantized, *inputs: Tensor) -> Calls:
    """Without the fill. Newer releases have only that form, and only under the name that also takes FP4."""
    if hasattr(deep_gemm, "fp8_mqa_logits"):
        run = partial(deep_gemm.fp8_mqa_logits, q, keys, *inputs, clean_logits=False)
    else:
        run = partial(deep_gemm.fp8_fp4_mqa_logits, (q, None), keys, *inputs, max_seqlen_k=len(keys[0]))
    return _with_and_without_pdl({"DeepGEMM/logits": run})


def paged_logits(q: Tensor, cache: Tensor, weights: Tensor, lengths: Tensor, table: Tensor) -> Calls:
    """The schedule is made beforehand, as a server makes it once for all layers."""
    schedule = deep_gemm.get_paged_mqa_logits_metadata(lengths, PAGE_KEYS, deep_gemm.get_num_sms())
    inputs = (q, None), cache, weights, lengths, table, schedule, table.shape[1] * PAGE_KEYS
    return _with_and_without_pdl({"DeepGEMM/paged": partial(deep_gemm.fp8_fp4_paged_mqa_logits, *inputs)})


def contiguous(x: Quantized, weights: Quantized, counts: Tensor) -> Calls:
    gemm = partial(_gemm, deep_gemm.m_grouped_fp8_gemm_nt_contiguous, x, weights)
    experts = torch.arange(len(counts), device="cuda").repeat_interleave(counts).int()
    by_ends = gemm(counts.cumsum(0).int(), use_psum_layout=True, expected_m_for_psum_layout=len(experts) // len(counts))
    return _with_and_without_pdl({"DeepGEMM/ids": gemm(experts), "DeepGEMM/ends": by_ends})


def masked(x: Quantized, weights: Quantized, counts: Tensor, mean: int) -> Calls:
    run = _gemm(deep_gemm.fp8_m_grouped_gemm_nt_masked, x, weights, counts, mean)
    return _with_and_without_pdl({"DeepGEMM/masked": run})


def _zero_rows(shape: tuple[int, ...], device: torch.device) -> Quantized:
    *lead, rows, width = shape
    return torch.zeros(shape, dtype=FP8, device=device), torch.zeros(*lead, width // BLOCK, rows, device=device).mT


def _mlp(
    gemm: Callable[..., None], swiglu: Any, live: Tensor, x: Quantized, gate_up: Quantized, down: Quantized
) -> Callable[[], Tensor]:
    """`live` tells the activation kernel which rows count."""
    lead, (_, hidden, width) = x[0].shape[:-1], down[0].shape
    h, out = (torch.zeros(*lead, n, dtype=torch.bfloat16, device=live.device) for n in (2 * width, hidden))
    activations = _zero_rows((*lead, width), live.device)

    def run() -> Tensor:
        gemm(x, gate_up, h)
        swiglu(h, live, *activations, lead[-1], width, _SWIGLU_ROWS)
        gemm(activations, down, out)
        return out

    return run


def contiguous_mlp(x: Quantized, gate_up: Quantized, down: Quantized, counts: Tensor) -> Calls:
    """The rows are moved beforehand, so that every expert starts on a multiple of 128. The result keeps those gaps."""
    places, padded = aligned_places(counts), counts + -counts % BLOCK
    rows, ends = int(padded.sum()), (padded.cumsum(0) - padded + counts).int()
    values, scales = aligned = _zero_rows((rows, x[0].shape[1]), counts.device)
    values.view(torch.uint8)[places], scales[places] = x[0].view(torch.uint8), x[1]
    owners = counts.new_full((rows,), -1)
    owners[places] = torch.arange(len(counts), device=counts.device).repeat_interleave(counts).int()
    gemm, mean = deep_gemm.m_grouped_fp8_gemm_nt_contiguous, max(1, len(places) // len(counts))
    gemms = {
        "DeepGEMM/ids": partial(gemm, grouped_layout=owners),
        "DeepGEMM/ends": partial(gemm, grouped_layout=ends, use_psum_layout=True, expected_m_for_psum_layout=mean),
    }
    swiglu = steps.swiglu_contiguous[down[0].shape[2] // BLOCK, rows // _SWIGLU_ROWS]
    return _with_and_without_pdl({name: _mlp(g, swiglu, owners, aligned, gate_up, down) for name, g in gemms.items()})


def masked_mlp(x: Quantized, gate_up: Quantized, down: Quantized, counts: Tensor) -> Calls:
    """The host knows only the mean count. The activation's grid covers twice that, and loops over what is left."""
    mean = max(1, int(counts.sum()) // len(counts))
    gemm = partial(deep_gemm.fp8_m_grouped_gemm_nt_masked, masked_m=counts, expected_m=mean)
    swiglu = steps.swiglu_masked[down[0].shape[2] // BLOCK, 2 * mean // _SWIGLU_ROWS + 1, len(counts)]
    return _with_and_without_pdl({"DeepGEMM/masked": _mlp(gemm, swiglu, counts, x, gate_up, down)})


def _unfused_layer(
    x: Tensor, ids: Tensor, weights: Tensor, gate_up: Quantized, down: Quantized, is_masked: bool
) -> Callable[[], Tensor]:
    (tokens, hidden), (experts, _, width), slots = x.shape, down[0].shape, ids.numel()
    rows = round_up(tokens, BLOCK) if is_masked else round_up(slots, BLOCK) + experts * BLOCK
    lead, mean = (experts,) if is_masked else (), max(1, slots // experts)
    new = partial(torch.zeros, device="cuda")
    first, second = (_zero_rows((*lead, rows, k), x.device) for k in (hidden, width))
    h, y = (new((*lead, rows, n), dtype=x.dtype) for n in (2 * width, hidden))
    counts, ends, offsets, slot_to_row = (new((n,), dtype=torch.int32) for n in (experts, experts, slots, slots))

    def gemm(a: Quantized, b: Quantized, d: Tensor) -> None:
        if is_masked:
            deep_gemm.fp8_m_grouped_gemm_nt_masked(a, b, d, counts, mean)
        else:
            deep_gemm.m_grouped_fp8_gemm_nt_contiguous(
                a, b, d, ends, use_psum_layout=True, expected_m_for_psum_layout=mean
            )

    def run() -> Tensor:
        grid, tables = (tokens, hidden // 1024), (counts, offsets, slot_to_row, ends)
        steps.claim_offsets[(triton.cdiv(slots, 256),)](ids, counts.zero_(), offsets, slots)
        steps.scatter[grid](x, ids, *tables, *first, rows, hidden, experts, ids.shape[1], is_masked, num_warps=2)
        gemm(first, gate_up, h)
        steps.swiglu[(slots,)](h, slot_to_row, *second, rows, width, triton.next_power_of_2(width // BLOCK), is_masked)
        gemm(second, down, y)
        return triton_slots.combine(y.flatten(0, -2), slot_to_row.view_as(ids), weights)

    return run


@functools.cache
def _one_rank_group() -> Any:
    store = dist.FileStore(f"{tempfile.mkdtemp()}/rendezvous", 1)
    dist.init_process_group("nccl", store=store, rank=0, world_size=1, device_id=torch.device("cuda", 0))
    return dist.group.WORLD


def _mega(x: Tensor, ids: Tensor, weights: Tensor, gate_up: Quantized, down: Quantized) -> Callable[[], Tensor]:
    """The fused Hopper MoE kernel of SGLang's DeepGEMM build."""
    experts, hidden, width = down[0].shape
    shuffled, out = deep_gemm.transform_weights_for_mega_moe_sm90(gate_up, down), torch.empty_like(x)

    @functools.cache  # made in the first call, where a shape that it refuses counts as this baseline's failure
    def make_buffer() -> Any:
        return deep_gemm.get_symm_buffer_for_mega_moe(_one_rank_group(), experts, len(x), ids.shape[1], hidden, width)

    def run() -> Tensor:
        buffer = make_buffer()
        staged = buffer.x, buffer.x_sf, buffer.topk_idx, buffer.topk_weights
        deep_gemm.mega_moe_pre_dispatch_sm90(x, ids, weights, *staged, len(x))
        deep_gemm.fp8_mega_moe(out, *shuffled, buffer)
        return out

    return run


def layer(x: Tensor, ids: Tensor, weights: Tensor, gate_up: Quantized, down: Quantized) -> Calls:
    inputs = x, ids, weights, gate_up, down
    calls = {"DeepGEMM/contiguous": _unfused_layer(*inputs, is_masked=False)}
    if len(x) <= 1024:  # a masked buffer has capacity for every token in every expert
        calls["DeepGEMM/masked"] = _unfused_layer(*inputs, is_masked=True)
    if hasattr(deep_gemm, "mega_moe_pre_dispatch_sm90"):
        calls["Mega MoE/fused"] = _mega(*inputs)
    return _with_and_without_pdl(calls)
