"""The readers of INT4: compressed-tensors, GPTQ and AWQ. Each packs eight values into an int32, in its own order."""

import math

import torch
from torch import Tensor

from moe_kernels.four_bit import INT4_GROUPS, Int4
from moe_runtime.loading.finite import check_finite
from moe_runtime.loading.packed import FLOAT_DTYPES, Packed, Read, check_header
from moe_runtime.loading.quantization import Quantization
from moe_runtime.loading.shards import Shards

_WORD = ("I32",)
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # in a word, of eight consecutive outputs


def bytes_of(words: Tensor) -> Tensor:
    """Little-endian, so the order of the values stays."""
    return words.flatten().view(torch.uint8).view(len(words), -1)


def _nibbles(words: Tensor) -> Tensor:
    packed = bytes_of(words)
    return torch.stack([packed & 15, packed >> 4], -1).flatten(1)


def _stored_group(scales: str, columns: int, groups: int, quantization: Quantization) -> int:
    sizes = (columns,) if groups == 1 else quantization.groups or (columns // groups,)
    if size := next((size for size in sizes if size and -(-columns // size) == groups), None):
        return size
    raise ValueError(
        f"{scales} has {groups} scales for a row of {columns} values; config.json gives a group_size of "
        f"{' or '.join(map(str, quantization.groups)) or 'none'}"
    )


def even_group(group: int, *columns: int) -> int:
    """The largest power of two, up to 128, into which all groups of such rows split. A `group` of -1 is a row."""
    return math.gcd(max(group, 0), *columns, max(INT4_GROUPS))


def regrouped(packed: Tensor, scales: Tensor, zeros: Tensor | None, old: int, new: int) -> Int4:
    """The same numbers: the scale and the zero point of a group of `old` values are repeated for each `new`."""
    groups = torch.arange(0, 2 * packed.shape[1], new, device=packed.device) // old
    return Int4(packed, scales.float()[:, groups], None if zeros is None else zeros[:, groups])


def compressed_int4(shards: Shards, name: str, quantization: Quantization) -> Packed:
    """Words [N, K/8] and scales [N, groups]. Zero points are packed along N: [N/8, groups]."""
    scales, zeros, sizes = (name.removesuffix("packed") + part for part in ("scale", "zero_point", "shape"))
    check_header(shards, name, _WORD)
    check_header(shards, scales, FLOAT_DTYPES)
    (*stack, rows, words), groups = shards.shape(name), shards.shape(scales)[-1]
    check_header(shards, scales, FLOAT_DTYPES, (*stack, rows, groups))
    columns, has_zeros = 8 * words, zeros in shards or quantization.symmetric is False
    if has_zeros:
        check_header(shards, zeros, _WORD, (*stack, -(-rows // 8), groups))
    group = _stored_group(scales, columns, groups, quantization)

    def unpack(read: Read) -> Int4:
        # Read whole, since its length may be that of the stack.
        if sizes in shards and (said := shards.read(sizes).flatten().tolist()[-2:]) != [rows, columns]:
            raise ValueError(f"{sizes} is {said}; at 4 bits a value, {name} holds {[rows, columns]}")
        points = _nibbles(read(zeros).T).T[:rows] if has_zeros else None
        stored = bytes_of(read(name)), check_finite(scales, read(scales)), points
        return regrouped(*stored, group, even_group(group, columns))

    return Packed(name, (*stack, rows, columns), "int4", unpack, False, even_group(group, columns), has_zeros)


def _gptq_zeros(words: Tensor, lowered: str | None) -> Tensor:
    if lowered == "word":
        return _nibbles((words.long() + 0x11111111).int())
    return (_nibbles(words) + 1) & 15 if lowered else _nibbles(words)


def _awq_outputs(words: Tensor) -> Tensor:
    return _nibbles(words).unflatten(1, (-1, 8))[..., _AWQ_PLACES].flatten(1)


def from_awq(words: Tensor, zeros: Tensor) -> tuple[Tensor, Tensor]:
    """Our packed values [N, K/2] and zero points [N, groups], from AWQ's words [K, N/8] and [groups, N/8]."""
    values = _awq_outputs(words)
    return (values[::2] | values[1::2] << 4).T.contiguous(), _awq_outputs(zeros).T


def _check_adjacent(name: str, groups: Tensor, group: int) -> None:
    if not torch.equal(groups.long(), torch.arange(len(groups), device=groups.device) // group):
        raise ValueError(f"{name} reorders the columns (GPTQ's desc_act); a group's {group} columns must be adjacent")


def qweight(shards: Shards, name: str, quantization: Quantization) -> Packed:
    """GPTQ's words are [K/8, N], and AWQ's [K, N/8]. Both have scales [groups, N] and zero points [groups, N/8]."""
    if quantization.method not in ("gptq", "awq"):
        raise ValueError(f"the checkpoint has {name}, so config.json must give the quant_method gptq or awq")
    scales, zeros, order = (name.removesuffix("qweight") + part for part in ("scales", "qzeros", "g_idx"))
    check_header(shards, name, _WORD)
    is_awq, (height, width) = quantization.method == "awq", shards.shape(name)[-2:]
    rows, columns = (8 * width, height) if is_awq else (width, 8 * height)
    check_header(shards, name, _WORD, (height, width))
    check_header(shards, scales, FLOAT_DTYPES)
    groups = shards.shape(scales)[0]
    check_header(shards, scales, FLOAT_DTYPES, (groups, rows))
    check_header(shards, zeros, _WORD, (groups, -(-rows // 8)))
    if order in shards:
        check_header(shards, order, ("I32", "I64"), (columns,))
    group, has_zeros = _stored_group(scales, columns, groups, quantization), not quantization.symmetric

    def unpack(read: Read) -> Int4:
        if order in shards:
            _check_adjacent(order, read(order), group)
        if is_awq:
            packed, points = from_awq(read(name), read(zeros))
        else:
            packed, points = bytes_of(read(name).T), _gptq_zeros(read(zeros), quantization.lowered_zeros).T[:rows]
        if not has_zeros and (points != 8).any():
            raise ValueError(
                f"{zeros} has zero points other than 8, although config.json has sym true; "
                "its sym or its checkpoint_format is wrong"
            )
        stored = packed, check_finite(scales, read(scales)).T, points if has_zeros else None
        return regrouped(*stored, group, even_group(group, columns))

    return Packed(name, (rows, columns), "int4", unpack, False, even_group(group, columns), has_zeros)
