"""A run's losses as a plot."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

_COLOUR = "#0b63ce"


def plot(entries: list[dict[str, Any]], path: Path) -> None:
    steps, losses = [entry["step"] for entry in entries], [entry["loss"] for entry in entries]
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes, window = figure.subplots(), len(steps) // 25
    if window > 1:
        means = np.convolve(losses, np.ones(window) / window, "valid")
        axes.plot(steps, losses, color=_COLOUR, alpha=0.25, linewidth=1, label="Each step")
        axes.plot(steps[window - 1 :], means, color=_COLOUR, label=f"Mean of the last {window}")
        axes.legend(frameon=False)
    else:
        axes.plot(steps, losses, color=_COLOUR, marker=".")
    axes.set(xlabel="Step", ylabel="Training loss, nats a token")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(axis="y", color="0.9")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=130)
