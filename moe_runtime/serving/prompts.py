"""Checks a body against the model, and turns its prompts into tokens."""

import inspect
from collections.abc import Iterable
from typing import Any

from moe_runtime.loading.checkpoint import Checkpoint
from moe_runtime.serving.protocol import ApiError, Body, CompletionBody
from moe_runtime.serving.settings import ServerSettings

_PIECE, _CUT_TOKENS = 4096, 64  # characters, and far more tokens than a cut between two pieces adds


def _stop_caching_words(tokenizer: Any) -> None:
    """`tokenizers` would keep the first 10,000 words that each thread sees: up to 80 MiB a thread."""
    model = getattr(getattr(tokenizer, "backend_tokenizer", None), "model", None)
    if resize := getattr(model, "_resize_cache", None):  # BPE and Unigram have a cache
        resize(0)


class Prompts:
    def __init__(self, checkpoint: Checkpoint, settings: ServerSettings, max_length: int) -> None:
        self._tokenizer, self._vocabulary = checkpoint.tokenizer, checkpoint.config.vocab_size
        self._end_tokens, self._settings, self._max_length = checkpoint.end_tokens, settings, max_length
        _stop_caching_words(self._tokenizer)

    def of(self, body: Body) -> list[list[int]]:
        """Checked tokens. It can take a while, so it is not for the event loop."""
        self.check_model(body.model)
        self._check_ids("logit_bias", body.logit_bias)
        self._check_ids("stop_token_ids", body.stop_token_ids)
        if body.min_tokens and len({*body.stop_token_ids, *self._end_tokens}) >= self._vocabulary:
            raise ApiError(400, "stop_token_ids has every token; min_tokens needs one that does not stop")
        given = body.prompt if isinstance(body, CompletionBody) else [self._rendered(body)]
        if (count := len(given) * body.n) > self._settings.max_queue:
            raise ApiError(400, f"the request has {count} sequences; it may have {self._settings.max_queue}")
        return [self._tokens(prompt, body) for prompt in given]

    def check_model(self, name: str | None) -> None:
        if name is not None and name != self._settings.model:
            raise ApiError(404, f"model is {name[:200]!r}; this server has only {self._settings.model!r}")

    def _tokens(self, prompt: str | list[int], body: Body) -> list[int]:
        if isinstance(prompt, str):
            self._refuse_if_far_too_long(prompt)
            prompt = self._encode(prompt, body.add_special_tokens)
        if not prompt:
            raise ApiError(400, "a prompt has no tokens; it must have at least one")
        length, new = len(prompt), body.most_tokens or body.min_tokens or 1
        if length + new > self._max_length:
            raise ApiError(400, f"a prompt has {length} tokens and may get {new} more; the limit is {self._max_length}")
        self._check_ids("a prompt", prompt)
        return prompt

    def _refuse_if_far_too_long(self, text: str) -> None:
        """From its start alone. A tokenizer takes hundreds of bytes of memory for each character."""
        if len(text) <= max(self._max_length, _PIECE):
            return
        least = 0
        for start in range(0, len(text), _PIECE):
            least += len(self._encode(text[start : start + _PIECE], False)) - _CUT_TOKENS
            if least > self._max_length:
                raise ApiError(400, f"a prompt has at least {least} tokens; the limit is {self._max_length}")

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return self._tokenizer(text, add_special_tokens=add_special_tokens, verbose=False).input_ids

    def _check_ids(self, name: str, ids: Iterable[int]) -> None:
        if (wrong := next((token for token in ids if not 0 <= token < self._vocabulary), None)) is not None:
            raise ApiError(400, f"{name} has the token {wrong}; ids must be from 0 to {self._vocabulary - 1}")

    def _rendered(self, body: Any) -> str:
        render, variables = self._tokenizer.apply_chat_template, body.chat_template_kwargs
        if taken := variables.keys() & inspect.signature(render).parameters.keys():  # such as another template
            raise ApiError(400, f"chat_template_kwargs has {min(taken)}; it may have only the template's own variables")
        if body.add_generation_prompt and body.continue_final_message:
            raise ApiError(400, "continue_final_message is true; add_generation_prompt must then be false")
        options = {name: getattr(body, name) for name in ("add_generation_prompt", "continue_final_message")}
        try:
            return render([message.plain() for message in body.messages], tokenize=False, **options, **variables)
        except Exception as error:  # a template may raise anything
            cause = str(error)[:500]
            raise ApiError(400, f"the model's chat template is missing, or refuses these messages: {cause}") from None
