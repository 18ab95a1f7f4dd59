"""Streams of tokens that are not text."""

import random

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from moe_runtime.serving.text import TextStream
from tiny_models import save_checkpoint


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return AutoTokenizer.from_pretrained(save_checkpoint(tmp_path_factory.mktemp("model")))


def streamed(tokenizer, tokens):
    stream = TextStream(tokenizer, [], [])
    return "".join(stream.add(token, place == len(tokens)) for place, token in enumerate(tokens, 1))


class Counting:
    def __init__(self, tokenizer):
        self.tokenizer, self.decoded = tokenizer, 0

    def decode(self, tokens, **options):
        self.decoded += len(tokens)
        return self.tokenizer.decode(tokens, **options)


@pytest.mark.parametrize("kind", ["first bytes", "last bytes", "replacement characters", "special", "unknown"])
def test_undecodable_tokens_take_linear_work(tokenizer, kind):
    first, last = tokenizer("é").input_ids
    units = {"first bytes": [first], "last bytes": [last], "special": [256], "unknown": [999]}
    unit, work = units.get(kind) or tokenizer("\ufffd").input_ids, []
    for count in (400, 4000):
        tokens, counting = [*(unit * count)[:count], *tokenizer("😀.").input_ids], Counting(tokenizer)
        assert streamed(counting, tokens) == tokenizer.decode(tokens, skip_special_tokens=True)
        work.append(counting.decoded)
    assert work[1] <= 12 * work[0]


def test_any_bytes_stream_as_they_decode_at_once(tokenizer):
    rng, odd = random.Random(0), [*tokenizer("é€😀\ufffd").input_ids, 256]
    for _ in range(200):
        runs = (rng.choices(odd, k=rng.randrange(30)) + tokenizer(rng.choice("a€😀")).input_ids for _ in range(3))
        tokens = [token for run in runs for token in run]
        assert streamed(tokenizer, tokens) == tokenizer.decode(tokens, skip_special_tokens=True)


def test_tokens_that_all_end_inside_a_character_lose_none():
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False)
    ((symbols, _),) = splitter.pre_tokenize_str("😀")
    core = Tokenizer(models.BPE({symbols[:1]: 0, symbols[1:] + symbols[:1]: 1, symbols[1:]: 2}, []))
    core.decoder = decoders.ByteLevel()
    assert streamed(PreTrainedTokenizerFast(tokenizer_object=core), [0, *[1] * 99, 2]) == "😀" * 100
