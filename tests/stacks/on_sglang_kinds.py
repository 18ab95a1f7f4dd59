"""Each kind of FP8 experts in the real SGLang's layers, against FP32. See test_stacks.py."""

from dataclasses import dataclass, field
from functools import cache, partial

import pytest
import torch
from sglang_layers import (
    BLOCK_FP8,
    BOUNDS,
    EXPERTS,
    FLAG,
    ON_GPU,
    as_rank,
    call,
    from_sglang,
    is_ours,
    lines,
    new_batch,
    on_device,
    run,
    runner_of,
    start_fixture,  # noqa: F401
)
from torch.nn.functional import gelu, silu

from helpers import FP8, capture, error, numbers, same_bits
from moe_kernels import quantize
from moe_kernels.activations import Gate
from moe_runtime.stacks import switch
from moe_runtime.testing.accuracy import assert_accurate
from moe_runtime.testing.oracle import rounded

GPT_OSS_SIZE, NEMOTRON_WIDTH = (2880, 1856) if ON_GPU else (320, 192)  # each ends in half a block


def compressed_tensors(strategy, **more):
    numbers = {"num_bits": 8, "type": "float", "symmetric": True}
    groups = {"strategy": "group", "group_size": 128}
    inputs = {"channel": {"strategy": "token"}, "block": groups, "tensor": {"strategy": "tensor"}}[strategy]
    group = {"targets": ["Linear"], "weights": numbers | {"strategy": strategy, "dynamic": False} | more}
    group["input_activations"] = numbers | inputs | {"dynamic": strategy != "tensor"}
    config = from_sglang("layers.quantization.compressed_tensors.compressed_tensors", "CompressedTensorsConfig")
    return config.from_config({"format": "float-quantized", "config_groups": {"group_0": group}, "ignore": []})


CHECKPOINTS = {  # what has a scale, and SGLang's configuration
    "blocks": ("block", lambda: BLOCK_FP8),
    "matrices": ("matrix", lambda: {"is_checkpoint_fp8_serialized": True}),
    "bf16": ("matrix", dict),
    "compressed matrices": ("matrix", lambda: compressed_tensors("tensor")),
    "modelopt": ("matrix", lambda: from_sglang("layers.quantization.modelopt_quant", "ModelOptFp8Config")(True)),
    "rows": ("row", lambda: from_sglang("layers.quantization.w8a8_fp8", "W8A8Fp8Config")(True)),
    "compressed rows": ("row", lambda: compressed_tensors("channel")),
    "compressed blocks": ("block", lambda: compressed_tensors("block", block_structure=[128, 128])),
}


def gated(function):
    return lambda sums: function(sums.chunk(2, -1)[0]) * sums.chunk(2, -1)[1]


def sglangs(name):
    return lambda sums: from_sglang("layers.moe.moe_runner.triton_utils.fused_moe", name)(sums, 1.7, 1.0)


def relu2(sums):
    return sums.relu().square()


@dataclass
class Kind:
    checkpoint: str = "blocks"
    options: dict = field(default_factory=dict)
    activation: object = gated(silu)
    hidden: int = 256
    width: int = 256
    ranks: int = 1  # of tensor parallelism
    top_k: int = 2


CLAMPED, RELU2 = {"gemm1_alpha": 1.7, "gemm1_clamp_limit": 1.0}, {"activation": "relu2", "is_gated": False}
HALVES, ON_INPUT = CLAMPED | {"gate_up_interleaved": False}, {"apply_router_weight_on_input": True}
IN_HALVES, ALTERNATING = sglangs("swiglu_no_interleaved_with_alpha_and_limit"), sglangs("swiglu_gpt_oss_sigmoid_alpha")
KINDS = {
    "geglu": Kind(options={"activation": "gelu"}, activation=gated(gelu)),
    "gemma": Kind("rows", {"activation": "gelu_tanh"}, gated(partial(gelu, approximate="tanh")), width=704),
    "relu2": Kind(options=RELU2, activation=relu2),
    "nemotron": Kind("modelopt", RELU2, relu2, width=NEMOTRON_WIDTH),
    "limit": Kind(options={"swiglu_limit": 1.0}, activation=lambda sums: Gate(limit=1)(*sums.chunk(2, -1))),
    "minimax": Kind(options=HALVES | {"gemm1_beta": 1.0}, activation=IN_HALVES),
    "biases": Kind(options={"with_bias": True, "routed_scaling_factor": 2.5}),
    "gpt_oss": Kind("bf16", CLAMPED | {"with_bias": True}, ALTERNATING, GPT_OSS_SIZE, GPT_OSS_SIZE),
    "interleaved_rows": Kind("rows", CLAMPED, ALTERNATING, width=192),
    "llama4": Kind("rows", ON_INPUT, top_k=1),
    "on_input_top2": Kind(options=ON_INPUT | {"routed_scaling_factor": 2.5}),
    "compressed_rows": Kind("compressed rows"),
    "compressed_blocks": Kind("compressed blocks"),
    "compressed_matrices": Kind("compressed matrices"),
    "rows_192": Kind("compressed rows", width=384, ranks=2),
    "matrices_96": Kind("matrices", width=192, ranks=2),
    "cut_blocks_192": Kind(width=384, ranks=2),
    "cut_blocks_96": Kind(width=384, ranks=4),
    "cut_blocks_relu2": Kind(options=RELU2, activation=relu2, width=640, ranks=2),
}


class Model:
    """Random weights whose scales differ widely, so that one read from the wrong place shows."""

    def __init__(self, kind):
        self.kind, (self.scale_for, self.quantization) = kind, CHECKPOINTS[kind.checkpoint]
        rows = (1 + kind.options.get("is_gated", True)) * kind.width
        self.pairs, self.floats = zip(
            self._weight(rows, kind.hidden), self._weight(kind.hidden, kind.width), strict=True
        )
        self.biases = [torch.randn(EXPERTS, n) / 2 * kind.options.get("with_bias", 0) for n in (rows, kind.hidden)]

    def _weight(self, n, k):
        shape = {"block": (-(-n // 128), -(-k // 128)), "row": (n, 1), "matrix": ()}[self.scale_for]
        pair = torch.randn(EXPERTS, n, k).mul_(64).to(FP8), 4 ** torch.rand(EXPERTS, *shape) / 128 / k**0.5
        pair[0][:, 0, 0] = 448  # so that quantising the floats gives this pair again
        in_blocks = self.scale_for == "block"
        return pair, numbers(pair, 128) if in_blocks else pair[0].float() * pair[1].view(EXPERTS, -1, 1)

    def load(self, load):
        kind = self.kind
        sizes = {"hidden_size": kind.hidden, "intermediate_size": kind.width, "top_k": kind.top_k}
        weights = [(w.bfloat16(),) for w in self.floats] if kind.checkpoint == "bf16" else self.pairs
        return load(weights, self.quantization(), change=self._finish, **sizes, **kind.options)

    def _finish(self, layer):
        for prefix, bias in zip(("w13", "w2"), self.biases, strict=True):
            if layer.with_bias:
                getattr(layer, f"{prefix}_weight_bias").data.copy_(bias)
            if getattr(layer, f"{prefix}_input_scale", None) is not None:
                getattr(layer, f"{prefix}_input_scale").data.fill_(0.25)
        layer.quant_method.process_weights_after_loading(layer)

    def expert(self, index, rows):
        (gate_up, down), (first, second) = self.floats, self.biases
        return self.kind.activation(rows @ gate_up[index].T + first[index]) @ down[index].T + second[index]

    def layer(self, x, ids, router_weights):
        x, out, on_input = rounded(x), torch.zeros(x.shape), ON_INPUT.items() <= self.kind.options.items()
        for index in range(EXPERTS):
            token, slot = (ids == index).nonzero(as_tuple=True)
            rows, weights = x[token], router_weights[token, slot, None]
            out[token] += self.expert(index, rows * weights) if on_input else self.expert(index, rows) * weights
        return out * self.kind.options.get("routed_scaling_factor", 1)

    def new_batch(self, tokens):
        return new_batch(tokens, self.kind.hidden, self.kind.top_k)

    def on_each_rank(self, load):
        for rank in range(self.kind.ranks):
            with as_rank("tp", rank, self.kind.ranks):
                layer = self.load(load)
            yield layer


def quantize_matrix(matrix, scale=None):
    scale = matrix.abs().max().float() / 448 if scale is None else scale
    return (matrix.float() / scale).to(FP8), scale


@pytest.fixture(autouse=True)
def without_sglangs_compilers(monkeypatch):
    """SGLang quantises a whole matrix with a GPU kernel, and compiles its activations."""
    for module in "fp8", "modelopt_quant", "compressed_tensors.schemes.compressed_tensors_w8a8_fp8_moe":
        monkeypatch.setattr(f"sglang.srt.layers.quantization.{module}.scaled_fp8_quant", quantize_matrix)
    with torch.compiler.set_stance("force_eager"):
        yield


@cache
def new_model(name):
    triton_weights = from_sglang("layers.moe.moe_runner.triton", "TritonMoeQuantInfo")
    if name.startswith("cut_blocks") and not hasattr(triton_weights, "w2_block_shape"):
        pytest.skip("this release of SGLang refuses to cut a block")
    return Model(KINDS[name])


@pytest.mark.parametrize("name", KINDS)
def test_the_flag_and_the_variable_run_it(start, monkeypatch, name):
    model = new_model(name)
    batches = [model.new_batch(tokens) for tokens in (9, 700 if ON_GPU else 40)]
    layers = list(model.on_each_rank(start(*FLAG)))
    assert all(map(is_ours, layers))
    for batch in batches:
        assert_accurate(sum(run(layer, *batch).float() for layer in layers), model.layer(*batch), BOUNDS)
    assert run(layers[-1], *(tensor[:0] for tensor in batches[0])).shape == (0, model.kind.hidden)

    monkeypatch.setenv(switch.VARIABLE, "1")
    if not ON_GPU:
        monkeypatch.setattr("moe_runtime.mlp.fused_experts.unsupported_reason", lambda device: None)
    assert all(map(is_ours, model.on_each_rank(start())))


@pytest.mark.parametrize("name", ["gpt_oss", "llama4", "rows_192"])
def test_the_bounds_see_another_reading_of_the_same_weights(name):
    model = Model(Kind(**vars(KINDS[name]) | {"hidden": 256, "width": 256}))
    want = model.layer(*(batch := model.new_batch(9)))
    model.kind = Kind(activation=IN_HALVES if name == "gpt_oss" else gated(silu))
    if name == "rows_192":
        model.floats = model.floats[0], model.pairs[1][0].float() * model.pairs[1][1].roll(1, 1)
    with pytest.raises(AssertionError):
        assert_accurate(model.layer(*batch), want, BOUNDS)


NOT_FOR_TRITON = "limit", "cut_blocks_192"  # it takes only a limit of 10, and asserts on its own scales at 192


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in KINDS if name not in NOT_FOR_TRITON])
def test_sglangs_own_runner_agrees_with_the_oracle(start, name):
    model = new_model(name)
    batch = [tensor[:-1] for tensor in model.new_batch(65)]  # on one rank it takes no padding
    layers = list(model.on_each_rank(start("--moe-runner-backend", "triton")))
    assert not any(map(is_ours, layers))
    assert error(sum(run(layer, *batch).float() for layer in layers), model.layer(*batch)) < 0.1


WITH_MORE_STEPS = ["gpt_oss", "llama4", "on_input_top2", "cut_blocks_192"]


@pytest.mark.gpu
@pytest.mark.parametrize("name", WITH_MORE_STEPS)
def test_a_cuda_graph_replays_it(start, name):
    model = new_model(name)
    *_, layer = model.on_each_rank(start(*FLAG))
    x, *routing = inputs = on_device(*model.new_batch(9))
    call(layer, x.clone(), *routing)  # which compiles
    graph, out = capture(lambda: call(layer, x.clone(), *routing))
    for tensor, new in zip(inputs, batch := model.new_batch(9), strict=True):
        tensor.copy_(new)
    graph.replay()
    assert same_bits(out, run(layer, *batch))


@pytest.mark.parametrize("name", WITH_MORE_STEPS)
def test_torch_compile_traces_it_whole(start, name):
    model = new_model(name)
    *_, layer = model.on_each_rank(start(*FLAG))
    x, ids, router_weights = on_device(*(batch := model.new_batch(9)))
    routing = from_sglang("layers.moe.topk", "StandardTopKOutput")(router_weights, ids, None)
    dispatched = layer.dispatcher.dispatch(x, routing)
    arguments = dispatched, layer.quant_method.get_triton_quant_info(layer), layer.moe_runner_config
    function = runner_of(layer).fused_func
    torch.compiler.reset()
    with torch.compiler.set_stance("default"):
        got = torch.compile(lambda: function(*arguments).hidden_states, fullgraph=True, backend="eager")()
    assert got.dtype == torch.bfloat16 and error(got, run(layer, *batch)) < 0.004


def test_quantised_tokens_take_the_router_weight_too(start):
    model = new_model("on_input_top2")
    x, *routing = model.new_batch(9)
    got = run(
        model.load(start(*FLAG)), torch.full_like(x, torch.nan), *routing, pre_quant_input=on_device(*quantize(x))
    )
    assert_accurate(got, model.layer(x, *routing), BOUNDS)


@pytest.mark.parametrize("name", ["gpt_oss", "relu2", "geglu"])
def test_both_modes_of_deepep_run_it(start, monkeypatch, name):
    monkeypatch.setattr("sglang.srt.layers.deep_gemm_wrapper.ENABLE_JIT_DEEPGEMM", True)  # its runner lacks GeGLU
    model, output = new_model(name), partial(from_sglang, "layers.moe.token_dispatcher.deepep")
    layer, (x, ids, router_weights) = model.load(start(*FLAG, "--moe-a2a-backend", "deepep")), model.new_batch(9)
    routing = on_device(ids.long(), router_weights)
    got = layer.run_moe_core(output("DeepEPNormalDispatchOutput")(*on_device(*quantize(x)), *routing, [128] * EXPERTS))
    assert_accurate(got.hidden_states, model.layer(x, ids, router_weights), BOUNDS)

    rows, counts = on_device(x.expand(EXPERTS, -1, -1).contiguous(), torch.tensor([9, 0, 7, 0]).int())
    got = layer.run_moe_core(output("DeepEPLLDispatchOutput")(rows, None, *routing, counts, 3))
    for index, count in (0, 9), (2, 7):
        assert_accurate(got.hidden_states[index, :count], model.expert(index, rounded(x[:count])), BOUNDS)


@pytest.mark.parametrize(
    ("kind", "reason"), [(KINDS["on_input_top2"], "come without theirs"), (Kind("rows"), "calls no runner")]
)
def test_what_deepep_cannot_carry_stays_with_sglang(start, caplog, kind, reason):
    assert not is_ours(Model(kind).load(start(*FLAG, "--moe-a2a-backend", "deepep"))) and reason in lines(caplog)[0]
