"""Progress on stderr: bars on a terminal, one line a stage elsewhere."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TaskID, TimeElapsedColumn

from moe_runtime.interrupts import on_interrupt

_SHOW_CURSOR = b"\x1b[?25h\n"


@contextlib.contextmanager
def stages() -> Iterator[Callable[[str, int, int], None]]:
    """Yields report(stage, done, total). Meanwhile whatever libraries print goes to stderr too."""
    console = Console(stderr=True)
    columns = SpinnerColumn(), "{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    tasks: dict[str, TaskID] = {}
    bars = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)

    def report(stage: str, done: int, total: int) -> None:
        if stage not in tasks:
            tasks[stage] = bars.add_task(stage, total=total)
            if not console.is_terminal:
                print(f"{stage}...", file=sys.stderr, flush=True)
        bars.update(tasks[stage], completed=done)

    def restore_terminal() -> None:
        if console.is_terminal:
            os.write(2, _SHOW_CURSOR)  # past rich, whose locks may be held

    with on_interrupt(restore_terminal), contextlib.redirect_stdout(sys.stderr), bars:
        yield report
