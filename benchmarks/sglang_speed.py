"""Tokens a second of whole SGLang engines, with and without moe-runtime: python benchmarks/sglang_speed.py.

The engines start side by side, and then take turns on the GPU. Their weights are random.
"""

import sys
import time
from dataclasses import dataclass
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import numpy as np
import server_models
import server_sides
from server_engines import OURS
from server_models import random_prompts
from server_sides import BATCHES, LEAD, STEPS, Server, compare, parse, step_lines
from sglang_engines import Engine, generate, watching

# SGLang's Qwen3 has no shared expert. Its Qwen2 has one, and takes a head's size to be H over the number of heads.
_AS_QWEN2 = {"architectures": ["Qwen2MoeForCausalLM"], "model_type": "qwen2_moe", "num_attention_heads": 16}
_SHARED = server_models.SHAPES["shared-expert"] | _AS_QWEN2 | {"qkv_bias": False}
SHAPES = server_models.SHAPES | {"shared-expert": _SHARED}
LEAST_SAME_TOKENS = 0.75  # the top two logits of a random model are often within rounding of each other
MOST_ROW_ERROR = 0.1  # the median one. Each side rounds the activation to FP8 in its own way.


@dataclass
class Side(server_sides.Side):
    rows: Any = None  # of the first MoE layer's output


def _prompts(engine: Any, count: int, length: int) -> list[list[int]]:
    return random_prompts(count, length, engine.tokenizer_manager.model_config.vocab_size)


def _prefill_rate(engine: Any) -> float:
    prompts, began = _prompts(engine, 32, 1024), time.perf_counter()
    generate(engine, prompts, 1)
    return 32 * 1024 / (time.perf_counter() - began)


def _decode(engine: Any, watcher: str, batch: int, steps: int) -> Any:
    prompts = _prompts(engine, batch, 64)
    return watching(engine, prompts, LEAD + steps + 4, watcher, batch=batch, lead=LEAD, steps=steps)[1]


def measure(engine: Any) -> list[float]:
    """Prefill, then decode at each of `BATCHES`."""
    return [_prefill_rate(engine), *(batch * STEPS / _decode(engine, "time_steps", batch, STEPS) for batch in BATCHES)]


def warm_up(engine: Any) -> tuple[list[int], Any, list[bool]]:
    """Meets every size that is timed. Returns two tokens after each of 64 prompts, and what `sample_experts` sees."""
    _prefill_rate(engine)
    for batch in BATCHES:
        _decode(engine, "time_steps", batch, 1)
    answers, (rows, are_ours) = watching(engine, _prompts(engine, 64, 64), 2, "sample_experts")
    return [token for answer in answers for token in answer], rows, are_ours


def profile(engine: Any, batch: int, steps: int = 4) -> list[str]:
    """The kernels of a decode step."""
    return step_lines(_decode(engine, "profile_steps", batch, steps), steps)


def lend_tiles(folder: Path) -> str:
    """SGLang has tuned Triton's tiles for more shapes on the H200 than on the H100, which is the same processor."""
    tuned = Path(str(distribution("sglang").locate_file("sglang/srt/layers/moe/moe_runner/triton_utils/configs")))
    files = list(tuned.glob("*/*.json"))
    names = {file.name for file in files}
    for file in files:
        (target := folder / "configs" / file.parent.name).mkdir(parents=True, exist_ok=True)
        (target / file.name).symlink_to(file)
        if (name := file.name.replace("H200", "H100_80GB_HBM3")) not in names:
            (target / name).symlink_to(file)
    return str(folder)


def start(shape: str, name: str, folder: Path, logs: Path, tiles: str) -> Side:
    (own := folder / f"{shape}-{name}").mkdir()
    engine = Engine(
        name,
        logs / f"{shape}-{name}.log",
        own,
        {"SGLANG_MOE_CONFIG_DIR": tiles},
        model_path=str(folder / shape),
        context_length=2048,
        max_running_requests=max(BATCHES),
        chunked_prefill_size=8192,
        max_total_tokens=45056,
        mem_fraction_static=0.98,  # so that the number of tokens alone sizes the cache, whatever other engines take
        cuda_graph_bs_decode=list(BATCHES),
        cuda_graph_bs_prefill=[1024],
    )
    engine.ask(warm_up)
    return Side(shape, name, engine)


def await_start(side: Side, deadline: float) -> None:
    side.start_seconds = side.engine.answer(deadline)
    side.first_tokens, side.rows, are_ours = side.engine.answer(deadline)
    if set(are_ours) != {side.name in OURS}:  # a side of ours that had declined would be measured as SGLang's own
        raise RuntimeError(f"moe-runtime runs {sum(are_ours)} of {len(are_ours)} MoE layers; see {side.engine.log}")
    print(f"{side.shape} with {side.name} has started in {side.start_seconds:.0f} s", flush=True)


def agrees(side: Side, first: Side) -> bool:
    same = float(np.mean(np.equal(side.first_tokens, first.first_tokens)))
    error = float(np.median(np.linalg.norm(side.rows - first.rows, axis=1) / np.linalg.norm(first.rows, axis=1)))
    passed = same >= LEAST_SAME_TOKENS and error <= MOST_ROW_ERROR
    found = f"{same:.0%} of the tokens are the same, and the first experts' rows differ by {error:.3f}"
    print(f"{'ok' if passed else 'WRONG'}: {side.name} against {first.name}: {found}", flush=True)
    return passed


SERVER = Server("SGLang", SHAPES, lend_tiles, start, await_start, measure, profile, agrees)

if __name__ == "__main__":
    sys.exit(not compare(SERVER, parse(__doc__, "--moe-runner-backend", ["triton", "deep_gemm", "cutlass"])))
