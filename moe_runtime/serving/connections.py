"""Accepts connections, and bounds the descriptors, the time and the CPU that clients can take with them."""

import asyncio
import contextlib
import math
import resource
import socket
import time
from collections.abc import Iterator
from typing import Any

import h11
import psutil
import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from moe_runtime.serving.pace import Pace

_MOST_CONNECTIONS, _SPARE_DESCRIPTORS = 4096, 128  # Ray needs new descriptors to start the ranks anew
_REQUEST_SECONDS, _SLOWEST_BYTES_A_SECOND, _READING_SECONDS = 10.0, 10_000, 60.0
_DEFER_SECONDS = 3  # for which the kernel keeps a silent connection to itself: one that reconnects then costs little
_NEWCOMER_SECONDS = 0.1  # for which a connection keeps its place, so that its request can arrive
_READ_BYTES = 16384  # parsed in one go. In chunks of one byte, asyncio's 256 KiB would hold the loop for long
_REPLY_COST, _READ_COST, _BYTE_COST = 1e-3, 5e-3, 3e-8  # CPU seconds: of any reply, and the most that reading should be


class Connection(H11Protocol):
    """A request finds its own in `request.state.connection`."""

    def __init__(self, owner: "Connections", server: uvicorn.Server) -> None:
        super().__init__(server.config, server.server_state, {"connection": self})
        self._owner = owner
        self.answers = self._checks = self._received = self._unsent = 0  # counts, as pipelined requests overlap
        self._read_cost = 0.0
        self._progressed = self.since = time.monotonic()

    @property
    def has_answer(self) -> bool:
        """Whether its client is being answered, and keeps up."""
        return self.answers > 0 and not self.flow.write_paused

    @contextlib.contextmanager
    def answering(self) -> Iterator[None]:
        self.answers += 1
        try:
            yield
        finally:
            self.answers -= 1

    @contextlib.contextmanager
    def waiting_for_us(self) -> Iterator[None]:
        """It does not time out meanwhile, but may still have to make room."""
        self._checks += 1
        try:
            yield
        finally:
            self._checks -= 1

    def next_request(self) -> None:
        self._received, self._read_cost, self.since = 0, 0.0, time.monotonic()

    def is_overdue(self, now: float) -> bool:
        unsent, before = self.transport.get_write_buffer_size(), self._unsent
        self._unsent = unsent
        if unsent < before or not before:
            self._progressed = now
        if unsent:
            return now > self._progressed + _READING_SECONDS
        allowed = _REQUEST_SECONDS + self._received / _SLOWEST_BYTES_A_SECOND
        return not (self.answers or self._checks) and now > self.since + allowed

    def reply_delay(self, pace: Pace, cost: float = 0.0) -> float:
        return 0.0 if self.transport.is_closing() else pace.delay(_REPLY_COST + self._read_cost + cost)

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        transport.max_size = _READ_BYTES
        self._owner.open.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._owner.open.discard(self)
        super().connection_lost(exc)

    def resume_writing(self) -> None:
        self._progressed = time.monotonic()
        super().resume_writing()

    def data_received(self, data: bytes) -> None:
        start = time.thread_time()
        super().data_received(data)
        cost = time.thread_time() - start
        self._read_cost += cost
        self._received = min(self._received + len(data), self._owner.max_body_bytes)
        is_costly = self._read_cost > _READ_COST + _BYTE_COST * self._received  # tiny pieces, or an endless body
        if is_costly and (delay := self._owner.reading.delay(cost)):
            self.transport.pause_reading()
            self.loop.call_later(delay, self._read_on)

    def _read_on(self) -> None:
        if not self.flow.read_paused:
            self.transport.resume_reading()

    def send_400_response(self, msg: str) -> None:
        """uvicorn's reply to what is not HTTP."""
        self.flow.pause_reading()
        self.loop.call_later(self.reply_delay(self._owner.refusals), self._refuse, msg)

    def _refuse(self, message: str) -> None:
        if self.cycle:
            self.cycle.disconnected = True  # so that its route does not reply as well
        with contextlib.suppress(h11.LocalProtocolError):  # the route has replied already, or the client has gone
            super().send_400_response(message)
        self.transport.close()


class Connections:
    """`run` takes a thread. `is_quiet` is for any other."""

    def __init__(self, app: ASGIApp, listener: socket.socket, max_body_bytes: int) -> None:
        self._app, self._listener, self.max_body_bytes = app, listener, max_body_bytes
        self.open: set[Connection] = set()
        self.reading, self.refusals, self._lookups = Pace(), Pace(), Pace()
        free = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - psutil.Process().num_fds()
        self._most = min(max(free - _SPARE_DESCRIPTORS, free // 2), _MOST_CONNECTIONS)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, _DEFER_SECONDS)
        listener.setblocking(False)
        listener.listen(_MOST_CONNECTIONS)

    def run(self) -> None:
        asyncio.run(self.serve())

    async def serve(self) -> None:
        # At "warning", uvicorn logs a line for each malformed request.
        config = uvicorn.Config(self._paced, interface="asgi3", ws="none", lifespan="off", log_level="error")
        config.load()
        server = uvicorn.Server(config)
        await asyncio.gather(server.serve([]), self._accept(server), self._close_overdue())

    def is_quiet(self) -> bool:
        """Whether every accepted request's answer has been handed to the kernel."""
        return not any(each.answers or each.transport.get_write_buffer_size() for each in self.open.copy())

    async def _accept(self, server: uvicorn.Server) -> None:
        """asyncio's own loop accepts until the descriptors run out, and then logs each failure."""
        loop = asyncio.get_running_loop()
        while True:
            try:
                client, _ = await loop.sock_accept(self._listener)
                client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                await self._make_room()
                await loop.connect_accepted_socket(lambda: Connection(self, server), client)
            except OSError:  # the client has gone, or the machine is short of something
                await asyncio.sleep(0.01)

    async def _make_room(self) -> None:
        """Closes the connections that have gone longest without an answer: a few at once, to sort less often."""
        while len(self.open) >= self._most:
            latest = time.monotonic() - _NEWCOMER_SECONDS
            idle = [each for each in self.open if each.since < latest and not each.has_answer]
            for connection in sorted(idle, key=lambda each: each.since)[: math.ceil(self._most / 32)]:
                connection.transport.abort()
            await asyncio.sleep(0 if idle else 0.01)

    async def _close_overdue(self) -> None:
        while True:
            await asyncio.sleep(_REQUEST_SECONDS / 10)
            now = time.monotonic()
            for connection in [each for each in self.open if each.is_overdue(now)]:
                connection.transport.abort()

    async def _paced(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Delays the replies to a flood, which slows its sender. A route may state its CPU time as `state.cost`."""
        state = scope["state"]
        connection: Connection = state["connection"]

        async def send_in_turn(message: Message) -> None:
            if message["type"] == "http.response.start" and not connection.answers:
                pace = self.refusals if message["status"] >= 300 and scope["path"] != "/health" else self._lookups
                if delay := connection.reply_delay(pace, state.get("cost", 0.0)):
                    with connection.waiting_for_us():
                        await asyncio.sleep(delay)
            await send(message)

        try:
            await self._app(scope, receive, send_in_turn)
        finally:
            connection.next_request()
