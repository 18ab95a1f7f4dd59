"""Prompt files as people save them."""

import pytest

from moe_runtime.training.text_files import read_prompts

PROMPTS = ["Once upon", "naïve\u2028café"]


@pytest.mark.parametrize("form", ["{}", '{{"prompt": "{}"}}'])
@pytest.mark.parametrize("start, between, end", [("", "\n", "\n"), ("\ufeff", "\r\n", ""), ("\n", " \r\r", "\n\n ")])
def test_every_way_to_save_them_gives_the_same(form, start, between, end, tmp_path):
    (path := tmp_path / "prompts").write_bytes((start + between.join(map(form.format, PROMPTS)) + end).encode())
    assert read_prompts(path) == PROMPTS


@pytest.mark.parametrize(
    "content, message",
    [
        (b"one\n\ncaf\xe9", "line 3, is not UTF-8; --prompts-file"),
        (b'{"prompt": "a"}\r\n\r\n{"text": "b"}', "line 3 is {'text': 'b'}"),
        (b'{"prompt": "a"}\n{"prompt": ', "line 2, column"),
        (b" \n", "which has no text"),
    ],
)
def test_a_bad_line_is_named_by_its_number(content, message, tmp_path):
    (path := tmp_path / "prompts").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_prompts(path)


@pytest.mark.parametrize(
    "content",
    [
        '{"prompt": "cut\n{"prompt": "b"}\n{"prompt": "c"}\n',
        '\n\nompt": "a"}\n{"prompt": "b"}\n',
        'My prompts\n{"id": 1, "prompt": "b"}\n{"id": 2, "prompt": "c"}\n',
        "{'prompt': 'a'}\n{'prompt': 'b'}\n",
        '{"prompt": "a"},',
    ],
)
def test_json_lines_whose_first_line_is_broken_are_not_taken_for_prose(content, tmp_path):
    (path := tmp_path / "prompts.txt").write_text(content)
    with pytest.raises(ValueError, match=r"line [13], column \d+: .*; in JSON Lines, each line must be"):
        read_prompts(path)


@pytest.mark.parametrize(
    "lines", [["{name} went home", "and slept"], ["Explain:", '{"a": 1}'], ["{", '"text": 1', "}"]]
)
def test_prose_with_braces_stays_prose(lines, tmp_path):
    (path := tmp_path / "prompts.txt").write_text("\n".join(lines))
    assert read_prompts(path) == lines
