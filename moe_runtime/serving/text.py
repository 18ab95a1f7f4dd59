"""Turns a sequence's tokens into text as they come."""

from typing import Any

_CONTEXT = 8  # of the prompt's tokens. Decoded alone, some tokenizers would drop a token's leading space.


class TextStream:
    """Holds back half a character, and text that may turn out to begin a stop string."""

    def __init__(self, tokenizer: Any, prompt: list[int], stops: list[str]) -> None:
        self._tokenizer, self._stops = tokenizer, stops
        self._known, self._fresh = prompt[-_CONTEXT:], list[int]()
        self._held = ""
        self.has_stopped = False

    def add(self, token: int | None, is_last: bool) -> str:
        """The text that is certain now, and was not before."""
        self._fresh += [] if token is None else [token]
        before, whole = self._decode(self._known), self._decode(self._known + self._fresh)
        if is_last or not whole.endswith("\ufffd"):
            new = whole[len(before) :] if whole.startswith(before) else self._decode(self._fresh)
            self._held += new
            if new:
                self._known, self._fresh = self._fresh, []
        if found := [place for stop in self._stops if (place := self._held.find(stop)) >= 0]:
            self.has_stopped = True
            return self._held[: min(found)]
        ends = range(0 if is_last else len(self._held))
        certain = next(
            (i for i in ends if any(stop.startswith(self._held[i:]) for stop in self._stops)), len(self._held)
        )
        text, self._held = self._held[:certain], self._held[certain:]
        return text

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
