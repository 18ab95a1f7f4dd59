"""One sequence of a request: its tokens as text, thinking and scores."""

from collections import defaultdict
from typing import Any

from moe_runtime.generation.sequence import Token
from moe_runtime.serving.logprobs import Logprobs, Scored, Spelling
from moe_runtime.serving.protocol import Body, ChatBody, CompletionBody
from moe_runtime.serving.reasoning import CONTENT, REASONING, Markers, Splitter
from moe_runtime.serving.text import TextStream

_REASONING_FIELDS = "reasoning", "reasoning_content"  # clients know it under either name


class Choice:
    """`add` gathers what `take` then gives: once for a whole answer, or after each token for a stream."""

    def __init__(
        self, tokenizer: Any, spelling: Spelling, markers: Markers | None, body: Body, index: int, prompt: list[int]
    ) -> None:
        self._tokenizer, self._body, self._index, self._prompt = tokenizer, body, index, prompt
        self._is_chat = is_chat = isinstance(body, ChatBody)
        options = body.stop, body.include_stop_str_in_output, body.skip_special_tokens
        self._streams = defaultdict[str, TextStream](lambda: TextStream(tokenizer, [] if is_chat else prompt, *options))
        self._splitter = Splitter(tokenizer, markers if is_chat else None, prompt)
        self._logprobs = Logprobs(spelling, body.return_tokens_as_token_ids, body.skip_special_tokens)
        self._texts, self._scored = {REASONING: "", CONTENT: ""}, list[Scored]()
        self._has_begun = False
        self.tokens = 0
        self.reason: str | None = None

    @property
    def has_news(self) -> bool:
        return bool(self.reason or self._scored or any(self._texts.values()))

    def add(self, token: Token, reason: str | None) -> None:
        body = self._body
        if isinstance(body, CompletionBody) and body.echo and not self.tokens:
            self._echo(body, token)
        if body.most_tokens == 0:  # the ranks have made one all the same
            self.reason = "length"
            return
        self.tokens += 1
        self._scored += [(token.token, token.score)] if token.score else []
        shown = None if reason == "stop" and not body.include_stop_str_in_output else token.token
        part, known = self._splitter.part, self._splitter.add(shown, reason is not None)
        for each in known:
            self._write(part, each, False)
        if reason or self._splitter.part != part:
            self._write(part, None, True)
        self.reason = self.reason or reason

    def _write(self, part: str, token: int | None, is_last: bool) -> None:
        if not self.reason:
            text = self._streams[part].add(token, is_last, self.tokens > self._body.min_tokens)
            self._texts[part] += text if part == CONTENT or getattr(self._body, "include_reasoning", True) else ""
            self.reason = "stop" if self._streams[part].has_stopped else None

    def _echo(self, body: CompletionBody, first: Token) -> None:
        given = body.prompt[self._index // body.n]
        options = {"skip_special_tokens": body.skip_special_tokens, "clean_up_tokenization_spaces": False}
        self._texts[CONTENT] = given if isinstance(given, str) else self._tokenizer.decode(given, **options)
        if first.score:
            self._scored += zip(self._prompt, [None, *(first.prompt_scores or ())], strict=True)

    def take(self, key: str) -> dict[str, Any]:
        """`key` is that of a chat's text: "message" or "delta"."""
        (thinking, text), scored = self._texts.values(), self._scored
        self._texts, self._scored = dict.fromkeys(self._texts, ""), []
        if self._is_chat:
            message = ({} if self._has_begun else {"role": "assistant"}) | {"content": text}
            content: dict[str, Any] = {key: message | dict.fromkeys(_REASONING_FIELDS if thinking else (), thinking)}
        else:
            content = {"text": text}
        self._has_begun, form = True, self._logprobs.of_chat if self._is_chat else self._logprobs.of_completion
        logprobs = None if self._body.likeliest is None else form(scored)
        return {"index": self._index, **content, "logprobs": logprobs, "finish_reason": self.reason}
