"""A random model of Qwen3-30B-A3B's shape beside transformers' own BF16 experts: python benchmarks/model_speed.py.

Both sides share every other weight, and use the same attention, static cache and graph replay.
"""

import argparse
import contextlib
import copy
import functools
import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

os.environ.setdefault("HF_HUB_OFFLINE", "1")  # some of transformers' implementations would download kernels

import torch
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM, Qwen3MoeConfig, StaticCache
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from moe_kernels.backend import unsupported_reason
from moe_kernels.formats import round_up
from moe_runtime import parallelize
from moe_runtime.generation import graphs
from moe_runtime.generation.forward import cache_name
from moe_runtime.models.parallelize import experts_modules, layers_of

SIZES = {  # the model's, and those of --tiny
    "hidden_size": (2048, 128),
    "moe_intermediate_size": (768, 128),
    "num_experts": (128, 16),
    "num_experts_per_tok": (8, 4),
    "num_attention_heads": (32, 4),
    "num_key_value_heads": (4, 2),
    "head_dim": (128, 32),
    "vocab_size": (151936, 512),
}
ROUNDS = 5
FP8_ERROR = 0.075  # of one layer's experts; leaving them out gives about 0.5
SAME_CHOICES = 0.8  # the least share of slots on which the routers agree; FP8 error flips their near ties
DEFAULT = "grouped_mm"

Step = Callable[[], Tensor]


def random_model(tiny: bool, layers: int, device: torch.device) -> Any:
    """Each matrix keeps its input's scale, so a token's own embedding decides its routing, which then stays even."""
    sizes = {name: pair[tiny] for name, pair in SIZES.items()}
    config = Qwen3MoeConfig(**sizes, num_hidden_layers=layers, norm_topk_prob=True, tie_word_embeddings=False)
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, experts_implementation=DEFAULT)
    for name, weight in model.requires_grad_(False).named_parameters():
        if weight.dim() > 1:
            weight.normal_(std=1 if "embed_tokens" in name else weight.shape[-1] ** -0.5)
    return model.eval()


def prefill_step(model: Any, prompts: list[list[int]]) -> Step:
    ids, cache = torch.tensor(prompts, device=model.device), StaticCache(model.config, max_cache_len=len(prompts[0]))

    def step() -> Tensor:
        cache.reset()
        # In a capture "sdpa" would build a mask, and so lose the causal kernel that an eager prefill gets.
        model.config._attn_implementation = "sdpa_without_mask"
        try:
            return model(ids, **{cache_name(model): cache}, logits_to_keep=1).logits
        finally:
            model.config._attn_implementation = "sdpa"

    return step


def seconds_a_step(step: Step, steps: int, device: torch.device) -> float:
    """The median of several rounds, after one more that warms up."""
    run: Callable[[], object] = step
    if device.type == "cuda":
        with graphs.no_host_waits():
            step()
        run = graphs.capture(step).replay
    times = []
    for _ in range(ROUNDS + 1):
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        for _ in range(steps):
            run()
        torch.get_device_module(device).synchronize()
        times.append((time.perf_counter() - start) / steps)
    return statistics.median(times[1:])


def hooked(step: Step, modules: list[Any], hook: Callable[..., Any]) -> Tensor:
    """Runs the step with `hook(x, ids, weights)` before each module. What it returns replaces those arguments."""
    with contextlib.ExitStack() as stack:
        for module in modules:
            stack.enter_context(module.register_forward_pre_hook(lambda _, args: hook(*args)))
        return step()


def distinct_experts(baseline: Any, step: Step) -> float:
    """How many experts a layer uses in the step, on average."""
    counts: list[int] = []
    hooked(step, experts_modules(baseline), lambda x, ids, weights: counts.append(len(ids.unique())))
    return statistics.mean(counts)


def logit_error(baseline: Any, step: Step, logits: Tensor, routing: list[tuple[Tensor, Tensor]]) -> float:
    """Our logits' distance from the baseline's. That gets our routing: one flipped tie outweighs all rounding."""
    same: list[float] = []

    def reroute(x: Tensor, ids: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
        our_ids, our_weights = routing[len(same)]
        same.append(float((ids[:, :, None] == our_ids[:, None]).any(2).float().mean()))
        return x, our_ids.to(ids.dtype), our_weights.to(weights.dtype)

    want = hooked(step, experts_modules(baseline), reroute).float()
    error, share = float((logits - want).norm() / want.norm()), statistics.mean(same)
    if not (error < FP8_ERROR and share >= SAME_CHOICES):
        name = baseline.config._experts_implementation
        sys.exit(f"beside {name} the logits differ by {error:.3f}, and {share:.0%} of the chosen experts are the same")
    return error


def decode_step(model: Any, prompts: list[list[int]], steps: int, tokens: Tensor) -> Step:
    """All sides start from the same tokens, so that their first steps can be compared."""
    ids, newest = torch.tensor(prompts, device=model.device), tokens.to(model.device, copy=True)
    length = round_up(ids.shape[1] + (ROUNDS + 1) * steps + 3, 16)  # or torch pads the mask in every layer
    inputs = {cache_name(model): StaticCache(model.config, max_cache_len=length), "logits_to_keep": 1}
    model(ids, **inputs)
    positions, mask = torch.full_like(newest, ids.shape[1]), ids.new_ones(len(ids), length, dtype=torch.bool)

    def step() -> Tensor:
        logits = model(newest, attention_mask=mask, position_ids=positions, **inputs).logits
        newest.copy_(logits.argmax(-1))
        positions.add_(1)
        return logits

    return step


def row(label: str, ours: Any, baseline: Any, start: Callable[[Any], Step], tokens: int, steps: int) -> tuple[str, str]:
    """A line of the table, and a note on each of transformers' implementations."""
    step, routing = start(ours), []
    logits = hooked(step, layers_of(ours), lambda x, ids, weights: routing.append((ids, weights)))
    speed = tokens / seconds_a_step(step, steps, ours.device)
    speeds, errors, notes, experts = {}, {}, [], 0.0
    for name in [*ALL_EXPERTS_FUNCTIONS, "eager"]:
        if name == "moe_runtime":
            continue
        try:
            step = start(baseline)  # the context's prefill, which not every implementation has the memory for
            baseline.config._experts_implementation = name
            errors[name] = logit_error(baseline, step, logits, routing)
            speeds[name] = tokens / seconds_a_step(step, steps, baseline.device)
            notes.append(f"{name} {speeds[name]:,.0f} tokens/s")
            experts = experts or distinct_experts(baseline, step)  # last, when a collapse of the routing would show
        except Exception as failure:
            notes.append(f"{name} skipped ({type(failure).__name__}: {str(failure).strip().partition('.')[0][:80]})")
        baseline.config._experts_implementation = DEFAULT
    note = f"- {label}: {'; '.join(notes)}"
    if not speeds:
        raise RuntimeError(f"no baseline ran\n{note}")
    best = max(speeds, key=speeds.__getitem__)
    cells = f"{speed:,.0f}", f"{speeds[best]:,.0f} ({best})", f"{speed / speeds[best]:.2f}x", f"{experts:.0f}"
    return f"| {label} | {' | '.join(cells)} | {errors[best]:.3f} |", note


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--tiny", action="store_true", help="a small model on the CPU, without graphs")
    options = parser.parse_args()
    device = torch.device("cpu") if options.tiny else torch.device("cuda", 0)
    if not options.tiny and (reason := unsupported_reason(device)):
        parser.error(f"{reason}; --tiny runs on the CPU")
    prefill, context, batches, steps = (32, 8, (1, 4), 1) if options.tiny else (4096, 512, (1, 16, 128), 4)

    torch.manual_seed(0)
    AttentionInterface.register("sdpa_without_mask", AttentionInterface()["sdpa"])
    baseline = random_model(options.tiny, options.layers, device)
    ours = parallelize(copy.deepcopy(baseline, {id(weight): weight for weight in baseline.parameters()}))
    draw = functools.partial(torch.randint, baseline.config.vocab_size)
    cases = [(f"Prefill, 1 x {prefill}", functools.partial(prefill_step, prompts=draw((1, prefill)).tolist()), prefill)]
    for size in batches:
        inputs = {"prompts": draw((size, context)).tolist(), "tokens": draw((size, 1)), "steps": steps}
        cases.append((f"Decode, batch {size}", functools.partial(decode_step, **inputs), size))

    machine = "CPU" if options.tiny else torch.cuda.get_device_name(device)
    print(f"{machine}, {options.layers} layers, decode after {context} tokens\n")
    print("| Step | moe-runtime, tokens/s | Best BF16, tokens/s | Ratio | Experts used a layer | Logit error |")
    print("|---|---|---|---|---|---|")
    notes = []
    for label, start, tokens in cases:
        with torch.inference_mode():
            line, note = row(label, ours, baseline, start, tokens, steps)
        print(line, flush=True)
        notes.append(note)
    print("", *notes, sep="\n")


if __name__ == "__main__":
    main()
