"""For the vLLM and SGLang speed commands: what is timed, the order of a run, and its tables."""

import argparse
import itertools
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from server_engines import OURS, EngineProcess
from server_models import SHAPES, save_config

BATCHES = 1, 16, 64, 256
POINTS = "Prefill", *(f"Decode {batch}" for batch in BATCHES)
LEAD, STEPS = 8, 32  # decode is timed after the steps that read the prompts
ANSWER_SECONDS = 120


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


class Server(NamedTuple):
    """What differs between the two commands. `measure` and `profile` run in an engine's process."""

    name: str
    shapes: dict[str, dict[str, Any]]
    lend_tiles: Callable[[Path], str]
    start: Callable[[str, str, Path, Path, str], Side]
    await_start: Callable[[Any, float], None]
    measure: Callable[[Any], list[float]]
    profile: Callable[[Any, int], list[str]]
    agrees: Callable[[Any, Any], bool] | None = None  # of a side, with the first of its shape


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


def time_round(measure: Callable[[Any], list[float]], side: Side) -> None:
    side.engine.ask(measure)
    side.rounds.append(side.engine.answer(time.monotonic() + ANSWER_SECONDS))
    print(f"{side.shape} with {side.name}:", *map(round, side.rounds[-1]), flush=True)


def print_profile(profile: Callable[[Any, int], list[str]], batch: int, side: Side) -> None:
    side.engine.ask(profile, batch)
    lines = side.engine.answer(time.monotonic() + ANSWER_SECONDS)
    print(f"\nA decode step of {side.shape} with {side.name}, at batch {batch}", *lines, sep="\n", flush=True)


def parse(description: str, flag: str, theirs: list[str], **more_shapes: list[str]) -> argparse.Namespace:
    """`flag` is the server's option that names a backend, and `theirs` are its own backends that run by default.

    `more_shapes` are those that only this server has, each with the sides that it runs by default.
    """
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--shapes", nargs="+", choices=[*SHAPES, *more_shapes], default=list(SHAPES)[:1])
    parser.add_argument("--sides", nargs="+", help=f"names for {flag}, or {OURS[1]}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--profile", nargs="+", type=int, default=[], metavar="BATCH", help="list a step's kernels")
    parser.add_argument("--start-seconds", type=float, default=900, help="leave out an engine that takes longer")
    parser.add_argument("--logs", type=Path, help="a folder for the engines' logs; by default a new one")
    arguments = parser.parse_args()
    arguments.sides = arguments.sides or more_shapes.get(arguments.shapes[0], [*theirs, *OURS])
    if arguments.rounds < 1:
        parser.error(f"--rounds is {arguments.rounds}; it must be 1 or more")
    return arguments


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


def compare(server: Server, arguments: argparse.Namespace) -> bool:
    """Times each side on each shape. Returns whether all of them ran, and agreed."""
    package, shapes = server.name.lower(), dict.fromkeys(arguments.shapes)
    pairs = list(itertools.product(shapes, dict.fromkeys(arguments.sides)))
    logs = arguments.logs or Path(tempfile.mkdtemp(prefix=f"{package}-logs-"))
    logs.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        folder, sides = Path(stack.enter_context(tempfile.TemporaryDirectory())), []
        tiles, deadline = server.lend_tiles(folder / "tiles"), time.monotonic() + arguments.start_seconds
        for shape in shapes:
            save_config(server.shapes[shape], folder / shape)
        for shape, name in pairs:
            sides.append(server.start(shape, name, folder, logs, tiles))
            stack.callback(sides[-1].engine.stop)
        sides = surviving(sides, lambda side: server.await_start(side, deadline))
        timed, verdicts = [], []
        for shape in shapes:
            rivals = [side for side in sides if side.shape == shape]
            if server.agrees:
                verdicts += [server.agrees(side, rivals[0]) for side in rivals[1:]]
            for _ in range(arguments.rounds):
                rivals = surviving(rivals, partial(time_round, server.measure))
            if rivals:
                print(f"\n{shape}, {server.name} {version(package)}\n\n{table(rivals)}\n", flush=True)
            timed += rivals
        for batch in arguments.profile:
            timed = surviving(timed, partial(print_profile, server.profile, batch))
    return len(timed) == len(pairs) and all(verdicts)
