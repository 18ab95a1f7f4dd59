"""`--packing`: several records in one sequence, which do not attend to each other."""

import bisect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moe_runtime.training.data import Sequence


def _joined(parts: list[Sequence]) -> Sequence:
    """Nothing is learned from a part's last token, which has the next part after it."""
    learned = np.concatenate([np.append(part.learned, False) for part in parts])[:-1]
    starts = np.cumsum([len(part.tokens) for part in parts[:-1]], dtype=int).tolist()
    return Sequence(np.concatenate([part.tokens for part in parts]), learned, tuple(starts))


def pack(sequences: list[Sequence], length: int) -> list[Sequence]:
    """Best fit, the longest first. Each keeps all of its tokens, and each result has at most `length` positions."""
    rows: list[list[Sequence]] = []
    rooms: list[int] = []  # sorted: the numbers of tokens that some row still takes
    waiting: dict[int, list[list[Sequence]]] = {}  # those rows, by that number
    for sequence in sorted(sequences, key=lambda each: -len(each.tokens)):
        if (index := bisect.bisect_left(rooms, size := len(sequence.tokens))) < len(rooms):
            row = waiting[room := rooms[index]].pop()
            if not waiting[room]:
                del waiting[rooms.pop(index)]
        else:
            rows.append(row := [])
            room = length + 1
        row.append(sequence)
        if room - size not in waiting:
            bisect.insort(rooms, room - size)
        waiting.setdefault(room - size, []).append(row)
    return list(map(_joined, rows))


def positions_of(sequences: list[Sequence], shape: torch.Size) -> Tensor:
    """They start anew with each part, from which transformers makes the attention mask."""
    positions = torch.arange(shape[1]).repeat(shape[0], 1)
    for row, sequence in enumerate(sequences):
        for start in sequence.starts:
            positions[row, start:] = torch.arange(shape[1] - start)
    return positions


def check_parts_are_apart(model: Any, total_loss: Callable[[list[Sequence]], Tensor], length: int) -> None:
    """Recurrent and convolutional layers, and some kinds of attention, would read on across a part's start.

    Then the loss of a second part has a gradient for the first one's embeddings. All ranks call it.
    """
    half, embeddings = min(length // 2, 4), []
    if not half:
        return

    def capture(module: Any, inputs: Any, output: Tensor) -> Tensor:
        embeddings.append(output.detach().requires_grad_())
        return embeddings[-1].clone()

    probe = Sequence(np.arange(1, 2 * half + 2, dtype=np.int32), np.arange(2 * half) >= half, (half,))
    with model.get_input_embeddings().register_forward_hook(capture):
        (gradient,) = torch.autograd.grad(total_loss([probe]), embeddings[0])
    if gradient[:, :half].any():
        raise ValueError(
            f"--packing is on, but in {type(model).__name__} a record would see the one before it; leave the option out"
        )
