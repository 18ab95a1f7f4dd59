"""What a backward pass needs beside its GEMMs. These read the counts on the host.

Rows are those of a contiguous layout, or of a flattened masked one. Only the number of rows may be zero.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from moe_kernels.activations import Activation
from moe_kernels.formats import BLOCK, FP8, Quantized, blocks
from moe_kernels.records import BAND, ActivationGradients, BiasGradients, KBlocks
from moe_kernels.reference.activations import differentiate
from moe_kernels.reference.quantization import decode, encode


def find_k_blocks(counts: Tensor, capacity: int, masked: bool, out: KBlocks) -> None:
    """Cuts each expert's rows into K blocks. `capacity` counts all rows, or with `masked` one expert's."""
    table: list[list[int]] = []
    start, sizes = 0, []
    for count in counts.tolist():
        rows = min(max(count, 0), capacity if masked else capacity - start)
        table += [[start + row, min(BLOCK, rows - row)] for row in range(0, rows, BLOCK)]
        sizes.append(blocks(rows) * BLOCK)
        start += capacity if masked else rows
    out.table.copy_(torch.tensor(table + [[0, 0]] * (len(out.table) - len(table))))
    out.sizes.copy_(torch.tensor(sizes))
    owners = [expert for expert, size in enumerate(sizes) for _ in range(size // BLOCK)]
    out.owners.copy_(torch.tensor(owners + [0] * (len(out.table) - len(owners))))


def _experts(k_blocks: KBlocks) -> Iterator[tuple[slice, int]]:
    """The rows and the first K block of each expert that has any."""
    table, first = k_blocks.table.tolist(), 0
    for count in filter(None, (k_blocks.sizes // BLOCK).tolist()):
        yield slice(table[first][0], sum(table[first + count - 1])), first
        first += count


def _decoded(x: Quantized, rows: Tensor | slice) -> Tensor:
    return decode((x[0].view(torch.uint8)[rows].view(FP8), x[1][rows]))


def _store_columns(rows: Tensor, first: int, out: Quantized, factor: float = 1.0) -> None:
    values, scales = encode(pad(rows.T, (0, -len(rows) % BLOCK)))
    k_blocks = slice(first, first + scales.shape[1])
    out[0][k_blocks], out[1][:, k_blocks] = values.unflatten(1, (-1, BLOCK)).transpose(0, 1), scales * factor


def _store_sums(rows: Tensor, first: int, out: Tensor) -> None:
    out[first : first + blocks(len(rows))] = torch.stack([part.float().sum(0) for part in rows.split(BLOCK)])


@torch.no_grad()
def transpose_rows(
    x: Quantized, row_to_token: Tensor | None, k_blocks: KBlocks, out: Quantized, factor: float = 1.0
) -> None:
    """Fills `out`, a weight gradient's operand by K blocks, with `factor` times the aligned rows `x[row_to_token]`."""
    for rows, first in _experts(k_blocks):
        _store_columns(_decoded(x, rows if row_to_token is None else row_to_token[rows]), first, out, factor)


@torch.no_grad()
def transpose_blocks(x: Tensor | Quantized, out: Quantized, plain: Quantized | None = None) -> None:
    """Transposes weights [E, N, K], quantised first if they are floats, into whole blocks. Zeros fill those up.

    `plain` gets the FP8 weights [E, N, K] too, which saves `quantize_blocks` reading them again.
    """
    for expert, target in enumerate(out[0].view(torch.uint8).zero_()):
        values, scales = encode(x[expert], BLOCK) if isinstance(x, Tensor) else (x[0][expert], x[1][expert])
        target[: values.shape[1], : len(values)] = values.view(torch.uint8).T
        out[1][expert] = scales.T
        if plain:
            plain[0][expert], plain[1][expert] = values, scales


@torch.no_grad()
def activation_gradient(
    gradient: Tensor,
    saved: Quantized,
    row_weights: Tensor,
    k_blocks: KBlocks,
    activation: Activation,
    intermediate: int,
    out: ActivationGradients,
) -> None:
    """Writes the live rows of `out`.

    `gradient` is that of the activation times `row_weights`: BF16, with zeros up to a whole block.
    `saved` comes from this implementation's `first_gemm`.
    """
    for rows, first in _experts(k_blocks):
        grad_output, weights = gradient[rows].float(), row_weights[rows, None]
        curve, up, halves = differentiate(activation, (saved[0][rows], saved[1][rows]), grad_output * weights)
        out.row_weights[:, rows] = (grad_output * curve * up).unflatten(1, (-1, BLOCK)).sum(2).T
        if out.rows is not None:
            out.rows[0][rows], out.rows[1][rows] = encode(torch.cat(halves, 1))
        # The kernel transposes through shared memory, in BF16.
        columns = torch.cat([half[:, :intermediate] for half in halves], 1).bfloat16()
        if out.columns is not None:
            _store_columns(columns, first, out.columns)
        if out.sums is not None:
            _store_sums(columns, first, out.sums)
        if out.activations is not None:
            _store_columns((curve * up * weights)[:, :intermediate].bfloat16(), first, out.activations)


@torch.no_grad()
def bias_gradient(
    gradient: Quantized,
    row_to_token: Tensor | None,
    row_weights: Tensor,
    k_blocks: KBlocks,
    bias: Tensor,
    out: BiasGradients,
) -> None:
    """`transpose_rows`, and in the same pass the backward pass of adding `row_weights * bias` to each expert's rows.

    The sums' gradient is `gradient[row_to_token]`, in aligned rows. Only the live rows of `out` are written.
    """
    for rows, first in _experts(k_blocks):
        numbers = _decoded(gradient, rows if row_to_token is None else row_to_token[rows])
        products = pad(numbers * bias[k_blocks.owners[first]], (0, -numbers.shape[1] % BAND))
        out.row_weights[:, rows] = products.unflatten(1, (-1, BAND)).sum(2).T
        if out.sums is not None:
            _store_sums(numbers * row_weights[rows, None], first, out.sums)
        if out.columns is not None:
            _store_columns(numbers, first, out.columns, out.factor)


@torch.no_grad()
def sum_k_blocks(sums: Tensor, k_blocks: KBlocks, out: Tensor, accumulate: bool, factor: float) -> None:
    """Writes or adds to `out`, FP32 [E, columns], `factor` times the sum of each expert's K blocks in `sums`."""
    counts = (k_blocks.sizes // BLOCK).tolist()
    totals = factor * torch.stack([part.sum(0) for part in sums[: sum(counts)].split(counts)])
    out.copy_(out + totals if accumulate else totals)


@torch.no_grad()
def sum_slots(parts: Tensor, slot_to_row: Tensor, out: Tensor) -> None:
    """Each slot's row of `ActivationGradients.row_weights`, summed, or 0 if it has none. All three are contiguous."""
    out.copy_(pad(parts.sum(0), (0, 1))[slot_to_row])


def find_changes(values: Sequence[Tensor], kept: Sequence[Tensor], changed: Tensor) -> None:
    """Sets the int64 `changed`, which is in host memory, to 1 if either table of `values` differs from its copy.

    Both tables have the same number of rows, and hold values of two or four bytes. They are compared as bits.
    """
    as_bits = {2: torch.int16, 4: torch.int32}
    if not all(torch.equal(*(t.view(as_bits[t.itemsize]) for t in pair)) for pair in zip(values, kept, strict=True)):
        changed.fill_(1)
