"""One request: its prompts as jobs, and their tokens as OpenAI's answer, whole or in chunks."""

import asyncio
import itertools
import time
import uuid
from collections.abc import AsyncIterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from moe_runtime.loading.checkpoint import Checkpoint
from moe_runtime.serving.engine import Engine, Job, QueueFullError
from moe_runtime.serving.metrics import Metrics
from moe_runtime.serving.protocol import ApiError, Body, ChatBody, CompletionBody
from moe_runtime.serving.sampling import Sequence
from moe_runtime.serving.settings import ServerSettings
from moe_runtime.serving.text import TextStream

_numbers = itertools.count()


@dataclass
class Service:
    settings: ServerSettings
    checkpoint: Checkpoint
    max_length: int
    engine: Engine
    metrics: Metrics

    def prompts_of(self, body: Body) -> list[list[int]]:
        """Checked tokens. It can take a while, so it is not for the event loop."""
        tokenizer, vocabulary = self.checkpoint.tokenizer, self.checkpoint.config.vocab_size
        if body.model not in (None, self.settings.model):
            raise ApiError(404, f"model is {body.model!r}; this server has only {self.settings.model!r}")
        given = body.prompts if isinstance(body, CompletionBody) else [self._rendered(body)]
        if (count := len(given) * body.n) > self.settings.max_queue:
            raise ApiError(400, f"the request has {count} sequences; it may have {self.settings.max_queue}")
        encode = partial(tokenizer, add_special_tokens=isinstance(body, CompletionBody), verbose=False)
        prompts = [encode(prompt).input_ids if isinstance(prompt, str) else prompt for prompt in given]
        if not all(prompts):
            raise ApiError(400, "a prompt has no tokens; it must have at least one")
        for name, ids in [("logit_bias", body.logit_bias), *(("a prompt", prompt) for prompt in prompts)]:
            if wrong := [token for token in ids if not 0 <= token < vocabulary]:
                raise ApiError(400, f"{name} has the token {wrong[0]}; ids must be from 0 to {vocabulary - 1}")
        longest, new = max(map(len, prompts)), _most_tokens(body) or 1
        if longest + new > self.max_length:
            raise ApiError(400, f"a prompt has {longest} tokens and may get {new} more; the limit is {self.max_length}")
        return prompts

    def _rendered(self, body: Any) -> str:
        messages = [message.plain() for message in body.messages]
        try:
            return self.checkpoint.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        except Exception as error:  # a template may raise anything
            raise ApiError(400, f"the model's chat template is missing, or refuses these messages: {error}") from error


def _most_tokens(body: Body) -> int | None:
    return (body.max_completion_tokens if isinstance(body, ChatBody) else None) or body.max_tokens


class Answer:
    """Building one submits its jobs. `cancel` has to follow, however it ends."""

    def __init__(self, service: Service, body: Body, prompts: list[list[int]]) -> None:
        self._service, self._body, self._is_chat = service, body, isinstance(body, ChatBody)
        self._events: asyncio.Queue[tuple[int, int | None, str | None]] = asyncio.Queue()
        self._head = {"id": f"{'chat' * self._is_chat}cmpl-{uuid.uuid4().hex}", "created": int(time.time())}
        self._prompt_tokens, self._new_tokens = sum(map(len, prompts)), 0
        loop, tokenizer = asyncio.get_running_loop(), service.checkpoint.tokenizer
        self._jobs: list[Job] = []
        self._texts: list[TextStream] = []

        def deliver(index: int, token: int | None, reason: str | None) -> None:
            loop.call_soon_threadsafe(self._events.put_nowait, (index, token, reason))

        for index, (prompt, choice) in enumerate(itertools.product(prompts, range(body.n))):
            sequence = Sequence(next(_numbers), prompt, body.sampling(choice))
            limit = _most_tokens(body) or service.max_length - len(prompt)
            self._jobs.append(Job(sequence, limit, partial(deliver, index)))
            self._texts.append(TextStream(tokenizer, [] if self._is_chat else prompt, body.stops))
        try:
            service.engine.submit(self._jobs)
        except QueueFullError:
            raise ApiError(429, f"the queue is full; it holds {service.settings.max_queue} sequences") from None

    def cancel(self) -> None:
        for job in self._jobs:
            job.cancelled = True

    async def whole(self) -> dict[str, Any]:
        texts, reasons = [""] * len(self._jobs), dict[int, str | None]()
        async for index, text, reasons[index] in self._pieces():
            texts[index] += text
        choices = [self._choice(index, text, reasons[index], "message") for index, text in enumerate(texts)]
        return {**self._envelope(choices, ""), "usage": self._usage()}

    async def chunks(self) -> AsyncIterator[dict[str, Any]]:
        begun: set[int] = set()
        async for index, text, reason in self._pieces():
            choice = self._choice(index, text, reason, "delta")
            if self._is_chat and index in begun:
                del choice["delta"]["role"]
            begun.add(index)
            yield self._envelope([choice], ".chunk")
        if self._body.stream_options.include_usage:
            yield {**self._envelope([], ".chunk"), "usage": self._usage()}

    async def _pieces(self) -> AsyncIterator[tuple[int, str, str | None]]:
        unfinished = set(range(len(self._jobs)))
        while unfinished:
            index, token, reason = await self._events.get()
            if index not in unfinished:  # the engine was a token ahead of a stop string
                continue
            if reason == "error":
                raise ApiError(500, "the ranks failed again and again on this request; the server's log says why")
            self._new_tokens += 1
            text = self._texts[index].add(None if reason == "stop" else token, reason is not None)
            if reason := "stop" if self._texts[index].has_stopped else reason:
                unfinished.remove(index)
                self._jobs[index].cancelled = True
                self._service.metrics.latency.observe(time.monotonic() - self._jobs[index].accepted)
            if text or reason:
                yield index, text, reason

    def _choice(self, index: int, text: str, reason: str | None, key: str) -> dict[str, Any]:
        content = {key: {"role": "assistant", "content": text}} if self._is_chat else {"text": text}
        return {"index": index, **content, "logprobs": None, "finish_reason": reason}

    def _envelope(self, choices: list[dict[str, Any]], suffix: str) -> dict[str, Any]:
        kind = f"chat.completion{suffix}" if self._is_chat else "text_completion"
        return {**self._head, "object": kind, "model": self._service.settings.model, "choices": choices}

    def _usage(self) -> dict[str, int]:
        prompt, new = self._prompt_tokens, self._new_tokens
        return {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}
