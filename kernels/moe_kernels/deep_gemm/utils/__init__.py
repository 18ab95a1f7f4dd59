"""`deep_gemm.utils`: our helpers for memory layouts, and all else from the real DeepGEMM."""

from typing import Any

from moe_kernels.deep_gemm import real
from moe_kernels.deep_gemm.utils import layout

__all__ = ["layout"]


def __getattr__(name: str) -> Any:
    return getattr(layout, name) if name in layout.__all__ else real.attribute(f"utils.{name}")
