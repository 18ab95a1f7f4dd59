"""`moe-runtime bench`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from moe_runtime.cli.progress import stages

_SUITES = (
    "dense, contiguous, masked, decode, wgrad, k-grouped, mqa, router, layer, layer-tokens, layer-skewed, "
    "layer-scaling, layer-models, dispatched, training or layer-sustained; by default all."
)


def bench(
    suites: Annotated[list[str] | None, typer.Argument(metavar="[SUITE]...", help=_SUITES)] = None,
    only: Annotated[str, typer.Option(help="Run just the cases whose name contains this.")] = "",
    output: Annotated[Path, typer.Option(help="The folder for bench.json and bench.png.")] = Path("bench-results"),
    as_json: Annotated[bool, typer.Option("--json", help="Print the JSON in place of the table.")] = False,
) -> None:
    """Check, then time, the kernels and the layer beside each installed peer and the hardware floor."""
    from moe_runtime.bench import plots, report, runner

    cases = runner.select_cases(suites or [], only)
    output.mkdir(parents=True, exist_ok=True)
    with stages() as progress:
        results = runner.run(cases, progress)
    (output / "bench.json").write_text(json.dumps(results, indent=1) + "\n")
    if as_json:
        print(json.dumps(results))
    else:
        report.print_tables(results)
    plots.plot(results, output / "bench.png")
    typer.echo(f"Wrote bench.json and bench.png to {output}", err=True)
