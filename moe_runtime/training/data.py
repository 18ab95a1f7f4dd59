"""Turns records into sequences of tokens, and picks each step's."""

import hashlib
import re
from collections.abc import Iterator
from datetime import date
from typing import Any, NamedTuple

import numpy as np

from moe_runtime.cluster.commands import Report
from moe_runtime.training.records import Record

# A tokenizer needs over a hundred bytes for each character that it is given at once.
_PIECE = re.compile(r".{1,65536}[^\n]*\n*", re.DOTALL)


class Sequence(NamedTuple):
    tokens: np.ndarray  # [N + 1] int32. The model reads the first N
    learned: np.ndarray  # [N] bool: whether the loss counts the token that follows each


def _encode(tokenizer: Any, text: str, special: bool = False) -> np.ndarray:
    return np.array(tokenizer(text, add_special_tokens=special, verbose=False).input_ids, dtype="<i4")


def _text(tokenizer: Any, text: str) -> Sequence:
    """The text as `generate` would encode it, and an end token."""
    first, *others = _PIECE.findall(text)
    tokens = np.concatenate([_encode(tokenizer, first, special=True), *(_encode(tokenizer, piece) for piece in others)])
    if tokenizer.eos_token_id is not None and len(tokens) and tokens[-1] != tokenizer.eos_token_id:
        tokens = np.append(tokens, np.int32(tokenizer.eos_token_id))
    return Sequence(tokens, np.ones(len(tokens[1:]), dtype=bool))


def _shared_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    return int(np.append(first[:length] != second[:length], True).argmax())


def _dated(template: str, day: date) -> str:
    """Some templates write today's date, which would change the data of a run that is resumed tomorrow."""
    return re.sub(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""", lambda call: repr(day.strftime(call[2])), template)


def _conversation(tokenizer: Any, record: Record, messages: list[dict[str, Any]], day: date) -> list[Sequence]:
    """Learns each reply after the very prompt that would ask for it.

    That is one sequence, unless the template rewrites earlier turns, as those that drop old reasoning do.
    """
    if not tokenizer.chat_template:
        raise ValueError(f'{record.place} has "messages", but the model has no chat template; use "text"')

    def render(count: int, prompt: bool) -> np.ndarray:
        try:
            template = _dated(tokenizer.get_chat_template(tools=record.tools), day)
            options = {"tools": record.tools, "chat_template": template, "add_generation_prompt": prompt}
            return _encode(tokenizer, tokenizer.apply_chat_template(messages[:count], tokenize=False, **options))
        except Exception as error:  # a template may raise anything
            raise ValueError(f"{record.place}: the model's chat template refuses these messages: {error}") from error

    sequences: list[Sequence] = []
    for index in (index for index, message in enumerate(messages) if index and message["role"] == "assistant"):
        tokens = render(index + 1, prompt=False)
        learned = np.arange(1, len(tokens)) >= _shared_length(render(index, prompt=True), tokens)
        if not learned.any():
            raise ValueError(f"{record.place}: the model's chat template leaves out the reply in message {index + 1}")
        if sequences and _shared_length(sequences[-1].tokens, tokens) == len(sequences[-1].tokens):
            earlier = sequences.pop().learned
            learned[: len(earlier)] |= earlier
        sequences.append(Sequence(tokens, learned))
    return sequences


def _cut(whole: Sequence, length: int) -> Iterator[Sequence]:
    for start in range(0, len(whole.learned), length):
        if (learned := whole.learned[start : start + length]).any():
            yield Sequence(whole.tokens[start : start + length + 1], learned)


def tokenize(
    records: list[Record], tokenizer: Any, vocabulary: int, length: int, day: date, report: Report
) -> list[Sequence]:
    """Sequences of at most `length` positions. A long record is cut into several; short ones are not joined."""
    sequences: list[Sequence] = []
    for done, record in enumerate(records):
        report("Tokenising", done, len(records))
        if record.messages:
            wholes = _conversation(tokenizer, record, record.messages, day)
        else:
            wholes = [_text(tokenizer, record.text)]
        for whole in wholes:
            if not len(whole.learned):
                raise ValueError(f"{record.place} has {len(whole.tokens)} tokens in the model's tokenizer; it needs 2")
            if (largest := int(whole.tokens.max())) >= vocabulary:
                raise ValueError(f"{record.place} has the token {largest}; the model's ids end at {vocabulary - 1}")
            sequences += _cut(whole, length)
    report("Tokenising", len(records), len(records))
    return sequences


def digest(sequences: list[Sequence]) -> str:
    """Changes with what the model would see, and not with the file's name or spelling."""
    whole = hashlib.sha256()
    for tokens, learned in sequences:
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
