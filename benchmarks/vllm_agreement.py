"""Whether vLLM gives the same results on moe-runtime as on Triton: python benchmarks/vllm_agreement.py.

The model is a small random block-FP8 checkpoint with a shared expert. All engines and ranks share one GPU.
"""

import argparse
import math
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest.mock import patch

from server_engines import OURS, UNDER_DEEP_GEMM
from server_models import random_prompts
from vllm_engines import Engine, check_log, free_port, generate
from vllm_models import SMALL, save_small_checkpoint

# Of the mean difference between log-probabilities. In a simulation, rounding gave 0.03 and one lost expert 0.11.
TOLERANCE = 0.06
PROMPTS = random_prompts(8, 96, SMALL["vocab_size"])

_EAGER = {"enforce_eager": True}
_TWO = _EAGER | {"distributed_executor_backend": "external_launcher", "disable_custom_all_reduce": True}
LAYOUTS: dict[str, tuple[str, dict[str, Any]]] = {  # the first is what the others are compared with
    "triton": ("triton", _EAGER),
    "graphs": (OURS[1], {"enable_sleep_mode": True, "compilation_config": {"cudagraph_capture_sizes": [1, 8]}}),
    "invariant": (OURS[1], _EAGER | {"attention_backend": "FLASH_ATTN"}),
    "deep_gemm": (UNDER_DEEP_GEMM, _EAGER),
    "tensor": (OURS[0], _TWO | {"tensor_parallel_size": 2}),
    "expert": (OURS[0], _TWO | {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
    "data": (OURS[0], _TWO | {"data_parallel_size": 2, "enable_expert_parallel": True}),
}


def scores(llm: Any, prompts: list[list[int]] = PROMPTS) -> list[list[float]]:
    """The log-probability of each token of each prompt but its first."""
    answers = zip(prompts, generate(llm, prompts, 1, prompt_logprobs=0), strict=True)
    return [[a.prompt_logprobs[i][token].logprob for i, token in enumerate(prompt) if i] for prompt, a in answers]


def difference(got: list[list[float]], want: list[list[float]]) -> float:
    return statistics.fmean(abs(a - b) for pair in zip(got, want, strict=True) for a, b in zip(*pair, strict=True))


def decode_against_prefill(llm: Any) -> float:
    outputs = [answer.outputs[0] for answer in generate(llm, PROMPTS, 16, logprobs=0)]
    decoded = [[step[token].logprob for token, step in zip(o.token_ids, o.logprobs, strict=True)] for o in outputs]
    whole = [[*prompt, *output.token_ids] for prompt, output in zip(PROMPTS, outputs, strict=True)]
    return difference(decoded, [row[-16:] for row in scores(llm, whole)])


def alone_against_batch(llm: Any) -> float:
    return difference([scores(llm, [prompt])[0] for prompt in PROMPTS], scores(llm))


def after_sleep_and_reload(llm: Any) -> float:
    """One prompt at a time, so that both passes have the same batches. The answers are decoded in a CUDA graph."""
    import torch

    def run() -> list[list[float]]:
        return [[generate(llm, [prompt], 8, logprobs=0)[0].outputs[0].cumulative_logprob] for prompt in PROMPTS]

    before = run()
    # vLLM asserts that the whole card's free memory has not fallen during a sleep, but other processes change it too.
    # So the worker, which is in this process, gets one reading for both before and after. It only logs the figure.
    with patch.object(torch.accelerator, "get_memory_info", return_value=torch.accelerator.get_memory_info()):
        llm.sleep(level=2)
    llm.wake_up(tags=["weights"])
    llm.collective_rpc("reload_weights")
    llm.wake_up()
    return difference(run(), before)


FURTHER: dict[str, list[tuple[Callable[[Any], float], float]]] = {
    "graphs": [(decode_against_prefill, TOLERANCE), (after_sleep_and_reload, 0)],
    "invariant": [(alone_against_batch, 0)],
}


def start(name: str, model: str, logs: Path) -> list[Engine]:
    (side, options), port, ranks = LAYOUTS[name], free_port(), []
    count = 2 if "distributed_executor_backend" in options else 1
    for rank in range(count):
        variables = {"VLLM_BATCH_INVARIANT": str(int(name == "invariant"))}
        variables |= {} if side == UNDER_DEEP_GEMM else {"VLLM_USE_DEEP_GEMM": "0"}
        if count > 1:  # NCCL lets ranks share a GPU if it takes them for different hosts
            variables |= {"RANK": str(rank), "WORLD_SIZE": "2", "LOCAL_RANK": "0", "NCCL_HOSTID": f"rank-{rank}"}
            variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
            variables |= {"NCCL_IB_DISABLE": "1", "VLLM_ALLREDUCE_USE_SYMM_MEM": "0"}
        sizes: dict[str, Any] = {"max_model_len": 256, "max_num_seqs": 8, "max_num_batched_tokens": 1024}
        ranks.append(Engine(side, logs / f"{name}-{rank}.log", variables, model=model, **sizes, **options))
        ranks[-1].ask(scores)
    return ranks


def verdict(what: str, value: float, most: float) -> bool:
    print(f"{'ok' if value <= most else 'WRONG'}: {what} differs by {value:.4f}; at most {most} may", flush=True)
    return value <= most


def check(name: str, ranks: list[Engine], results: dict[str, list[list[float]]], deadline: float) -> bool:
    """Adds the layout's scores to `results`, and holds them against Triton's and those of our one rank."""
    for engine in ranks:
        engine.answer(deadline)
    check_log(ranks[0].side, ranks[0].log)
    answers = [engine.answer(deadline) for engine in ranks]
    passed = math.isfinite(difference(answers[0], answers[0]))
    for other in [other for other in ("triton", "graphs") if other in results]:
        worst = max(difference(answer, results[other]) for answer in answers)
        passed &= verdict(f"{name} against {other}", worst, TOLERANCE)
    results[name] = answers[0]
    return passed


def check_further(name: str, engine: Engine, deadline: float) -> bool:
    passed = True
    for function, most in FURTHER[name]:
        engine.ask(function)
        passed &= verdict(f"{name}, {function.__name__.replace('_', ' ')},", engine.answer(deadline), most)
    return passed


def attempt(name: str, function: Callable[..., bool], *args: Any) -> bool:
    try:
        return function(name, *args)
    except RuntimeError as error:
        print(f"FAILS: {name}: {error}", flush=True)
        return False


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layouts", nargs="+", choices=list(LAYOUTS)[1:], default=list(LAYOUTS)[1:])
    parser.add_argument("--seconds", type=float, default=900, help="for all of it")
    parser.add_argument("--logs", type=Path, help="a folder for the engines' logs; by default a new one")
    arguments = parser.parse_args()
    logs, deadline = arguments.logs or Path(tempfile.mkdtemp(prefix="vllm-logs-")), time.monotonic() + arguments.seconds
    logs.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        model, engines = save_small_checkpoint(Path(stack.enter_context(tempfile.TemporaryDirectory()))), {}
        for name in [name for name in LAYOUTS if name in ("triton", *arguments.layouts)]:
            engines[name] = start(name, model, logs)
            for engine in engines[name]:
                stack.callback(engine.stop)
        results: dict[str, list[list[float]]] = {}
        passed = [attempt(name, check, ranks, results, deadline) for name, ranks in engines.items()]
        passed += [attempt(name, check_further, engines[name][0], deadline) for name in FURTHER if name in results]
    return all(passed)


if __name__ == "__main__":
    sys.exit(not main())
