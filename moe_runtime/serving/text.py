"""Turns a sequence's tokens into text as they come."""

from typing import Any

_CONTEXT = 8  # of the prompt's tokens. Decoded alone, some tokenizers would drop a token's leading space.
_MOST_FRESH, _CHARACTER_TOKENS = 16, 4  # the second is the most tokens that one character's bytes can be in


class TextStream:
    """Holds back half a character, and text that may turn out to begin a stop string.

    It decodes a bounded number of tokens for each new one, whatever they are.
    """

    def __init__(
        self, tokenizer: Any, prompt: list[int], stops: list[str], keep_stop: bool = False, skip_special: bool = True
    ) -> None:
        self._tokenizer, self._stops, self._keep_stop, self._skip_special = tokenizer, stops, keep_stop, skip_special
        self._known, self._fresh = prompt[-_CONTEXT:], list[int]()
        self._before = self._decode(self._known)  # the part of their text that is not new
        self._held = ""
        self.has_stopped = False

    def add(self, token: int | None, is_last: bool, may_stop: bool = True) -> str:
        """The text that is certain now, and was not before."""
        if token is not None and self._decode([token] * 2):  # once, a space may give nothing too
            self._fresh.append(token)
        searched = len(self._held)
        self._held += self._new_text(is_last)
        places = [(self._held.find(stop, max(searched - len(stop) + 1, 0)), len(stop)) for stop in self._stops]
        if may_stop and (found := [place for place in places if place[0] >= 0]):
            self.has_stopped = True
            start, length = min(found)
            return self._held[: start + length * self._keep_stop]
        ends = range(0 if is_last else len(self._held))
        certain = next(
            (i for i in ends if any(stop.startswith(self._held[i:]) for stop in self._stops)), len(self._held)
        )
        text, self._held = self._held[:certain], self._held[certain:]
        return text

    def _new_text(self, is_last: bool) -> str:
        whole = self._decode(self._known + self._fresh)
        is_open = whole.endswith("\ufffd") and not is_last
        if is_open and len(self._fresh) < _MOST_FRESH:
            return ""
        new = whole[len(self._before) :] if whole.startswith(self._before) else self._decode(self._fresh)
        if is_open:  # only the last character can still change
            self._known, self._fresh = [], self._fresh[-_CHARACTER_TOKENS:]
            self._before = self._decode(self._fresh)[:-1]
            return new[:-1]
        if new or len(self._fresh) >= _MOST_FRESH:
            self._known, self._fresh = self._fresh, []
            self._before = self._decode(self._known)
        return new

    def _decode(self, tokens: list[int]) -> str:
        options = {"skip_special_tokens": self._skip_special, "clean_up_tokenization_spaces": False}
        return self._tokenizer.decode(tokens, **options)
