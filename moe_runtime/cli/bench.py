"""`moe-runtime bench`."""

import json
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from moe_runtime.cli.progress import stages

_SUITES = (
    "dense, contiguous, masked, decode, wgrad, k-grouped, mqa, router, packing, layer, layer-tokens, layer-skewed, "
    "layer-scaling, layer-models, layer-tp, layer-families, layer-mxfp4, layer-int4, dispatched, activations, "
    "training or layer-sustained; by default all. Or dispatch, alone: the transports between ranks, under torchrun "
    "or on this machine."
)
_SKIP = "Leave out the baselines and settings whose name contains this. It can be repeated."
_DISPATCHERS = "For dispatch: a transport to time, which can be repeated. By default collective, peer and deepep."


def _save(path: Path, results: dict[str, Any]) -> None:
    path.write_text(json.dumps(results, indent=1) + "\n")


def _dispatch(transports: list[str], ranks: int | None, only: str, output: Path, as_json: bool) -> None:
    from moe_runtime.bench import dispatch_ranks, report

    output.mkdir(parents=True, exist_ok=True)
    with stages() as progress:
        results = dispatch_ranks.run(transports, ranks, only, progress)
    if results is None:
        return
    if not results["cases"]:
        raise ValueError(f"no transport could run: {'; '.join(results['skipped'].values())}")
    _save(output / "dispatch.json", results)
    if as_json:
        print(json.dumps(results))
    else:
        report.print_dispatch(results)
    typer.echo(f"Wrote dispatch.json to {output}", err=True)


def bench(
    suites: Annotated[list[str] | None, typer.Argument(metavar="[SUITE]...", help=_SUITES)] = None,
    only: Annotated[str, typer.Option(help="Run just the cases whose name contains this.")] = "",
    output: Annotated[Path, typer.Option(help="The folder for the JSON and the plot.")] = Path("bench-results"),
    as_json: Annotated[bool, typer.Option("--json", help="Print the JSON in place of the table.")] = False,
    dispatcher: Annotated[list[str] | None, typer.Option(help=_DISPATCHERS)] = None,
    ranks: Annotated[int | None, typer.Option(help="For dispatch: the ranks to start; one for each GPU.")] = None,
    skip: Annotated[list[str] | None, typer.Option(help=_SKIP)] = None,
) -> None:
    """Check, then time, the kernels and the layer beside each installed baseline and the hardware floor."""
    if suites == ["dispatch"]:
        if skip:
            raise ValueError("dispatch takes no --skip; choose its transports with --dispatcher")
        return _dispatch(dispatcher or [], ranks, only, output, as_json)
    if dispatcher or ranks is not None or "dispatch" in (suites or []):
        raise ValueError("dispatch must be the only SUITE, and only it takes --dispatcher and --ranks")
    from moe_runtime.bench import plots, report, runner

    cases = runner.select_cases(suites or [], only)
    output.mkdir(parents=True, exist_ok=True)
    with stages() as progress:
        results = runner.run(cases, progress, partial(_save, output / "bench.json"), skip or ())
    if as_json:
        print(json.dumps(results))
    else:
        report.print_tables(results)
    if results["cases"]:
        plots.plot(results, output / "bench.png")
        typer.echo(f"Wrote bench.json and bench.png to {output}", err=True)
    if failures := runner.our_failures(results):
        raise RuntimeError("\n".join([f"{output / 'bench.json'} has no time for these:", *failures]))
