"""Tells a reasoning model's thinking from its answer, by the tokens that it puts around the thinking."""

from functools import partial
from typing import Any, NamedTuple

_HARMONY_FINAL = "<|channel|>final<|message|>"
# What opens the thinking, what closes it, and what may open an answer that has none.
_FORMATS = [
    ("<think>", "</think>", ""),
    ("[THINK]", "[/THINK]", ""),
    ("<|channel>thought\n", "<channel|>", ""),
    ("<|channel|>analysis<|message|>", f"<|end|><|start|>assistant{_HARMONY_FINAL}", _HARMONY_FINAL),
]
_PROMPT_END = 16  # tokens, in which a template may have opened the thinking
REASONING, CONTENT = "reasoning", "content"


class Markers(NamedTuple):
    opening: list[int]
    closing: list[int]
    plain_opening: list[int]


def markers_of(tokenizer: Any) -> Markers | None:
    """Those of the first format for which the tokenizer has tokens of their own."""
    added = set(tokenizer.get_added_vocab().values())
    for texts in _FORMATS:
        markers = Markers(*(tokenizer(text, add_special_tokens=False).input_ids for text in texts))
        if all(tokens and tokens[0] in added for tokens in markers[:2]):
            return markers
    return None


class Splitter:
    """Thinking comes first or not at all, so an answer may quote the markers."""

    def __init__(self, tokenizer: Any, markers: Markers | None, prompt: list[int]) -> None:
        self._decode, self._held = partial(tokenizer.decode, clean_up_tokenization_spaces=False), list[int]()
        self.part = CONTENT
        self._awaited: list[tuple[list[int], str]] = []  # markers, each with the part that it begins
        if markers:
            self._closing = [(markers.closing, CONTENT)]
            end, *texts = (self._decode(tokens).rstrip() for tokens in (prompt[-_PROMPT_END:], *markers[:2]))
            if end.endswith(texts[0]):
                self.part, self._awaited = REASONING, self._closing
            elif not end.endswith(texts[1]):
                self._awaited = [(markers.opening, REASONING), (markers.plain_opening, CONTENT)]

    def add(self, token: int | None, is_last: bool) -> list[int]:
        """The tokens that are now known to be text of `part`. Markers are left out."""
        self._held += [] if token is None else [token]
        text: list[int] = []
        while self._held:
            for marker, part in self._awaited:
                if marker == self._held and not text:
                    self.part, self._awaited, self._held = part, self._closing if part == REASONING else [], []
                    return []
            if not is_last and any(marker[: len(self._held)] == self._held for marker, _ in self._awaited):
                break
            text.append(self._held.pop(0))
            if self.part == CONTENT and self._awaited and self._decode(text[-1:]).strip():
                self._awaited = []
        return text
