"""Progress on stderr: bars on a terminal, one line a stage elsewhere."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TaskID, TimeElapsedColumn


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

    with contextlib.redirect_stdout(sys.stderr), bars:
        yield report
