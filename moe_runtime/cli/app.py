"""Puts the commands together, and turns errors into one line."""

import os
import sys
from typing import Annotated

import typer

from moe_runtime.cli.bench import bench
from moe_runtime.cli.doctor import doctor
from moe_runtime.cli.generate import generate
from moe_runtime.cli.serve import serve
from moe_runtime.cli.train import train
from moe_runtime.version import __version__

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for command in (generate, serve, train, bench, doctor):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """An expert-parallel Mixture-of-Experts runtime on FP8 grouped GEMMs."""


def run() -> None:
    try:
        app(prog_name="moe-runtime")
    except (ValueError, RuntimeError, OSError) as error:
        if os.environ.get("MOE_RUNTIME_TRACEBACK"):
            raise
        sys.exit(f"error: {error}")
