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

from moe_runtime.loading.checkpoint import Checkpoint
from moe_runtime.serving.engine import Engine, Job, QueueFullError
from moe_runtime.serving.metrics import Metrics
from moe_runtime.serving.protocol import ApiError, Body, ChatBody
from moe_runtime.serving.sampling import Sequence
from moe_runtime.serving.settings import ServerSettings
from moe_runtime.serving.text import TextStream

_numbers = itertools.count()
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
        self._events: asyncio.Queue[tuple[int, int | None, str | None]] = asyncio.Queue()
        self._head = {"id": f"{'chat' * self._is_chat}cmpl-{uuid.uuid4().hex}", "created": int(time.time())}
        self._prompt_tokens, self._new_tokens = sum(map(len, prompts)), 0
        loop, tokenizer = asyncio.get_running_loop(), service.checkpoint.tokenizer
        self._jobs: list[Job] = []
        self._texts: list[TextStream] = []

        def deliver(index: int, token: int | None, reason: str | None) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has failed, and the server is about to end
                loop.call_soon_threadsafe(self._events.put_nowait, (index, token, reason))

        self._deliver = deliver
        held_off = frozenset([*body.stop_token_ids, *service.checkpoint.end_tokens])
        end_tokens = frozenset(body.stop_token_ids) if body.ignore_eos else held_off
        text_options = body.stop, body.include_stop_str_in_output, body.skip_special_tokens
        for index, (prompt, choice) in enumerate(itertools.product(prompts, range(body.n))):
            sequence = Sequence(next(_numbers), prompt, body.sampling(choice, held_off))
            limit = body.most_tokens or service.max_length - len(prompt)
            self._jobs.append(Job(sequence, limit, partial(deliver, index), end_tokens))
            self._texts.append(TextStream(tokenizer, [] if self._is_chat else prompt, *text_options))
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
        texts, reasons = [""] * len(self._jobs), dict[int, str | None]()
        async for index, text, reasons[index] in self._pieces():
            texts[index] += text
        choices = [self._choice(index, text, reasons[index], "message") for index, text in enumerate(texts)]
        return {**self._envelope(choices, ""), "usage": self._usage()}

    async def chunks(self) -> AsyncIterator[dict[str, Any]]:
        begun, options = set[int](), self._body.stream_options
        async for index, text, reason in self._pieces():
            choice = self._choice(index, text, reason, "delta")
            if self._is_chat and index in begun:
                del choice["delta"]["role"]
            begun.add(index)
            usage = {"usage": self._usage()} if options.include_usage and options.continuous_usage_stats else {}
            yield {**self._envelope([choice], ".chunk"), **usage}
        if options.include_usage:
            yield {**self._envelope([], ".chunk"), "usage": self._usage()}

    async def _pieces(self) -> AsyncIterator[tuple[int, str, str | None]]:
        unfinished, counts = set(range(len(self._jobs))), [0] * len(self._jobs)
        while unfinished:
            await asyncio.sleep(0)  # `get` lets nothing else run while a backlog lasts
            index, token, reason = await self._events.get()
            if index not in unfinished:  # the engine was a token ahead of a stop string
                continue
            if reason in _FAILURES:
                raise ApiError(*_FAILURES[reason])
            self._new_tokens += 1
            counts[index] += 1
            shown = None if reason == "stop" and not self._body.include_stop_str_in_output else token
            text = self._texts[index].add(shown, reason is not None, counts[index] > self._body.min_tokens)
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
