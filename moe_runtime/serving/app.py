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
from pydantic import ValidationError
from starlette.background import BackgroundTask
from starlette.requests import ClientDisconnect

from moe_runtime.serving.answer import Answer, Service
from moe_runtime.serving.protocol import ApiError, Body, ChatBody, CompletionBody


async def _read(request: Request, kind: type[Body], limit: int) -> Body:
    data, too_large = bytearray(), ApiError(413, f"the body has more than {limit} bytes")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    try:
        async for chunk in request.stream():
            data += chunk
            if len(data) > limit:
                raise too_large
        return kind.model_validate_json(data.removeprefix(b"\xef\xbb\xbf"))
    except ClientDisconnect:
        raise ApiError(400, "the body was cut short") from None
    except ValidationError as error:
        first = error.errors()[0]
        raise ApiError(400, f"{first['loc'][0] if first['loc'] else 'the body'}: {first['msg']}") from None


async def _events(answer: Answer) -> AsyncIterator[str]:
    try:
        async for chunk in answer.chunks():
            yield f"data: {json.dumps(chunk)}\n\n"
    except ApiError as error:
        yield f"data: {json.dumps(error.body())}\n\n"
    finally:
        answer.cancel()
    yield "data: [DONE]\n\n"


async def _unless_abandoned(answer: Answer, request: Request) -> Response:
    """After the body, the only message is that the client has gone."""
    whole, gone = asyncio.ensure_future(answer.whole()), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([whole, gone], return_when=asyncio.FIRST_COMPLETED)
        return JSONResponse(whole.result()) if whole.done() else Response(status_code=499)
    finally:
        answer.cancel()
        whole.cancel()
        gone.cancel()


def make_app(service: Service) -> FastAPI:
    app, settings, started = FastAPI(openapi_url=None), service.settings, int(time.time())

    async def check_key(request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        wanted = settings.api_key
        if wanted and not (scheme.lower() == "bearer" and secrets.compare_digest(key.encode(), wanted.encode())):
            raise ApiError(401, "the API key is wrong or missing; send it as `Authorization: Bearer KEY`")

    async def complete(request: Request, kind: type[Body]) -> Response:
        body = await _read(request, kind, settings.max_body_bytes)
        answer = Answer(service, body, await asyncio.to_thread(service.prompts_of, body))
        if not body.stream:
            return await _unless_abandoned(answer, request)
        # The task also runs if the client has gone before the stream began.
        return StreamingResponse(
            _events(answer), media_type="text/event-stream", background=BackgroundTask(answer.cancel)
        )

    keyed = [Depends(check_key)]

    @app.exception_handler(ApiError)
    async def refuse(_: Request, error: ApiError) -> Response:
        return JSONResponse(error.body(), error.status, {"Retry-After": "1"} if error.status == 429 else None)

    @app.post("/v1/completions", dependencies=keyed)
    async def completions(request: Request) -> Response:
        return await complete(request, CompletionBody)

    @app.post("/v1/chat/completions", dependencies=keyed)
    async def chat_completions(request: Request) -> Response:
        return await complete(request, ChatBody)

    @app.get("/v1/models", dependencies=keyed)
    async def models() -> dict[str, Any]:
        model = {"id": settings.model, "object": "model", "created": started, "owned_by": "moe-runtime"}
        return {"object": "list", "data": [{**model, "max_model_len": service.max_length}]}

    @app.get("/health")
    async def health() -> Response:
        return JSONResponse({"status": "recovering"}, 503) if service.engine.problem else JSONResponse({"status": "ok"})

    @app.get("/metrics", dependencies=keyed)
    def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app
