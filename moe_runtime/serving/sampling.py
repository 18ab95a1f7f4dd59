"""Picks a sequence's next token."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Sampling:
    seed: int
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0  # 0 is all
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    min_p: float = 0.0
    min_tokens: int = 0
    end_tokens: frozenset[int] = frozenset()  # none of them is among the first `min_tokens`

    @cached_property
    def bias(self) -> tuple[Tensor, Tensor]:
        """Ids and values. A request may bias the whole vocabulary, which is too slow to convert in every step."""
        return torch.tensor(list(self.logit_bias)), torch.tensor(list(self.logit_bias.values()), dtype=torch.float32)


@dataclass
class Sequence:
    """All that a rank needs to go on with a request, also after another rank has begun it."""

    id: int
    prompt: list[int]
    sampling: Sampling
    new: list[int] = field(default_factory=list)


def _penalised(logits: Tensor, sequence: Sequence) -> Tensor:
    from transformers import RepetitionPenaltyLogitsProcessor

    sampling = sequence.sampling
    if sampling.repetition_penalty != 1:
        seen = torch.tensor([sequence.prompt + sequence.new], device=logits.device)
        logits = RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty)(seen, logits[None])[0]
    if sequence.new and (sampling.presence_penalty or sampling.frequency_penalty):
        counts = torch.tensor(sequence.new, device=logits.device).bincount(minlength=len(logits))
        logits = logits - sampling.frequency_penalty * counts - sampling.presence_penalty * (counts > 0)
    if sampling.logit_bias:
        ids, values = (part.to(logits.device) for part in sampling.bias)
        logits = logits.index_add(0, ids, values)
    if len(sequence.new) < sampling.min_tokens:
        ends = [token for token in sampling.end_tokens if token < len(logits)]  # a config may name any id
        logits = logits.index_fill(0, torch.tensor(ends, dtype=torch.long, device=logits.device), -torch.inf)
    return logits


def pick(logits: Tensor, sequence: Sequence) -> Tensor:
    """From FP32 logits [vocabulary]. The draw follows from the seed and the position alone, so any rank can make it."""
    from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    # On a GPU, a draw from NaN would end the process. The caller fails such a sequence.
    sampling, logits = sequence.sampling, _penalised(logits, sequence).nan_to_num(-1e30, 1e30, -1e30)
    if sampling.temperature < 1e-5:
        return logits.argmax()
    scores = ((logits - logits.max()) / sampling.temperature)[None]
    if sampling.min_p:
        scores = MinPLogitsWarper(sampling.min_p)(None, scores)
    if sampling.top_k:
        scores = TopKLogitsWarper(sampling.top_k)(None, scores)
    if sampling.top_p < 1:
        scores = TopPLogitsWarper(sampling.top_p)(None, scores)
    seed = np.random.SeedSequence([sampling.seed, len(sequence.new)]).generate_state(1)[0]
    generator = torch.Generator(logits.device).manual_seed(int(seed))
    return torch.multinomial(scores[0].softmax(0), 1, generator=generator)[0]
