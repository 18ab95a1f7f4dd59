"""DeepGEMM's names, arguments and memory layouts over our kernels. Any other name comes from the real DeepGEMM."""

import sys
from pathlib import Path
from typing import Any

from moe_kernels.deep_gemm import real, utils
from moe_kernels.deep_gemm.gemms import (
    fp8_fp4_gemm_nt,
    k_grouped_fp8_gemm_nt_contiguous,
    k_grouped_wgrad_gemm_fp8_fp8_fp32_nt,
    m_grouped_fp8_fp4_gemm_nt_contiguous,
    m_grouped_fp8_fp4_gemm_nt_masked,
    wgrad_gemm_fp8_fp8_fp32_nt,
)
from moe_kernels.deep_gemm.logits import (
    fp8_fp4_mqa_logits,
    fp8_fp4_paged_mqa_logits,
    fp8_paged_mqa_logits,
    get_paged_mqa_logits_metadata,
)
from moe_kernels.deep_gemm.settings import (
    get_mk_alignment_for_contiguous_layout,
    get_num_sms,
    get_pdl,
    get_theoretical_mk_alignment_for_contiguous_layout,
    set_mk_alignment_for_contiguous_layout,
    set_num_sms,
    set_pdl,
)
from moe_kernels.deep_gemm.utils.layout import (
    get_mn_major_tma_aligned_tensor,
    get_tma_aligned_size,
    transform_sf_into_required_layout,
)

fp8_gemm_nt = fp8_fp4_gemm_nt
m_grouped_fp8_gemm_nt_contiguous = m_grouped_fp8_fp4_gemm_nt_contiguous
m_grouped_fp8_gemm_nt_masked = fp8_m_grouped_gemm_nt_masked = m_grouped_fp8_fp4_gemm_nt_masked
fp8_mqa_logits = fp8_fp4_mqa_logits

__all__ = [
    "fp8_fp4_gemm_nt",
    "fp8_fp4_mqa_logits",
    "fp8_fp4_paged_mqa_logits",
    "fp8_gemm_nt",
    "fp8_m_grouped_gemm_nt_masked",
    "fp8_mqa_logits",
    "fp8_paged_mqa_logits",
    "get_mk_alignment_for_contiguous_layout",
    "get_mn_major_tma_aligned_tensor",
    "get_num_sms",
    "get_paged_mqa_logits_metadata",
    "get_pdl",
    "get_theoretical_mk_alignment_for_contiguous_layout",
    "get_tma_aligned_size",
    "install",
    "k_grouped_fp8_gemm_nt_contiguous",
    "k_grouped_wgrad_gemm_fp8_fp8_fp32_nt",
    "m_grouped_fp8_fp4_gemm_nt_contiguous",
    "m_grouped_fp8_fp4_gemm_nt_masked",
    "m_grouped_fp8_gemm_nt_contiguous",
    "m_grouped_fp8_gemm_nt_masked",
    "set_mk_alignment_for_contiguous_layout",
    "set_num_sms",
    "set_pdl",
    "transform_sf_into_required_layout",
    "utils",
    "wgrad_gemm_fp8_fp8_fp32_nt",
]


def install() -> None:
    """From now on `import deep_gemm` gives this module, in this process. Earlier imports keep what they got."""
    ours = sys.modules[__name__]
    if sys.modules.get(real.NAME) is ours:
        return
    for folder in real.displace():  # so that the real one's other submodules can still be imported
        __path__.append(folder)
        utils.__path__.append(str(Path(folder, "utils")))
    sys.modules.update({real.NAME: ours, f"{real.NAME}.utils": utils, f"{real.NAME}.utils.layout": utils.layout})


def __getattr__(name: str) -> Any:
    return real.attribute(name)
