"""Options that several commands have."""

from typing import Annotated

import typer

Address = Annotated[
    str | None, typer.Option(help="HOST:PORT of a running Ray cluster, or auto. By default the ranks run here.")
]
MinRanks = Annotated[int | None, typer.Option(min=1, help="The fewest ranks to go on with after a node is lost.")]
Timeout = Annotated[float, typer.Option(help="Seconds after which a rank that does not answer is lost.")]


def check_ranks(ranks: int, min_ranks: int | None) -> None:
    if min_ranks is not None and min_ranks > ranks:
        raise ValueError(f"--min-ranks is {min_ranks}; it must be at most --ranks, {ranks}")
