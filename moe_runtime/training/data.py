"""Turns records into sequences of tokens, and picks each step's."""

import hashlib
from collections.abc import Iterator
from datetime import date
from typing import Any, NamedTuple

import numpy as np

from moe_runtime.cluster.commands import Report
from moe_runtime.training.chats import replies
from moe_runtime.training.encoding import encode_document
from moe_runtime.training.records import Record


class Sequence(NamedTuple):
    tokens: np.ndarray  # [N + 1] int32. The model reads the first N
    learned: np.ndarray  # [N] bool: whether the loss counts the token that follows each
    starts: tuple[int, ...] = ()  # if it is packed, the position of each part but the first


def _text(tokenizer: Any, text: str) -> Sequence:
    """The text as `generate` would encode it, and an end token."""
    tokens = encode_document(tokenizer, text)
    if tokenizer.eos_token_id is not None and len(tokens) and tokens[-1] != tokenizer.eos_token_id:
        tokens = np.append(tokens, np.int32(tokenizer.eos_token_id))
    return Sequence(tokens, np.ones(len(tokens[1:]), dtype=bool))


def _cut(whole: Sequence, length: int) -> Iterator[Sequence]:
    for start in range(0, len(whole.learned), length):
        if (learned := whole.learned[start : start + length]).any():
            yield Sequence(whole.tokens[start : start + length + 1], learned)


def tokenize(
    records: list[Record],
    tokenizer: Any,
    vocabulary: int,
    length: int,
    day: date,
    report: Report,
    stage: str = "Tokenising",
) -> list[Sequence]:
    """Sequences of at most `length` positions. A long record is cut into several; short ones are not joined."""
    sequences: list[Sequence] = []
    for done, record in enumerate(records):
        report(stage, done, len(records))
        if record.messages:
            tails = replies(tokenizer, record, record.messages, day, length)
            wholes = [Sequence(tokens, learned[1:]) for tokens, learned in tails]
        else:
            wholes = [_text(tokenizer, record.text)]
        for whole in wholes:
            if not len(whole.learned):
                raise ValueError(f"{record.place} has {len(whole.tokens)} tokens in the model's tokenizer; it needs 2")
            if (largest := int(whole.tokens.max())) >= vocabulary:
                raise ValueError(f"{record.place} has the token {largest}; the model's ids end at {vocabulary - 1}")
            sequences += _cut(whole, length)
    report(stage, len(records), len(records))
    return sequences


def digest(sequences: list[Sequence]) -> str:
    """Changes with what the model would see, and not with the file's name or spelling."""
    whole = hashlib.sha256()
    for tokens, learned, _ in sequences:
        whole.update(len(tokens).to_bytes(8, "little") + tokens.astype("<i4").tobytes() + learned.tobytes())
    return whole.hexdigest()


def batches(sequences: list[Sequence], size: int, seed: int, done: int = 0) -> Iterator[list[Sequence]]:
    """The batches of the steps after `done`, without end. Each pass over the data has its own order."""
    epoch, start = divmod(done * size, len(sequences))
    batch: list[Sequence] = []
    while True:
        # NumPy keeps this generator's stream the same in every release.
        for index in np.random.RandomState([seed, epoch]).permutation(len(sequences))[start:]:
            batch.append(sequences[index])
            if len(batch) == size:
                yield batch
                batch = []
        epoch, start = epoch + 1, 0
