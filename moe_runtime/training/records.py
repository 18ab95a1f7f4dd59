"""Reads a data file as texts and conversations, and says what is wrong with a bad one."""

import reprlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moe_runtime.training.text_files import is_json_lines, json_object, numbered_lines, read_text

_ROLES = ("system", "developer", "user", "assistant", "tool")
_EXPECTED = 'each line must be one JSON object with either "text" or "messages"'


@dataclass(frozen=True)
class Record:
    place: str  # the file and line, for errors
    text: str = ""
    messages: list[dict[str, Any]] | None = None
    tools: Any = None


def _check_messages(messages: Any, place: str) -> None:
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise ValueError(f'{place}: "messages" is {reprlib.repr(messages)}; it must be a list of objects')
    for number, message in enumerate(messages, 1):
        role, content = message.get("role"), message.get("content")
        if role not in _ROLES:  # some templates leave out a role that they do not know
            raise ValueError(f'{place}: message {number} has the "role" {role!r}; it must be one of {_ROLES}')
        if not isinstance(content, str) and not (content is None and message.get("tool_calls")):
            raise ValueError(
                f'{place}: message {number} has the "content" {reprlib.repr(content)}; it must be a string'
            )
    if all(message["role"] != "assistant" for message in messages[1:]):
        raise ValueError(f'{place}: "messages" has no reply to learn; an "assistant" message must follow another one')


def _record(line: str, place: str) -> Record:
    fields = json_object(line, place, _EXPECTED)
    text, messages = fields.get("text"), fields.get("messages")
    if (text is None) == (messages is None):
        raise ValueError(f"{place} is {reprlib.repr(fields)}; {_EXPECTED}")
    if messages is not None:
        _check_messages(messages, place)
        return Record(place, messages=messages, tools=fields.get("tools"))
    if not isinstance(text, str):
        raise ValueError(f'{place}: "text" is {reprlib.repr(text)}; it must be a string')
    return Record(place, text)


def read_records(path: Path, option: str = "--data") -> list[Record]:
    """A record for each line of JSON Lines, or one for a whole text file. Blank ones are left out."""
    text = read_text(path, option)
    if is_json_lines(path, text):
        if text.lstrip().startswith("["):
            raise ValueError(f"{path} is a JSON array; {_EXPECTED}, as `jq -c '.[]'` writes them")
        records = [_record(line, place) for place, line in numbered_lines(path, text)]
    else:
        records = [Record(str(path), text.strip("\n").rstrip())]
    if not (records := [record for record in records if record.messages or record.text.strip()]):
        raise ValueError(f"{option} is {str(path)!r}, which has no text; it must have some")
    return records
