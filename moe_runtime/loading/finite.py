"""Finds NaN and infinity in tensors, on their own device, in one pass and with no copy."""

from collections.abc import Mapping

import torch
from torch import Tensor

from moe_kernels.formats import FP8


def _is_finite(tensor: Tensor) -> Tensor:
    if tensor.dtype == FP8:  # it has no infinity and no reductions, and its NaN has all seven low bits set
        return (tensor.view(torch.int8).max() != 0x7F) & (tensor.view(torch.uint8).max() != 0xFF)
    return torch.stack(torch.aminmax(tensor if tensor.itemsize > 1 else tensor.float())).isfinite().all()


def first_not_finite(tensors: Mapping[str, Tensor]) -> str | None:
    """Its name. Integers, and tensors without data, pass."""
    floats = {name: t for name, t in tensors.items() if t.is_floating_point() and t.numel() and not t.is_meta}
    # All are queued before the first wait.
    verdicts = {name: _is_finite(tensor.detach()) for name, tensor in floats.items()}
    return next((name for name, verdict in verdicts.items() if not verdict), None)


def check_finite(name: str, tensor: Tensor) -> Tensor:
    if first_not_finite({name: tensor}):
        raise ValueError(f"{name} holds NaN or infinity; a checkpoint's weights and scales must be finite")
    return tensor
