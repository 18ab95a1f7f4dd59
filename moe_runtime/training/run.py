"""A run from start to end: checks its input, takes the steps, saves and exports."""

import contextlib
import math
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple

from moe_runtime.cluster.commands import Report
from moe_runtime.cluster.watch import RankError
from moe_runtime.loading.checkpoint import Checkpoint
from moe_runtime.training import adapter, balance
from moe_runtime.training.data import Sequence, batches, digest, tokenize
from moe_runtime.training.export import export
from moe_runtime.training.files import replacing
from moe_runtime.training.folder import Origin, RunFolder
from moe_runtime.training.held_out import held_out_file, with_held_out
from moe_runtime.training.packing import pack
from moe_runtime.training.plot import plot
from moe_runtime.training.ranks import RayTrainer
from moe_runtime.training.records import read_records
from moe_runtime.training.settings import Settings
from moe_runtime.training.trainer import Trainer

_RETRIES = 3  # from one checkpoint

# Starts the ranks, given the model's folder.
Start = Callable[[str, Settings], contextlib.AbstractContextManager[Trainer | RayTrainer]]


class _Data(NamedTuple):
    training: list[Sequence]
    held_out: list[Sequence]  # empty if the run has no such file


def _resumed(stored: Origin, origin: Origin) -> Origin:
    if origin.model_digest != stored.model_digest:
        raise ValueError(
            f"--model is {origin.model!r}, whose weights or config.json differ from those that the run started with "
            f"({stored.model!r}); with --resume they must be the same"
        )
    if origin.data_digest != stored.data_digest:
        raise ValueError(
            f"--data is {origin.data!r}, whose tokens differ from those that the run started with ({stored.data!r}); "
            "with --resume the data and the tokenizer must be the same"
        )
    return replace(stored, settings=origin.settings)


def _prepare(
    model: str, data: Path, eval_data: Path | None, settings: Settings, stored: Origin | None, report: Report
) -> tuple[Checkpoint, _Data, Origin]:
    """The quick checks come first, and the weights' download last."""
    records = read_records(data.expanduser())
    eval_records = read_records(eval_data, "--eval-data") if eval_data else []
    report("Finding the model", 0, 1)
    source = Checkpoint(model)
    settings.check_model(
        source.config.num_hidden_layers, source.positions, source.probe.supports_gradient_checkpointing
    )
    if settings.lora:
        adapter.check_installed()
    if settings.load_balancing:
        balance.loss_weight(source.probe)
    day = stored.day if stored else date.today()
    alike = source.tokenizer, source.config.vocab_size, settings.sequence_length, day, report
    sequences = tokenize(records, *alike)
    held_out = tokenize(eval_records, *alike, "Tokenising the held-out data") if eval_data else []
    origin = Origin(settings, day, model, source.digest(), str(data), digest(sequences))
    report("Finding the model", 1, 1)
    if stored:
        origin = _resumed(stored, origin)
    if eval_data:
        origin = with_held_out(origin, eval_data, held_out)
    if settings.packing:
        sequences, held_out = (pack(each, settings.sequence_length) for each in (sequences, held_out))
    return source, _Data(sequences, held_out), origin


def _evaluated(trainer: Trainer | RayTrainer, data: _Data) -> dict[str, float | None]:
    """For a step's entry in the log. JSON has no NaN, and a held-out loss never ends a run."""
    loss = trainer.evaluate(data.held_out)
    return {"eval_loss": loss if math.isfinite(loss) else None}


def _plot(folder: RunFolder) -> None:
    with replacing(folder.plot) as draft:
        plot(folder.losses(), draft)


def _take_steps(
    trainer: Trainer | RayTrainer,
    folder: RunFolder,
    origin: Origin,
    data: _Data,
    steps: range,
    report: Report,
) -> None:
    settings, done, last = origin.settings, steps[0] - 1, steps[-1]
    report("Training", done, last)
    for step, batch in zip(steps, batches(data.training, settings.batch_size, settings.seed, done), strict=False):
        start = time.perf_counter()
        entry = trainer.step(batch)
        seconds = time.perf_counter() - start
        if step == steps[0]:  # not sooner, so that a run that cannot take one step leaves the folder as it was
            folder.begin(origin, done)
        note = f"loss {entry['loss']:.4f}, {seconds:.2f} s"
        if data.held_out and (step % settings.eval_steps == 0 or step == last):
            entry |= _evaluated(trainer, data)
            note += ", held-out loss " + ("not finite" if entry["eval_loss"] is None else f"{entry['eval_loss']:.4f}")
        folder.append({**entry, "seconds": round(seconds, 4)})
        if step % settings.save_every == 0 or step == last:
            trainer.check(batch)
            folder.save(origin, step, trainer.save)
            _plot(folder)
            note += ", saved"
        report("Training", step, last, note)


def _evaluate_checkpoint(
    trainer: Trainer | RayTrainer, folder: RunFolder, origin: Origin, data: _Data, step: int
) -> None:
    fields = _evaluated(trainer, data)
    folder.begin(origin, step)
    folder.amend(step, fields)
    _plot(folder)


def _train_through_faults(
    trainer: Trainer | RayTrainer,
    source: Checkpoint,
    folder: RunFolder,
    origin: Origin,
    data: _Data,
    last: int,
    report: Report,
) -> None:
    """When a rank is lost, all start anew from the last checkpoint."""
    faults: Counter[int] = Counter()  # by the checkpoint that they sent the run back to
    while True:
        done, checkpoint = folder.latest()
        try:
            if faults and isinstance(trainer, RayTrainer):
                with source.unchanged():
                    trainer.start_anew()
            if checkpoint:
                trainer.load(checkpoint, done)
            if done == last:
                return _evaluate_checkpoint(trainer, folder, origin, data, last)
            return _take_steps(trainer, folder, origin, data, range(done + 1, last + 1), report)
        except RankError as error:
            faults[saved := folder.latest()[0]] += 1
            if not error.lost or faults[saved] > _RETRIES:
                raise
            report("Training", saved, last, f"{error}; going on after step {saved}")


def _export(source: Checkpoint, settings: Settings, folder: RunFolder, step: int, report: Report) -> None:
    def on_kept(path: Path) -> None:
        name = path.name.partition("-")[0]
        report("Exporting", 1, 1, f"{path} has what {name}/ held that this run may not have written")

    report("Exporting", 0, 1)
    for_adapter = folder.exporting(folder.adapter, on_kept) if settings.lora else contextlib.nullcontext()
    with folder.exporting(folder.export, on_kept) as draft, for_adapter as other, source.unchanged():
        export(source, settings, folder.checkpoint(step), draft, other)
    report("Exporting", 1, 1)


def train(
    model: str,
    data: Path,
    output: Path,
    steps: int,
    resume: bool,
    given: dict[str, Any],
    start: Start,
    report: Report,
    eval_data: Path | None = None,
) -> dict[str, Any]:
    """Trains until step `steps`, with the `Settings` that are `given`. Returns what `--json` prints."""
    with contextlib.closing(RunFolder(output)) as folder:
        stored = folder.open(resume)
        settings = stored.settings.resumed_with(given) if stored else Settings(**given)
        done, _ = folder.latest()
        if steps < max(done, 1):
            raise ValueError(
                f"--steps is {steps}; it counts from the run's start, so it must be {max(done, 1)} or more"
            )
        settings = settings.until(steps, done)
        eval_data = held_out_file(eval_data, stored, "eval_steps" in given)
        source, sequences, origin = _prepare(model, data, eval_data, settings, stored, report)
        folder.claim()

        is_evaluated = any(entry["step"] == steps and "eval_loss" in entry for entry in folder.losses())
        if steps > done or (eval_data and not is_evaluated):
            with contextlib.ExitStack() as ranks:
                with source.unchanged():
                    trainer = ranks.enter_context(start(source.folder_with_weights(), settings))
                _train_through_faults(trainer, source, folder, origin, sequences, steps, report)
        else:  # it was stopped after its last save, or has ended
            folder.begin(origin, done)
            _plot(folder)

        _export(source, settings, folder, steps, report)
        entries = {entry["step"]: entry for entry in folder.losses()}
        first, last = entries.get(1, {}), entries.get(steps, {})
        return {
            "steps": steps,
            "resumed_from": done,
            "sequences": len(sequences.training),
            "epochs": steps * settings.batch_size / len(sequences.training),
            "first_loss": first.get("loss"),
            "last_loss": last.get("loss"),
            "eval_loss": last.get("eval_loss"),
            "export": str(folder.export),
            **({"adapter": str(folder.adapter)} if settings.lora else {}),
            "log": str(folder.log),
            "plot": str(folder.plot),
        }
