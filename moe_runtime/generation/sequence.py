"""What goes into the model runner, and what comes out."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

NON_FINITE = -1  # stands for a token whose logits were NaN or infinite, and ends its sequence


@dataclass(frozen=True)
class Sampling:
    seed: int | None = None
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


GREEDY = Sampling(temperature=0)


@dataclass(eq=False)
class Sequence:
    """All that a rank needs to go on with a request, also after another rank has begun it."""

    id: int
    prompt: list[int]
    max_tokens: int
    sampling: Sampling = GREEDY
    end_tokens: frozenset[int] = frozenset()
    top_logprobs: int | None = None  # how many of the likeliest tokens a `Score` lists. None asks for no scores
    scores_prompt: bool = False
    new: list[int] = field(default_factory=list)

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.new)

    def tokens(self, start: int, end: int) -> list[int]:
        """A slice of the prompt and the new tokens together."""
        return self.prompt[start:end] + self.new[max(start - len(self.prompt), 0) : max(end - len(self.prompt), 0)]

    @property
    def end_reason(self) -> str | None:
        if self.new and self.new[-1] == NON_FINITE:
            return "non-finite"
        if self.new and self.new[-1] in self.end_tokens:
            return "stop"
        return "length" if len(self.new) >= self.max_tokens else None


class Score(NamedTuple):
    """A token's log-probability under the model alone, before penalties, biases and the temperature."""

    logprob: float
    top: list[tuple[int, float]]  # the likeliest tokens in its place


class Token(NamedTuple):
    sequence: int
    token: int
    score: Score | None = None
    prompt_scores: list[Score] | None = None  # with the first new token: of all the prompt's tokens but its first
