"""Finds the tokens of a conversation's replies, each after the very prompt that would ask for it.

A template is any program, so that means rendering the conversation up to each reply, which takes quadratic time. But
nearly all templates render a turn alike wherever it stands. So each reply is rendered after only the first turn and
the last few, and the change that it makes there is made to the whole. Full renderings confirm the result.
"""

import re
from collections.abc import Iterator
from datetime import date
from typing import Any, NamedTuple

import numpy as np

from moe_runtime.training.encoding import encode
from moe_runtime.training.records import Record

_STAND_IN = 100  # characters of each message of the first turn, where it only precedes later ones
_Messages = list[dict[str, Any]]


class Tail(NamedTuple):
    """The end of a sequence, from a multiple of the sequence length that is before its first learned token."""

    tokens: np.ndarray
    learned: np.ndarray  # whether the loss counts each


class _Reply(NamedTuple):
    tokens: np.ndarray  # of the messages up to it
    learned: int  # how many of the last


def _shared_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    return int(np.append(first[:length] != second[:length], True).argmax())


def _dated(template: str, day: date) -> str:
    """Some templates write today's date, which would change the data of a run that is resumed tomorrow."""
    return re.sub(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""", lambda call: repr(day.strftime(call[2])), template)


def _shortened(message: dict[str, Any]) -> dict[str, Any]:
    """Some templates repeat the system's message in the last turn, so that stays whole."""
    is_short = message["role"] in ("system", "developer") or not message.get("content")
    return message if is_short else {**message, "content": message["content"][:_STAND_IN]}


class _Chat:
    def __init__(self, tokenizer: Any, record: Record, messages: _Messages, day: date, length: int) -> None:
        self._tokenizer, self._record, self._messages = tokenizer, record, messages
        self._day, self._length = day, length
        self.ends = [index + 1 for index, message in enumerate(messages) if index and message["role"] == "assistant"]
        self._first_turn = [_shortened(message) for message in messages[: self.ends[0]]]

    def _render(self, messages: _Messages, prompt: bool = False) -> np.ndarray:
        tokenizer, tools = self._tokenizer, self._record.tools
        try:
            template = _dated(tokenizer.get_chat_template(tools=tools), self._day)
            options = {"tools": tools, "chat_template": template, "add_generation_prompt": prompt}
            return encode(tokenizer, tokenizer.apply_chat_template(messages, tokenize=False, **options))
        except Exception as error:  # a template may raise anything
            raise ValueError(
                f"{self._record.place}: the model's chat template refuses these messages: {error}"
            ) from error

    def _last_reply(self, messages: _Messages, number: int) -> _Reply:
        tokens = self._render(messages)
        if (learned := len(tokens) - max(_shared_length(self._render(messages[:-1], prompt=True), tokens), 1)) < 1:
            raise ValueError(
                f"{self._record.place}: the model's chat template leaves out the reply in message {number}"
            )
        return _Reply(tokens, learned)

    def _changes(self, turns: int) -> Iterator[tuple[np.ndarray, np.ndarray, int]]:
        """For each reply: the tokens that it takes from the end, those that it adds, and how many are learned."""
        messages, ends, before = self._messages, self.ends, np.empty(0, "<i4")
        for index, end in enumerate(ends):
            if index <= turns + 1:
                seen = messages[:end]
            else:
                earlier = self._first_turn + messages[ends[index - turns - 1] : ends[index - 1]]
                seen, before = earlier + messages[ends[index - 1] : end], self._render(earlier)
            reply = self._last_reply(seen, end)
            shared = _shared_length(before, reply.tokens)
            yield before[shared:], reply.tokens[shared:], reply.learned
            before = reply.tokens

    def tails(self, turns: int) -> list[Tail] | None:
        """With so many `turns` before each reply. None if the template looks further back."""
        checked = {(len(self.ends) - 1) >> shift for shift in range(64)}  # together twice the whole, and failing early
        tails, tokens, spans = [], list[int](), list[tuple[int, int]]()
        for index, (removed, added, learned) in enumerate(self._changes(turns)):
            if len(removed):  # the template has rewritten a turn, so the replies so far are a sequence of their own
                if tokens[-len(removed) :] != removed.tolist():
                    return None
                tails.append(self._tail(tokens, spans))
                del tokens[-len(removed) :], spans[:]
            tokens += added.tolist()
            spans.append((max(len(tokens) - learned, 1), len(tokens)))
            if index in checked and index > turns + 1:
                whole = self._last_reply(self._messages[: self.ends[index]], self.ends[index])
                if (whole.tokens.tolist(), whole.learned) != (tokens, learned):
                    return None
        return [*tails, self._tail(tokens, spans)]

    def _tail(self, tokens: list[int], spans: list[tuple[int, int]]) -> Tail:
        start = (min(spans)[0] - 1) // self._length * self._length
        learned = np.zeros(len(tokens) - start, bool)
        for first, end in spans:
            learned[first - start : end - start] = True
        return Tail(np.array(tokens[start:], "<i4"), learned)


def replies(tokenizer: Any, record: Record, messages: _Messages, day: date, length: int) -> list[Tail]:
    """One sequence, unless the template rewrites earlier turns, as those that drop old reasoning do."""
    if not tokenizer.chat_template:
        raise ValueError(f'{record.place} has "messages", but the model has no chat template; use "text"')
    chat, turns = _Chat(tokenizer, record, messages, day, length), 1
    while True:
        try:
            if tails := chat.tails(turns):
                return tails
        except ValueError:  # the template may only miss the turns that were left out
            if turns + 2 >= len(chat.ends):
                raise
        turns *= 4
