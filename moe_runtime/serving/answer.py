"""One request: its prompts as jobs, and their tokens as OpenAI's answer, whole or in chunks."""

import asyncio
import contextlib
import itertools
import time
import uuid
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from moe_runtime.generation.sequence import Sequence, Token
from moe_runtime.loading.checkpoint import Checkpoint
from moe_runtime.serving.choice import Choice
from moe_runtime.serving.engine import Engine, Job, QueueFullError
from moe_runtime.serving.logprobs import Spelling
from moe_runtime.serving.metrics import Metrics
from moe_runtime.serving.protocol import ApiError, Body, ChatBody
from moe_runtime.serving.reasoning import markers_of
from moe_runtime.serving.settings import ServerSettings

_FAILURES = {
    "error": (500, "the ranks failed again and again on this request; the server's log says why"),
    "non-finite": (500, "the model's logits for this request were NaN or infinite"),
    "shutdown": (503, "the server is shutting down; send the request again"),
}


@dataclass
class Service:
    settings: ServerSettings
    checkpoint: Checkpoint
    max_length: int
    engine: Engine
    metrics: Metrics
    is_closed: bool = False  # to new requests
    answers: set["Answer"] = field(default_factory=set)

    def __post_init__(self) -> None:
        tokenizer = self.checkpoint.tokenizer
        self.new_choice = partial(Choice, tokenizer, Spelling(tokenizer), markers_of(tokenizer))

    def check_open(self) -> None:
        if self.is_closed:
            raise ApiError(*_FAILURES["shutdown"])

    def end_answers(self) -> None:
        """Each unfinished one gets an error. For any thread."""
        self.is_closed = True
        for answer in self.answers.copy():
            answer.end()


class Answer:
    """Building one submits its jobs. `cancel` has to follow, however it ends."""

    def __init__(self, service: Service, body: Body, prompts: list[list[int]]) -> None:
        service.check_open()
        self._service, self._body, self._is_chat = service, body, isinstance(body, ChatBody)
        self._events: asyncio.Queue[tuple[int, Token | None, str | None]] = asyncio.Queue()
        self._head = {"id": f"{'chat' * self._is_chat}cmpl-{uuid.uuid4().hex}", "created": int(time.time())}
        self._prompt_tokens, loop = sum(map(len, prompts)), asyncio.get_running_loop()
        self._jobs: list[Job] = []
        self._choices: list[Choice] = []

        def deliver(index: int, token: Token | None, reason: str | None) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has failed, and the server is about to end
                loop.call_soon_threadsafe(self._events.put_nowait, (index, token, reason))

        self._deliver = deliver
        held_off = frozenset([*body.stop_token_ids, *service.checkpoint.end_tokens])
        end_tokens = frozenset(body.stop_token_ids) if body.ignore_eos else held_off
        scores = body.likeliest, body.likeliest is not None and getattr(body, "echo", False)
        for index, (prompt, choice) in enumerate(itertools.product(prompts, range(body.n))):
            limit = service.max_length - len(prompt) if body.most_tokens is None else max(body.most_tokens, 1)
            sequence = Sequence(0, prompt, limit, body.sampling(choice, held_off), end_tokens, *scores)
            self._jobs.append(Job(sequence, partial(deliver, index)))
            self._choices.append(service.new_choice(body, index, prompt))
        try:
            service.engine.submit(self._jobs)
        except QueueFullError:
            raise ApiError(429, f"the queue is full; it holds {service.settings.max_queue} sequences") from None
        service.answers.add(self)

    def end(self) -> None:
        for index in range(len(self._jobs)):
            self._deliver(index, None, "shutdown")

    def cancel(self) -> None:
        self._service.answers.discard(self)
        for job in self._jobs:
            job.cancelled = True

    async def whole(self) -> dict[str, Any]:
        choices = [choice.take("message") async for choice in self._changes() if choice.reason]
        return {**self._envelope(sorted(choices, key=lambda choice: choice["index"]), ""), "usage": self._usage()}

    async def chunks(self) -> AsyncIterator[dict[str, Any]]:
        options = self._body.stream_options
        async for choice in self._changes():
            usage = {"usage": self._usage()} if options.include_usage and options.continuous_usage_stats else {}
            yield {**self._envelope([choice.take("delta")], ".chunk"), **usage}
        if options.include_usage:
            yield {**self._envelope([], ".chunk"), "usage": self._usage()}

    async def _changes(self) -> AsyncIterator[Choice]:
        """A choice, each time that it has news."""
        unfinished = len(self._jobs)
        while unfinished:
            await asyncio.sleep(0)  # `get` lets nothing else run while a backlog lasts
            index, token, reason = await self._events.get()
            if (choice := self._choices[index]).reason:  # the ranks were ahead of a stop string
                continue
            if token is None or reason in _FAILURES:
                raise ApiError(*_FAILURES[reason or "error"])
            choice.add(token, reason)
            if choice.reason:
                unfinished -= 1
                self._jobs[index].cancelled = True
                self._service.metrics.latency.observe(time.monotonic() - self._jobs[index].accepted)
            if choice.has_news:
                yield choice

    def _envelope(self, choices: list[dict[str, Any]], suffix: str) -> dict[str, Any]:
        kind = f"chat.completion{suffix}" if self._is_chat else "text_completion"
        return {**self._head, "object": kind, "model": self._service.settings.model, "choices": choices}

    def _usage(self) -> dict[str, int]:
        prompt, new = self._prompt_tokens, sum(choice.tokens for choice in self._choices)
        return {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}
