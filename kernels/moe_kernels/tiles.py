"""The choice of tiles. Plain arithmetic: it needs no GPU, and compiles nothing. Costs were fitted on an H100."""

import functools
import math
from typing import NamedTuple

from moe_kernels.formats import BLOCK, PROGRESS_WORDS, is_aligned, round_up

WIDTHS = (256, 192, 160, 128)  # weight rows in a tile of grouped_gemm.cu
GRADIENT_WIDTHS = (128, 120, 112)  # columns in a tile of wgrad.cu
# skinny_gemm.cu's kernels: a warpgroup's weight rows, and the blocks of K in a stage
SKINNY_KERNELS = ((16, 4), (32, 4), (32, 2), (48, 2), (64, 2), (64, 1), (96, 1), (128, 1))

_MLP_MEAN_ROWS = 80  # of an expert, at most
_MLP_CAPACITY = 1 << 16  # keeps fused_mlp.cu's sums within 32 bits, whatever the counts
_MEMORY_BOUND_ROWS = 192  # of an expert, on average
_STAGING_BYTES, _STAGED_READERS = 14 * 1024 - 256, 5  # staging.cuh's; the fewest tiles of a row for which it pays
_GATHERING_TILES = 1024  # at least
_SKINNY_ROWS = 256  # at most
_RING_BYTES, _MOST_STAGES = 180 * 1024, 8  # skinny_gemm.cu's
_IN_FLIGHT = 48 * 1024  # bytes of weights for each SM


def tile_costs(k_blocks: int) -> tuple[float, ...]:
    """The clocks of a tile of each width, then of a short one. grouped_gemm.cu picks widths by these."""
    costs = (1110, 1300), (845, 1500), (705, 1500), (590, 800), (900, 1300)
    return tuple(k_blocks * block + ends for block, ends in costs)


def reads_ahead(k_blocks: int, width: int = 256) -> bool:
    """Whether grouped_gemm.cu fetches weights into L2 two blocks at a time.

    That is 2% faster for long rows and an even number of stages. Tiles 160 wide always have five.
    """
    return k_blocks > 32 and width != 160


def shares_lines(pitch: int) -> bool:
    """Whether the blocks of weight rows that are this many bytes apart begin inside L2's lines.

    The next block then needs what this one has fetched, which is often gone if it was marked to leave L2 first.
    """
    return pitch % BLOCK > 0


def rows_read_once(k_blocks: int, pitch: int) -> int:
    """The most rows with which an expert's weights are marked to leave L2 first.

    A marked block that is fetched ahead is often gone before a tall tile gets to it, and is then read twice.
    """
    return 0 if shares_lines(pitch) else 64 if reads_ahead(k_blocks) else 256


def mean_rows(rows: int, experts: int, expected: int | None) -> float:
    """An expert's share of `rows`, unless the caller expects fewer."""
    share = rows / max(experts, 1)
    return share if expected is None else min(share, expected)


def fuses(mean: float, capacity: int, experts: int, hidden: int, intermediate: int) -> bool:
    """Whether fused_mlp.cu runs both GEMMs. With more rows grouped_gemm.cu's taller tiles pay."""
    fits = 0 < experts < PROGRESS_WORDS and capacity <= _MLP_CAPACITY and is_aligned(hidden, intermediate)
    return fits and mean <= _MLP_MEAN_ROWS


def relays(mean: float, experts: int, intermediate: int, weight_format: str, bias: bool) -> bool:
    """Whether the second of grouped_gemm.cu's two launches starts before the first has ended.

    Its tiles then all have the full width. On an H200 that lost 9% where they were few and long, with I = 14336, and
    with I = 2048 it gained at 256 rows for each expert, but not at 2048.
    """
    can = 0 < experts < PROGRESS_WORDS and weight_format in ("fp8", "fp8_rows") and not bias
    return can and 0 < intermediate <= (2048 if mean <= 1024 else 1024)


def fused_reads_ahead(mean: float, pitch: int, packed: bool) -> bool:
    """As `reads_ahead`, for fused_mlp.cu and weight rows that are `pitch` bytes apart.

    It loses in short launches, where experts have several tiles of rows, with 4-bit weights, and where every other row
    starts between two lines. Weights that share lines stay in L2, and then it gains.
    """
    return shares_lines(pitch) or (2 < mean <= 32 and not packed and not pitch % (2 * BLOCK))


def row_tiles(mean: float, experts: int) -> int:
    """How many tiles of fused_mlp.cu the rows fall into at most, if the mean is right."""
    rows = max(round(mean * experts), 1)
    return min(rows, experts + rows // 64)


def column_tiles(columns: int, halves: int) -> int:
    """The tiles of fused_mlp.cu that cover an output, of which each column takes `halves` weight rows."""
    return -(-columns * halves // WIDTHS[0])


def gathers(mean: float, hidden: int, intermediate: int, halves: int) -> bool:
    """Whether the first GEMM finds its rows among the tokens, which saves copying them.

    That slows tall tiles by 9%, so it pays only while memory sets the pace, or a row meets few weights.
    """
    return is_aligned(hidden, intermediate) and (mean <= _MEMORY_BOUND_ROWS or halves * intermediate <= 2048)


def gathers_gradient(rows: int, hidden: int, intermediate: int) -> bool:
    """As `gathers`, for the GEMM that takes the output's gradient.

    Its tiles then have the full width. So they have to divide the columns, and fill many waves.
    """
    column_tiles, rest = divmod(round_up(intermediate, BLOCK), WIDTHS[0])
    fills = not rest and rows // BLOCK * column_tiles >= _GATHERING_TILES
    return fills and is_aligned(hidden, intermediate) and intermediate <= 2048


class Copies(NamedTuple):
    """How a first GEMM that gathers copies its rows ahead of their tiles. The fields are those of staging.cuh."""

    batch: int
    span_bits: int
    first_row: int
    ahead: int


def plan_copies(
    mean: float, rows: int, tokens: int, experts: int, hidden: int, intermediate: int, sms: int
) -> Copies | None:
    """None where that does not pay: while memory sets the pace, or if few tiles read each row.

    The tokens lie in the place of the first rows, which so stay gathered, as do those of each CTA's first two tiles.
    """
    readers, spans = column_tiles(intermediate, 2), PROGRESS_WORDS - 1 - experts
    if mean <= _MEMORY_BOUND_ROWS or readers < _STAGED_READERS or hidden > _STAGING_BYTES or spans < 64:
        return None
    wave, span_bits = sms * BLOCK // readers, max((rows - 1) // spans, BLOCK - 1).bit_length()
    first_row = round_up(max(tokens, 2 * wave), 1 << span_bits)
    if 2 * first_row > min(rows, mean * experts):
        return None
    return Copies(min(_STAGING_BYTES // hidden, 32), span_bits, first_row, 3 * wave)


class Feeders(NamedTuple):
    """How feeder.cu quantises a GEMM's weights beside it."""

    ctas: int  # that keep their SMs
    experts: int  # the last ones, which are left to those CTAs


def plan_feeders(mean: float, experts: int, weights: int, transposed: bool, sms: int) -> Feeders | None:
    """For the first GEMM or, if `transposed`, for a data gradient. Each expert has so many `weights`.

    None where that does not pay: with few rows memory sets the GEMM's pace too, and with many the quantising is short.
    The shares of the SMs are fitted to means of 512 and 2048 rows. Too small a share costs more than too large a one.
    """
    if not 384 <= mean <= 3072 or experts < 16 or experts * weights < 1 << 27:
        return None
    share = (0.21 if transposed else 0.165) * (512 / mean) ** 0.45
    return Feeders(2 * math.ceil(share * sms / 2), experts - max(experts // 32, 1))


class Skinny(NamedTuple):
    """A configuration of skinny_gemm.cu."""

    rows: int  # in a tile
    width: int  # weight rows in a tile
    wgmma_n: int  # weight rows of one warpgroup
    blocks: int  # of K in a stage

    @property
    def stage_bytes(self) -> int:
        return self.blocks * (self.rows + self.width) * BLOCK

    def stages(self, m: int) -> int:
        """Enough to keep memory busy. With more in flight it serves the SMs unevenly, and the last ends later."""
        own_bytes = self.blocks * self.width * BLOCK // -(-m // self.rows)  # row tiles share their weights
        wanted = max(-(-_IN_FLIGHT // own_bytes), 3 if self.blocks == 1 else 2)
        return min(wanted, _MOST_STAGES, _RING_BYTES // self.stage_bytes)

    def grid(self, m: int, n: int) -> tuple[int, int]:
        return -(-m // self.rows), -(-n // self.width)


def skinny_choices(m: int) -> list[Skinny]:
    short, tall = (round_up(-(-m // -(-m // most)), 8) for most in (64, 128))
    choices = [
        Skinny(short, groups * n, n, blocks) for n, blocks in SKINNY_KERNELS for groups in (1, 2) if groups * n < 256
    ]
    choices += [Skinny(tall, n, n, blocks) for n, blocks in SKINNY_KERNELS if tall > 64]
    return [tile for tile in choices if 3 * tile.stage_bytes <= _RING_BYTES]


@functools.lru_cache(4096)
def choose_dense(m: int, n: int, sms: int) -> Skinny | None:
    """The tiles for m rows times n weight rows. None leaves the choice to grouped_gemm.cu."""
    if m > _SKINNY_ROWS:
        return None

    def clocks(tile: Skinny) -> float:
        """Of the busiest SM for one block of K."""
        row_tiles, column_tiles = tile.grid(m, n)
        groups = 2 if tile.rows > 64 else tile.width // tile.wgmma_n
        shared_memory = 1.5 * (tile.rows + tile.width + groups * (64 + tile.wgmma_n))
        one_warpgroup = 3 * tile.wgmma_n + 300 / tile.blocks
        return -(-row_tiles * column_tiles // sms) * (max(shared_memory, one_warpgroup) + 100)

    return min(skinny_choices(m), key=clocks)


def choose_gradient_width(groups: int, m: int, n: int, sms: int) -> int:
    """The columns in a tile of wgrad.cu with which the last pair of CTAs ends first. A pair has 256 rows."""

    def cost(width: int) -> int:
        units = groups * -(-m // 256) * -(-n // (2 * width))
        return -(-units // (sms // 2)) * (width + 30)

    return min(GRADIENT_WIDTHS, key=cost)
