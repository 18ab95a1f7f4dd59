"""One rank's CPU decoding beside transformers' own BF16: python benchmarks/cpu_decode.py [MODEL]."""

import statistics
import sys
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from moe_runtime import parallelize
from moe_runtime.cli.generate import DEFAULT_MODEL

NEW_TOKENS, ROUNDS = 32, 5


def milliseconds_a_token(model: Any, prompt: Any) -> float:
    start = time.perf_counter()
    model.generate(**prompt, do_sample=False, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS)
    return (time.perf_counter() - start) * 1e3 / NEW_TOKENS


def main(name: str = DEFAULT_MODEL) -> None:
    prompt = AutoTokenizer.from_pretrained(name)("The capital of France is", return_tensors="pt")
    models = {
        f"transformers BF16, {kind}": AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.bfloat16, experts_implementation=kind
        )
        for kind in ("eager", "grouped_mm")
    }
    models["moe-runtime"] = parallelize(AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16))
    rounds = [[milliseconds_a_token(model, prompt) for model in models.values()] for _ in range(ROUNDS)]
    medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
    for label, median in zip(models, medians, strict=True):
        print(f"{label}: {median:.0f} ms a token, {median / min(medians):.2f}x the fastest")


if __name__ == "__main__":
    main(*sys.argv[1:])
