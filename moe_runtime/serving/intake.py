"""Reads bodies and checks them, so that large ones delay no small one and hold bounded memory."""

import asyncio
from bisect import bisect_left
from collections.abc import Callable
from typing import TypeVar

from starlette.requests import ClientDisconnect, Request

from moe_runtime.serving.pace import Pace, timed
from moe_runtime.serving.protocol import ApiError

_SMALL, _LARGE = 4096, 65536  # bytes. They divide bodies among three lanes, each of which checks one at a time
_HELD_BODIES = 64  # of the largest size: all that large bodies may hold together

_Result = TypeVar("_Result")


def _result_or_refusal(check: Callable[[bytearray], _Result], data: bytearray) -> _Result | ApiError:
    try:
        return check(data)
    except ApiError as error:  # a copy, since the traceback's frames hold all that was parsed
        return ApiError(error.status, str(error))


class Intake:
    def __init__(self, max_body_bytes: int) -> None:
        self._limit, self._held = max_body_bytes, 0
        self._lanes, self._pace = [asyncio.Lock() for _ in range(3)], Pace()

    async def checked(self, request: Request, check: Callable[[bytearray], _Result]) -> _Result:
        """What `check` makes of the body, on another thread."""
        data = bytearray()
        try:
            await self._read(request, data)
            with request.state.connection.waiting_for_us():
                async with self._lanes[bisect_left((_SMALL, _LARGE), len(data))]:
                    return await self._check(request, data, check)
        except ClientDisconnect:
            raise ApiError(400, "the body was cut short") from None
        finally:
            self._held -= len(data)
            data.clear()

    async def _read(self, request: Request, data: bytearray) -> None:
        too_large = f"the body has more than {self._limit} bytes"
        if int(request.headers.get("content-length", 0)) > self._limit:
            raise ApiError(413, too_large)
        async for chunk in request.stream():
            data += chunk
            self._held += len(chunk)
            if len(data) > self._limit:
                raise ApiError(413, too_large)
            if len(data) > _LARGE and self._held > _HELD_BODIES * self._limit:
                raise ApiError(429, f"other bodies fill the {_HELD_BODIES * self._limit} bytes that may wait")

    async def _check(self, request: Request, data: bytearray, check: Callable[[bytearray], _Result]) -> _Result:
        if is_large := len(data) > _LARGE:
            await asyncio.sleep(self._pace.delay(0))
        if request.state.connection.transport.is_closing():
            raise ClientDisconnect
        result, cost = await asyncio.to_thread(timed, lambda: _result_or_refusal(check, data))
        if is_large:
            self._pace.delay(cost)  # the next one waits
        else:
            request.state.cost = cost
        if isinstance(result, ApiError):
            raise result
        return result
