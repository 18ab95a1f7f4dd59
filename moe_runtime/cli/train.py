"""`moe-runtime train`."""

import json
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from moe_runtime.cli.generate import DEFAULT_MODEL
from moe_runtime.cli.options import Address, MinRanks, Timeout, check_ranks
from moe_runtime.cli.progress import stages
from moe_runtime.training.settings import Settings

_KEPT = "Kept by --resume"


def _setting(name: str, meaning: str, *flags: str) -> Any:
    """An option that is None unless it is given, so that a resumed run can keep its own value."""
    return typer.Option(*flags, help=meaning, show_default=str(getattr(Settings, name)), rich_help_panel=_KEPT)


def train(
    data: Annotated[Path, typer.Option(help='UTF-8 text, or JSON Lines with "text" or chat "messages".')],
    steps: Annotated[int, typer.Option(min=1, help="Optimiser steps, counted from the run's start.")],
    output: Annotated[Path, typer.Option(help="The folder for the log, the checkpoint and the trained model.")],
    model: Annotated[str, typer.Option(help="A Hugging Face name or a folder.")] = DEFAULT_MODEL,
    ranks: Annotated[int, typer.Option(min=1, help="Ray actors that share the experts and the batch.")] = 1,
    resume: Annotated[bool, typer.Option("--resume", help="Go on from the checkpoint in --output.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")] = False,
    address: Address = None,
    min_ranks: MinRanks = None,
    timeout: Timeout = 60.0,
    learning_rate: Annotated[float | None, _setting("learning_rate", "AdamW's, at the warm-up's end.")] = None,
    warmup_steps: Annotated[int | None, _setting("warmup_steps", "Steps over which the rate rises.")] = None,
    batch_size: Annotated[int | None, _setting("batch_size", "Sequences in a step, over all ranks.")] = None,
    sequence_length: Annotated[int | None, _setting("sequence_length", "The most tokens in a sequence.")] = None,
    micro_batch_size: Annotated[int | None, _setting("micro_batch_size", "Sequences a rank runs at once.")] = None,
    layers: Annotated[str | None, _setting("layers", "Train only these, such as 0,20-23.")] = None,
    save_every: Annotated[int | None, _setting("save_every", "Steps between checkpoints.")] = None,
    seed: Annotated[int | None, _setting("seed", "For the data's order and for dropout.")] = None,
    weight_decay: Annotated[float | None, _setting("weight_decay", "AdamW's; not on norms or biases.")] = None,
    lr_scheduler_type: Annotated[
        str | None, _setting("lr_scheduler_type", "After the warm-up: constant, or linear or cosine decay to 0.")
    ] = None,
    eval_data: Annotated[
        Path | None, typer.Option(help="Held-out data, in the forms of --data.", rich_help_panel=_KEPT)
    ] = None,
    eval_steps: Annotated[int | None, _setting("eval_steps", "Steps between evaluations of --eval-data.")] = None,
    activation_checkpointing: Annotated[
        bool | None,
        _setting(
            "activation_checkpointing",
            "Save memory by running each layer again in the backward pass.",
            "--activation-checkpointing/--no-activation-checkpointing",
            "--gradient-checkpointing",
        ),
    ] = None,
    load_balancing: Annotated[
        bool | None, _setting("load_balancing", "Balance the experts' load as the model asks.", "--load-balancing")
    ] = None,
    packing: Annotated[bool | None, _setting("packing", "Put several records in a sequence.", "--packing")] = None,
    lora: Annotated[bool | None, _setting("lora", "Train adapters on attention and experts only.", "--lora")] = None,
    lora_rank: Annotated[int | None, _setting("lora_rank", "The adapters' rank.")] = None,
    lora_alpha: Annotated[int | None, _setting("lora_alpha", "Adapters are scaled by this over the rank.")] = None,
) -> None:
    """Fine-tune a model on a file, with its experts in FP8 and spread over Ray actors."""
    given = {name: value for name, value in locals().items() if hasattr(Settings, name) and value is not None}
    check_ranks(ranks, min_ranks)
    with stages() as report:
        from moe_runtime.training import run
        from moe_runtime.training.ranks import ray_trainer

        start = partial(ray_trainer, ranks=ranks, report=report, min_ranks=min_ranks, address=address, timeout=timeout)
        result = run.train(model, data, output, steps, resume, given, start, report, eval_data)
    if as_json:
        print(json.dumps(result))
        return
    resumed = f", resumed after step {result['resumed_from']}" if result["resumed_from"] else ""
    print(f"Steps  {steps}{resumed}: {result['epochs']:.2f} passes over {result['sequences']} sequences")
    if None not in (losses := (result["first_loss"], result["last_loss"])):
        print("Loss   {:.4f} at first, {:.4f} at last".format(*losses))
    if result["eval_loss"] is not None:
        print(f"Eval   {result['eval_loss']:.4f} on the held-out data")
    print(f"Log    {result['log']}\nPlot   {result['plot']}\nModel  {result['export']}")
    if "adapter" in result:
        print(f"LoRA   {result['adapter']}")
