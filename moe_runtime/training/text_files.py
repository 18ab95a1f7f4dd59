"""Reads the text files that users bring, and says where a bad one is wrong."""

import itertools
import json
import re
import reprlib
from pathlib import Path
from typing import Any

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_KEYS = {"text", "messages", "prompt"}
_RECORD_START = re.compile(rf"""\{{\s*["'\u201c]?({"|".join(_KEYS)})["'\u201d]?\s*:""")
_LINE, _LINES_TO_JUDGE = re.compile(r"\S.*"), 10
_A_PROMPT = 'each line must be one JSON object with a string "prompt"'


def read_text(path: Path, option: str) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}, is not UTF-8; {option} must be uncompressed UTF-8 text") from None
    except OSError as error:
        raise ValueError(f"{option} is {str(path)!r}, which cannot be read: {error.strerror}") from None
    if "\0" in text:
        raise ValueError(f"{path} has NUL bytes, as UTF-16 and binary files do; {option} must be UTF-8 text")
    return text


def _fields(line: str) -> dict[str, Any] | None:
    try:
        return fields if isinstance(fields := json.loads(line), dict) else None
    except (ValueError, RecursionError):
        return None


def is_json_lines(path: Path, text: str) -> bool:
    """By its name, or else by its first lines. One that is broken must not turn the file into prose."""
    first, *others = [line[0] for line in itertools.islice(_LINE.finditer(text), _LINES_TO_JUDGE)] or [""]
    if path.suffix.lower() in _JSON_SUFFIXES or _fields(first) is not None or _RECORD_START.match(first):
        return True
    return 2 * sum(not _KEYS.isdisjoint(_fields(line) or ()) for line in others) > len(others)


def numbered_lines(path: Path, text: str) -> list[tuple[str, str]]:
    """Those that are not blank, each after its place for an error."""
    lines = enumerate(text.split("\n"), 1)  # splitlines would also cut at U+2028, which JSON strings may hold
    return [(f"{path}, line {number}", line) for number, line in lines if line.strip()]


def json_object(line: str, place: str, expected: str) -> dict[str, Any]:
    try:
        fields = json.loads(line)
        json.dumps(fields, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        raise ValueError(f"{place}, column {error.colno}: {error.msg}; in JSON Lines, {expected}") from None
    except RecursionError:
        raise ValueError(f"{place} is nested too deeply; {expected}") from None
    except UnicodeEncodeError as error:
        half = error.object[error.start]
        raise ValueError(f"{place}: {half!a} is half a character; strings must be Unicode") from None
    if not isinstance(fields, dict):
        raise ValueError(f"{place} is {reprlib.repr(fields)}; {expected}")
    return fields


def _prompt(place: str, line: str) -> str:
    if not isinstance(prompt := (fields := json_object(line, place, _A_PROMPT)).get("prompt"), str):
        raise ValueError(f"{place} is {reprlib.repr(fields)}; {_A_PROMPT}")
    return prompt


def read_prompts(path: Path) -> list[str]:
    """One for each line that is not blank. Spaces at the ends of a plain line do not count."""
    text = read_text(path.expanduser(), "--prompts-file")
    if not (lines := numbered_lines(path, text)):
        raise ValueError(f"--prompts-file is {str(path)!r}, which has no text; it must have a prompt")
    return [_prompt(*pair) for pair in lines] if is_json_lines(path, text) else [line.strip() for _, line in lines]
