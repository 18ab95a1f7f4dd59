"""DeepGEMM's process-wide settings. Each also reaches the real DeepGEMM."""

from dataclasses import dataclass

import torch

from moe_kernels.checks import check_size
from moe_kernels.deep_gemm import real
from moe_kernels.formats import BLOCK

_FEWEST_SMS = 2  # CTAs work in pairs


@dataclass
class Settings:
    max_sms: int | None = None
    pdl: bool = False
    alignment: int = BLOCK


current = Settings()


def get_num_sms() -> int:
    if current.max_sms:
        return current.max_sms
    return torch.cuda.get_device_properties().multi_processor_count if torch.cuda.is_available() else _FEWEST_SMS


def set_num_sms(new_num_sms: int) -> None:
    """Limits the SMs that later calls occupy; 0 lifts the limit."""
    if new_num_sms != 0:
        check_size("new_num_sms", new_num_sms, least=_FEWEST_SMS)
    real.share_setting("set_num_sms", new_num_sms)
    current.max_sms = new_num_sms or None


def get_pdl() -> bool:
    return current.pdl


def set_pdl(new_enable_pdl: bool) -> None:
    """Matters only to the real DeepGEMM: our kernels always use PDL, in a way that is safe after any kernel."""
    real.share_setting("set_pdl", new_enable_pdl)
    current.pdl = bool(new_enable_pdl)


def get_mk_alignment_for_contiguous_layout() -> int:
    return current.alignment


def set_mk_alignment_for_contiguous_layout(new_value: int) -> None:
    check_size("new_value", new_value)
    real.share_setting("set_mk_alignment_for_contiguous_layout", new_value)
    current.alignment = new_value


def get_theoretical_mk_alignment_for_contiguous_layout(expected_m: int | None = None) -> int:
    return BLOCK
