"""The experts classes behind `--moe-backend moe_runtime`.

They keep no tensor. Each call takes its weights and its scratch memory from vLLM, which may therefore move experts,
reload weights and sleep without telling us.
"""

import functools
import inspect
import logging
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import topk_weight_and_reduce as reductions
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEActivationFormat, FusedMoEExpertsModular

from moe_kernels.formats import BLOCK
from moe_runtime import Workspace, expert_mlp, fused_experts, query_fused_experts
from moe_runtime.stacks.vllm import features, layouts, leaving_to_vllm, log_once, support
from moe_runtime.stacks.vllm.four_bit_layouts import FourBitTensors

Shape = tuple[int, ...]

_query = functools.lru_cache(maxsize=4096)(query_fused_experts)  # vLLM asks twice in each layer's call


class _EitherFormat:
    """vLLM expects one format for each name, and asks the class for it before it says which one a layer has."""

    @staticmethod
    def is_superset(wanted: Any) -> bool:
        return bool(_class_for(wanted.is_batched).activation_format().is_superset(wanted))


class MoeRuntimeExperts(FusedMoEExpertsModular):
    """What vLLM selects. Building it gives the subclass for the layer's format."""

    def __new__(cls, moe_config: Any = None, quant_config: Any = None, max_num_tokens: Any = None, **_: Any) -> Any:
        return super().__new__(_class_for(max_num_tokens is not None) if cls is MoeRuntimeExperts else cls)

    def __init__(
        self, moe_config: Any, quant_config: Any, max_num_tokens: int | None = None, num_dispatchers: int | None = None
    ) -> None:
        super().__init__(moe_config, quant_config, max_num_tokens, num_dispatchers)
        if reason := features.unsupported_activation(moe_config.activation, self.activation_config):
            raise ValueError(f"moe-runtime cannot run these experts: {reason}")
        self._activation = features.activation_for(moe_config.activation, self.activation_config)
        line = f"moe-runtime runs the experts, in the {moe_config.activation_format.name} format"
        if isinstance(quant_config, FourBitTensors):
            line += f", on {quant_config.weight_format} weights with FP8 activations"
        reason = support.untuned_reason(moe_config, self._activation)
        log_once(logging.INFO, f"{line}, but not on its tuned kernels: {reason}" if reason else line)

    @staticmethod
    def prepare_fp8_weights(layer: Any, *tensors: Any) -> tuple[Tensor, ...]:
        return layouts.prepare(layer, *tensors)

    def process_weights_after_loading(self, layer: Any) -> None:
        with leaving_to_vllm("the router"):
            from moe_runtime.stacks.vllm import router

            router.take(layer.layer_name)

    @staticmethod
    def activation_format() -> Any:
        return _EitherFormat

    @staticmethod
    def is_supported_config(
        cls: Any, moe_config: Any, weight_key: Any, activation_key: Any, activation_format: Any
    ) -> tuple[bool, str | None]:
        reason = support.unsupported_layer(moe_config, weight_key, activation_key)
        reason = reason or unsupported_by_vllm(
            moe_config, layouts.stored_key(weight_key), activation_key, activation_format
        )
        return reason is None, reason

    @staticmethod
    def executed_activation_key(weight_key: Any, activation_key: Any) -> Any:
        """Also where the checkpoint names one scale for each token, which is coarser."""
        return layouts.TOKEN_BLOCKS

    @staticmethod
    def _supports_quant_scheme(weight_key: Any, activation_key: Any) -> bool:
        """Under the flag, vLLM pads a rank's part to whole blocks unless this takes the refined ones."""
        is_refined = weight_key == layouts.HALF_BLOCKS and layouts.stored_key(weight_key) == layouts.BLOCKS
        return is_refined or weight_key in (layouts.BLOCKS, layouts.ROWS)

    @staticmethod
    def _supports_activation(activation: Any) -> bool:
        return activation.value in features.ACTIVATIONS

    # `unsupported_layer` judges the first two, as it can give a reason.
    _supports_current_device = _supports_parallel_config = staticmethod(lambda *_: True)
    _supports_no_act_and_mul = _supports_expert_bias = _supports_batch_invariance = staticmethod(lambda: True)

    @property
    def post_gemm2_hook(self) -> None:
        return None

    @post_gemm2_hook.setter
    def post_gemm2_hook(self, hook: Any) -> None:
        if hook is not None:
            raise NotImplementedError(
                "this model works on each expert's output before their sum, which moe-runtime does not keep; "
                "pass --moe-backend triton"
            )

    @property
    def _biases(self) -> tuple[Tensor, Tensor] | None:
        return None if self.w1_bias is None and self.w2_bias is None else (self.w1_bias, self.w2_bias)

    def _weights(self, w1: Tensor, w2: Tensor) -> tuple[Any, Any]:
        if isinstance(self.quant_config, FourBitTensors):
            return self.quant_config.weights(w1, w2)
        return layouts.gate_and_up(w1, self.w1_scale, w2.shape[2]), (w2, self.w2_scale)

    def _shapes(self, nbytes: int, output: Shape) -> tuple[Shape, Shape, Shape]:
        """vLLM lays the output over the first of its two workspaces, so ours is the second. It counts in BF16."""
        return (0,), (-(-nbytes // torch.bfloat16.itemsize),), output


class MoeRuntimeStandardExperts(MoeRuntimeExperts):
    """Tokens and their routing. Rows whose ids are all -1 may hold anything."""

    @staticmethod
    def activation_format() -> Any:
        return FusedMoEActivationFormat.PaddedStandard

    @property
    def expects_unquantized_inputs(self) -> bool:
        """Quantising them ourselves saves a launch, but tokens that travel to other ranks are better sent as FP8."""
        parallel = self.moe_config.moe_parallel_config
        in_our_blocks = self.block_shape == [BLOCK, BLOCK] and not self.moe_config.hidden_dim % BLOCK
        travel = parallel.dp_size > 1 or parallel.use_all2all_kernels
        return not (travel and (in_our_blocks or self.per_act_token_quant))

    def finalize_weight_and_reduce_impl(self) -> Any:
        return reductions.TopKWeightAndReduceNoOP()

    def workspace_shapes(
        self, M: int, N: int, K: int, topk: int, global_num_experts: int, local_num_experts: int, *_: Any, **__: Any
    ) -> tuple[Shape, Shape, Shape]:
        sizes = M, topk, local_num_experts, K, self.adjust_N_for_activation(N, self.moe_config.activation)
        answer = _query(*sizes, activation=self._activation, bias=bool(self._biases), device=self.moe_config.device)
        return self._shapes(answer.workspace_bytes, (M, K))

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        *,
        expert_map: Tensor | None,
        a1q_scale: Tensor | None,
        workspace2: Tensor,
        apply_router_weight_on_input: bool,
        **unused: Any,
    ) -> None:
        fused_experts(
            layouts.rows_of(hidden_states, a1q_scale),
            *self._weights(w1, w2),
            topk_ids,
            torch.ones_like(topk_weights) if apply_router_weight_on_input else topk_weights,
            expert_map=expert_map,
            activation=self._activation,
            biases=self._biases,
            out=output,
            workspace=Workspace.over(workspace2),
        )


class MoeRuntimeBatchedExperts(MoeRuntimeExperts):
    """[experts, capacity, H] rows, as from DeepEP's low-latency mode. vLLM applies the router weights."""

    @staticmethod
    def activation_format() -> Any:
        return FusedMoEActivationFormat.BatchedExperts

    def finalize_weight_and_reduce_impl(self) -> Any:
        return reductions.TopKWeightAndReduceDelegate()

    def workspace_shapes(
        self, M: int, N: int, K: int, topk: int, global_num_experts: int, local_num_experts: int, *_: Any, **__: Any
    ) -> tuple[Shape, Shape, Shape]:
        sizes = local_num_experts * M, K, self.adjust_N_for_activation(N, self.moe_config.activation)
        nbytes = Workspace.bytes_for_rows(*sizes, activation=self._activation, bias=bool(self._biases))
        return self._shapes(nbytes, (local_num_experts, M, K))

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        *,
        global_num_experts: int,
        a1q_scale: Tensor | None,
        workspace2: Tensor,
        expert_tokens_meta: Any,
        **unused: Any,
    ) -> None:
        expert_mlp(
            layouts.rows_of(hidden_states, a1q_scale),
            *self._weights(w1, w2),
            expert_tokens_meta.expert_num_tokens[: len(w1)],
            out=output,
            workspace=Workspace.over(workspace2),
            expected_rows=-(-topk_ids.numel() * self.num_dispatchers // global_num_experts),
            activation=self._activation,
            biases=self._biases,
        )


def _class_for(is_batched: bool) -> Any:
    return MoeRuntimeBatchedExperts if is_batched else MoeRuntimeStandardExperts


def unsupported_by_vllm(moe_config: Any, weight_key: Any, activation_key: Any, activation_format: Any) -> str | None:
    """vLLM's own questions turn down LoRA, and whatever a later release makes classes opt in to."""
    chosen = _class_for(activation_format.is_batched)
    if inspect.isabstract(chosen):
        return f"this vLLM also needs {', '.join(sorted(chosen.__abstractmethods__))} of an experts class"
    if reason := features.unsupported_interface(FusedMoEExpertsModular):
        return reason
    ask = FusedMoEExpertsModular.is_supported_config
    is_supported, why = ask(chosen, moe_config, weight_key, activation_key, activation_format)
    return None if is_supported else str(why)
