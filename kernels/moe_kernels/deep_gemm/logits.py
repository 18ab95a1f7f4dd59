"""DeepGEMM's MQA logits."""

from typing import Any

import torch
from torch import Tensor

from moe_kernels import checks, mqa_logits, paged_mqa_logits
from moe_kernels.deep_gemm import real
from moe_kernels.deep_gemm.settings import current
from moe_kernels.formats import FLOATS, FP8, INTEGERS, Quantized, empty_rows


def _values_and_scales(q: Any) -> tuple[Any, Any]:
    """Only FP4 queries have scales."""
    values, scales = (q, None) if isinstance(q, Tensor) else checks.check_pair("q", q)
    return values, scales


def _new_logits(weights: Tensor, name: str, columns: int, dtype: torch.dtype) -> Tensor:
    checks.check_size(name, columns, least=0)
    rows = len(checks.check_tensor("weights", weights, FLOATS, ("queries", "heads")))
    return empty_rows((rows, columns), dtype, weights.device)


def fp8_fp4_mqa_logits(
    q: Tensor | tuple[Tensor, Tensor | None],
    kv: Quantized,
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
    logits_dtype: torch.dtype = torch.float32,
) -> Tensor:
    """With `max_seqlen_k` the result has that many columns, and each row starts with its first key's logit."""
    values, scales = _values_and_scales(q)
    inputs = kv, weights, cu_seq_len_k_start, cu_seq_len_k_end
    if scales is not None:
        return real.forward("fp8_fp4_mqa_logits", "FP4 queries", q, *inputs, clean_logits, max_seqlen_k, logits_dtype)
    keys = len(checks.check_tensor("kv[0]", checks.check_pair("kv", kv)[0], (FP8,), ("L", "D")))
    out = _new_logits(weights, "max_seqlen_k", max_seqlen_k or keys, logits_dtype)
    return mqa_logits(values, *inputs, out, fill=clean_logits, relative=max_seqlen_k > 0, max_sms=current.max_sms)


def fp8_fp4_paged_mqa_logits(
    q: Tensor | tuple[Tensor, Tensor | None],
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor | None,
    max_context_len: int,
    clean_logits: bool = False,
    logits_dtype: torch.dtype = torch.float32,
    indices: Tensor | None = None,
) -> Tensor:
    """`schedule_meta` is not read: the kernel balances its own work."""
    values, scales = _values_and_scales(q)
    inputs = kv_cache, weights, context_lens, block_table
    if scales is not None or indices is not None:
        name, lacking = "get_paged_mqa_logits_metadata", "FP4 queries or indices"
        if schedule_meta is not None:  # ours holds no schedule
            schedule_meta = real.forward(
                name, lacking, context_lens, kv_cache.shape[1], len(schedule_meta) - 1, indices
            )
        args = q, *inputs, schedule_meta, max_context_len, clean_logits, logits_dtype, indices
        return real.forward("fp8_fp4_paged_mqa_logits", lacking, *args)
    out = _new_logits(weights, "max_context_len", max_context_len, logits_dtype)
    return paged_mqa_logits(values, *inputs, out, fill=clean_logits, max_sms=current.max_sms)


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
    return fp8_fp4_paged_mqa_logits((q, None), *args, indices=indices)


def get_paged_mqa_logits_metadata(
    context_lens: Tensor, block_kv: int, num_sms: int, indices: Tensor | None = None
) -> Tensor:
    """Zeros in DeepGEMM's shape, since callers copy this into buffers of their own."""
    checks.check_tensor("context_lens", context_lens, INTEGERS, ("B", "next_n"), ("B",))
    checks.check_size("num_sms", num_sms)
    return torch.zeros(num_sms + 1, 2, dtype=torch.int32, device=context_lens.device)
