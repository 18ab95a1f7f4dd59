"""A run's losses as a plot."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

_COLOUR, _HELD_OUT_COLOUR = "#0b63ce", "#d9600a"


def plot(entries: list[dict[str, Any]], path: Path) -> None:
    steps, losses = [entry["step"] for entry in entries], [entry["loss"] for entry in entries]
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes, window = figure.subplots(), len(steps) // 25
    if window > 1:
        means = np.convolve(losses, np.ones(window) / window, "valid")
        axes.plot(steps, losses, color=_COLOUR, alpha=0.25, linewidth=1, label="Each step")
        axes.plot(steps[window - 1 :], means, color=_COLOUR, label=f"Mean of the last {window}")
    else:
        axes.plot(steps, losses, color=_COLOUR, marker=".", label="Training")
    if held_out := {entry["step"]: entry["eval_loss"] for entry in entries if entry.get("eval_loss") is not None}:
        axes.plot(list(held_out), list(held_out.values()), color=_HELD_OUT_COLOUR, marker="o", label="Held-out")
    if held_out or window > 1:
        axes.legend(frameon=False)
    axes.set(xlabel="Step", ylabel=f"{'Loss' if held_out else 'Training loss'}, nats a token")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(axis="y", color="0.9")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=130)
