"""`moe-runtime serve`."""

import contextlib
import logging
from typing import Annotated

import typer

from moe_runtime.cli.generate import DEFAULT_MODEL
from moe_runtime.cli.options import Address, MinRanks, Timeout, check_ranks
from moe_runtime.cli.progress import stages
from moe_runtime.serving.settings import ServerSettings as Settings

_KEY = typer.Option(envvar="MOE_RUNTIME_API_KEY", help="The key that clients must send. Needed beyond loopback.")
_PREFILL = "Prompt tokens that a rank takes between two decode steps."
_RECOVERY = "After a fault: in-place, where the surviving ranks go on, or restart."


def serve(
    model: Annotated[str, typer.Option(help="A Hugging Face name or a folder.")] = DEFAULT_MODEL,
    ranks: Annotated[int, typer.Option(min=1, help="Ray actors that share the experts.")] = Settings.ranks,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = Settings.host,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = Settings.port,
    api_key: Annotated[str | None, _KEY] = None,
    address: Address = None,
    min_ranks: MinRanks = None,
    timeout: Timeout = Settings.timeout,
    step_timeout: Annotated[float, typer.Option(help="Seconds that one step may take.")] = Settings.step_timeout,
    max_batch: Annotated[int, typer.Option(min=1, help="Sequences that a rank decodes at once.")] = Settings.max_batch,
    max_queue: Annotated[int, typer.Option(min=1, help="Sequences that may wait.")] = Settings.max_queue,
    max_length: Annotated[int | None, typer.Option(min=2, help="Tokens in a prompt and its answer.")] = None,
    max_body_bytes: Annotated[int, typer.Option(min=1, help="The largest request body.")] = Settings.max_body_bytes,
    rebalance_every: Annotated[float | None, typer.Option(help="Seconds between moves of experts.")] = None,
    spare_slots: Annotated[int, typer.Option(min=0, help="Replicas of hot experts in each layer.")] = 0,
    grace: Annotated[float, typer.Option(help="Seconds for accepted requests after SIGTERM.")] = Settings.grace,
    prefill_tokens: Annotated[int, typer.Option(min=1, help=_PREFILL)] = Settings.prefill_tokens,
    graphs: Annotated[bool, typer.Option(help="Replay decode steps from CUDA graphs.")] = Settings.graphs,
    recovery: Annotated[str, typer.Option(help=_RECOVERY)] = Settings.recovery,
) -> None:
    """Answer OpenAI's completion and chat requests, with the model's experts spread over Ray actors."""
    settings = Settings(**locals())
    check_ranks(ranks, min_ranks)
    with contextlib.ExitStack() as stack:
        with stages() as report:
            from moe_runtime.serving.server import started_server

            url, run = stack.enter_context(started_server(settings, report))
        log = logging.getLogger("moe_runtime")
        log.addHandler(handler := logging.StreamHandler())
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
        log.setLevel(logging.INFO)
        print(f"Serving {model} at {url}", flush=True)
        run()
