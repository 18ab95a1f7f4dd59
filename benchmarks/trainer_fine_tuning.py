"""Fine-tunes through `Trainer` with transformers' experts and ours: python benchmarks/trainer_fine_tuning.py TEXT

All runs have FP32 weights, the same batches and, on a GPU, BF16 autocast. The last tenth of the text is held out.
Speed leaves out the first tenth of the steps, which includes compiling. Our model is also saved, and evaluated with
transformers' experts.
"""

import argparse
import gc
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils.parametrize import register_parametrization
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainerCallback, TrainingArguments

import moe_runtime
from moe_runtime.cli.generate import DEFAULT_MODEL
from moe_runtime.models.model_experts import form_of
from moe_runtime.models.parallelize import experts_modules

ON_GPU = torch.cuda.is_available()
SIDES: dict[str, Any] = {"transformers": None, "ours": {}, "ours, cached weights": {"cache_weights": True}}


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if ON_GPU:
            torch.cuda.synchronize()
        self.ends.append(time.perf_counter())


class InBf16(torch.nn.Module):
    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.bfloat16()


def with_their_experts(source: str) -> Any:
    """Autocast does not cover `grouped_mm`, so without a cast they would multiply in FP32 on a GPU too."""
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    for experts in experts_modules(model) if ON_GPU else ():
        for name in form_of(experts).parameters:
            register_parametrization(experts, name, InBf16(), unsafe=True)
    return model


def run(arguments: argparse.Namespace, options: dict[str, Any] | None, rows: list[Any]) -> dict[str, Any]:
    tokens, held_out, clock = arguments.batch_size * arguments.length, len(rows) // 10, Clock()
    if options is None:
        model = with_their_experts(arguments.model)
    else:
        model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
        moe_runtime.parallelize(model, trainable=True, max_tokens=tokens, **options)
    if ON_GPU:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    with tempfile.TemporaryDirectory() as folder:
        settings = TrainingArguments(
            folder,
            max_steps=arguments.steps,
            learning_rate=arguments.learning_rate,
            warmup_steps=arguments.steps // 10,
            per_device_train_batch_size=arguments.batch_size,
            per_device_eval_batch_size=arguments.batch_size,
            bf16=ON_GPU,
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = Trainer(model, settings, None, rows[:-held_out], rows[-held_out:], callbacks=[clock])
        before = trainer.evaluate()["eval_loss"]
        trainer.train()
        ends = clock.ends[arguments.steps // 10 :]
        results = {
            "held-out loss before": before,
            "held-out loss": trainer.evaluate()["eval_loss"],
            "tokens a second": tokens * (len(ends) - 1) / (ends[-1] - ends[0]),
            "peak GiB": torch.cuda.max_memory_allocated() / 2**30 if ON_GPU else None,
        }
        if options is not None:
            moe_runtime.save_model(model, folder)
            saved = Trainer(with_their_experts(folder), settings, None, None, rows[-held_out:])
            results["held-out loss once saved"] = saved.evaluate()["eval_loss"]
        return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--length", type=int, default=1024)
    parser.add_argument("--learning-rate", type=float, default=2e-5)
    arguments = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tokens = tokenizer(arguments.text.read_text(encoding="utf-8-sig"), return_tensors="pt", verbose=False).input_ids[0]
    if len(tokens) < 10 * arguments.length or arguments.steps < 2:
        parser.error(f"it needs 2 steps and {10 * arguments.length} tokens; the text has {len(tokens)}")
    rows = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, arguments.length, arguments.length)]
    results: dict[str, Any] = {"device": torch.cuda.get_device_name() if ON_GPU else "cpu"}
    for side, options in SIDES.items():
        gc.collect()
        results[side] = run(arguments, options, rows)
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
