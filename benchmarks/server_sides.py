"""For the vLLM and SGLang speed commands: what is timed, each side's results, and their tables."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from server_engines import OURS, EngineProcess

BATCHES = 1, 16, 64, 256
POINTS = "Prefill", *(f"Decode {batch}" for batch in BATCHES)
LEAD, STEPS = 8, 32  # decode is timed after the steps that read the prompts


@dataclass
class Side:
    shape: str
    name: str
    engine: EngineProcess
    start_seconds: float = 0
    first_tokens: list[int] = field(default_factory=list)
    rounds: list[list[float]] = field(default_factory=list)

    @property
    def rates(self) -> list[float]:
        return [statistics.median(point) for point in zip(*self.rounds, strict=True)]


def surviving(sides: list[Side], step: Callable[[Side], None]) -> list[Side]:
    """Takes each side through a step, and reports and drops those that fail."""
    left = []
    for side in sides:
        try:
            step(side)
            left.append(side)
        except RuntimeError as error:
            print(f"{side.shape} with {side.name} fails: {error}", flush=True)
            side.engine.stop()
    return left


def step_lines(kernels: list[tuple[float, float, str]], steps: int) -> list[str]:
    """From each kernel's end, start and name. A kernel adds the time from the end of the one before to its own.

    That includes any gap, and leaves out what a kernel that starts early, as ours do, spends waiting.
    """
    totals: dict[str, list[float]] = defaultdict(lambda: [0, 0, 0])
    kernels = sorted(kernels)
    for (before, _, _), (end, start, name) in itertools.pairwise(kernels):
        totals[name] = [a + b / steps for a, b in zip(totals[name], (end - before, end - start, 1), strict=True)]
    lines = [" adds, us  lasts, us  calls"]
    for name, (adds, lasts, calls) in sorted(totals.items(), key=lambda item: -item[1][0])[:20]:
        lines.append(f"{adds:9.0f} {lasts:10.0f} {calls:6.0f}  {name[:80]}")
    return lines


def table(sides: list[Side]) -> str:
    """Of one shape. Each speed-up is over the fastest of the server's own backends at that point."""
    theirs = [side.rates for side in sides if OURS[0] not in side.engine.side]
    best = [max(point) for point in zip(*theirs, strict=True)]
    rows = [["Experts", *POINTS, "Decode, mean", "Start, s", f"First tokens as {sides[0].name}'s"]]
    rows.append(["---"] * len(rows[0]))
    for side in sides:
        cells, mean = [f"{rate:,.0f}" for rate in side.rates], ""
        if theirs and OURS[0] in side.engine.side:
            gains = [rate / rival for rate, rival in zip(side.rates, best, strict=True)]
            cells = [f"{cell} ({gain:.2f}x)" for cell, gain in zip(cells, gains, strict=True)]
            mean = f"{statistics.geometric_mean(gains[1:]):.2f}x"
        same = sum(a == b for a, b in zip(side.first_tokens, sides[0].first_tokens, strict=True))
        rows.append([side.name, *cells, mean, f"{side.start_seconds:.0f}", f"{same}/{len(side.first_tokens)}"])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
