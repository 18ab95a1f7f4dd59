"""Tokens' scores in OpenAI's two forms."""

import codecs
import re
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

from moe_runtime.generation.sequence import Score

_LEAST = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks
_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}

Scored = tuple[int, Score | None]  # a prompt's first token has no score


class Spelling:
    """Each token's own bytes, which may be a part of a character."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._known = tokenizer, dict[int, bytes]()
        self._anchor = tokenizer("a", add_special_tokens=False).input_ids  # alone, a token may lose its leading space
        self._skipped = len(self._decode([]))
        self.special = frozenset(token for token, added in tokenizer.added_tokens_decoder.items() if added.special)

    def bytes_of(self, token: int) -> bytes:
        if token not in self._known:
            self._known[token] = self._look_up(token)
        return self._known[token]

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(self._anchor + tokens, clean_up_tokenization_spaces=False)

    def _look_up(self, token: int) -> bytes:
        if "\ufffd" in (text := self._decode([token])[self._skipped :]):
            piece = self._tokenizer.convert_ids_to_tokens(token)
            if match := re.fullmatch(r"<0x([0-9A-F]{2})>", piece):
                return bytes.fromhex(match[1])
            if all(character in _BYTE_OF for character in piece):
                return bytes(map(_BYTE_OF.__getitem__, piece))
        return text.encode()


class Logprobs:
    """Of one choice, piece by piece."""

    def __init__(self, spelling: Spelling, as_ids: bool, skips_special: bool) -> None:
        self._spelling, self._as_ids, self._skips_special = spelling, as_ids, skips_special
        self._decoder, self._offset = codecs.getincrementaldecoder("utf-8")("replace"), 0

    def of_chat(self, tokens: list[Scored]) -> dict[str, Any]:
        def entry(token: int, logprob: float) -> dict[str, Any]:
            spelled = list(self._spelling.bytes_of(token))
            return {"token": self._name(token), "logprob": max(logprob, _LEAST), "bytes": spelled}

        scored = [(token, score) for token, score in tokens if score]
        return {"content": [entry(t, s.logprob) | {"top_logprobs": [entry(*top) for top in s.top]} for t, s in scored]}

    def of_completion(self, tokens: list[Scored]) -> dict[str, Any]:
        return {
            "tokens": [self._name(token) for token, _ in tokens],
            "token_logprobs": [score and max(score.logprob, _LEAST) for _, score in tokens],
            "top_logprobs": [score and self._top(token, score) for token, score in tokens],
            "text_offset": [self._pass(token) for token, _ in tokens],
        }

    def _top(self, token: int, score: Score) -> dict[str, float]:
        """The token itself is always among them."""
        top: dict[str, float] = {}
        for other, logprob in (*score.top, (token, score.logprob)):
            top.setdefault(self._name(other), max(logprob, _LEAST))
        return top

    def _pass(self, token: int) -> int:
        """Where it begins in the text."""
        start = self._offset
        if not (self._skips_special and token in self._spelling.special):
            self._offset += len(self._decoder.decode(self._spelling.bytes_of(token)))
        return start

    def _name(self, token: int) -> str:
        if self._as_ids:
            return f"token_id:{token}"
        spelled = self._spelling.bytes_of(token)
        try:
            return spelled.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelled)
