"""Requests that are costly to refuse, at any size, and a flood of them."""

import asyncio
import contextlib
import json

from servers import http_post

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
_SHORT = {"role": "user", "content": "a"}
# From about a number of bytes to a route and a body.
COSTLY = {
    "objects as the prompt": lambda size: (COMPLETIONS, {"prompt": [{}] * (size // 3)}),
    "empty lists as the prompt": lambda size: (COMPLETIONS, {"prompt": [[]] * (size // 3)}),
    "token ids": lambda size: (COMPLETIONS, {"prompt": [1] * (size // 2)}),
    "text": lambda size: (COMPLETIONS, {"prompt": "a b " * (size // 4)}),
    "stop strings": lambda size: (COMPLETIONS, {"prompt": "a", "stop": [{}] * (size // 3)}),
    "quotes": lambda size: (COMPLETIONS, {"prompt": ["{"] * (size // 4)}),
    "biases": lambda size: (COMPLETIONS, {"prompt": "a", "logit_bias": {f"x{i:06}": "" for i in range(size // 13)}}),
    "objects as messages": lambda size: (CHAT, {"messages": [{}] * (size // 3)}),
    "objects as a message's parts": lambda size: (CHAT, {"messages": [{**_SHORT, "content": [{}] * (size // 3)}]}),
    "short messages": lambda size: (CHAT, {"messages": [_SHORT] * (size // 30)}),
    "a long message": lambda size: (CHAT, {"messages": [{**_SHORT, "content": "a b " * (size // 4)}]}),
}


def tiny_chunks(count):
    head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\n"
    return head.encode() + b"1\r\n \r\n" * count + b"0\r\n\r\n"


def mixed():
    """The bytes of one bad request of each kind."""
    large = [COSTLY[name](10**6) for name in ("objects as the prompt", "text", "objects as messages")]
    small = [
        {"prompt": "a b " * 10000},
        {"prompt": "a", "stop": list("abcdefghijklmnopq")},
        b"{",
        json.dumps([]).encode(),
    ]
    requests = [http_post(body, path) for path, body in large] + [http_post(body) for body in small]
    return [*requests, http_post({}, "/absent"), b"not HTTP\r\n\r\n", tiny_chunks(20000)]


async def flood(address, requests, clients, idle, seconds, opening=b""):
    """Each client repeats a request as fast as it is answered, and idle sockets reconnect. Counts the replies.

    An idle socket sends `opening`, and then nothing.
    """
    replies = 0

    async def repeat(request):
        nonlocal replies
        while True:
            with contextlib.suppress(OSError):
                reader, writer = await asyncio.open_connection(*address)
                try:
                    writer.write(request)
                    reply = await reader.read(4096)
                    replies += bool(reply)
                finally:
                    writer.transport.abort()

    each = [requests[number % len(requests)] for number in range(clients)] + [opening] * idle
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(asyncio.gather(*map(repeat, each)), seconds)
    return replies
