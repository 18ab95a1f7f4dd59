"""A layer of one to four tokens, beside the same layer made to sort them: python benchmarks/few_tokens.py."""

import sys
from contextlib import nullcontext
from functools import partial
from unittest import mock

import torch
from torch import Tensor

from moe_kernels import launch_cache, native
from moe_runtime import Experts
from moe_runtime.bench.random_experts import GPT_OSS_GATE, Inputs, Model, forget, our_layer, random_inputs
from moe_runtime.bench.timing import microseconds

QWEN, NARROW, WIDE = Model(128, 2048, 768), Model(256, 7168, 256), Model(32, 7168, 2048)
GPT_OSS = Model(128, 2880, 2880, 4, GPT_OSS_GATE, bias=True)
MODELS = [
    ("qwen3-30b-a3b", QWEN),
    ("qwen3-30b-a3b", QWEN._replace(format="mxfp4")),
    ("qwen3-30b-a3b", QWEN._replace(format="int4_g128")),
    ("deepseek-v3/tp8", NARROW),
    ("deepseek-v3/tp8", NARROW._replace(format="int4_g32")),
    ("deepseek-v3/ep8", WIDE),
    ("deepseek-v3/ep8", WIDE._replace(format="mxfp4")),
    ("qwen3-235b/tp4", Model(128, 4096, 384)),
    ("qwen3-next/tp2", Model(512, 2048, 256, 10)),
    ("gpt-oss-120b", GPT_OSS._replace(format="mxfp4")),
    ("gpt-oss-120b", GPT_OSS),
    ("gemma-4-26b-a4b", Model(128, 2816, 704, 8, "geglu_tanh")),
    ("nemotron-3-nano", Model(128, 2688, 1856, 6, "relu2")),
    ("olmoe-1b-7b", Model(64, 2048, 1024)),
    ("glm-4.5-air", Model(128, 4096, 1408)),
]
TOKENS = 1, 2, 4


def run(layer: Experts, inputs: Inputs, sorts: bool) -> Tensor:
    launch_cache.clear()  # or a call would repeat the other side's launches
    with mock.patch.object(native, "runs_by_slot", return_value=False) if sorts else nullcontext():
        return layer(*inputs)


def measure(name: str, model: Model, device: torch.device) -> None:
    torch.manual_seed(0)
    layer, calls = our_layer(model, max(TOKENS), device), {}
    for tokens in TOKENS:
        inputs = random_inputs(model, tokens, device)
        default, sorting = (partial(run, layer, inputs, sorts) for sorts in (False, True))
        if not torch.equal(default(), sorting()):
            sys.exit(f"{name} in {model.format}, {tokens} tokens: the results differ")
        calls |= {f"{tokens}": default, f"{tokens} sorted": sorting}
    times = microseconds(calls, device, graphs=True)
    cells = (f"{times[f'{tokens}']:.1f} ({times[f'{tokens} sorted']:.1f})" for tokens in TOKENS)
    print(f"{name}, {model.format}: {', '.join(cells)}", flush=True)
    forget()


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("it times the CUDA kernels, and there is no GPU")
    print(f"Microseconds for {TOKENS} tokens, and in brackets with a sort")
    for name, model in MODELS:
        measure(name, model, torch.device("cuda", 0))


if __name__ == "__main__":
    main()
