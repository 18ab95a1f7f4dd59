"""Weights [.., N, K] in 4 bits. formats.py says what all weights have."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

MXFP4_GROUP, NVFP4_GROUP, INT4_GROUPS = 32, 16, (32, 64, 128)  # values along K that share a scale
LARGEST_ZERO = 16  # of an `Int4`. With a larger one, E4M3 would not hold each value.
_E2M1 = 0, 0.5, 1, 1.5, 2, 3, 4, 6


def _nibbles(packed: Tensor) -> Tensor:
    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2)


def e2m1_values(packed: Tensor) -> Tensor:
    magnitudes = torch.tensor(_E2M1, device=packed.device)
    return torch.cat([magnitudes, -magnitudes])[_nibbles(packed).int()]


def _by_groups(values: Tensor, scales: Tensor) -> Tensor:
    return values.unflatten(-1, (scales.shape[-1], -1))


def _unpacked_shape(packed: Tensor) -> tuple[int, ...]:
    return *packed.shape[:-1], 2 * packed.shape[-1]


class Mxfp4(NamedTuple):
    """A weight [.., N, K] in MXFP4: E2M1 values, with a power of two for each 32 along K.

    Args:
        packed: uint8 [.., N, K/2]. A byte's low half is its first value.
        exponents: uint8 [.., N, K/32], in E8M0: a group's scale is 2 ** (exponent - 127).
    """

    packed: Tensor
    exponents: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return _unpacked_shape(self.packed)

    @property
    def device(self) -> torch.device:
        return self.packed.device

    @property
    def format(self) -> str:
        return "mxfp4"

    @property
    def operand(self) -> Self:
        return self

    def dequantize(self) -> Tensor:
        """The weight in FP32."""
        scales = self.exponents.view(torch.float8_e8m0fnu).float()
        return (_by_groups(e2m1_values(self.packed), scales) * scales[..., None]).flatten(-2)


class Int4(NamedTuple):
    """A weight [.., N, K] in 4-bit integers: `(value - zero) * scale`, in groups of 32, 64 or 128 along K.

    Args:
        packed: uint8 [.., N, K/2], of values from 0 to 15. A byte's low half is its first value.
        scales: FP32 [.., N, K/group].
        zeros: uint8, shaped as the scales, from 0 to 16. Without them every zero is 8.
    """

    packed: Tensor
    scales: Tensor
    zeros: Tensor | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return _unpacked_shape(self.packed)

    @property
    def device(self) -> torch.device:
        return self.packed.device

    @property
    def format(self) -> str:
        return f"int4_g{self.shape[-1] // self.scales.shape[-1]}{'' if self.zeros is None else '_zeros'}"

    @property
    def operand(self) -> Self:
        return self

    def dequantize(self) -> Tensor:
        """The weight in FP32."""
        return (_by_groups(self.integers(), self.scales) * self.scales[..., None]).flatten(-2)

    def integers(self) -> Tensor:
        """Each value less its zero, in FP32."""
        values = _by_groups(_nibbles(self.packed).float(), self.scales)
        return (values - (8 if self.zeros is None else self.zeros[..., None])).flatten(-2)


class Nvfp4(NamedTuple):
    """A weight [.., N, K] in NVFP4: E2M1 values, with a scale for each 16 along K and another for each row.

    Args:
        packed: As an `Mxfp4`'s.
        scales: E4M3 [.., N, K/16].
        row_scales: FP32 [.., N, 1]. A checkpoint has one for each tensor, so gate's differs from up's.
    """

    packed: Tensor
    scales: Tensor
    row_scales: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return _unpacked_shape(self.packed)

    @property
    def device(self) -> torch.device:
        return self.packed.device

    @property
    def format(self) -> str:
        return "nvfp4"

    @property
    def operand(self) -> Self:
        return self

    def dequantize(self) -> Tensor:
        scales = self.scales.float() * self.row_scales
        return (_by_groups(e2m1_values(self.packed), scales) * scales[..., None]).flatten(-2)


FourBitWeight = Mxfp4 | Int4 | Nvfp4
