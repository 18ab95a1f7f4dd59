"""How the real vLLM comes to choose our experts and linear layers, or its own. See test_stacks.py."""

import dataclasses
import logging
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from vllm.config.quantization import QuantizationConfigArgs, QuantSpec
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.layers.fused_moe import activation, modular_kernel
from vllm.model_executor.layers.fused_moe.oracle import base, fp8
from vllm.model_executor.layers.quantization import mxfp4
from vllm.model_executor.layers.quantization.online.requantization import is_requantization_source
from vllm.model_executor.layers.quantization.utils import quant_utils as keys
from vllm.platforms import current_platform
from vllm_four_bit import FORMATS, build_gpt_oss, compressed_int4, rounded
from vllm_layers import ON_A_GPU, H, block_fp8, build, checkpoint, configured, in_world, load, named, row_fp8

from helpers import error, numbers, random_fp8
from moe_runtime.stacks import switch
from moe_runtime.stacks import vllm as plugin
from moe_runtime.stacks.vllm import experts, four_bit, linear, support

pytestmark = pytest.mark.skipif(ON_A_GPU, reason="they count on vLLM having no backend of its own to choose")

BLOCKS = keys.kFp8Static128BlockSym, keys.kFp8Dynamic128Sym
ROWS = keys.kFp8StaticChannelSym, keys.kFp8DynamicTokenSym
HALVES, QUARTERS = (
    (keys.create_fp8_quant_key(static=True, group_shape=keys.GroupShape(n, n)), BLOCKS[1]) for n in (64, 32)
)


@pytest.fixture(autouse=True)
def world(tmp_path, monkeypatch):
    monkeypatch.delenv(switch.VARIABLE, raising=False)
    with in_world(tmp_path / "store"):
        yield


@pytest.fixture
def lines(monkeypatch):
    """What we and vLLM's selection log."""
    found, handler = [], logging.Handler()
    handler.emit = lambda record: found.append(record.getMessage())
    monkeypatch.setattr(plugin.log, "handlers", [handler])
    monkeypatch.setattr(base.logger, "warning_once", lambda text, *args: found.append(text % args))
    plugin.log_once.cache_clear()
    plugin.log.setLevel(logging.INFO)  # as an engine does
    yield found
    plugin.log.setLevel(logging.NOTSET)


@pytest.fixture
def hopper(monkeypatch):
    for module in sys.modules[support.query_fused_experts.__module__], linear:
        monkeypatch.setattr(module, "unsupported_reason", lambda device: None)


def select(backend, quantization=BLOCKS, parallel=None, block=128, **changes):
    """Whether vLLM takes ours for a layer."""
    with configured():
        layer = build().moe_config
    parallel = dataclasses.replace(layer.moe_parallel_config, **parallel or {})
    layer = dataclasses.replace(layer, moe_backend=backend, moe_parallel_config=parallel, **changes)
    with configured(backend) as config:
        config.quant_config = block_fp8(block)
        return fp8.select_fp8_moe_backend(layer, *quantization)[1] is experts.MoeRuntimeExperts


def test_the_command_line_takes_the_flag_and_until_then_nothing_is_imported():
    program = """
import sys
from types import SimpleNamespace
from unittest.mock import patch
from vllm.config import KernelConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.platforms import current_platform
from vllm.utils.argparse_utils import FlexibleArgumentParser

parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
engine = SimpleNamespace(kernel_config=KernelConfig(), speculative_config=None)
with patch("vllm.config.get_current_vllm_config_or_none", lambda: engine):
    assert current_platform.get_moe_backends() == {} and "moe_kernels" not in sys.modules
KernelConfig(moe_backend=parser.parse_args(["--moe-backend", "moe-runtime"]).moe_backend)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_unasked_it_is_not_chosen_and_says_nothing(hopper, lines):
    assert not select("auto") and not lines


def test_the_variable_selects_it_unless_another_backend_is_named(hopper, monkeypatch):
    monkeypatch.setenv(switch.VARIABLE, "1")
    assert select("auto")
    with pytest.raises(ValueError, match="backend 'TRITON' does not support"):  # a CPU
        select("triton")


def test_a_draft_model_can_ask_for_it_alone(hopper):
    with configured("auto") as config:
        config.speculative_config = SimpleNamespace(moe_backend="moe_runtime")
        assert list(current_platform.get_moe_backends()) == ["moe_runtime"]
        assert "asks for it" in support.unsupported_layer(SimpleNamespace(moe_backend="auto"), *BLOCKS)


def test_one_line_says_that_it_runs(hopper, lines):
    with configured():
        for prefix in "first.experts", "second.experts":
            load(build(prefix=prefix), named(checkpoint()))
    assert lines == ["moe-runtime runs the experts, in the Standard format"]


def test_the_variable_does_not_put_the_reference_in_a_server(lines, monkeypatch):
    monkeypatch.setenv(switch.VARIABLE, "1")
    assert not select("auto") and "is not an NVIDIA GPU" in lines[0]


@pytest.mark.parametrize("quantization", [BLOCKS, ROWS])
@pytest.mark.parametrize("name", ["gelu", "gelu_tanh", "relu2_no_mul", "swigluoai_uninterleave"])
def test_the_variable_takes_each_activation_with_biases(hopper, quantization, name, monkeypatch):
    monkeypatch.setenv(switch.VARIABLE, "1")
    assert select("auto", quantization, activation=activation.MoEActivation(name), has_bias=True, swiglu_limit=7.0)


@pytest.mark.parametrize(
    "changes",
    [
        {
            "quantization": ROWS,
            "hidden_dim": 2880,
            "intermediate_size": 2880,
            "activation": activation.MoEActivation.SWIGLUOAI,
        },
        {"quantization": ROWS, "intermediate_size": 768, "parallel": {"tp_size": 8}},
        {"quantization": HALVES, "intermediate_size": 768, "parallel": {"tp_size": 4}},
        {"quantization": ROWS, "intermediate_size": 1856},
        {"hidden_dim": 2880},
    ],
)
def test_the_variable_takes_the_sizes_of_real_models(hopper, changes, monkeypatch):
    monkeypatch.setenv(switch.VARIABLE, "1")
    assert select("auto", **changes)


def test_only_the_flag_takes_a_size_that_is_not_tuned(hopper, lines, monkeypatch):
    monkeypatch.setenv(switch.VARIABLE, "1")
    assert not select("auto", ROWS, intermediate_size=100) and "intermediate is 100" in lines[0]
    with configured():
        load(build(100, quant_config=row_fp8()), named(checkpoint(100, scales="rows")))
    assert lines[1].startswith("moe-runtime runs the experts") and "intermediate is 100" in lines[1]


def test_a_strict_scheme_forbids_our_finer_scales_for_tokens(monkeypatch):
    monkeypatch.setenv("VLLM_STRICT_QUANT_SCHEME", "1")
    assert select("moe_runtime")
    with pytest.raises(ValueError, match="VLLM_STRICT_QUANT_SCHEME"):
        select("moe_runtime", ROWS)


_FLASHINFER = {"use_ep": True, "dp_size": 2, "all2all_backend": "flashinfer_nvlink_two_sided"}


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"quantization": (keys.kFp8StaticTensorSym, keys.kFp8DynamicTensorSym)}, "for each 128x128 block"),
        ({"quantization": (BLOCKS[0], None)}, "for each 1x128 block"),
        ({"quantization": (ROWS[0], keys.kFp8StaticTensorSym)}, "for each token"),
        ({"quantization": HALVES, "block": 64}, "for each 128x128 block, or for each row"),
        ({"quantization": QUARTERS, "parallel": {"tp_size": 8}}, "keeps a checkpoint's blocks whole"),
        ({"quantization": HALVES, "intermediate_size": 1856}, "a block that is not whole"),
        ({"activation": activation.MoEActivation.SWIGLUOAI}, "rows alternate within each block"),
        ({"in_dtype": torch.float16}, "dtype is torch.float16"),
        ({"activation": activation.MoEActivation.SWIGLUSTEP}, "activation is 'swiglustep'"),
        ({"activation_situ_beta": 2.0}, "activation_situ_beta is 2.0"),
        ({"parallel": _FLASHINFER}, "'flashinfer_nvlink_two_sided'"),
        ({"is_lora_enabled": True}, "LoRA"),
    ],
)
def test_the_variable_declines_with_the_reason_and_the_flag_raises_it(hopper, lines, changes, reason, monkeypatch):
    with pytest.raises(ValueError, match=reason):
        select("moe_runtime", **changes)
    monkeypatch.setenv(switch.VARIABLE, "1")
    assert not select("auto", **changes) and len(lines) == 1 and reason in lines[0]


@pytest.mark.parametrize("all2all", ["deepep_high_throughput", "deepep_low_latency", "deepep_v2", "nixl_ep"])
@pytest.mark.parametrize("quantization", [BLOCKS, ROWS])
def test_each_format_is_taken_with_eplb_and_batch_invariance(all2all, quantization, monkeypatch):
    monkeypatch.setattr(modular_kernel, "envs", SimpleNamespace(VLLM_BATCH_INVARIANT=True))
    assert select(
        "moe_runtime", quantization, {"use_ep": True, "dp_size": 2, "all2all_backend": all2all, "enable_eplb": True}
    )


def test_a_release_is_judged_by_what_it_asks_for(lines, monkeypatch):
    import vllm

    monkeypatch.setattr(vllm, "__version__", "9.0.0")
    assert select("moe_runtime")
    with monkeypatch.context() as patch, pytest.raises(ValueError, match=r"gained or lost .*novelty"):
        patch.setattr(modular_kernel.FusedMoEExpertsModular, "apply", lambda self, novelty: None)
        select("moe_runtime")
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="also needs novelty"):
        patch.setattr(experts.MoeRuntimeStandardExperts, "__abstractmethods__", frozenset({"novelty"}))
        select("moe_runtime")
    monkeypatch.delitem(sys.modules, experts.__name__)
    monkeypatch.delattr(modular_kernel, "FusedMoEExpertsModular")
    assert current_platform.get_moe_backends() == {} and "leaves the experts to this release" in lines[0]


def is_ours(layer):
    return layer.routed_experts.quant_method.experts_cls is experts.MoeRuntimeExperts


@pytest.fixture
def any_backend(monkeypatch):
    """vLLM's own choice for 4 bits succeeds, as it does on a GPU."""
    monkeypatch.setattr(
        base.MoEKernelOracle, "try_backend", lambda *args, **options: (base.RequantizationSourceExperts, [])
    )


@pytest.mark.parametrize("name", FORMATS)
def test_the_variable_leaves_4_bits_alone_and_names_the_flag_once(hopper, any_backend, lines, name, monkeypatch):
    def methods():
        with configured("auto"):
            layers = [build(quant_config=FORMATS[name][1](), prefix=f"{index}.experts") for index in range(2)]
        assert not any(map(is_ours, layers))
        return [type(layer.routed_experts.quant_method) for layer in layers]

    theirs = methods()
    assert not lines
    monkeypatch.setenv(switch.VARIABLE, "1")
    assert methods() == theirs
    assert len(lines) == 1 and lines[0].endswith("activations to FP8; --moe-backend moe_runtime asks for that")


@pytest.mark.parametrize("variable", ["0", "1"])
def test_the_flag_takes_4_bits_and_says_that_activations_are_fp8(hopper, lines, variable, monkeypatch):
    monkeypatch.setenv(switch.VARIABLE, variable)
    function, quantization = FORMATS["deepseek"]
    with configured():
        assert is_ours(load(build(quant_config=quantization()), rounded(function)[0]))
    assert len(lines) == 1 and lines[0].endswith("on mxfp4 weights with FP8 activations")


def test_the_variable_leaves_4_bits_to_a_backend_that_is_named(hopper, any_backend, lines, monkeypatch):
    monkeypatch.setenv(switch.VARIABLE, "1")
    with configured("marlin"):
        assert not is_ours(build_gpt_oss(64, 64)) and not lines


def test_another_plugins_layer_stays(monkeypatch):
    monkeypatch.setitem(four_bit.op_registry_oot, "SimpleNamespace", object)
    four_bit.plug_into(SimpleNamespace)
    assert four_bit.op_registry_oot["SimpleNamespace"] is object


def test_4_bits_are_declined_if_the_user_asks_for_other_activations(monkeypatch):
    monkeypatch.setattr(four_bit, "get_current_vllm_config", lambda: SimpleNamespace(model_config=model))
    model = SimpleNamespace(quantization_config=QuantizationConfigArgs(moe=QuantSpec(activation="mxfp8")))
    with configured(), pytest.raises(ValueError, match="--quantization-config asks for activations in"):
        build_gpt_oss(64, 64)


def _with_a_method_of_its_own():
    quantization = FORMATS["deepseek"][1]()
    method = type("Special", (mxfp4.Mxfp4MoEMethod,), {})
    quantization.get_quant_method = lambda layer, prefix: method(layer.moe_config)
    return quantization


@pytest.mark.parametrize(
    ("quantization", "options", "reason"),
    [
        (FORMATS["awq"][1], {"params_dtype": torch.float16}, "dtype is torch.float16"),
        (FORMATS["awq"][1], {"has_bias": True}, "AutoAWQMoEMethod does not load"),
        (FORMATS["deepseek"][1], {"intermediate": 48}, "48 by 256; in mxfp4 both must be multiples of 32"),
        (FORMATS["deepseek"][1], {"activation": "swiglustep"}, "activation is 'swiglustep'"),
        (FORMATS["modelopt"][1], {"strict": True}, "VLLM_STRICT_QUANT_SCHEME"),
        (FORMATS["gptq"][1], {"lora": True}, "LoRA"),
        (compressed_int4(32, bits=8)[1], {}, "integers of 8 bits"),
        (compressed_int4(16)[1], {}, "groups of 16"),
        (_with_a_method_of_its_own, {}, "a method of its own for them, Special"),
    ],
)
def test_the_flag_declines_4_bits_with_the_reason(hopper, quantization, options, reason, monkeypatch):
    options = dict(options)
    monkeypatch.setenv("VLLM_STRICT_QUANT_SCHEME", str(int(options.pop("strict", False))))
    lora = SimpleNamespace(target_modules=None) if options.pop("lora", False) else None
    with configured() as config, pytest.raises(ValueError, match=reason):
        config.lora_config = lora
        build(quant_config=quantization(), **options)


@pytest.mark.parametrize("quantization", [block_fp8, compressed_int4(32, bits=8)[1], _with_a_method_of_its_own])
def test_the_variable_names_the_flag_for_no_other_weights(hopper, any_backend, lines, quantization, monkeypatch):
    monkeypatch.setenv(switch.VARIABLE, "1")
    with configured("auto"):
        build(quant_config=quantization())
    assert not lines


def _failing_without_a_backend(exception):
    quantization = block_fp8()
    theirs = quantization.get_quant_method

    def get_quant_method(layer, prefix):
        if is_requantization_source():
            raise exception("no backend")
        return theirs(layer, prefix)

    quantization.get_quant_method = get_quant_method
    return quantization


def test_a_method_that_needs_a_backend_gets_one_and_a_fault_is_raised():
    for refusal in ValueError, NotImplementedError:
        with configured():
            assert is_ours(build(quant_config=_failing_without_a_backend(refusal)))
    with configured(), pytest.raises(TypeError, match="no backend"):
        build(quant_config=_failing_without_a_backend(TypeError))


@pytest.fixture
def linear_layer(hopper, monkeypatch):
    from vllm.model_executor.layers.linear import ReplicatedLinear

    candidates, platform = kernels._POSSIBLE_FP8_BLOCK_KERNELS, current_platform._enum
    monkeypatch.setitem(candidates, platform, list(candidates[platform]))
    linear.install()
    linear.install()
    assert candidates[platform].count(linear.MoeRuntimeLinearKernel) == 1

    def make(weights, prefix=""):
        options = {"quant_config": block_fp8(), "params_dtype": torch.bfloat16, "return_bias": False}
        layer = ReplicatedLinear(H, 200, prefix=prefix, **options)
        layer.weight.data, layer.weight_scale_inv.data = weights
        layer.bias.normal_()
        layer.quant_method.process_weights_after_loading(layer)
        return layer

    torch.set_default_dtype(torch.bfloat16)  # as vLLM does while it builds a model
    with configured() as config:
        config.model_config = SimpleNamespace(dtype=torch.bfloat16, quantization_config=None)
        yield make
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("scales", [torch.float32, torch.float8_e8m0fnu])
def test_linear_layers_run_on_our_gemm_also_when_compiled(linear_layer, lines, scales):
    values, floats = random_fp8(200, H, block_rows=128)
    layer, x = linear_layer((values, floats.to(scales))), torch.randn(3, 7, H)
    want = x.float() @ numbers((values, floats.to(scales).float()), 128).T + layer.bias
    assert error(layer(x), want) < 0.03 and lines == ["moe-runtime runs the block-FP8 linear layers"]
    assert error(torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)(x), want) < 0.03


@pytest.mark.parametrize("name", ["o_proj", "qkv_proj"])
def test_only_the_layer_after_attention_takes_our_quantiser(linear_layer, name):
    values, scales = random_fp8(200, H, block_rows=128)
    weights = values, scales.float()
    layer, x, graphs = linear_layer(weights, f"layers.0.self_attn.{name}"), torch.randn(3, 7, H), []
    want = x.float() @ numbers(weights, 128).T + layer.bias
    compiled = torch.compile(
        layer, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True, dynamic=True
    )
    assert error(layer(x), want) < 0.03 and error(compiled(x), want) < 0.03
    assert ("moe_runtime.quantize_rows" in graphs[0].code) == (name == "o_proj")


def test_linear_layers_that_are_not_ours_give_the_reason(lines):
    config = SimpleNamespace(out_dtype=torch.bfloat16, weight_quant_key=HALVES[0], activation_quant_key=None)
    assert not linear.MoeRuntimeLinearKernel.is_supported()[0] and "not an NVIDIA GPU" in lines[0]
    assert not linear.MoeRuntimeLinearKernel.can_implement(config)[0] and "128x128" in lines[1]
