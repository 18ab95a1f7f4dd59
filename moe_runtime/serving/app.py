"""The routes."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any

from fastapi import Depends, FastAPI, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.types import Receive, Scope, Send

from moe_runtime.serving.answer import Answer, Service
from moe_runtime.serving.intake import Intake
from moe_runtime.serving.pace import Pace, timed
from moe_runtime.serving.prompts import Prompts
from moe_runtime.serving.protocol import ApiError, Body, ChatBody, CompletionBody


async def _events(answer: Answer) -> AsyncIterator[str]:
    try:
        async for chunk in answer.chunks():
            yield f"data: {json.dumps(chunk)}\n\n"
    except ApiError as error:
        yield f"data: {json.dumps(error.body())}\n\n"
    yield "data: [DONE]\n\n"


async def _unless_abandoned(answer: Answer, receive: Receive) -> Response:
    """After the body, the only message is that the client has gone."""
    whole, gone = asyncio.ensure_future(answer.whole()), asyncio.ensure_future(receive())
    try:
        await asyncio.wait([whole, gone], return_when=asyncio.FIRST_COMPLETED)
        return JSONResponse(whole.result()) if whole.done() else Response(status_code=499)
    except ApiError as error:
        return _refusal(error)
    finally:
        whole.cancel()
        gone.cancel()


def _refusal(error: ApiError) -> Response:
    return JSONResponse(error.body(), error.status, {"Retry-After": "1"} if error.status in (429, 503) else None)


class _Completion(Response):
    """Its sequences live exactly as long as it is being sent, however that ends."""

    def __init__(self, service: Service, body: Body, prompts: list[list[int]]) -> None:
        super().__init__()
        self._service, self._request, self._prompts = service, body, prompts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with scope["state"]["connection"].answering():
            answer = Answer(self._service, self._request, self._prompts)
            try:
                if self._request.stream:
                    await StreamingResponse(_events(answer), media_type="text/event-stream")(scope, receive, send)
                else:
                    await (await _unless_abandoned(answer, receive))(scope, receive, send)
            finally:
                answer.cancel()


def make_app(service: Service) -> FastAPI:
    app, settings, started = FastAPI(openapi_url=None), service.settings, int(time.time())
    intake, prompts = Intake(settings.max_body_bytes), Prompts(service.checkpoint, settings, service.max_length)
    scraping, scrapes = asyncio.Lock(), Pace()

    async def check_key(request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        wanted = settings.api_key
        if wanted and not (scheme.lower() == "bearer" and secrets.compare_digest(key.encode(), wanted.encode())):
            raise ApiError(401, "the API key is wrong or missing; send it as `Authorization: Bearer KEY`")

    async def complete(request: Request, kind: type[Body]) -> Response:
        def check(data: bytearray) -> Response:
            return _Completion(
                service, body := kind.parse(data, service.max_length, settings.max_queue), prompts.of(body)
            )

        service.check_open()
        return await intake.checked(request, check)

    keyed = [Depends(check_key)]

    @app.exception_handler(ApiError)
    async def refuse(_: Request, error: ApiError) -> Response:
        return _refusal(error)

    @app.post("/v1/completions", dependencies=keyed)
    async def completions(request: Request) -> Response:
        return await complete(request, CompletionBody)

    @app.post("/v1/chat/completions", dependencies=keyed)
    async def chat_completions(request: Request) -> Response:
        return await complete(request, ChatBody)

    def card() -> dict[str, Any]:
        model = {"id": settings.model, "object": "model", "created": started, "owned_by": "moe-runtime"}
        return {**model, "max_model_len": service.max_length}

    @app.get("/v1/models", dependencies=keyed)
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [card()]}

    @app.get("/v1/models/{name:path}", dependencies=keyed)
    async def model(name: str) -> dict[str, Any]:
        prompts.check_model(name)
        return card()

    @app.get("/health")
    async def health() -> Response:
        status = "stopping" if service.is_closed else "recovering" if service.engine.problem else "ok"
        return JSONResponse({"status": status}, 200 if status == "ok" else 503)

    @app.get("/metrics", dependencies=keyed)
    async def metrics(request: Request) -> Response:
        async with scraping:  # a series for each expert is much text to make
            await asyncio.sleep(scrapes.delay(0))
            if await request.is_disconnected():
                return Response(status_code=499)
            text, cost = await asyncio.to_thread(timed, lambda: generate_latest(service.metrics.registry))
            scrapes.delay(cost)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    return app
