"""The running sequences' cache: each has a row, which it takes and leaves without touching the others."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from moe_runtime.generation.cohort import Cohort
from moe_runtime.generation.forward import Forward
from moe_runtime.generation.sequence import Sequence
from moe_runtime.generation.slot_cache import SlotCache, tensors_of

_LEAST_COLUMNS = 256

Size = tuple[int, int]  # rows and columns


def _moves(rows: Tensor, lengths: list[int], width: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each token's row and column in a cohort's cache of that width, and then in the slots.

    There all sequences end in the last column. A sliding layer has kept only its window.
    """
    columns = torch.arange(width) + torch.tensor(lengths)[:, None] - width
    from_row, from_column = (columns >= 0).nonzero().T
    from_row, from_column, to_column = torch.stack([from_row, from_column, columns[from_row, from_column]]).to(rows)
    return from_row, from_column, rows[from_row], to_column


class Slots:
    """A token's keys are in the column of its position. The tensors double when they are full, up to `limit`."""

    def __init__(self, forward: Forward, template: Any, limit: Size) -> None:
        self._forward, self._template, self._limit = forward, template, limit
        self._tensors = {
            place: tensor[:0, :, :0] if place[2] is None else tensor[:0]
            for place, tensor in tensors_of(template).items()
        }
        self._inputs = torch.zeros(3, limit[0], dtype=torch.int64, device=forward.device)  # what `load` writes
        self.capacity: Size = 0, 0
        self.sequences: dict[int, Sequence] = {}  # by row

    @property
    def size(self) -> Size:
        """What the next step has to cover."""
        return max(self.sequences, default=-1) + 1, max((s.length for s in self.sequences.values()), default=0)

    def rounded(self, size: Size) -> Size:
        rows, columns = (1 << (count - 1).bit_length() for count in (size[0], max(size[1], _LEAST_COLUMNS)))
        return min(rows, self._limit[0]), min(columns, self._limit[1])

    def reserve(self, size: Size) -> None:
        """If the tensors grow, all steps that `step_for` has made are invalid."""
        if size[0] <= self.capacity[0] and size[1] <= self.capacity[1]:
            return
        rows, columns = self.rounded((max(size[0], self.capacity[0]), max(size[1], self.capacity[1])))
        for place, tensor in self._tensors.items():
            old = tensor[:rows, :, :columns] if place[2] is None else tensor[:rows]  # a failed call may have grown it
            shape = (old.shape[1], columns, old.shape[3]) if place[2] is None else old.shape[1:]
            self._tensors[place] = new = old.new_zeros(rows, *shape)
            new[tuple(map(slice, old.shape))] = old
        self.capacity = rows, columns

    def join(self, cohort: Cohort) -> None:
        """Its sequences have a token that the model has not seen. They take the first free rows."""
        free = (row for row in range(self._limit[0]) if row not in self.sequences)
        rows = [next(free) for _ in cohort.sequences]
        self.reserve((rows[-1] + 1, max(sequence.length for sequence in cohort.sequences)))
        taken = torch.tensor(rows, device=self._forward.device)
        moves = cache(partial(_moves, taken, [sequence.length - 1 for sequence in cohort.sequences]))
        for place, source in tensors_of(cohort.cache).items():
            target = self._tensors[place]
            if place[2] is None:
                target.index_fill_(0, taken, 0)  # a mask does not hide the NaN that an earlier sequence may have left
                from_row, from_column, to_row, to_column = moves(source.shape[2])
                target[to_row, :, to_column] = source[from_row, :, from_column]
            else:
                target[taken] = source.to(target.dtype)
        self.sequences.update(zip(rows, cohort.sequences, strict=True))

    def drop(self, ids: set[int]) -> None:
        self.sequences = {row: sequence for row, sequence in self.sequences.items() if sequence.id not in ids}

    def load(self) -> None:
        """Writes each row's newest token, its position and whether the row is free, for the next step."""
        columns = [(0, 0, 1)] * self._limit[0]
        for row, sequence in self.sequences.items():
            columns[row] = sequence.new[-1], sequence.length - 1, 0
        self._inputs.copy_(torch.tensor(list(zip(*columns, strict=True))))

    def step_for(self, size: Size) -> Callable[[], Tensor]:
        """A decode step that returns logits [rows, vocabulary]. It depends only on tensors that stay where they are."""
        tokens, positions, is_free = self._inputs[:, : size[0]]
        view = SlotCache(self._template, self._tensors, positions, size[1])

        def step() -> Tensor:
            with view.in_use():
                return self._forward(tokens[:, None], positions[:, None], view, is_free.bool())[0][:, 0]

        return step

    @contextmanager
    def undone_on_error(self) -> Iterator[None]:
        """A repeated step writes the same columns again, but would advance a state twice."""
        rows = self.size[0]
        before = {place: tensor[:rows].clone() for place, tensor in self._tensors.items() if place[2] is not None}
        try:
            yield
        except Exception:
            for place, state in before.items():
                self._tensors[place][:rows] = state
            raise
