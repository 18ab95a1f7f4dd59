"""The options that a run stores, and that a resumed run inherits."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

# These alter nothing but rounding.
_MAY_CHANGE = ("micro_batch_size", "save_every", "eval_steps", "activation_checkpointing")
_LEAST = {
    "warmup_steps": 0,
    "batch_size": 1,
    "sequence_length": 1,
    "micro_batch_size": 1,
    "save_every": 1,
    "seed": 0,
    "eval_steps": 1,
    "lora_rank": 1,
    "lora_alpha": 1,
}
# The share of the learning rate that is left after a share of the steps that follow the warm-up.
_SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda _: 1.0,
    "linear": lambda share: 1 - share,
    "cosine": lambda share: math.cos(share * math.pi / 2) ** 2,
}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _ranges(layers: str) -> list[range]:
    matches = [re.fullmatch(r"\s*([0-9]+)(?:-([0-9]+))?\s*", part) for part in layers.split(",")]
    ranges = [range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0) for match in matches]
    if not all(ranges):
        raise ValueError(f"--layers is {layers!r}; it must be 'all', or numbers and rising ranges such as 0,20-23")
    return ranges


@dataclass(frozen=True)
class Settings:
    learning_rate: float = 2e-5
    warmup_steps: int = 0
    batch_size: int = 8  # sequences in a step, over all ranks
    sequence_length: int = 512
    micro_batch_size: int = 4  # sequences that one rank runs at once
    layers: str = "all"
    save_every: int = 100
    seed: int = 0
    weight_decay: float = 0.0
    lr_scheduler_type: str = "constant"
    decay_end: int | None = None  # no option: the --steps that a run with a decaying rate started with
    eval_steps: int = 100
    activation_checkpointing: bool = False
    load_balancing: bool = False
    packing: bool = False
    lora: bool = False
    lora_rank: int = 8
    lora_alpha: int = 16

    def __post_init__(self) -> None:
        if not 0 < self.learning_rate < math.inf:
            raise ValueError(f"--learning-rate is {self.learning_rate}; it must be a finite number above 0")
        if not 0 <= self.weight_decay < math.inf:
            raise ValueError(f"--weight-decay is {self.weight_decay}; it must be a finite number, 0 or more")
        if self.lr_scheduler_type not in _SCHEDULES:
            raise ValueError(
                f"--lr-scheduler-type is {self.lr_scheduler_type!r}; it must be one of {', '.join(_SCHEDULES)}"
            )
        for name, least in _LEAST.items():
            if not least <= (value := getattr(self, name)) < 2**32:
                raise ValueError(f"{_flag(name)} is {value}; it must be from {least} to {2**32 - 1}")
        if self.layers != "all":
            _ranges(self.layers)
        if not self.lora and (self.lora_rank, self.lora_alpha) != (Settings.lora_rank, Settings.lora_alpha):
            raise ValueError("--lora-rank or --lora-alpha was given without --lora; add it")
        if self.lora and self.load_balancing:
            raise ValueError("--load-balancing trains the routers, which --lora freezes; leave one of them out")

    def resumed_with(self, given: dict[str, Any]) -> Self:
        """These settings with the options that a resuming command names, which may not alter the run."""
        changed = replace(self, **given)
        for name, value in given.items():
            if name not in _MAY_CHANGE and value != (before := getattr(self, name)):
                raise ValueError(
                    f"{_flag(name)} is {value}, but the run started with {before}; with --resume it must be the same, "
                    "or be left out"
                )
        return changed

    def until(self, steps: int, done: int) -> Self:
        """These settings for a command that trains from step `done` to `steps`. A decay's end never moves."""
        if self.decay_end is None:
            return self if self.lr_scheduler_type == "constant" else replace(self, decay_end=steps)
        if steps not in (self.decay_end, done):  # at `done` it takes no step
            raise ValueError(
                f"--steps is {steps}, but the run's {self.lr_scheduler_type} schedule ends at step {self.decay_end}; "
                "with --resume it must be the same. To train further, start a new run from this one's model/"
            )
        return self

    def check_model(self, layers: int, positions: int | None, can_recompute: bool = True) -> None:
        if self.activation_checkpointing and not can_recompute:
            raise ValueError(
                "--activation-checkpointing is on, but transformers does not support it for this model; "
                "train with --no-activation-checkpointing"
            )
        if self.layers != "all" and max(numbers[-1] for numbers in _ranges(self.layers)) >= layers:
            raise ValueError(f"--layers is {self.layers!r}; the model's layers are numbered 0 to {layers - 1}")
        if positions and self.sequence_length > positions:
            raise ValueError(
                f"--sequence-length is {self.sequence_length}; it may not exceed the model's {positions} positions"
            )

    def trains(self, name: str) -> bool:
        """Whether the parameter or module of this name is trained, by itself or through an adapter."""
        if self.layers == "all":
            return True
        match = re.search(r"\blayers\.(\d+)\.", name)
        return match is not None and any(int(match[1]) in numbers for numbers in _ranges(self.layers))

    def trains_weight(self, name: str) -> bool:
        return self.trains(name) and not self.lora

    def learning_rate_at(self, step: int) -> float:
        """Steps count from 1. A decay starts at the full rate, and would reach 0 in the step after its end."""
        if step <= self.warmup_steps or self.decay_end is None:
            return self.learning_rate * min(1.0, step / max(self.warmup_steps, 1))
        share = (step - 1 - self.warmup_steps) / (self.decay_end - self.warmup_steps)
        return self.learning_rate * _SCHEDULES[self.lr_scheduler_type](share)
