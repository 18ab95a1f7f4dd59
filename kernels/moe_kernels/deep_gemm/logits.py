"""DeepGEMM's MQA logits."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor

from moe_kernels import checks, mqa_logits, paged_mqa_logits
from moe_kernels.deep_gemm import real
from moe_kernels.deep_gemm.settings import current
from moe_kernels.formats import FLOATS, FP8, INDEXER_DEPTHS, INDEXER_HEADS, INTEGERS, PAGE_KEYS, Quantized, empty_rows


def _values_and_scales(q: Any) -> tuple[Any, Any]:
    """Only FP4 queries have scales."""
    values, scales = (q, None) if isinstance(q, Tensor) else checks.check_pair("q", q)
    return values, scales


def _new_logits(weights: Tensor, name: str, columns: Any, dtype: torch.dtype) -> Tensor:
    checks.check_size(name, columns, least=0)
    rows = len(checks.check_tensor("weights", weights, FLOATS, ("queries", "heads")))
    return empty_rows((rows, columns), dtype, weights.device)


@real.forwarding
def fp8_fp4_mqa_logits(
    q: Tensor | tuple[Tensor, Tensor | None],
    kv: Quantized,
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    clean_logits: bool | int = True,
    max_seqlen_k: int | torch.dtype = 0,
    logits_dtype: torch.dtype = torch.float32,
    schedule_meta: Tensor | None = None,
) -> Tensor:
    """With `max_seqlen_k` the result has that many columns, and each row starts with its first key's logit.

    DeepGEMM 2.8 has no `clean_logits`, so a number in its place moves the later arguments forward.
    `schedule_meta` is not read: the kernel balances its own work.
    """
    if not isinstance(clean_logits, bool) and (not max_seqlen_k or isinstance(max_seqlen_k, torch.dtype)):
        logits_dtype = max_seqlen_k if isinstance(max_seqlen_k, torch.dtype) else logits_dtype
        clean_logits, max_seqlen_k = False, clean_logits
    values, scales = _values_and_scales(q)
    if scales is not None:
        raise real.Unsupported("FP4 queries")
    keys = len(checks.check_tensor("kv[0]", checks.check_pair("kv", kv)[0], (FP8,), ("L", "D")))
    out = _new_logits(weights, "max_seqlen_k", max_seqlen_k or keys, logits_dtype)
    inputs = values, kv, weights, cu_seq_len_k_start, cu_seq_len_k_end
    return mqa_logits(*inputs, out, fill=bool(clean_logits), relative=bool(max_seqlen_k), max_sms=current.max_sms)


def _forward_with_schedule(name: str, unsupported: str, *args: Any, **options: Any) -> Tensor:
    """Our metadata holds no schedule, so the real one makes its own."""
    signature = inspect.signature(globals()[name])
    newer = {key: options.pop(key) for key in options.keys() - signature.parameters}
    call = signature.bind(*args, **options)
    given = call.arguments
    if given["schedule_meta"] is not None:
        sizes = given["kv_cache"].shape[1], len(given["schedule_meta"]) - 1
        indices = given.get("clean_logits" if isinstance(given.get("clean_logits"), Tensor) else "indices")
        schedule = real.forward("get_paged_mqa_logits_metadata", unsupported, given["context_lens"], *sizes, indices)
        given["schedule_meta"] = schedule
    return real.forward(name, unsupported, *call.args, **call.kwargs, **newer)


_forwarding_paged = partial(real.forwarding, otherwise=_forward_with_schedule)


@_forwarding_paged
def fp8_fp4_paged_mqa_logits(
    q: Tensor | tuple[Tensor, Tensor | None],
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor | None,
    max_context_len: int,
    clean_logits: bool | torch.dtype | Tensor | None = False,
    logits_dtype: torch.dtype = torch.float32,
    indices: Tensor | None = None,
) -> Tensor:
    """`schedule_meta` is not read: the kernel balances its own work.

    DeepGEMM 2.8 has `logits_dtype` in the place of `clean_logits`, and sgl-deep-gemm 0.2.5 has `indices` there.
    """
    if isinstance(clean_logits, torch.dtype):
        logits_dtype = clean_logits
        clean_logits = False
    values, scales = _values_and_scales(q)
    if scales is not None or indices is not None or isinstance(clean_logits, Tensor):
        raise real.Unsupported("FP4 queries or indices")
    out = _new_logits(weights, "max_context_len", max_context_len, logits_dtype)
    inputs = values, kv_cache, weights, context_lens, block_table
    return paged_mqa_logits(*inputs, out, fill=bool(clean_logits), max_sms=current.max_sms)


@_forwarding_paged
def fp8_paged_mqa_logits(
    q: Tensor,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor | None,
    max_context_len: int,
    clean_logits: bool = False,
    indices: Tensor | None = None,
) -> Tensor:
    args = kv_cache, weights, context_lens, block_table, schedule_meta, max_context_len, clean_logits
    return real.own(fp8_fp4_paged_mqa_logits)((q, None), *args, indices=indices)


def get_paged_mqa_logits_metadata(
    context_lens: Tensor, block_kv: int, num_sms: int, indices: Tensor | None = None
) -> Tensor:
    """Zeros in DeepGEMM's shape, since callers copy this into buffers of their own."""
    checks.check_tensor("context_lens", context_lens, INTEGERS, ("B", "next_n"), ("B",))
    checks.check_size("num_sms", num_sms)
    return torch.zeros(num_sms + 1, 2, dtype=torch.int32, device=context_lens.device)


def in_our_sizes(logits: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """For a server, whose DeepGEMM may take sizes that we have no kernel for: `Unsupported` in place of ValueError."""
    names = list(inspect.signature(logits).parameters)

    @wraps(logits)
    def call(*args: Any, **options: Any) -> Tensor:
        given = dict(zip(names, args, strict=False)) | options
        q, cache = given.get("q"), given.get("kv_cache")
        values = q[0] if isinstance(q, tuple | list) else q
        if isinstance(values, Tensor) and values.dim() > 2:
            _require("q's number of heads", values.shape[-2], INDEXER_HEADS)
            _require("q's head size", values.shape[-1], INDEXER_DEPTHS)
        if isinstance(cache, Tensor) and cache.dim() > 1:
            _require("the number of keys in a page", cache.shape[1], (PAGE_KEYS,))
        return logits(*args, **options)

    return call


def _require(what: str, size: int, allowed: Sequence[int]) -> None:
    if size not in allowed:
        raise real.Unsupported(f"{what} is {size}; it must be {' or '.join(map(str, allowed))}")
