"""`serve` under a flood, and the growth of its costs with an input's size: python benchmarks/serve_under_load.py.

It starts a server of its own on loopback, with the tests' two-layer model under `ulimit -n 1024`. Run it on a quiet
machine. The flood comes from another process on the same cores.
"""

import asyncio
import contextlib
import gc
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))
from bad_requests import COSTLY, flood, mixed
from servers import LETTERS, http_post, serving

ROUNDS, SECONDS, CLIENTS, IDLE = 3, 6, 32, 1100
SMALL = {"prompt": "Hello", "max_tokens": 4, "temperature": 0, "logit_bias": LETTERS}


def small_requests(server: Any) -> list[float]:
    times, end = [], time.monotonic() + SECONDS
    while (start := time.monotonic()) < end:
        assert server.post(SMALL)[0] == 200
        times.append(time.monotonic() - start)
    return times


def _flood(address: tuple[str, int], requests: list[bytes], opening: bytes, ready: Any, replies: Any) -> None:
    ready.set()
    replies.value = asyncio.run(flood(address, requests, CLIENTS, IDLE, SECONDS + 2, opening))


def under_flood(server: Any, name: str, requests: list[bytes], opening: bytes = b"") -> None:
    """Quiet and flooded rounds alternate, so that a drift in the machine's speed falls on both."""
    context, quiet, flooded, count = multiprocessing.get_context("spawn"), [], [], 0
    for _ in range(ROUNDS):
        quiet += small_requests(server)
        ready, replies = context.Event(), context.Value("i")
        (process := context.Process(target=_flood, args=(server.address, requests, opening, ready, replies))).start()
        ready.wait()
        time.sleep(1)
        flooded += small_requests(server)
        process.join()
        count += replies.value
    usual, median = statistics.median(quiet), statistics.median(flooded)
    print(
        f"{name}: a small request's median goes from {usual * 1e3:.0f} to {median * 1e3:.0f} ms, {median / usual:.2f}x;"
        f" its slowest from {max(quiet) * 1e3:.0f} to {max(flooded) * 1e3:.0f} ms; {count} bad requests were answered"
    )


def _resident(server: Any, field: str) -> int:
    lines = Path(f"/proc/{server.process.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) << 10


def server_cost(server: Any, work: Callable[[], object]) -> tuple[float, float, int]:
    """Median seconds, mean CPU seconds of the server, and the most by which its memory rose."""
    times, cpu, rises = [], 0.0, []
    for _ in range(ROUNDS):
        time.sleep(4)  # for the last one's delays to lapse
        Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")  # resets the peak
        size, before, start = _resident(server, "VmRSS"), server.cpu_seconds(), time.monotonic()
        work()
        times.append(time.monotonic() - start)
        cpu += server.cpu_seconds() - before
        rises.append(_resident(server, "VmHWM") - size)
    return statistics.median(times), cpu / ROUNDS, max(rises)


@contextlib.contextmanager
def _connected(server: Any, request: bytes, count: int) -> Iterator[list[Any]]:
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(server.connect(request)) for _ in range(count)]


def refused(server: Any, request: bytes, count: int = 1) -> None:
    with _connected(server, request, count) as clients:
        assert all(client.recv(12) == b"HTTP/1.1 400" for client in clients)


def health_behind_idle(server: Any, opening: bytes, count: int) -> None:
    with _connected(server, opening, count):
        assert server.get("/health")[0] == 200


def own_cost(work: Callable[[], object]) -> tuple[float, int]:
    """The least CPU seconds, and the most that Python allocates. Unlike a process's size, that is exact."""
    times = []
    for _ in range(5):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return min(times), peak


def growth_in_the_server(server: Any) -> None:
    objects, text = (COSTLY[name] for name in ("objects as the prompt", "text"))
    cases = {
        "34,000 and 340,000 {}": [partial(refused, server, http_post(objects(n)[1])) for n in (102000, 1020000)],
        "3 and 30 prompts of 1 MB": [partial(refused, server, http_post(text(10**6)[1]), n) for n in (3, 30)],
        "110 and 1,100 idle sockets": [partial(health_behind_idle, server, b"", n) for n in (110, 1100)],
        "110 and 1,100 sockets with one byte": [partial(health_behind_idle, server, b"P", n) for n in (110, 1100)],
    }
    for name, works in cases.items():
        times, cpus, rises = zip(*(server_cost(server, work) for work in works), strict=True)
        print(f"{name}: {_pair(times, 1e3, 'ms')}; CPU {_pair(cpus, 1e3, 'ms')}; memory {_pair(rises, 2**-20, 'MiB')}")


def growth_in_the_parts(folder: str) -> None:
    from moe_runtime.loading.checkpoint import Checkpoint
    from moe_runtime.serving.prompts import Prompts
    from moe_runtime.serving.protocol import ApiError, ChatBody, CompletionBody
    from moe_runtime.serving.settings import ServerSettings
    from moe_runtime.serving.text import TextStream

    checkpoint = Checkpoint(folder)
    prompts, byte = Prompts(checkpoint, ServerSettings(folder), 4096), checkpoint.tokenizer("é").input_ids[0]

    gc.freeze()  # as the server does

    def check(path: str, body: Any) -> Callable[[], None]:
        kind, data = ChatBody if "chat" in path else CompletionBody, http_post(body).partition(b"\r\n\r\n")[2]

        def work() -> None:
            with contextlib.suppress(ApiError):
                prompts.of(kind.parse(data, 4096, 256))

        return work

    def stream(count: int) -> None:
        text = TextStream(checkpoint.tokenizer, [], [])
        for _ in range(count):
            text.add(byte, False)

    cases = {f"0.1 and 1 MB, {name}": [check(*make(n)) for n in (10**5, 10**6)] for name, make in COSTLY.items()}
    cases |= {
        f"{n} and {10 * n} undecodable tokens": [partial(stream, n), partial(stream, 10 * n)] for n in (400, 4000)
    }
    for name, works in cases.items():
        times, peaks = zip(*map(own_cost, works), strict=True)
        print(f"{name}: CPU {_pair(times, 1e3, 'ms')}; allocated {_pair(peaks, 2**-10, 'KiB')}")


def _pair(values: tuple[float, ...], scale: float, unit: str) -> str:
    small, large = (value * scale for value in values)
    return f"{small:.1f} and {large:.1f} {unit}" + (f", {large / small:.1f}x" if small > 0 else "")


def main() -> None:
    from tiny_models import save_checkpoint

    resource.setrlimit(resource.RLIMIT_NOFILE, (4096, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    with tempfile.TemporaryDirectory() as folder:
        growth_in_the_parts(save_checkpoint(folder))
        # Otherwise malloc keeps what one case has freed, and the next seems to need nothing.
        with serving(folder, descriptors=1024, environment=os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}) as server:
            growth_in_the_server(server)
        with serving(folder, descriptors=1024) as server:
            small_requests(server)
            under_flood(server, "bad requests of all kinds, and idle sockets", mixed())
            small = [http_post({"prompt": "a", "temperature": -1})]
            under_flood(server, "small bad requests, and idle sockets", small)
            under_flood(server, "small bad requests, and sockets that reconnect with one byte", small, b"P")
            size = psutil.Process(server.process.pid).memory_info().rss >> 20
            print(f"the server has {size} MiB, and has logged {sum(map(len, server.log))} bytes")
    print(f"load average: {os.getloadavg()[1]:.1f}")


if __name__ == "__main__":
    main()
