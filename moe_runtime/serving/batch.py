"""The sequences that one rank decodes together, in one of transformers' caches."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from moe_runtime.generation.decoding import NON_FINITE, cache_argument
from moe_runtime.serving.sampling import Sequence, pick


def _stacked(first: Tensor, second: Tensor) -> Tensor:
    """Both [B, heads, length, D], with the shorter padded at its start."""
    length = max(first.shape[2], second.shape[2])
    return torch.cat([pad(part, (0, 0, length - part.shape[2], 0)) for part in (first, second)])


class RunningBatch:
    """Every sequence ends at the cache's end. The cache holds all of its tokens but the newest."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._cache: Any = None
        self.sequences: list[Sequence] = []

    def admit(self, sequence: Sequence) -> dict[int, int]:
        """Runs its prefill. Like `decode`, it returns the new tokens by their sequences' ids, or `NON_FINITE`."""
        from transformers import DynamicCache

        cache, tokens = DynamicCache(), [sequence.prompt + sequence.new]  # without a config it keeps whole windows
        new = self._step([sequence], cache, input_ids=torch.tensor(tokens, device=self._model.device))
        if self.sequences:
            for ours, theirs in zip(self._cache.layers, cache.layers, strict=True):
                ours.keys, ours.values = _stacked(ours.keys, theirs.keys), _stacked(ours.values, theirs.values)
        else:
            self._cache = cache
        self.sequences.append(sequence)
        return new

    def decode(self) -> dict[int, int]:
        device, lengths = self._model.device, self._cached_lengths()
        ids = torch.tensor([sequence.new[-1:] for sequence in self.sequences], device=device)
        positions = torch.tensor(lengths, device=device)[:, None]
        mask = torch.arange(max(lengths), -1, -1, device=device) <= positions
        return self._step(self.sequences, self._cache, input_ids=ids, position_ids=positions, attention_mask=mask)

    def drop(self, ids: set[int]) -> None:
        rows = [row for row, sequence in enumerate(self.sequences) if sequence.id not in ids]
        if len(rows) == len(self.sequences):
            return
        self.sequences = [self.sequences[row] for row in rows]
        if not rows:
            self._cache = None
            return
        length = max(self._cached_lengths())
        for layer in self._cache.layers:
            layer.keys, layer.values = layer.keys[rows, :, -length:], layer.values[rows, :, -length:]

    def _cached_lengths(self) -> list[int]:
        return [len(sequence.prompt) + len(sequence.new) - 1 for sequence in self.sequences]

    def _step(self, sequences: list[Sequence], cache: Any, **inputs: Tensor) -> dict[int, int]:
        options = {"use_cache": True, "logits_to_keep": 1, "output_router_logits": False}
        logits = self._model(**inputs, **cache_argument(self._model, cache), **options).logits[:, -1].float()
        picked = torch.stack([pick(*pair) for pair in zip(logits, sequences, strict=True)])
        tokens = picked.where(logits.isfinite().all(1), NON_FINITE).tolist()
        for sequence, token in zip(sequences, tokens, strict=True):
            sequence.new.append(token)
        return {sequence.id: token for sequence, token in zip(sequences, tokens, strict=True)}
