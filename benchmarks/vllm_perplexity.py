"""A real model through `vllm serve`, on Triton and on moe-runtime: python benchmarks/vllm_perplexity.py TEXT_FILE.

Each server answers a question from the `openai` client, and scores the text. They share one GPU.
"""

import argparse
import math
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import openai
from server_engines import OURS
from transformers import AutoTokenizer
from vllm_engines import await_server, check_log, free_port, selecting

WINDOW = 1024
TOLERANCE = 0.01
QUESTION = "What is the capital of France?"


@contextmanager
def serving(side: str, arguments: argparse.Namespace) -> Iterator[tuple[subprocess.Popen[bytes], openai.OpenAI]]:
    (backend, variables), port = selecting(side), free_port()
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", arguments.model, "--moe-backend", backend]
    command += ["--quantization", arguments.quantization, "--host", "127.0.0.1", "--port", str(port)]
    command += ["--max-model-len", str(2 * WINDOW), "--max-num-batched-tokens", str(2 * WINDOW), "--max-num-seqs", "4"]
    command += ["--gpu-memory-utilization", "0.02", "--kv-cache-memory-bytes", str(1 << 28)]
    with open(arguments.logs / f"serve-{side}.log", "w") as log:
        server = subprocess.Popen(command, env=os.environ | variables, stdout=log, stderr=log, process_group=0)
    try:
        yield server, openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0, timeout=120)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def perplexity(client: openai.OpenAI, model: str, tokens: list[int]) -> float:
    scores = []
    for window in (tokens[start : start + WINDOW] for start in range(0, len(tokens) - 1, WINDOW)):
        answer = client.completions.create(model=model, prompt=window, max_tokens=1, extra_body={"prompt_logprobs": 0})
        steps = answer.choices[0].to_dict()["prompt_logprobs"]
        scores += [step[str(token)]["logprob"] for token, step in zip(window, steps, strict=True) if step]  # type: ignore[call-overload]
    return math.exp(-statistics.fmean(scores))


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--quantization", default="fp8_per_block", help="fp8 for a block-FP8 checkpoint")
    parser.add_argument("--ours", nargs="+", choices=OURS, default=OURS)
    parser.add_argument("--tokens", type=int, default=16 * WINDOW, help="the most to score")
    parser.add_argument("--start-seconds", type=float, default=900)
    parser.add_argument("--logs", type=Path, help="a folder for the servers' logs; by default a new one")
    arguments = parser.parse_args()
    arguments.logs = arguments.logs or Path(tempfile.mkdtemp(prefix="vllm-logs-"))
    arguments.logs.mkdir(parents=True, exist_ok=True)
    return arguments


def main() -> bool:
    arguments, results = parse(), {}
    sides, deadline = ["triton", *arguments.ours], time.monotonic() + arguments.start_seconds
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the servers are ended too
    with ExitStack() as stack:
        servers = {side: stack.enter_context(serving(side, arguments)) for side in sides}
        tokens = AutoTokenizer.from_pretrained(arguments.model).encode(arguments.text.read_text())[: arguments.tokens]
        for side, (server, client) in servers.items():
            try:
                await_server(server, client.base_url.port, deadline)
                check_log(side, arguments.logs / f"serve-{side}.log")
                reply = client.chat.completions.create(
                    model=arguments.model,
                    messages=[{"role": "user", "content": QUESTION}],
                    max_tokens=24,
                    temperature=0,
                )
                print(f"{side} answers {reply.choices[0].message.content!r}", flush=True)
                results[side] = perplexity(client, arguments.model, tokens)
                print(f"{side} has a perplexity of {results[side]:.3f} on {len(tokens)} tokens", flush=True)
            except (RuntimeError, openai.OpenAIError) as error:
                print(f"{side} fails: {error}; the logs are in {arguments.logs}", flush=True)
    if len(results) < len(sides):
        return False
    gaps = {side: results[side] / results["triton"] - 1 for side in arguments.ours}
    print(*(f"{side} differs from triton by {gap:+.2%}" for side, gap in gaps.items()), sep="\n")
    return all(abs(gap) <= TOLERANCE for gap in gaps.values())


if __name__ == "__main__":
    sys.exit(not main())
