"""When slot_gemms.cu runs a layer, and how its work is cut. Plain arithmetic, with limits measured on an H100."""

from typing import NamedTuple, Self

from torch import Tensor

from moe_kernels.formats import BLOCK, is_aligned, round_up
from moe_kernels.records import Routing

MOST_TOKENS = 4
STRIP = 64  # weight rows that a CTA multiplies at once

_MOST_SLOTS, _MOST_DEPTH = 32, 128 * BLOCK  # of a token, and of a GEMM
_MOST_STAGES, _HEAD_BYTES = 6, 4096
_MOST_WEIGHTS, _MOST_REPEATED = 200e6, 16e6  # values that several tokens' slots read, and that they read once more


class SlotSizes(NamedTuple):
    """A call on one rank."""

    tokens: int
    slots: int  # of each
    share: float  # of the slots, that are expected to have an expert here
    experts: int  # without a shared one's pieces
    hidden: int
    intermediate: int
    halves: int

    @classmethod
    def of(cls, routing: Routing, expert_map: Tensor | None, shape: tuple[int, ...], halves: int) -> Self:
        """`shape` is that of the second weight."""
        (tokens, top_k), experts = routing.ids.shape, shape[0] - routing.shared
        share = experts / max(experts if expert_map is None else len(expert_map), 1)
        return cls(tokens, top_k + routing.shared, share, experts, shape[1], shape[2], halves)


class SlotPlan(NamedTuple):
    """One launch. The first three are as in `SlotGemm`."""

    parts: int
    strips: int
    stages: int
    threads: int
    shared_bytes: int


def strips_of(columns: int) -> int:
    return -(-columns // STRIP)


def pays(sizes: SlotSizes) -> bool:
    """A sort costs a few microseconds, and lets the slots of one expert share its weights."""
    tokens, slots, share, experts, hidden, intermediate, halves = sizes
    fits = 0 < slots <= _MOST_SLOTS and is_aligned(hidden, intermediate) and max(hidden, intermediate) <= _MOST_DEPTH
    if not (fits and experts and 0 < tokens <= MOST_TOKENS):
        return False
    weights, repeats = (halves + 1) * hidden * intermediate, tokens * (tokens - 1) / 2 * (slots * share) ** 2 / experts
    return tokens == 1 or (tokens * slots * weights <= _MOST_WEIGHTS and repeats * weights <= _MOST_REPEATED)


def plan_slots(sizes: SlotSizes, weight_format: str, sms: int) -> tuple[SlotPlan, SlotPlan]:
    """For the first GEMM and the second."""
    packed, live = not weight_format.startswith("fp8"), max(sizes.tokens * sizes.slots * sizes.share, 1)
    stage_bytes = 1024 * ((14 if weight_format.endswith("zeros") else 12) if packed else 16)  # mirrors kStageBytes
    threads = 192 if packed and not weight_format.startswith("int4_g128") else 160  # mirrors kThreads

    def plan(columns: int, depth: int, halves: int, in_one_wave: bool) -> SlotPlan:
        steps, strips_an_sm = -(-depth // (2 * BLOCK)), live * halves * strips_of(columns) / sms
        # A CTA should fill four stages, unless that leaves SMs idle. Four CTAs run on an SM at once.
        strips = max(min(4 // steps, int(strips_an_sm)), int(-(-strips_an_sm // 4)) * in_one_wave, 1)
        parts = -(-strips_of(columns) // strips)
        stages = min(_MOST_STAGES if live * halves * parts <= sms else 3, strips * steps)
        return SlotPlan(parts, strips, stages, threads, _HEAD_BYTES + stages * stage_bytes + round_up(depth, 8 * BLOCK))

    return plan(sizes.intermediate, sizes.hidden, sizes.halves, False), plan(sizes.hidden, sizes.intermediate, 1, True)
