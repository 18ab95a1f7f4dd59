"""Turns text of any length into tokens. A tokenizer needs hundreds of bytes for each character that it gets at once."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

_WINDOW, _OVERLAP = 1 << 16, 1 << 11  # characters
_PIECE = re.compile(r".{1,65536}[^\n]*\n*", re.DOTALL)  # stored runs' tokens depend on where these end


def encode(tokenizer: Any, text: str, special: bool = False) -> np.ndarray:
    """The tokens that one call of the tokenizer gives."""
    if len(text) <= 2 * _WINDOW or not tokenizer.is_fast:  # the others give no offsets
        return np.array(tokenizer(text, add_special_tokens=special, verbose=False).input_ids, dtype="<i4")
    before, after = _added_tokens(tokenizer, text[:_OVERLAP]) if special else ([], [])
    return np.concatenate([np.array(before, "<i4"), *_in_windows(tokenizer, text), np.array(after, "<i4")])


def encode_document(tokenizer: Any, text: str) -> np.ndarray:
    """With the tokens that the tokenizer adds to a prompt. The text is cut at ends of lines."""
    pieces = (piece[0] for piece in _PIECE.finditer(text))
    return np.concatenate([encode(tokenizer, piece, special=not index) for index, piece in enumerate(pieces)])


def _added_tokens(tokenizer: Any, text: str) -> tuple[list[int], list[int]]:
    """Those that it puts before any text, and those after."""
    encoded = tokenizer(text + " a", return_special_tokens_mask=True, verbose=False)
    own = [index for index, is_added in enumerate(encoded.special_tokens_mask) if not is_added]
    return encoded.input_ids[: own[0]], encoded.input_ids[own[-1] + 1 :]


def _window(tokenizer: Any, text: str, start: int, size: int) -> np.ndarray:
    """[N, 2]: each token, and its place in the whole text."""
    options = {"add_special_tokens": False, "return_offsets_mapping": True, "verbose": False}
    encoded = tokenizer(text[start : start + size], **options)
    return np.array([encoded.input_ids, [start + first for first, _ in encoded.offset_mapping]], np.int64).T


def _between(window: np.ndarray, first: int, end: int) -> np.ndarray:
    return window[(first <= window[:, 1]) & (window[:, 1] < end)]


def _in_windows(tokenizer: Any, text: str) -> Iterator[np.ndarray]:
    """Tokens near a window's ends may be wrong, so windows overlap, and are joined at tokens on which both agree."""
    start, size, done = 0, _WINDOW, 0
    window = _window(tokenizer, text, start, size)
    while (end := start + size) < len(text):
        # From a token's start, so that a run of digits or of one letter falls into the same groups.
        resume = int(_between(window, end - _OVERLAP, end)[:, 1].min(initial=end))
        following, joint = _window(tokenizer, text, resume, _WINDOW), (end - _OVERLAP // 2, end - _OVERLAP // 4)
        if len(shared := _between(window, *joint)) and np.array_equal(shared, _between(following, *joint)):
            yield _between(window, done, joint[0])[:, 0].astype("<i4")
            window, start, size, done = following, resume, _WINDOW, joint[0]
        else:
            window = _window(tokenizer, text, start, size := 2 * size)
    yield _between(window, done, len(text) + 1)[:, 0].astype("<i4")
