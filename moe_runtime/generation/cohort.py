"""Sequences that are prefilled together, in the cache that the model itself makes."""

import copy
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from moe_runtime.generation.forward import Forward
from moe_runtime.generation.sampling import score
from moe_runtime.generation.sequence import Score, Sequence


class Cohort:
    """They are padded at the start, so that all end at the cache's end. If they cannot move to slots, they stay."""

    def __init__(self, forward: Forward, sequences: list[Sequence]) -> None:
        self._forward, self.sequences = forward, sequences
        width = max(sequence.length for sequence in sequences)
        self._pads = [width - sequence.length for sequence in sequences]
        self.cache: Any = None
        self._columns = 0  # that the cache holds
        self.prompt_scores: dict[int, list[Score]] = defaultdict(list)

    @property
    def pending(self) -> int:
        """The columns that the model has not seen."""
        return self._pads[0] + self.sequences[0].length - self._columns

    def advance(self, columns: int) -> Tensor:
        """Runs up to so many of them. Returns the last one's logits [sequences, vocabulary]."""
        start, count, device = self._columns, min(columns, self.pending), self._forward.device
        rows = []
        for sequence, pad in zip(self.sequences, self._pads, strict=True):
            tokens = sequence.tokens(max(start - pad, 0), max(start + count - pad, 0))
            rows.append(sequence.prompt[:1] * (count - len(tokens)) + tokens)  # another token could overflow
        positions = torch.arange(start + count, device=device) - torch.tensor(self._pads, device=device)[:, None]
        is_padding, mask = (positions[:, start:] < 0, (positions >= 0).long()) if any(self._pads) else (None, None)
        scoring = [row for row, sequence in enumerate(self.sequences) if sequence.scores_prompt and not sequence.new]
        ids, positions = torch.tensor(rows, device=device), positions[:, start:].clamp(min=0)
        logits, self.cache = self._forward(ids, positions, self.cache, is_padding, mask, count if scoring else 1)
        for row in scoring:
            self._score_prompt(self.sequences[row], logits[row], start - self._pads[row])
        self._columns += count
        return logits[:, -1]

    def _score_prompt(self, sequence: Sequence, logits: Tensor, first: int) -> None:
        """`first` is the position of the logits' first row, which is negative in the padding."""
        logits, first = logits[max(-first, 0) :], max(first, 0)
        following = sequence.prompt[first + 1 : first + 1 + len(logits)]
        scores = score(logits[: len(following)], following, [sequence.top_logprobs or 0] * len(following))
        self.prompt_scores[sequence.id][first:] = scores  # a step that was undone may have left some

    def drop(self, ids: set[int]) -> None:
        rows = [row for row, sequence in enumerate(self.sequences) if sequence.id not in ids]
        if self.cache is not None and 0 < len(rows) < len(self.sequences):
            self.cache.reorder_cache(torch.tensor(rows, device=self._forward.device))
        self.sequences, self._pads = [self.sequences[row] for row in rows], [self._pads[row] for row in rows]

    @contextmanager
    def undone_on_error(self) -> Iterator[None]:
        """A pass that fails half-way has advanced only some layers. Keys and values are replaced, never written to."""
        layers = getattr(self.cache, "layers", ())
        kept = {id(part): part for layer in layers for part in map(vars(layer).get, ("keys", "values"))}
        before = copy.deepcopy(self.cache, kept), self._columns
        try:
            yield
        except Exception:
            self.cache, self._columns = before
            raise
