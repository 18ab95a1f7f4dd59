"""Tokens a second of whole vLLM engines, with and without moe-runtime: python benchmarks/vllm_speed.py.

The engines start side by side, and then take turns on the GPU. Their weights are random.
"""

import itertools
import sys
import time
from collections.abc import Callable
from importlib.metadata import distribution
from pathlib import Path
from typing import Any
from unittest.mock import patch

import server_models
from server_models import random_prompts
from server_sides import BATCHES, LEAD, STEPS, Server, Side, compare, parse, step_lines
from vllm_engines import Engine, check_log, generate
from vllm_models import prepare_dummy_gpt_oss, prepare_dummy_model

GPT_OSS = "gpt-oss-20b"
SHAPES = server_models.SHAPES | {GPT_OSS: server_models.GPT_OSS_20B}


def _prompts(llm: Any, count: int, length: int) -> list[list[int]]:
    return random_prompts(count, length, llm.llm_engine.model_config.get_vocab_size())


def _seconds(llm: Any, count: int, length: int, tokens: int) -> float:
    prompts, began = _prompts(llm, count, length), time.perf_counter()
    generate(llm, prompts, tokens)
    return time.perf_counter() - began


def _decode(llm: Any, batch: int, steps: int, mark: Callable[[], None]) -> None:
    """Calls `mark` before and after `steps` steps of the engine, in each of which every prompt gets a token."""
    step, count = llm.llm_engine.step, itertools.count(1)

    def counted() -> Any:
        outputs = step()
        if next(count) in (LEAD, LEAD + steps):
            mark()
        return outputs

    with patch.object(llm.llm_engine, "step", counted):
        generate(llm, _prompts(llm, batch, 64), LEAD + steps + 2)


def _decode_rate(llm: Any, batch: int) -> float:
    times: list[float] = []
    _decode(llm, batch, STEPS, lambda: times.append(time.perf_counter()))
    return batch * STEPS / (times[1] - times[0])


def measure(llm: Any) -> list[float]:
    """For each of `POINTS`."""
    return [32 * 1024 / _seconds(llm, 32, 1024, 1), *(_decode_rate(llm, batch) for batch in BATCHES)]


def warm_up(llm: Any) -> list[int]:
    """Meets every size that is timed, and returns the token after each of 64 prompts."""
    _seconds(llm, 32, 1024, 1)
    for batch in BATCHES:
        _seconds(llm, batch, 64, LEAD)
    return [answer.outputs[0].token_ids[0] for answer in generate(llm, _prompts(llm, 64, 64), 1)]


def profile(llm: Any, batch: int, steps: int = 4) -> list[str]:
    """The kernels of a decode step."""
    import torch

    profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
    actions = [profiler.start, profiler.stop]

    def mark() -> None:
        torch.cuda.synchronize()
        actions.pop(0)()

    _decode(llm, batch, steps, mark)
    events = [event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    return step_lines([(e.time_range.end, e.time_range.start, e.name) for e in events], steps)


def lend_tiles(folder: Path) -> str:
    """vLLM has tuned Triton's tiles for more shapes on the H200 than on the H100, which is the same processor."""
    tuned = Path(str(distribution("vllm").locate_file("vllm/model_executor/layers/fused_moe/configs")))
    folder.mkdir()
    for file in tuned.glob("*NVIDIA_H200,*"):
        if not (tuned / (name := file.name.replace("H200", "H100_80GB_HBM3"))).exists():
            (folder / name).write_text(file.read_text())
    return str(folder)


def start(shape: str, name: str, folder: Path, logs: Path, tiles: str) -> Side:
    engine = Engine(
        name,
        logs / f"{shape}-{name}.log",
        {"VLLM_TUNED_CONFIG_FOLDER": tiles, "VLLM_CACHE_ROOT": str(folder / f"{shape}-{name}")},
        prepare_dummy_gpt_oss if shape == GPT_OSS else prepare_dummy_model,
        model=str(folder / shape),
        load_format="dummy",
        max_model_len=2048,
        max_num_seqs=max(BATCHES),
        max_num_batched_tokens=8192,
        kv_cache_memory_bytes=SHAPES[shape]["num_hidden_layers"] * 88 << 20,  # 45,056 tokens
        compilation_config={"cudagraph_capture_sizes": list(BATCHES)},
    )
    engine.ask(warm_up)
    return Side(shape, name, engine)


def await_start(side: Side, deadline: float) -> None:
    side.start_seconds, side.first_tokens = side.engine.answer(deadline), side.engine.answer(deadline)
    check_log(side.engine.side, side.engine.log, has_fp8_linears=side.shape != GPT_OSS)
    print(f"{side.shape} with {side.name} has started in {side.start_seconds:.0f} s", flush=True)


SERVER = Server("vLLM", SHAPES, lend_tiles, start, await_start, measure, profile)

if __name__ == "__main__":
    in_mxfp4 = {GPT_OSS: ["auto", "marlin", "humming", "moe_runtime"]}
    sys.exit(not compare(SERVER, parse(__doc__, "--moe-backend", ["triton", "deep_gemm"], **in_mxfp4)))
