"""Picks and scores the next tokens of a whole batch, on the device that has its logits."""

import math

import numpy as np
import torch
from torch import Tensor

from moe_runtime.generation.sequence import NON_FINITE, Score, Sequence

_GREEDY_BELOW = 1e-5
_SCORED_ROWS = 256  # at once: each takes the vocabulary twice in FP32


def _column(values: list[float], like: Tensor) -> Tensor:
    return torch.tensor(values, dtype=like.dtype, device=like.device)[:, None]


def _counts(lists: list[list[int]], like: Tensor) -> Tensor:
    """How often each row's list has each token."""
    width = like.shape[1]
    places = np.concatenate([np.asarray(tokens, np.int64) + row * width for row, tokens in enumerate(lists)])
    counts = torch.zeros(like.shape, dtype=torch.int32, device=like.device)
    indices = torch.from_numpy(places).to(like.device)
    counts.view(-1).index_add_(0, indices, counts.new_ones(len(indices)))
    return counts


def _penalised(logits: Tensor, sequences: list[Sequence]) -> Tensor:
    options, width = [sequence.sampling for sequence in sequences], logits.shape[1]
    if any(o.repetition_penalty != 1 for o in options):
        seen = _counts([s.prompt + s.new if s.sampling.repetition_penalty != 1 else [] for s in sequences], logits) > 0
        penalty = _column([o.repetition_penalty for o in options], logits)
        logits = torch.where(seen, torch.where(logits < 0, logits * penalty, logits / penalty), logits)
    if any(o.presence_penalty or o.frequency_penalty for o in options):
        counts = _counts([sequence.new for sequence in sequences], logits)
        logits = logits - _column([o.frequency_penalty for o in options], logits) * counts
        logits = logits - _column([o.presence_penalty for o in options], logits) * (counts > 0)
    if biases := [(row, *o.bias) for row, o in enumerate(options) if o.logit_bias]:
        places = torch.cat([ids + row * width for row, ids, _ in biases]).to(logits.device)
        values = torch.cat([values for *_, values in biases]).to(logits.device)
        logits = logits.flatten().index_add(0, places, values).view(logits.shape)
    held_off = [s.sampling.end_tokens if len(s.new) < s.sampling.min_tokens else () for s in sequences]
    if any(held_off):  # a config may name any id
        ends = _counts([[token for token in tokens if 0 <= token < width] for tokens in held_off], logits)
        logits = logits.masked_fill(ends > 0, -math.inf)
    return logits


def _truncated(scores: Tensor, sequences: list[Sequence]) -> Tensor:
    """By `min_p`, `top_k` and `top_p`, in that order and as transformers does. Each row's largest score is 0."""
    options, width = [sequence.sampling for sequence in sequences], scores.shape[1]
    if any(o.min_p for o in options):
        scores = scores.masked_fill(scores < _column([o.min_p for o in options], scores).log(), -math.inf)
    if not any(o.top_k or o.top_p < 1 for o in options):
        return scores
    rising, order = scores.sort(stable=True)
    least = torch.tensor([[width - min(o.top_k or width, width)] for o in options], device=scores.device)
    rising = rising.masked_fill(rising < rising.gather(1, least), -math.inf)
    is_tail = rising.softmax(1).cumsum(1) <= _column([1 - o.top_p for o in options], scores)
    is_tail[:, -1] = False
    return scores.scatter(1, order, rising.masked_fill(is_tail, -math.inf))


def _noise(like: Tensor, sequences: list[Sequence]) -> Tensor:
    """With a seed it follows from that and the position alone, so any rank can make it."""
    noise, generator = torch.empty_like(like), torch.Generator(like.device)
    if any(sequence.sampling.seed is None for sequence in sequences):
        generator.seed()
        noise.exponential_(generator=generator)
    for row, sequence in enumerate(sequences):
        if (seed := sequence.sampling.seed) is not None:
            generator.manual_seed(int(np.random.SeedSequence([seed, len(sequence.new)]).generate_state(1)[0]))
            noise[row].exponential_(generator=generator)
    return noise


def pick(logits: Tensor, sequences: list[Sequence]) -> Tensor:
    """Each sequence's next token, or `NON_FINITE`, from logits [sequences, vocabulary]."""
    logits = logits.float()
    is_finite, logits = logits.isfinite().all(1), _penalised(logits, sequences)
    tokens = logits.argmax(1)
    if rows := [row for row, sequence in enumerate(sequences) if sequence.sampling.temperature >= _GREEDY_BELOW]:
        drawing, own = [sequences[row] for row in rows], logits[rows].nan_to_num(-1e30, 1e30, -1e30)
        scores = (own - own.amax(1, keepdim=True)) / _column([s.sampling.temperature for s in drawing], own)
        tokens[rows] = (_truncated(scores, drawing).softmax(1) / _noise(scores, drawing)).argmax(1)
    return tokens.where(is_finite, NON_FINITE)


def score(logits: Tensor, tokens: list[int], tops: list[int]) -> list[Score]:
    """Each row's token, with that row's number of the likeliest ones."""
    scores = []
    for start in range(0, len(tokens), _SCORED_ROWS):
        rows = slice(start, start + _SCORED_ROWS)
        logprobs = logits[rows].float().log_softmax(1)
        own = logprobs.gather(1, torch.tensor(tokens[rows], device=logits.device).clamp(min=0)[:, None])[:, 0]
        values, ids = (part.tolist() for part in logprobs.topk(min(max(tops[rows]), logits.shape[1])))
        for logprob, count, *top in zip(own.tolist(), tops[rows], ids, values, strict=True):
            scores.append(Score(logprob, list(zip(*top, strict=True))[:count]))
    return scores
