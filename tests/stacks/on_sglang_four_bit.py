"""Each format of 4-bit experts, loaded by the real SGLang's layers, against FP32. See test_stacks.py."""

import json
import os
from dataclasses import dataclass, field, replace
from functools import cache, partial
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from sglang_layers import (
    BLOCK_FP8,
    BOUNDS,
    DEVICE,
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
    resolve,
    run,
    start_fixture,  # noqa: F401
)
from torch.nn.functional import silu

import quantizers
from helpers import capture, error, same_bits
from moe_kernels import quantize
from moe_kernels.activations import Gate
from moe_kernels.formats import has_aligned_rows
from moe_runtime import fused_experts
from moe_runtime.stacks import switch
from moe_runtime.testing.accuracy import Bounds, assert_accurate
from moe_runtime.testing.oracle import rounded

ROUNDED_BOUNDS = Bounds(total=0.08, slope=0.015, row=0.16)  # where the kernels may also round the weights to E4M3


def config_of(module, name, **fields):
    return lambda: from_sglang(f"layers.quantization.{module}", name).from_config(fields)


def compressed(form, **weights):
    weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group"} | weights
    fields = quantizers.compressed_config(f"{form}pack-quantized", **weights)
    return config_of("compressed_tensors.compressed_tensors", "CompressedTensorsConfig", **fields, ignore=[])


def gptq(**fields):
    return config_of(
        "gptq", "GPTQMarlinConfig", **{"bits": 4, "group_size": 128, "desc_act": False, "sym": True} | fields
    )


def modelopt():
    return from_sglang("layers.quantization.modelopt_quant", "ModelOptFp4Config")(
        True, group_size=16, exclude_modules=[]
    )


def deepseek_mxfp4(weight):
    """With the names that SGLang's model gives the tensors."""
    stored, values = quantizers.deepseek_mxfp4(weight)
    return {"weight": stored["weight"], "weight_scale_inv": stored["scale"]}, values


def swiglu(sums):
    return silu(sums.chunk(2, -1)[0]) * sums.chunk(2, -1)[1]


@dataclass
class Kind:
    round: object  # from quantizers.py
    config: object
    runner: str = "auto"  # what `auto` has become for such a model on Hopper
    options: dict = field(default_factory=dict)
    activation: object = swiglu
    hidden: int = 256
    width: int = 256
    axis: str = "tp"
    ranks: int = 2
    bounds: Bounds = BOUNDS


SCALED, IN_FP16 = {"routed_scaling_factor": 2.5}, {"params_dtype": torch.float16}
CLAMPED = {"gemm1_alpha": 1.7, "gemm1_clamp_limit": 1.0}
GPT_OSS = Kind(
    partial(quantizers.mxfp4, names=("blocks", "scales")),
    config_of("mxfp4", "Mxfp4Config", quant_method="mxfp4"),
    "marlin",
    CLAMPED | {"with_bias": True},
    lambda sums: Gate(1.7, 1.0, 1)(sums[:, ::2], sums[:, 1::2]),
    hidden=320,  # as 2880 does, it ends in half a block, and its groups' rows do not start on 16 bytes
    width=352,  # and over four ranks the last has fewer groups
    ranks=4,
)
DEEPSEEK = Kind(
    deepseek_mxfp4,
    lambda: BLOCK_FP8 | {"is_fp4_experts": True},
    "marlin",
    SCALED | {"swiglu_limit": 1.0},
    lambda sums: Gate(limit=1)(*sums.chunk(2, -1)),
)
KIMI = Kind(quantizers.compressed_int4, compressed("", group_size=32), options=SCALED, bounds=ROUNDED_BOUNDS)
GPTQ = Kind(quantizers.gptq, gptq(), options=IN_FP16)
AWQ = Kind(
    quantizers.awq, config_of("awq", "AWQMarlinConfig", bits=4, group_size=128, zero_point=True), options=IN_FP16
)
NVFP4 = Kind(quantizers.nvfp4, modelopt, "marlin", SCALED, bounds=ROUNDED_BOUNDS)
KINDS = {
    "gpt_oss": GPT_OSS,
    "gpt_oss_ep": replace(GPT_OSS, runner="auto", axis="ep", ranks=2),
    "deepseek": DEEPSEEK,
    "deepseek_ep": replace(DEEPSEEK, runner="auto", axis="ep"),
    "compressed_mxfp4": Kind(quantizers.mxfp4, compressed("mxfp4-", type="float", group_size=32), options=SCALED),
    "kimi": KIMI,
    "int4_rows": Kind(partial(quantizers.compressed_int4, group=-1), compressed("", strategy="channel")),
    "gptq": GPTQ,
    "awq": AWQ,
    "awq_ep": replace(AWQ, axis="ep"),
    "nvfp4": NVFP4,
    "nvfp4_nemotron": replace(
        NVFP4,
        options={"activation": "relu2", "is_gated": False},
        activation=lambda sums: sums.relu().square(),
        width=160,
    ),
    "compressed_nvfp4": replace(
        NVFP4,
        round=partial(quantizers.nvfp4, is_modelopt=False),
        config=compressed("nvfp4-", type="float", group_size=16, strategy="tensor_group"),
    ),
}


class Model:
    """Random weights whose scales differ widely, so that one read from the wrong place shows."""

    def __init__(self, kind):
        self.kind, hidden, width = kind, kind.hidden, kind.width
        self.is_gpt_oss = kind.round is GPT_OSS.round
        shapes = {"w1": (width, hidden), "w3": (width, hidden), "w2": (hidden, width)}
        if self.is_gpt_oss or not kind.options.get("is_gated", True):
            shapes = {"w1": ((1 + self.is_gpt_oss) * width, hidden), "w2": shapes["w2"]}
        self.experts = [{shard: self._matrix(*shape) for shard, shape in shapes.items()} for _ in range(EXPERTS)]
        self.biases = [torch.randn(EXPERTS, n).bfloat16() / 2 for n in (2 * width, hidden)]

    def _matrix(self, n, k):
        sizes = 2 ** torch.rand(()) * 2 ** torch.rand(n, 1) * 4 ** torch.rand(n, k // 32).repeat_interleave(32, 1)
        return self.kind.round(torch.randn(n, k) * sizes / 4 / k**0.5)

    def load(self, load):
        kind, runners = self.kind, from_sglang("layers.moe.utils", "MoeRunnerBackend")
        from_sglang("runtime_context", "get_flags")().moe.runner_backend = runners(kind.runner)
        sizes = {"hidden_size": kind.hidden, "intermediate_size": kind.width}
        return load(None, kind.config(), change=self._fill, **sizes, **kind.options)

    def _fill(self, layer):
        (self._fill_as_gpt_oss if self.is_gpt_oss else self._fill_by_expert)(layer)
        self.loaded = list(layer.parameters())
        from_sglang("model_loader.loader", "DefaultModelLoader").postprocess_weights(layer, DEVICE)

    def _fill_by_expert(self, layer):
        for index, expert in enumerate(self.experts):
            for shard, (stored, _) in expert.items():
                for end, tensor in stored.items():
                    name = f"{'w2' if shard == 'w2' else 'w13'}_{end}"
                    name = name if hasattr(layer, name) else name.removesuffix("_packed")
                    parameter = getattr(layer, name)
                    parameter.weight_loader(parameter, tensor, name, shard, index)

    def _fill_as_gpt_oss(self, layer):
        """Its model cuts the stacks itself."""
        tensors = {}
        for name, shard, bias in zip(("gate_up_proj", "down_proj"), ("w1", "w2"), self.biases, strict=True):
            for end in "blocks", "scales":
                tensors[f"experts.{name}_{end}"] = torch.stack([expert[shard][0][end] for expert in self.experts])
            tensors[f"experts.{name}_bias"] = bias
        model = torch.nn.ModuleDict({"experts": layer})
        model.config = SimpleNamespace(intermediate_size=self.kind.width, num_local_experts=EXPERTS)
        model._is_on_this_pp_rank = lambda name: True
        from_sglang("models.gpt_oss", "GptOssForCausalLM")._load_mxfp4_experts_weights(model, tensors.items())

    def on_each_rank(self, load):
        for rank in range(self.kind.ranks):
            with as_rank(self.kind.axis, rank, self.kind.ranks):
                yield self.load(load)

    def expert(self, index, rows):
        *gate_up, down = (values for _, values in self.experts[index].values())
        first, second = (bias[index] if self.is_gpt_oss else 0 for bias in self.biases)
        return self.kind.activation(rows @ torch.cat(gate_up).T + first) @ down.T + second

    def layer(self, x, ids, router_weights):
        """Without the routed scaling factor."""
        x, out = rounded(x), torch.zeros(x.shape)
        for index in range(EXPERTS):
            token, slot = (ids == index).nonzero(as_tuple=True)
            out[token] += self.expert(index, x[token]) * router_weights[token, slot, None]
        return out

    def new_batch(self, tokens):
        x, ids, router_weights = new_batch(tokens, self.kind.hidden)
        return x.to(self.kind.options.get("params_dtype", x.dtype)), ids, router_weights


@cache
def new_model(name):
    return Model(KINDS[name])


@pytest.fixture(autouse=True)
def as_if_marlin_ran_here(monkeypatch):
    """SGLang offers its GPTQ and AWQ methods only on a GPU."""
    if not ON_GPU:
        for module in "awq.awq", "gptq.gptq":
            target = f"sglang.srt.layers.quantization.{module}.verify_marlin_supported"
            monkeypatch.setattr(target, lambda *args, **options: None, raising=False)


@pytest.fixture
def repacked(monkeypatch):
    """The layers that reach SGLang's own step after loading, which needs its GPU kernels."""
    layers = []
    for module, name in (
        ("compressed_tensors.compressed_tensors", "CompressedTensorsFusedMoEMethod"),
        ("gptq.gptq", "GPTQMarlinMoEMethod"),
        ("mxfp4", "Mxfp4MoEMethod"),
        ("fp8", "Fp8MoEMethod"),
    ):
        method = from_sglang(f"layers.quantization.{module}", name)
        monkeypatch.setattr(method, "process_weights_after_loading", lambda _, layer: layers.append(layer))
    return layers


def as_the_model_calls(layer, x, ids, router_weights):
    """Where the layer says so, its router applies the routed scaling factor."""
    factor = layer.should_fuse_routed_scaling_factor_in_topk and layer.moe_runner_config.routed_scaling_factor
    return run(layer, x, ids, router_weights * (factor or 1))


@pytest.mark.parametrize("name", KINDS)
def test_the_flag_runs_it(start, caplog, name):
    model = new_model(name)
    batches = [model.new_batch(tokens) for tokens in (9, 700 if ON_GPU else 40)]
    totals = [torch.zeros(batch[0].shape) for batch in batches]
    for layer in model.on_each_rank(start(*FLAG)):
        assert is_ours(layer), lines(caplog)
        assert lines(caplog) == [
            "moe-runtime runs the experts, with 4-bit weights and FP8 activations (1 of 1 MoE layers)"
        ]
        for total, batch in zip(totals, batches, strict=True):
            total += (got := as_the_model_calls(layer, *batch))
            assert got.dtype == batch[0].dtype
        assert run(layer, *(tensor[:0] for tensor in batches[0])).shape == (0, model.kind.hidden)
    for total, batch in zip(totals, batches, strict=True):
        want = model.layer(*batch) * model.kind.options.get("routed_scaling_factor", 1)
        assert_accurate(total, want, model.kind.bounds)


@pytest.mark.parametrize("name", ["gpt_oss", "deepseek", "kimi", "gptq", "awq", "nvfp4"])
def test_one_copy_stays_and_calls_read_it_in_place(start, monkeypatch, name):
    model, calls = new_model(name), []
    layer = model.load(start(*FLAG))
    assert model.loaded and all(parameter.untyped_storage().nbytes() == 0 for parameter in model.loaded)
    assert not [key for key, value in vars(layer).items() if isinstance(value, torch.Tensor)]
    held = [parameter.untyped_storage() for parameter in layer.parameters()]
    assert sum(storage.nbytes() for storage in held) <= 0.63 * EXPERTS * 3 * model.kind.hidden * model.kind.width

    def recording(x, *args, **options):
        calls.append(args[:2])
        return fused_experts(x, *args, **options)

    monkeypatch.setattr("moe_runtime.stacks.sglang.experts.fused_experts", recording)
    x, ids, router_weights = on_device(*(batch := model.new_batch(9)))
    want = call(layer, x, ids, router_weights)
    assert torch.equal(x.cpu(), batch[0])
    for part, tensor in (pair for weight in calls[0] for pair in weight._asdict().items() if pair[1] is not None):
        assert tensor.data_ptr() in [storage.data_ptr() for storage in held]
        assert part == "row_scales" or has_aligned_rows(tensor)

    layer.quant_method.process_weights_after_loading(layer)  # some of SGLang's loaders repeat the step
    for parameter in layer.parameters():  # as EPLB moves experts
        assert parameter.is_contiguous()
        parameter.data.view(torch.uint8).copy_(parameter.data.view(torch.uint8).flip(0))
    assert error(call(layer, x, torch.where(ids < 0, ids, EXPERTS - 1 - ids), router_weights), want) < 0.004
    updater = "model_executor.model_runner_components.weight_updater"
    assert "cannot be updated" in from_sglang(updater, "_unsupported_derived_weight_cache_error")(layer)


@pytest.mark.parametrize(
    ("name", "part", "fault"),
    [
        ("nvfp4", "w13_weight_extra", lambda factors: factors[:, :1].expand_as(factors)),  # the gate's for up too
        ("awq", "w2_weight_extra", lambda zeros: zeros.roll(1, 1)),
        ("kimi", "w2_weight_groups", lambda scales: scales.roll(1, 2)),
        ("gpt_oss", "w13_weight_bias", lambda biases: biases.roll(1, 1)),
    ],
)
def test_the_bounds_see_a_misplaced_tensor(start, name, part, fault):
    model = new_model(name)
    layer, batch = model.load(start(*FLAG)), model.new_batch(40)
    want = model.layer(*batch) * model.kind.options.get("routed_scaling_factor", 1)
    assert_accurate(as_the_model_calls(layer, *batch), want, model.kind.bounds)
    getattr(layer, part).data = fault(getattr(layer, part).data).contiguous()
    with pytest.raises(AssertionError):
        assert_accurate(as_the_model_calls(layer, *batch), want, model.kind.bounds)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gpt_oss", "awq"])
def test_a_cuda_graph_replays_it(start, name):
    layer = (model := new_model(name)).load(start(*FLAG))
    inputs = on_device(*model.new_batch(9))
    call(layer, *inputs)  # which compiles
    graph, out = capture(lambda: call(layer, *inputs))
    for tensor, new in zip(inputs, batch := model.new_batch(9), strict=True):
        tensor.copy_(new)
    graph.replay()
    assert same_bits(out, run(layer, *batch))


@pytest.mark.parametrize("name", ["gpt_oss", "awq"])
def test_torch_compile_traces_it_whole(start, name):
    layer = (model := new_model(name)).load(start(*FLAG))
    x, ids, router_weights = on_device(*(batch := model.new_batch(9)))
    routing = from_sglang("layers.moe.topk", "StandardTopKOutput")(router_weights, ids, None)
    dispatched = layer.dispatcher.dispatch(x, routing)
    torch.compiler.reset()
    got = torch.compile(lambda: layer.run_moe_core(dispatched).hidden_states, fullgraph=True, backend="eager")()
    assert got.dtype == x.dtype and error(got, run(layer, *batch)) < 0.004


def test_both_modes_of_deepep_run_deepseeks(start):
    model, output = new_model("deepseek_ep"), partial(from_sglang, "layers.moe.token_dispatcher.deepep")
    layer, (x, ids, router_weights) = model.load(start(*FLAG, "--moe-a2a-backend", "deepep")), model.new_batch(9)
    routing = on_device(ids.long(), router_weights)
    got = layer.run_moe_core(output("DeepEPNormalDispatchOutput")(*on_device(*quantize(x)), *routing, [128] * EXPERTS))
    assert_accurate(got.hidden_states, model.layer(x, ids, router_weights), BOUNDS)

    rows, counts = on_device(x.expand(EXPERTS, -1, -1).contiguous(), torch.tensor([9, 0, 7, 0]).int())
    got = layer.run_moe_core(output("DeepEPLLDispatchOutput")(rows, None, *routing, counts, 3))
    for index, count in (0, 9), (2, 7):
        assert_accurate(got.hidden_states[index, :count], model.expert(index, rounded(x[:count])), BOUNDS)


DECLINED = [
    (replace(GPTQ, config=gptq(desc_act=True)), "reorders the columns"),
    (replace(KIMI, config=compressed("", group_size=32, actorder="group")), "reorders the columns"),
    (replace(GPTQ, config=gptq(bits=8)), "have 8 bits"),
    (replace(GPTQ, width=192), "groups of 128 must divide both"),
    (replace(KIMI, config=compressed("", group_size=16)), "split only into 16"),
    (replace(KIMI, config=compressed("", group_size=32, symmetric=False)), "have zero points"),
    (replace(KIMI, options=CLAMPED), "rows alternate"),
    (replace(KIMI, options={"with_bias": True}), "biases, which SGLang does not load"),
    (replace(GPT_OSS, options={"activation": "situ"}), "'situ'"),
    (replace(GPT_OSS, options={"no_combine": True, "inplace": False}), "no_combine is True"),
]


def load_unfilled(load, kind):
    """For a layer that stays with SGLang, which must get the parameters that it has made."""
    model = Model(replace(kind, round=lambda weight: ({}, weight)))
    layer = model.load(load)
    assert list(map(id, layer.parameters())) == list(map(id, model.loaded)) and model.loaded[0].numel()
    return layer


def test_what_it_cannot_do_stays_with_sglang(start, caplog, repacked):
    load = start(*FLAG)
    for kind, reason in DECLINED:
        layer = load_unfilled(load, kind)
        (line,) = lines(caplog)
        assert line.startswith("moe-runtime leaves the experts to SGLang") and reason in line
        assert repacked.pop() is layer and not is_ours(layer)


def test_a_layer_that_a_loader_finishes_later_stays_with_sglang(start, caplog, repacked):
    layer = start(*FLAG)(None, KIMI.config())
    layer.quant_method.process_weights_after_loading(layer)
    assert repacked == [layer] and not is_ours(layer) and "skipped the step" in lines(caplog)[0]


@pytest.mark.parametrize("name", ["kimi", "deepseek_ep"])
def test_the_variable_leaves_them_to_sglang(start, caplog, monkeypatch, repacked, name):
    start(*FLAG)  # so that the hooks are there
    monkeypatch.setenv(switch.VARIABLE, "1")
    layer = load_unfilled(start(), KINDS[name])
    assert repacked == [layer] and not is_ours(layer) and " ".join(FLAG) + " asks for that" in lines(caplog)[0]


@pytest.mark.parametrize(
    ("model", "model_type", "quantization", "theirs"),
    [
        ("GptOss", "gpt_oss", {"quant_method": "mxfp4"}, ("marlin", "triton_kernel")),  # by release
        ("DeepseekV4", "deepseek_v4", {"quant_method": "fp8", "weight_block_size": [128, 128]}, ("flashinfer_mxfp4",)),
    ],
)
def test_on_hopper_mxfp4_gets_no_runner_with_its_own_routing(
    start, tmp_path, monkeypatch, model, model_type, quantization, theirs
):
    start(*FLAG)
    methods = from_sglang("layers.quantization", "QUANTIZATION_METHODS")  # which has MXFP4 only on a GPU
    monkeypatch.setitem(methods, "mxfp4", from_sglang("layers.quantization.mxfp4", "Mxfp4Config"))
    overrides = "sglang.srt.arg_groups.model_overrides.gpt_oss"
    monkeypatch.setattr(f"{overrides}.is_triton_kernels_available", lambda: True, raising=False)
    monkeypatch.setenv("SGLANG_DSV4_FP4_EXPERTS", "1")  # or it reads the weights' headers
    config = {"architectures": [f"{model}ForCausalLM"], "model_type": model_type, "dtype": "bfloat16"}
    config |= {"quantization_config": quantization, "sliding_window": 128, "head_dim": 64, "index_head_dim": 128}
    (tmp_path / "config.json").write_text(json.dumps(config | {"compress_ratios": [0], "num_hidden_layers": 1}))

    def runner(*flags):
        with from_sglang("runtime_context", "override_platform")(is_sm90=True), patch.dict(os.environ):
            arguments = resolve(tmp_path, "--device", "cuda", "--mem-fraction-static", "0.5", *flags)
        return from_sglang("arg_groups.overrides", "resolved_view")(arguments).moe_runner_backend

    assert runner() in theirs and runner(*FLAG) == "marlin"
