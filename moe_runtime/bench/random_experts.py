"""Random experts with any activation and weight format, and the BF16 layer that they are checked against."""

import functools
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import gelu, linear

from moe_kernels.activations import Gate, activation_of
from moe_kernels.formats import Fp8RowWeight, Fp8Weight, blocks, group_of, part_of, weight_of, with_aligned_rows
from moe_kernels.four_bit import Int4, Mxfp4
from moe_runtime.bench.model_inputs import TOP_K, WEIGHTS_SEED, mild_routing
from moe_runtime.bench.trial import LAYER_TOLERANCE, OURS, Trial, random_values, relative_error
from moe_runtime.layer.experts import Experts

T = TypeVar("T")
Inputs = tuple[Tensor, Tensor, Tensor]  # x, expert ids, router weights
GPT_OSS_GATE = Gate(alpha=1.702, limit=7, shift=1)
_SCALE_RMS, _E2M1_RMS, _INT4_RMS = 1.32, 2.93, 4.64  # of even draws from 1/2, 1 and 2, and from all 4-bit values


class Model(NamedTuple):
    experts: int
    hidden: int
    intermediate: int
    top_k: int = TOP_K
    activation: str | Gate = "swiglu"
    bias: bool = False
    format: str = "fp8"

    @property
    def halves(self) -> int:
        return activation_of(self.activation).halves

    @property
    def shapes(self) -> list[tuple[int, int, int]]:
        """Of gate_up and down."""
        experts, hidden, intermediate = self[:3]
        return [(experts, self.halves * intermediate, hidden), (experts, hidden, intermediate)]


@functools.lru_cache(maxsize=1)
def _store(experts: int, hidden: int, device: torch.device) -> dict[Any, Any]:
    return {}


def shared(model: Model, device: torch.device, key: Any, build: Callable[[], T]) -> T:
    """Builds once for the cases that follow each other on a model and its variants. The next model frees it.

    It is seeded on its own, so that a case's inputs do not depend on which cases ran before it.
    """
    store = _store(model.experts, model.hidden, device)
    if key not in store:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.manual_seed(WEIGHTS_SEED)
            store[key] = build()
    return store[key]


def forget() -> None:
    _store.cache_clear()


def _random_weight(format: str, shape: tuple[int, int, int], device: torch.device) -> Any:
    """It keeps a row's variance. Scales differ by powers of two, so a baseline can regroup them without rounding."""
    experts, rows, depth = shape

    def powers(*grid: int) -> Tensor:
        return torch.randint(-1, 2, (experts, *grid), device=device, dtype=torch.int8)

    unit = 1 / (_SCALE_RMS * depth**0.5)
    if format == "fp8":
        return Fp8Weight(random_values(shape, device), powers(blocks(rows), blocks(depth)).exp2() * (unit / 140))
    if format == "fp8_rows":
        return Fp8RowWeight(random_values(shape, device), powers(rows, 1).exp2() * (unit / 140))
    packed = torch.randint(256, (experts, rows, depth // 2), device=device, dtype=torch.uint8)
    steps = powers(rows, depth // group_of(format))
    if format == "mxfp4":
        return Mxfp4(packed, (steps + (127 + round(math.log2(unit / _E2M1_RMS)))).byte())
    return Int4(packed, (steps.exp2() * (unit / _INT4_RMS)).bfloat16().float())  # baselines hold scales in BF16


def weights_of(model: Model, device: torch.device) -> list[Any]:
    """gate_up and down, in the model's format."""
    key = "weights", model.format, *model.shapes
    return shared(model, device, key, lambda: [_random_weight(model.format, shape, device) for shape in model.shapes])


def biases_of(model: Model, device: torch.device) -> tuple[Tensor, Tensor] | None:
    """FP32 values that BF16 holds exactly. They are large enough that a layer without them fails its check."""

    def build() -> tuple[Tensor, Tensor]:
        gate_up, down = ((torch.randn(shape[:2], device=device) / 2).bfloat16().float() for shape in model.shapes)
        return gate_up, down

    return shared(model, device, ("biases", *model.shapes), build) if model.bias else None


def random_inputs(model: Model, tokens: int, device: torch.device) -> Inputs:
    x = torch.randn(tokens, model.hidden, device=device, dtype=torch.bfloat16)
    return x, *mild_routing(tokens, model.experts, device, model.top_k)


def our_layer(model: Model, tokens: int, device: torch.device) -> Experts:
    gate_up, down = (weight.operand for weight in weights_of(model, device))
    options: dict[str, Any] = {"top_k": model.top_k, "max_tokens": tokens, "activation": model.activation}
    if group_of(model.format) > 1:  # as a layer that has loaded them holds their scales
        gate_up, down = (weight_of(*(with_aligned_rows(t) for t in w if t is not None)) for w in (gate_up, down))
    return Experts.from_local(gate_up, down, biases=biases_of(model, device), **options)


def work_of(model: Model, inputs: Inputs) -> tuple[int, int]:
    """A forward pass's operations, and the bytes of its tokens and of the experts that they visit."""
    x, ids, _ = inputs
    weights = (model.halves + 1) * model.hidden * model.intermediate
    stored = sum(part.nbytes for weight in weights_of(model, x.device) for part in weight if part is not None)
    return 2 * ids.numel() * weights, len(ids.unique()) * stored // model.experts + 4 * x.numel()


def _activate(activation: str | Gate, projected: Tensor) -> Tensor:
    if activation == "relu2":
        return projected.relu().square()
    gate, up = projected.chunk(2, -1)
    if activation in ("geglu", "geglu_tanh"):
        return gelu(gate, approximate="tanh" if activation == "geglu_tanh" else "none") * up
    return (activation if isinstance(activation, Gate) else Gate())(gate, up)


def bf16_layer(activation: str | Gate, inputs: Inputs, parameters: Callable[[int], list[Tensor]]) -> Tensor:
    """Expert by expert, and differentiable. `parameters` gives an expert's gate_up and down, then any biases."""
    x, ids, router_weights = inputs
    ordered, order = ids.flatten().sort()
    experts, counts = (each.tolist() for each in ordered.unique_consecutive(return_counts=True))
    results = []
    for expert, rows in zip(experts, x[order // ids.shape[1]].split(counts), strict=True):
        own = [parameter.bfloat16() for parameter in parameters(expert)]
        hidden = _activate(activation, linear(rows, *own[::2]).float())
        results.append(linear(hidden.bfloat16(), *own[1::2]))
    slots = torch.cat(results)[order.argsort()].unflatten(0, ids.shape)
    return (slots * router_weights[..., None]).sum(1)


def expected(model: Model, inputs: Inputs) -> Tensor:
    """The BF16 layer's result on the model's random experts, which it dequantises one at a time."""
    weights, biases = weights_of(model, inputs[0].device), biases_of(model, inputs[0].device) or ()

    def parameters(expert: int) -> list[Tensor]:
        return [*(part_of(weight, expert).dequantize() for weight in weights), *(bias[expert] for bias in biases)]

    return bf16_layer(model.activation, inputs, parameters)


def serving_call(model: Model, inputs: Inputs) -> Callable[[], Tensor]:
    """The first call builds the layer, so that a failure there costs only this figure."""
    x = inputs[0]
    layer = functools.cache(lambda: our_layer(model, len(x), x.device))
    return lambda: layer()(*inputs)


def serving_error(model: Model, inputs: Inputs, got: Tensor) -> float:
    return relative_error(got, expected(model, inputs))


def our_trial(model: Model, inputs: Inputs) -> Trial:
    """Without baselines. One that computes the same experts can be added to its calls."""
    ours, error = (
        our_layer(model, len(inputs[0]), inputs[0].device),
        partial(relative_error, want=expected(model, inputs)),
    )
    calls: dict[str, Callable[[], Tensor]] = {OURS: partial(ours, *inputs)}
    return Trial(calls, error, LAYER_TOLERANCE, *work_of(model, inputs), workspace_bytes=ours.workspace_bytes)
