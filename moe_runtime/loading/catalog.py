"""A checkpoint's tensors under the names and shapes that they would have if it were not quantised."""

from collections.abc import Iterator

import torch
from torch import Tensor

from moe_runtime.loading.int4 import compressed_int4, qweight
from moe_runtime.loading.packed import EXPONENT_DTYPES, FLOAT_DTYPES, Packed, fp4, mxfp4_blocks
from moe_runtime.loading.quantization import Quantization
from moe_runtime.loading.shards import Shards
from moe_runtime.loading.stored import SCALE_SUFFIXES, read_matrix, scale_name_of

_SPELLINGS = {".qweight": ".weight", ".weight_packed": ".weight", "_proj_blocks": "_proj"}
# Such a tensor changes what its module computes, and the model has no place for it.
_NOT_APPLIED = {
    ".pre_quant_scale": "scales the module's input",
    ".svdquant_lora_a": "is a low-rank correction",
    ".weight_g_idx": "reorders the columns (actorder)",
}


def _plain_name(name: str) -> str:
    return next((name.removesuffix(end) + plain for end, plain in _SPELLINGS.items() if name.endswith(end)), name)


def _is_scale(name: str, shards: Shards) -> bool:
    return any(name.endswith(suffix) and name.removesuffix(suffix) in shards for suffix in SCALE_SUFFIXES)


class Catalog:
    """Iterating gives the names, and needs no file but the index. A weight's further tensors go with it."""

    def __init__(self, shards: Shards, quantization: Quantization) -> None:
        self.shards, self.quantization = shards, quantization
        self._stored: dict[str, str] = {}
        for name in (name for name in shards if not _is_scale(name, shards)):
            if effect := _NOT_APPLIED.get(name[name.rfind(".") :]):
                raise ValueError(f"the checkpoint has {name}, which {effect}; only weights and their scales are read")
            if (other := self._stored.setdefault(_plain_name(name), name)) != name:
                raise ValueError(f"the checkpoint has both {other} and {name}; it must have one")

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def stored_name(self, name: str) -> str:
        return self._stored.get(name, name)

    def has_scales(self, name: str) -> bool:
        """By the names alone."""
        return self.stored_name(name) != name or scale_name_of(self.shards, name) is not None

    def packed(self, name: str) -> Packed | None:
        """None unless the weight has 4 bits. Raises if its tensors' headers do not fit together."""
        shards, stored = self.shards, self.stored_name(name)
        if stored.endswith(".qweight"):
            return qweight(shards, stored, self.quantization)
        if stored.endswith("_proj_blocks"):
            return mxfp4_blocks(shards, stored, f"{name}_scales")
        if stored.endswith(".weight_packed"):
            is_integer = shards.dtype(stored) == "I32"
            return (
                compressed_int4(shards, stored, self.quantization)
                if is_integer
                else fp4(shards, stored, f"{name}_scale")
            )
        scales = scale_name_of(shards, name)
        if scales and shards.dtype(name) in ("U8", "I8") and shards.dtype(scales) in (*EXPONENT_DTYPES, "F8_E4M3"):
            return fp4(shards, name, scales)
        return None

    def shape(self, name: str) -> tuple[int, ...]:
        return packed.shape if (packed := self.packed(name)) else self.shards.shape(name)

    def wrong_shape(self, name: str, wanted: tuple[int, ...]) -> ValueError:
        has = "holds a weight of" if self.packed(name) else "has"
        return ValueError(
            f"{self.stored_name(name)} {has} shape {list(self.shape(name))}; config.json makes it {list(wanted)}"
        )

    def is_quantized(self, name: str) -> bool:
        """Whether a cast would give other numbers than were meant. Integers that are no weights are tables or masks."""
        if self.stored_name(name) != name:
            return True
        if (dtype := self.shards.dtype(name)) in (*FLOAT_DTYPES, "F64"):
            return False
        is_weight = name.endswith(("weight", "bias", "_proj")) and dtype != "BOOL"
        return dtype.startswith("F") or is_weight or scale_name_of(self.shards, name) is not None

    def floats(self, name: str, dtype: torch.dtype) -> Tensor:
        """The whole tensor, on the CPU: dequantised to `dtype` if it is quantised, and else as it is stored."""
        if not self.is_quantized(name):
            return self.shards.read(name)
        if len(shape := self.shape(name)) != 3:
            return self._matrix(name, None).to(dtype)
        stack = torch.empty(shape, dtype=dtype, device="cpu")
        for index, matrix in enumerate(stack):
            matrix.copy_(self._matrix(name, index))
        return stack

    def _matrix(self, name: str, index: int | None) -> Tensor:
        if (packed := self.packed(name)) is None:
            return read_matrix(self.shards, name, self.quantization, index).dequantize()
        matrix = packed.read(self.shards, index, None).dequantize()
        return matrix.T if packed.transposed else matrix
