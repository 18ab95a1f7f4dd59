"""What `train` makes of a data file."""

import gzip
import itertools
import json
from datetime import date

import pytest
from transformers import AutoTokenizer

from moe_runtime.training.data import batches, digest, tokenize
from moe_runtime.training.records import read_records
from tiny_models import save_checkpoint

TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)
LINES = '{"text": "naïve\\ncafé", "id": 1}\n{"text": "one\u2028two", "messages": null}\n'


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return AutoTokenizer.from_pretrained(save_checkpoint(tmp_path_factory.mktemp("model")))


@pytest.fixture
def read(tokenizer, tmp_path):
    def read(content, name="data.jsonl", length=64, template=TEMPLATE, vocabulary=257):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        tokenizer.chat_template = template
        return tokenize(read_records(tmp_path / name), tokenizer, vocabulary, length, date(2001, 2, 3), lambda *_: None)

    return read


def chat(*turns):
    roles = itertools.cycle(["user", "assistant"])
    return json.dumps({"messages": [{"role": next(roles), "content": turn} for turn in turns]}) + "\n"


def shown(tokenizer, sequences):
    """Each sequence's text, and the part of it that the loss counts."""
    return [(tokenizer.decode(tokens), tokenizer.decode(tokens[1:][learned])) for tokens, learned, _ in sequences]


@pytest.mark.parametrize("text", ["A line.\n\n{Another}.", "A long line\n" * 12000 + "end"], ids=["short", "long"])
def test_each_token_of_a_text_but_the_first_is_learned_once(read, tokenizer, text):
    sequences = read(text, "data.txt", length=len(text) // 3)
    assert "".join(learned for _, learned in shown(tokenizer, sequences)) == text[1:] + "<end>"
    assert {len(learned) for _, learned, _ in sequences[:3]} == {len(text) // 3}


def test_each_json_line_is_a_sequence(read, tokenizer):
    assert [text for text, _ in shown(tokenizer, read(LINES))] == ["naïve\ncafé<end>", "one\u2028two<end>"]


@pytest.mark.parametrize(
    "content, name",
    [
        ("\ufeff" + LINES, "data.jsonl"),
        (LINES.replace("\n", "\r\n"), "DATA.JSON"),
        ("\n" + LINES.replace("\n", "\n \n") + '{"text": ""}', "data.ndjson"),
        ("\ufeff\n" + LINES.strip(), "data.txt"),
    ],
)
def test_other_spellings_are_the_same_data(read, content, name):
    assert digest(read(content, name)) == digest(read(LINES)) != digest(read(LINES.replace("two", "too")))


@pytest.mark.parametrize("content", ["One.\n\nTwo.", "\ufeff\r\nOne.\r\n\r\nTwo.\r\n", "One.\n\nTwo.\n \n\n"])
def test_other_spellings_are_the_same_text(read, content):
    assert digest(read(content, "data.txt")) == digest(read("One.\n\nTwo.\n", "data.txt"))


def test_only_replies_are_learned(read, tokenizer):
    assert shown(tokenizer, read(chat("1", "2", "3", "4", "5"))) == [("u:1;a:2;u:3;a:4;", "2;4;")]
    assert shown(tokenizer, read(chat("a long question", "yes"), length=8)) == [("n;a:yes;", "yes;")]


def test_a_template_that_rewrites_earlier_turns_gives_a_sequence_for_each_reply(read, tokenizer):
    template = TEMPLATE.replace("m.content", "m.content if loop.last else m.content.split('|')[-1]")
    sequences = read(chat("1", "hm|2", "3", "oh|4"), template=template)
    assert shown(tokenizer, sequences) == [("u:1;a:hm|2;", "hm|2;"), ("u:1;a:2;u:3;a:oh|4;", "oh|4;")]


def test_a_templates_date_is_the_runs_first_day(read, tokenizer):
    sequences = read(chat("1", "2"), template="{{ strftime_now('%F ') }}" + TEMPLATE)
    assert shown(tokenizer, sequences) == [("2001-02-03 u:1;a:2;", "2;")]


@pytest.mark.parametrize(
    "content, options, message",
    [
        ("", {}, "has no text"),
        ("\ufeff \r\n", {"name": "data.txt"}, "has no text"),
        (b"fine\ncaf\xe9", {"name": "data.txt"}, "line 2, is not UTF-8"),
        (LINES.encode("utf-16"), {}, "line 1, is not UTF-8"),
        ("plain".encode("utf-16-le"), {"name": "data.txt"}, "has NUL bytes"),
        (gzip.compress(LINES.encode(), mtime=0), {"name": "data.jsonl.gz"}, "must be uncompressed"),
        (LINES + '{"text": "cut', {}, "line 3, column 10: Unterminated string"),
        (LINES + "words", {"name": "data.txt"}, "line 3, column 1: Expecting value"),
        ('{"text": "cut\n' + LINES, {"name": "data.txt"}, "line 1, column 10: Unterminated string.* JSON Lines"),
        pytest.param('{"text": ' + "[" * 100_000, {}, "line 1 is nested too deeply", id="nested"),
        ('[{"text": "a"}]', {"name": "data.json"}, "is a JSON array; each line must be one JSON object"),
        ('"words"', {}, "line 1 is 'words'; each line must be one JSON object"),
        ('{"prompt": "a"}', {}, 'line 1 is .*prompt.* either "text" or "messages"'),
        ('{"text": "a", "messages": []}', {}, 'either "text" or "messages"'),
        ('{"text": 5}', {}, '"text" is 5; it must be a string'),
        ('{"text": "\\ud83d"}', {}, "line 1: .*ud83d.* is half a character"),
        ('{"messages": "hi"}', {}, "must be a list of objects"),
        (chat("1", "2").replace("user", "human"), {}, "message 1 has the \"role\" 'human'"),
        (chat("1", ["2"]), {}, 'message 2 has the "content"'),
        (chat("1", "2") + chat("1"), {}, "line 2: .* no reply to learn"),
        (chat("1", "2"), {"template": None}, "no chat template"),
        (chat("1", "2"), {"template": "{{ raise_exception('No') }}"}, "line 1: .* refuses these messages: No"),
        (chat("1", "2"), {"template": "{{ messages[0].content }}?"}, "leaves out the reply in message 2"),
        (LINES, {"vocabulary": 256}, "has the token 256; the model's ids end at 255"),
    ],
)
def test_bad_data_is_refused_by_its_line(read, content, options, message):
    with pytest.raises(ValueError, match=message):
        read(content, **options)


@pytest.mark.parametrize("size", [2, 7])
def test_each_pass_has_every_sequence_once_and_any_step_can_be_the_first(size):
    def first(count, **options):
        return list(itertools.islice(batches(list("abcde"), size, **options), count))

    order = list(itertools.chain(*first(10, seed=0)))
    passes = ["".join(order[start : start + 5]) for start in range(0, 20, 5)]
    assert {"".join(sorted(one)) for one in passes} == {"abcde"} and len(set(passes)) > 1
    assert first(7, seed=0, done=3) == first(10, seed=0)[3:] != first(10, seed=1)[3:]
