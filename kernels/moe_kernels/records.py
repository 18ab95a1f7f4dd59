"""The records in which kernels take tensors that belong together."""

from typing import NamedTuple

from torch import Tensor

from moe_kernels.formats import BLOCK, Quantized

BAND = 4 * BLOCK  # columns that one CTA transposes


class Routing(NamedTuple):
    """Where each token goes. After its own slots it has `shared` more, one for each of the last experts."""

    ids: Tensor  # [T, k], int32 or int64
    weights: Tensor  # [T, k]
    shared: int = 0
    shared_weights: Tensor | None = None  # [T]; None is 1


class PermutedRows(NamedTuple):
    """Rows by expert: contiguous [R, H], or masked [E, capacity, H]. Those past the counts are garbage."""

    rows: Quantized  # with `row_to_token`, the tokens from which the first GEMM gathers them
    counts: Tensor  # int32 [E]
    row_weights: Tensor | None  # FP32, one for each row
    progress: Tensor  # int32 [PROGRESS_WORDS]: scratch memory
    expected_rows: int | None = None  # the mean rows of an expert, if the tensors' sizes overstate it
    cleared: bool = False  # `progress` holds zeros, as after `permute`
    in_place: bool = False  # the output may overwrite the rows or their weights
    row_to_token: Tensor | None = None  # int32 [R]: each row's token
    room: Tensor | None = None  # FP8 [R, H]: the tokens, and then rows to which the first GEMM may copy them


class SlotScratch(NamedTuple):
    """The dense scratch memory of `experts_by_slot`, for T tokens with S slots each."""

    sums: Tensor  # FP32 [T * S, halves * I]
    rows: Tensor  # BF16 [T * S, H]
    arrived: Tensor  # int32 [T, strips of H]


class WeightSource(NamedTuple):
    """The floats from which a GEMM has to fill its own weights. Those are `out`, or views of it."""

    values: Tensor  # [E, N, K]
    out: Quantized  # as for `quantize_blocks`, or if `transposed` as for `transpose_blocks`
    transposed: bool
    progress: Tensor  # int32 [FEED_WORDS]: scratch memory
    rows: int  # that the GEMM is likely to have in all; 0 if that is unknown


class KBlocks(NamedTuple):
    """Permuted rows in blocks of up to 128, each of one expert. A weight gradient sums over rows, so they are its K."""

    table: Tensor  # int32 [K blocks, 2]: first row and rows, or zeros
    sizes: Tensor  # int32 [E]: 128 times each expert's K blocks
    owners: Tensor  # int32 [K blocks]: each one's expert, or 0


class ActivationGradients(NamedTuple):
    """What the activation's backward pass writes. W is I rounded up to whole blocks; None is left out."""

    row_weights: Tensor  # FP32 [W / 128, R]: summed over its first axis, the gradient of each row's weight
    rows: Quantized | None  # [R, halves * W]: of gate, then of up, with zeros past each one's I columns
    columns: Quantized | None  # the same halves * I columns, as a weight gradient's operand by K blocks
    activations: Quantized | None  # the activation times the row's weight, likewise
    sums: Tensor | None = None  # FP32 [K blocks, halves * I]: of each of `columns` in each live K block


class BiasGradients(NamedTuple):
    """What `bias_gradient` writes. None is left out."""

    row_weights: Tensor  # FP32 [bands of columns, R]: summed over its first axis, the gradient of each row's weight
    sums: Tensor | None  # FP32 [K blocks, columns]: of the weighted rows in each live K block
    columns: Quantized | None  # as from `transpose_rows`
    factor: float = 1.0  # multiplies `columns`


class Runs(NamedTuple):
    """Consecutive rows, each run of one expert. All three are int32, [runs]."""

    sizes: Tensor
    starts: Tensor
    owners: Tensor


class Ranges(NamedTuple):
    """The keys that each query sees, from `starts` (None: 0) up to `ends`. Both are int32, [sequences, queries]."""

    starts: Tensor | None
    ends: Tensor
    staggered: bool = False  # `ends` is the last query's, and each before it sees one key fewer
    relative: bool = False  # a row's first logit goes to column 0


class Relayed(NamedTuple):
    """Where the messages that a relay has received go within its node. All three are dense."""

    addresses: Tensor  # int32 [messages, S]: within the node, or -1
    weights: Tensor  # FP32 [messages, S]
    sent: Tensor  # int32 [the node's ranks, messages]: the message's number if it goes to that rank, and else -1
