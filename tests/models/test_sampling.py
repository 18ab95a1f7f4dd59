"""Batched sampling, against transformers' processors applied to one row at a time."""

import random

import numpy as np
import torch
import transformers

from moe_runtime.generation.sampling import pick, score
from moe_runtime.generation.sequence import NON_FINITE, Sampling, Sequence

CHOICES = {
    "temperature": [0, 0.7, 2],
    "top_p": [1, 1, 0.8, 0],
    "top_k": [0, 0, 1, 5, 1000],
    "min_p": [0, 0, 0.2, 1],
    "presence_penalty": [0, 1.5],
    "frequency_penalty": [0, -0.5],
    "repetition_penalty": [1, 3],
    "logit_bias": [{}, {3: 4.0, 9: -100.0}],
    "min_tokens": [0, 9],
}


def pick_alone(logits, sequence):
    options, device = sequence.sampling, logits.device
    seen, new = (torch.tensor(ids, device=device).long() for ids in ([sequence.prompt + sequence.new], sequence.new))
    scores = transformers.RepetitionPenaltyLogitsProcessor(float(options.repetition_penalty))(
        seen, logits[None].clone()
    )
    counts = new.bincount(minlength=len(logits))
    scores = scores - options.frequency_penalty * counts - options.presence_penalty * (counts > 0)
    for token, bias in options.logit_bias.items():
        scores[0, token] += bias
    scores[0, : 3 * bool(options.min_tokens)] = -torch.inf
    if not options.temperature:
        return int(scores.argmax())
    scores = transformers.MinPLogitsWarper(options.min_p)(None, (scores - scores.max()) / options.temperature)
    scores = transformers.TopKLogitsWarper(options.top_k or 1000)(None, scores)
    scores = transformers.TopPLogitsWarper(options.top_p)(None, scores)
    seed = int(np.random.SeedSequence([options.seed, len(sequence.new)]).generate_state(1)[0])
    return int(torch.multinomial(scores[0].softmax(0), 1, generator=torch.Generator(device).manual_seed(seed)))


def test_each_row_of_a_mixed_batch_gets_the_token_that_it_would_alone(device):
    rng, logits, sequences = random.Random(0), torch.randn(400, 48, device=device) * 2, []
    for row in range(len(logits)):
        options = {name: rng.choice(values) for name, values in CHOICES.items()}
        sampling = Sampling(row, end_tokens=frozenset([0, 1, 2, 10**6]), **options)
        sequences.append(Sequence(row, rng.choices(range(48), k=5), 9, sampling, new=rng.choices(range(48), k=row % 7)))
    want = [pick_alone(*pair) for pair in zip(logits, sequences, strict=True)]
    logits[0, 5], logits[1, 0], want[:2] = torch.nan, torch.inf, [NON_FINITE] * 2
    assert pick(logits, sequences).tolist() == want and len(set(want)) > 40


def test_draws_without_a_seed_follow_the_distribution(device):
    probabilities, count = torch.tensor([0.5, 0.3, 0.15, 0.05], device=device), 20_000
    sequences = [Sequence(0, [0], 1, Sampling())] * count
    first, second = (pick(probabilities.log().expand(count, -1), sequences) for _ in range(2))
    assert (first.bincount() / count - probabilities).abs().max() < 0.02 and not torch.equal(first, second)


def test_scores_have_each_rows_own_number_of_tokens(device):
    logits = torch.randn(300, 10, device=device)
    scores, want = score(logits, [4] * 300, [0, 2, 20] * 100), logits.log_softmax(1)
    assert [each.logprob for each in scores] == want[:, 4].tolist()
    assert [len(each.top) for each in scores] == [0, 2, 10] * 100
    assert scores[298].top[0] == (int(want[298].argmax()), float(want[298].max()))
