"""Several tensors as one row of bytes."""

from collections.abc import Sequence

from torch import Tensor

from moe_kernels.formats import round_up

_ALIGNMENT = 16


def packed_bytes(parts: Sequence[Tensor]) -> int:
    return sum(round_up(part.nbytes, _ALIGNMENT) for part in parts)


def fields_of(row: Tensor, parts: Sequence[Tensor]) -> list[Tensor]:
    """Views of the row, with the parts' shapes and types."""
    pieces = row.split([round_up(part.nbytes, _ALIGNMENT) for part in parts])
    return [piece[: part.nbytes].view(part.dtype).view(part.shape) for piece, part in zip(pieces, parts, strict=True)]
