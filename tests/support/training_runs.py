"""Training runs on one rank, in this process."""

import contextlib
import json
from pathlib import Path

import numpy as np
import torch

from moe_runtime.loading.hollow import read_model
from moe_runtime.models.parallelize import experts_modules
from moe_runtime.training import run
from moe_runtime.training.data import Sequence
from moe_runtime.training.export import _stacks
from moe_runtime.training.trainer import Trainer

SMALL = {"learning_rate": 3e-3, "batch_size": 4, "sequence_length": 24, "micro_batch_size": 3}
TEXTS = ["Hi", "The cat sat on the mat.", "A dog ran.", "The rain in the hills fell on the cat and the dog.", "No"]


def whole_model(folder):
    """As a run reads it, with all of its experts."""
    model = read_model(str(folder))
    for module in experts_modules(model):
        for name, stack in _stacks("experts", module, None).items():
            setattr(module, name.removeprefix("experts."), torch.nn.Parameter(stack))
    return model


def write_data(folder):
    path = Path(folder, "data.jsonl")
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    return path


def train(model, data, output, steps, resume=False, device="cpu", start=None, eval_data=None, **given):
    def here(folder, settings):
        return contextlib.nullcontext(Trainer(read_model(folder), settings, None, torch.device(device)))

    given = given if resume else SMALL | given
    paths, held_out = (Path(data), Path(output)), eval_data and Path(eval_data)
    return run.train(str(model), *paths, steps, resume, given, start or here, lambda *_: None, held_out)


def interrupted(after):
    """A `start` for a run that gets Ctrl-C in the step that follows step `after`."""

    class Interrupted(Trainer):
        def step(self, batch):
            if (entry := super().step(batch))["step"] > after:
                raise KeyboardInterrupt
            return entry

    cpu = torch.device("cpu")
    return lambda folder, settings: contextlib.nullcontext(Interrupted(read_model(folder), settings, None, cpu))


def no_ranks(*_):
    raise AssertionError("the ranks were started")


def uneven_batch(step):
    """On 3 ranks in micro-batches of one, two ranks sit out the second, and one of them has a single token."""
    draw = np.random.RandomState(step)
    return [Sequence(draw.randint(0, 40, n + 1, np.int32), np.arange(n) >= n // 4) for n in (30, 1, 12, 5)]


def logged(output, key="loss"):
    return [json.loads(line)[key] for line in Path(output, "losses.jsonl").read_text().splitlines()]


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}
