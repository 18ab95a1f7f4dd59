"""Progress on stderr: bars on a terminal, and elsewhere a line for each stage and each note."""

import contextlib
import os
import sys
from collections.abc import Iterator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TaskID, TimeElapsedColumn

from moe_runtime.cluster.commands import Report
from moe_runtime.cluster.interrupts import on_interrupt

_SHOW_CURSOR = b"\x1b[?25h\n"


def _write_line(text: str) -> None:
    """In one piece: Ray's threads write to stderr too."""
    print(text + "\n", end="", file=sys.stderr, flush=True)


@contextlib.contextmanager
def stages() -> Iterator[Report]:
    """Yields report(stage, done, total, note). Meanwhile whatever libraries print goes to stderr too."""
    console = Console(stderr=True)
    counts = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    columns = SpinnerColumn(), "{task.description}", *counts, "{task.fields[note]}"
    tasks: dict[str, TaskID] = {}
    bars = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)

    def report(stage: str, done: int, total: int, note: str = "") -> None:
        if stage not in tasks:
            tasks[stage] = bars.add_task(stage, total=total, note="")
            if not console.is_terminal:
                _write_line(f"{stage}...")
        if note and not console.is_terminal:
            _write_line(f"{done}/{total}  {note}")
        bars.update(tasks[stage], completed=done, note=note)

    def restore_terminal() -> None:
        if console.is_terminal:
            os.write(2, _SHOW_CURSOR)  # past rich, whose locks may be held

    with on_interrupt(restore_terminal), contextlib.redirect_stdout(sys.stderr), bars:
        yield report
