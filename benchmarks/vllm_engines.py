"""For the vllm_*.py commands: vLLM engines that each have a process, so that they start side by side."""

import http.client
import math
import os
import random
import socket
import subprocess
import time
import traceback
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from server_engines import OURS, UNDER_DEEP_GEMM, EngineProcess

LOCAL_ONLY = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
_SETTINGS = LOCAL_ONLY | {
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # it would be compiled first
    "VLLM_DEEP_GEMM_WARMUP": "skip",  # a first pass compiles the few kernels that are used
    "VLLM_USE_DEEP_GEMM_E8M0": "0",  # it would round the weights again, and only on some sides
}
_PORTS = iter(random.sample(range(2000, 10000), 8000))  # shuffled, for commands that run side by side


def selecting(side: str) -> tuple[str, dict[str, str]]:
    """The `--moe-backend` and the variables for a side that is named above, or for one of vLLM's own backends."""
    by_variable = {OURS[1]: "auto", UNDER_DEEP_GEMM: "deep_gemm"}
    return by_variable.get(side, side), _SETTINGS | {"MOE_RUNTIME_KERNELS": str(int(side in by_variable))}


def check_log(side: str, log: Path, has_fp8_linears: bool = True) -> None:
    """A side of ours that had declined would be measured as vLLM's own."""
    text = log.read_text(errors="replace")
    on_linears = (OURS[1], UNDER_DEEP_GEMM) if has_fp8_linears else ()
    for work, sides in ("the experts", OURS), ("the block-FP8 linear layers", on_linears):
        if (f"moe-runtime runs {work}" in text) != (side in sides):
            raise RuntimeError(f"moe-runtime {'does not run' if side in sides else 'runs'} {work}; see {log}")


def free_port() -> int:
    """A new one each time. It is bound much later, so it lies below the ports that the kernel gives other sockets."""
    for port in _PORTS:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise RuntimeError("no port from 2000 to 9999 is free")


def await_server(server: subprocess.Popen[bytes], port: int, deadline: float = math.inf) -> None:
    """Until it is healthy, by a time of `time.monotonic`."""
    while server.poll() is None:
        with suppress(OSError), closing(http.client.HTTPConnection("127.0.0.1", port, timeout=5)) as connection:
            connection.request("GET", "/health")
            if connection.getresponse().status == 200:
                return
        if time.monotonic() > deadline:
            raise RuntimeError("the server has not started in time")
        time.sleep(0.2)
    raise RuntimeError(f"the server has ended with code {server.returncode}")


def _work(pipe: Connection, log: Path, variables: dict[str, str], options: dict[str, Any], prepare: Any) -> None:
    file = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(file, 1)
    os.dup2(file, 2)
    os.environ.update(variables, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    began = time.perf_counter()
    import vllm

    if prepare:
        prepare()
    llm = vllm.LLM(**options)
    pipe.send(time.perf_counter() - began)
    while True:
        function, args = pipe.recv()
        try:
            pipe.send(function(llm, *args))
        except Exception as error:
            traceback.print_exc()
            pipe.send(RuntimeError(f"{error!r}; see {log}"))


class Engine(EngineProcess):
    """A `vllm.LLM(**options)`. Its first answer is the seconds that it took to start."""

    def __init__(
        self,
        side: str,
        log: Path,
        variables: dict[str, str],
        prepare: Callable[[], None] | None = None,
        **options: Any,
    ) -> None:
        backend, settings = selecting(side)
        # With this much for the cache and so small a share, an engine does not mind what others take of the GPU.
        options = {"gpu_memory_utilization": 0.02, "kv_cache_memory_bytes": 1 << 28, "moe_backend": backend} | options
        options |= {"skip_tokenizer_init": True, "enable_prefix_caching": False}
        super().__init__(side, log, _work, settings | variables, options, prepare)


def generate(llm: Any, prompts: Iterable[list[int]], tokens: int, **options: Any) -> list[Any]:
    """Exactly `tokens` greedy tokens after each prompt."""
    from vllm import SamplingParams

    sampling = SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True, detokenize=False, **options)
    return list(llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False))
