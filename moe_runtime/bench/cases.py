"""What is measured: the suites and their shapes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import ModuleType

import torch

from moe_runtime.bench import (
    activation_trials,
    dispatched_trial,
    gemm_trials,
    layer_trial,
    mqa_trials,
    packing_trial,
    router_trial,
)
from moe_runtime.bench.family_trial import family
from moe_runtime.bench.four_bit_trial import four_bit
from moe_runtime.bench.random_experts import GPT_OSS_GATE, Model
from moe_runtime.bench.training_trial import TrainingTrial
from moe_runtime.bench.trial import Trial


@dataclass
class Case:
    suite: str
    name: str
    build: Callable[[torch.device, ModuleType | None], Trial | TrainingTrial]  # given `deep_gemm_baseline` or None
    draws: int = 1  # seeds to average over
    sustained: bool = False  # timed over seconds without a pause
    tenth: str | None = None  # the name of the suite's case with a tenth of the tokens


_EXPERT = (4096, 7168), (7168, 2048)  # DeepSeek-V3's (N, K)
_DENSE = (2112, 7168), (24576, 1536), (32768, 512), (7168, 16384), *_EXPERT
_MODELS = {"deepseek-v3/ep8": (32, 7168, 2048), "qwen3-30b-a3b": (128, 2048, 768)}
_OTHER_MODELS = {"olmoe-1b-7b": (64, 2048, 1024), "glm-4.5-air": (128, 4096, 1408)}
_SHARDS = {"deepseek-v3/ep8": (32, 7168, 2048), "qwen3-30b-a3b/ep8": (16, 2048, 768)}
_TENSOR_PARALLEL = {"deepseek-v3/tp8": (256, 7168, 256), "qwen3-235b/tp4": (128, 4096, 384)}
_TOP_TEN = {"qwen3-next/tp2": (512, 2048, 256)}
_TINY = {"tiny": (16, 256, 128)}
_FAMILIES = {
    "gpt-oss-120b": Model(128, 2880, 2880, 4, GPT_OSS_GATE, bias=True),
    "gemma-4-26b-a4b": Model(128, 2816, 704, 8, "geglu_tanh"),
    "nemotron-3-nano": Model(128, 2688, 1856, 6, "relu2"),
}
_TINY_FAMILY = {"tiny": Model(8, 192, 64, 2, GPT_OSS_GATE, bias=True)}
_TOKENS = 1, 16, 128, 1024, 8192

# Suite, name, trial, the shapes on Hopper, and one that the reference can run in their place.
_KERNELS: list[tuple[str, str, Callable[..., Trial], list[tuple[int, ...]], tuple[int, ...]]] = [
    (
        "dense",
        "m={} n={} k={}",
        gemm_trials.dense,
        [(m, n, k) for m in (1, 128, 4096) for n, k in _DENSE],
        (128, 576, 512),
    ),
    (
        "contiguous",
        "g={} m={} n={} k={}",
        gemm_trials.contiguous,
        [
            *((groups, 32768, n, k) for groups in (4, 8) for n, k in _EXPERT),
            (4, 35584, 4096, 7168),
            (4, 36096, 7168, 2048),
            (32, 32768, 4096, 7168),
            (128, 32768, 1536, 2048),
            (128, 32768, 2048, 768),
        ],
        (4, 1024, 512, 512),
    ),
    (
        "masked",
        "g={} m~{} n={} k={}",
        gemm_trials.masked,
        [(*rows, *size) for rows in ((1, 1024), (2, 512), (4, 256), (32, 24), (32, 192)) for size in _EXPERT],
        (8, 96, 512, 512),
    ),
    (
        "decode",
        "g={} m~{} n={} k={}",
        gemm_trials.masked,
        [(32, 8, 4096, 7168), (128, 8, 1536, 2048), (128, 8, 2048, 768), (4, 24, 4096, 7168)],
        (8, 8, 512, 512),
    ),
    (
        "wgrad",
        "m={} n={} k={}",
        gemm_trials.wgrad,
        [(m, n, k) for k in (4096, 8192) for n, m in _DENSE],
        (512, 576, 512),
    ),
    (
        "k-grouped",
        "g={} m={} n={} k~{}",
        gemm_trials.k_grouped,
        [
            *((g, m, n, k) for g, k in ((4, 4096), (4, 8192), (8, 4096), (32, 1024)) for n, m in _EXPERT),
            (128, 1536, 2048, 256),
        ],
        (4, 512, 512, 256),
    ),
    ("mqa", "{} x {}", mqa_trials.contiguous, [(2048, 8192), (4096, 65536)], (64, 512)),
    (
        "mqa",
        "paged, {} x ~{}, next_n={}",
        mqa_trials.paged,
        [(64, keys, next_n) for keys in (8192, 32768) for next_n in (1, 2)],
        (4, 512, 2),
    ),
    (
        "router",
        "e={} grouped={} t={}",
        router_trial.router,
        [(*rule, tokens) for rule in ((128, False), (256, True)) for tokens in (1, 128, 8192)],
        (32, True, 16),
    ),
]


def _model_cases(
    suite: str,
    trial: Callable[..., Trial | TrainingTrial],
    models: dict[str, tuple[int, int, int]],
    batches: tuple[int, ...],
) -> list[Case]:
    return [
        Case(
            suite,
            f"{model}, {tokens} tokens",
            partial(trial, *shape, tokens),
            sustained=suite == "layer-sustained",
            tenth=f"{model}, {tokens // 10} tokens" if tokens / 10 in batches else None,
        )
        for model, shape in models.items()
        for tokens in batches
    ]


def _cases_of(suite: str, trial: Callable[..., Trial], models: dict[str, Model], *batches: int) -> list[Case]:
    return [
        Case(suite, f"{name}, {tokens} tokens", partial(trial, model, tokens))
        for name, model in models.items()
        for tokens in batches
    ]


def _activation_cases(models: dict[str, Model], *batches: int) -> list[Case]:
    """A model's cases follow each other, since they share its weights."""
    cases = []
    for name, model in models.items():
        cases += _cases_of("activations", activation_trials.layers, {name: model}, *batches)
        cases += _cases_of("activations", activation_trials.steps, {f"{name}, training": model}, batches[-1])
    return cases


def _four_bit_cases(models: dict[str, Model], *batches: int) -> list[Case]:
    """INT4 has groups of 128 where they divide the sizes, and else of 64."""
    mxfp4, int4 = {}, {}
    for name, model in models.items():
        mxfp4[name] = model._replace(format="mxfp4")
        int4[name] = model._replace(format=f"int4_g{math.gcd(128, model.hidden, model.intermediate)}")
    return [*_cases_of("layer-mxfp4", four_bit, mxfp4, *batches), *_cases_of("layer-int4", four_bit, int4, *batches)]


def _dispatched_cases() -> list[Case]:
    return [
        Case(
            "dispatched",
            f"{model}, {layout}, {tokens} tokens",
            partial(dispatched_trial.dispatched, *shape, tokens, masked=layout == "masked"),
        )
        for model, shape in _SHARDS.items()
        for layout, tokens in (("masked", 16), ("masked", 128), ("contiguous", 1024), ("contiguous", 8192))
    ]


def _packing_cases(models: dict[str, tuple[int, int]], tokens: int) -> list[Case]:
    return [
        Case("packing", f"{model}, {step}", partial(packing_trial.packing, step, *shape, tokens))
        for model, shape in models.items()
        for step in packing_trial.STEPS
    ]


def all_cases(hopper: bool) -> list[Case]:
    """The published shapes on Hopper; small ones where the reference has to run them."""
    cases = []
    for suite, name, trial, shapes, small in _KERNELS:
        for shape in shapes if hopper else [small]:
            # With few groups, where the counts happen to fall between tile edges decides every kernel's time.
            draws = 8 if suite == "masked" and shape[0] <= 4 else 1
            cases.append(Case(suite, name.format(*shape), partial(trial, *shape), draws))
    if not hopper:
        return [
            *cases,
            *_packing_cases({"tiny": (16, 256)}, 32),
            *_model_cases("layer", layer_trial.layer, {"granite-1b": (32, 1024, 512)}, (1, 128)),
            *_model_cases("layer-skewed", layer_trial.skewed, _TINY, (16,)),
            *_model_cases("layer-scaling", layer_trial.alone, _TINY, (80,)),
            *_cases_of("layer-families", family, _TINY_FAMILY, 16),
            *_four_bit_cases(_TINY_FAMILY, 16),
            *_model_cases("dispatched", dispatched_trial.dispatched, _TINY, (16,)),
            *_activation_cases({"tiny": Model(4, 128, 128, 4)}, 64),
            *_model_cases("training", TrainingTrial, _TINY, (32,)),
        ]
    plain = {name: Model(*shape) for name, shape in _MODELS.items()}
    return [
        *cases,
        *_packing_cases({"deepseek-v3": (256, 7168), "qwen3-30b-a3b": (128, 2048)}, 8192),
        *_model_cases("layer", layer_trial.layer, _MODELS, _TOKENS),
        *_model_cases("layer-tokens", layer_trial.layer, _MODELS, (4, 64, 512, 3000)),
        *_model_cases("layer-skewed", layer_trial.skewed, _MODELS, _TOKENS[1:]),
        *_model_cases("layer-scaling", layer_trial.alone, _MODELS, (8, 80, 800, 8000)),
        *_model_cases("layer-models", layer_trial.layer, _OTHER_MODELS, _TOKENS),
        *_model_cases("layer-tp", layer_trial.layer, _TENSOR_PARALLEL, _TOKENS),
        *_model_cases("layer-tp", partial(layer_trial.layer, top_k=10), _TOP_TEN, _TOKENS),
        *_cases_of("layer-families", family, _FAMILIES, *_TOKENS),
        *_four_bit_cases({**plain, "gpt-oss-120b": _FAMILIES["gpt-oss-120b"]}, *_TOKENS),
        *_dispatched_cases(),
        # Last, since they leave the card hot.
        *_activation_cases(plain | {"olmoe-1b-7b": Model(*_OTHER_MODELS["olmoe-1b-7b"])}, *_TOKENS),
        *_model_cases("training", TrainingTrial, _MODELS, (8192,)),
        *_model_cases("layer-sustained", layer_trial.layer, _MODELS, (128, 8192)),
    ]
