"""Tokens a second of `moe-runtime serve` beside `vllm serve`: python benchmarks/serve_speed.py [MODEL].

Both servers hold the model on one GPU, and take turns. Each client streams one greedy answer after another.
"""

import argparse
import http.client
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

from server_checkpoint import save_qwen3
from vllm_engines import await_server, free_port, selecting

from moe_runtime.cli.generate import DEFAULT_MODEL

OURS, VLLM, RANDOM_QWEN3 = "moe-runtime", "vllm", "qwen3-30b-a3b"
PROMPT, NEW, LENGTH = 256, 128, 1024
CLIENTS, ANSWERS = (1, 32), 2  # answers of each client in a round


def command(side: str, model: str) -> list[str]:
    if side == OURS:
        return ["moe_runtime", "serve", "--model", model, f"--max-length={LENGTH}", f"--max-batch={max(CLIENTS)}"]
    limits = f"--max-model-len={LENGTH}", f"--max-num-seqs={max(CLIENTS)}"
    # With the cache's size given and so small a share, vLLM does not mind what the other server takes of the GPU.
    memory = "--gpu-memory-utilization=0.02", f"--kv-cache-memory-bytes={2 << 30}"
    return ["vllm.entrypoints.cli.main", "serve", model, *limits, *memory]


@contextmanager
def serving(side: str, model: str, log: Path) -> Iterator[tuple[subprocess.Popen[bytes], int]]:
    port, environment = free_port(), os.environ | selecting("auto")[1]
    del environment["VLLM_DEEP_GEMM_WARMUP"]  # clients make batches of any size, which would compile while timed
    words = [sys.executable, "-m", *command(side, model), "--host=127.0.0.1", f"--port={port}"]
    with open(log, "w") as file:
        server = subprocess.Popen(words, env=environment, stdout=file, stderr=file)
    try:
        yield server, port
    finally:
        server.terminate()
        server.wait()


def stream(port: int, model: str) -> float:
    """The seconds to the first token. Only the last event is parsed, so that the client limits neither server."""
    body = {"model": model, "prompt": random.choices(range(100, 40000), k=PROMPT), "max_tokens": NEW, "temperature": 0}
    body |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        began = time.perf_counter()
        connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
        response = connection.getresponse()
        first, seconds = response.readline(), time.perf_counter() - began
        text = first + response.read()
    events = [line.removeprefix(b"data: ") for line in text.splitlines() if line.startswith(b"data: {")]
    if not events or json.loads(events[-1]).get("usage", {}).get("completion_tokens") != NEW:
        sys.exit(f"an answer does not have {NEW} tokens: {text[-500:]!r}")
    return seconds


def time_round(port: int, model: str, clients: int) -> tuple[float, float]:
    """New tokens a second, and the median seconds to the first token."""
    with ThreadPoolExecutor(clients) as pool:
        began = time.perf_counter()
        firsts = list(pool.map(partial(stream, port), [model] * clients * ANSWERS))
        return len(firsts) * NEW / (time.perf_counter() - began), statistics.median(firsts)


def compare(ports: dict[str, int], model: str, rounds: int) -> None:
    print("| Clients | Server | Tokens a second | First token, ms |\n|---|---|---|---|")
    for clients in CLIENTS:
        results = [[time_round(port, model, clients) for port in ports.values()] for _ in range(1 + rounds)]
        for side, own in zip(ports, zip(*results[1:], strict=True), strict=True):  # the first round warms up
            rate, first = map(statistics.median, zip(*own, strict=True))
            print(f"| {clients} | {side} | {rate:,.0f} | {first * 1e3:.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    models = f"a name, a folder, or {RANDOM_QWEN3} for that shape with random FP8 weights, which writes 31 GB"
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL, help=models)
    parser.add_argument("--sides", nargs="+", choices=[OURS, VLLM], default=[OURS, VLLM])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--logs", type=Path, help="a folder for the servers' logs; by default a new one")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error(f"--rounds is {arguments.rounds}; it must be 1 or more")
    logs = arguments.logs or Path(tempfile.mkdtemp(prefix="serve-logs-"))
    logs.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the servers are ended too
    with ExitStack() as stack:
        model = arguments.model
        if model == RANDOM_QWEN3:
            model = save_qwen3(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        servers = {side: stack.enter_context(serving(side, model, logs / f"{side}.log")) for side in arguments.sides}
        for side, (server, port) in servers.items():
            try:
                await_server(server, port)
            except RuntimeError as error:
                sys.exit(f"{error}; see {logs / side}.log")
        compare({side: port for side, (_, port) in servers.items()}, model, arguments.rounds)


if __name__ == "__main__":
    main()
