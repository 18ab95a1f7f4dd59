"""`moe-runtime generate`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

from moe_runtime.cli.options import Address
from moe_runtime.cli.progress import stages
from moe_runtime.training.text_files import read_prompts

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
_FILE = 'More of them: a line each, or JSON Lines with "prompt".'


def generate(
    prompts: Annotated[list[str] | None, typer.Argument(metavar="[PROMPT]...", help="Texts to continue.")] = None,
    prompts_file: Annotated[Path | None, typer.Option(help=_FILE)] = None,
    model: Annotated[str, typer.Option(help="A Hugging Face name or a folder.")] = DEFAULT_MODEL,
    ranks: Annotated[int, typer.Option(min=1, help="Ray actors that share the experts.")] = 1,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The most tokens to add to each prompt.")] = 32,
    address: Address = None,
    chat: Annotated[bool, typer.Option("--chat", help="Apply the model's chat template.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")] = False,
) -> None:
    """Continue each prompt greedily, with the model's experts spread over Ray actors."""
    prompts = [*(prompts or []), *(read_prompts(prompts_file) if prompts_file else [])]
    if not prompts:
        raise typer.BadParameter("give a PROMPT, or --prompts-file")
    with stages() as report:
        from moe_runtime.generation import generate as generation

        result = generation.generate(model, prompts, ranks, max_new_tokens, chat, report, address)
    if as_json:
        print(json.dumps(result))
    else:
        _print(prompts, result, chat)
    if failed := [prompt for prompt, text in zip(prompts, result["texts"], strict=True) if text is None]:
        count = f"{len(failed)} of {len(prompts)} prompts"
        raise RuntimeError(f"the model's logits were NaN or infinite for {count}, such as {failed[0][:40]!r}")


def _print(prompts: list[str], result: dict[str, Any], chat: bool) -> None:
    for prompt, text in zip(prompts, result["texts"], strict=True):
        if text is not None:
            print(prompt, text, sep="\n" if chat else "", end="\n\n")
    print(f"{result['new_tokens']} tokens in {result['seconds']:.1f} s: {result['tokens_per_second']:.1f} tokens/s")
    table = Table("Rank", "Device", "Experts a layer", "Prompts", "Rows computed", "Load", box=None, pad_edge=False)
    total = sum(rank["rows"] for rank in result["ranks"])
    for rank in result["ranks"]:
        cells = (str(rank[key]) for key in ("rank", "device", "experts", "prompts", "rows"))
        table.add_row(*cells, f"{rank['rows'] / total:.0%}")
    Console().print(table)
    first = result["ranks"][0]
    if first["eager_reason"] is None:
        print(f"{first['replayed_steps']} steps replayed from a CUDA graph")
    elif first["device"] != "cpu":
        print(f"No CUDA graph: {first['eager_reason']}")
