"""Long lines and long conversations: the same tokens as by the plain method, for work in proportion to their size."""

import random
from datetime import date
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from moe_runtime.training.data import Sequence, digest, tokenize
from moe_runtime.training.records import Record

PASSAGE = " ".join((Path(__file__).parents[1] / "support/passage.txt").read_text().split()) + " "
SPLITTERS = {
    "bytes": pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(r"\d{1,3}| ?\p{L}+|\s+"), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    ),
    "sentencepiece": pre_tokenizers.Metaspace(prepend_scheme="first", split=False),
}
TURNS = "{% for m in messages %}TURN{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
PLAIN = "<{{ m.role }}>{{ m.content }}<end>"
LINEAR = {
    "appends": PLAIN,
    "drops old reasoning": PLAIN.replace("m.content", "m.content if loop.last else m.content.split('|')[-1]"),
    "marks the last reply": PLAIN.replace("{{ m.c", "{{ '~' if loop.last and m.role == 'assistant' }}{{ m.c"),
    "repeats the system's": "{{ messages[0].content if m.role == 'user' and loop.revindex < 3 }}" + PLAIN,
    "forgets after six": PLAIN.replace("m.content", "m.content if loop.revindex < 7 else '...'"),
}
OTHERS = {
    "numbers its turns": "{{ loop.index }}" + PLAIN,
    "starts with the count": "{{ messages | length if loop.first }}" + PLAIN,
    "needs every turn": "{{ raise_exception('A gap') if m.number != loop.index0 }}" + PLAIN,
}


class Counting(PreTrainedTokenizerFast):
    def __call__(self, text, **options):
        self.sizes.append(len(text))
        return super().__call__(text, **options)


def trained_tokenizer(kind):
    core = Tokenizer(models.BPE(unk_token="<unknown>"))
    core.pre_tokenizer = SPLITTERS[kind]
    alphabet = pre_tokenizers.ByteLevel.alphabet() + list("日本語🙂")
    options = {
        "special_tokens": ["<start>", "<end>", "<unknown>"],
        "initial_alphabet": alphabet,
        "show_progress": False,
    }
    words = [*PASSAGE.split(". "), *["aaaaaaaa", "123 456 231", "日本語", "        "] * 9]
    core.train_from_iterator(words, trainers.BpeTrainer(vocab_size=500, **options))
    core.post_processor = processors.TemplateProcessing("<start> $A <end>", None, [("<start>", 0), ("<end>", 1)])
    tokenizer = Counting(tokenizer_object=core, eos_token="<end>")
    tokenizer.sizes = []
    return tokenizer


@pytest.fixture(scope="module")
def tokenizer():
    return trained_tokenizer("bytes")


def sequences_of(tokenizer, record, length=32):
    tokenizer.sizes.clear()
    return tokenize([record], tokenizer, 500, length, date(2001, 2, 3), lambda *_: None)


@pytest.mark.parametrize("kind", SPLITTERS)
@pytest.mark.parametrize("unit", [PASSAGE, "日本語🙂", "1234561", "a", "x" + " " * 5001], ids=range(5))
def test_a_long_line_has_the_tokens_of_one_call(kind, unit):
    tokenizer, text = trained_tokenizer(kind), (unit * (140_001 // len(unit) + 1))[:140_001]
    (sequence,) = sequences_of(tokenizer, Record("", text), length=1 << 20)
    assert sequence.tokens.tolist() == tokenizer(text).input_ids


@pytest.mark.parametrize("unit", [PASSAGE, "日本語"], ids=["words", "no spaces"])
def test_the_tokenizer_gets_a_long_line_in_pieces_and_about_once(tokenizer, unit):
    sequences_of(tokenizer, Record("", text := unit * (400_000 // len(unit))), length=512)
    assert max(tokenizer.sizes) <= 1 << 17 and sum(tokenizer.sizes) < 1.1 * len(text)


def conversation(replies, seed=0, vary=False):
    """With `vary`, some replies have no reasoning, and some follow a tool's result or another reply."""
    draw, words = random.Random(seed), PASSAGE.split()
    messages = [{"role": "system", "content": PASSAGE[:150]}]
    for _ in range(replies):
        for role in draw.choice([["user"], ["user"], ["tool"], []]) if vary else ["user"]:
            messages.append({"role": role, "content": " ".join(draw.choices(words, k=25 if vary else 5))})
        parts = draw.choices(words, k=draw.randint(1, 2) if vary else 2)
        messages.append({"role": "assistant", "content": "|".join(parts)})
    return [{**message, "number": number} for number, message in enumerate(messages)]


def by_rendering_every_prefix(tokenizer, messages, length=32):
    def render(count, prompt):
        text = tokenizer.apply_chat_template(messages[:count], tokenize=False, add_generation_prompt=prompt)
        return tokenizer(text, add_special_tokens=False).input_ids

    wholes = []
    for index in [index for index, message in enumerate(messages) if message["role"] == "assistant"]:
        tokens, prompt = render(index + 1, False), render(index, True)
        first = next((i for i, pair in enumerate(zip(prompt, tokens, strict=False)) if len(set(pair)) > 1), len(prompt))
        learned = set(range(first, len(tokens)))
        if wholes and tokens[: len(wholes[-1][0])] == wholes[-1][0]:
            learned |= wholes.pop()[1]
        wholes.append((tokens, learned))
    cuts = [
        Sequence(np.array(part := tokens[at : at + length + 1]), np.isin(at + np.arange(1, len(part)), [*learned]))
        for tokens, learned in wholes
        for at in range(0, len(tokens) - 1, length)
    ]
    return [cut for cut in cuts if cut.learned.any()]


@pytest.mark.parametrize("name", LINEAR | OTHERS)
def test_a_conversation_is_learned_as_if_each_reply_were_rendered_in_full(tokenizer, name):
    tokenizer.chat_template = TURNS.replace("TURN", (LINEAR | OTHERS)[name])
    for seed, replies in enumerate([1, 3, 4, 7, 12, 23]):
        messages = conversation(replies, seed, vary=True)
        got = sequences_of(tokenizer, Record("", messages=messages))
        assert digest(got) == digest(by_rendering_every_prefix(tokenizer, messages)), replies


@pytest.mark.parametrize("name", LINEAR)
def test_ten_times_the_replies_take_at_most_twelve_times_the_work_and_memory(tokenizer, name):
    tokenizer.chat_template, costs = TURNS.replace("TURN", LINEAR[name]), []
    for replies in (40, 400):
        sequences = sequences_of(tokenizer, Record("", messages=conversation(replies)))
        held = {id(tokens.base): tokens.base.nbytes for tokens, *_ in sequences}
        costs.append(np.array([sum(tokenizer.sizes), sum(held.values())]))
    assert (costs[1] <= 12 * costs[0]).all(), costs
