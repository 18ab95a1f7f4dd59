"""The fused function behind `--moe-runner-backend moe_runtime`.

It keeps no tensor. Each call takes its weights from SGLang and its scratch memory from torch's allocator, so SGLang
may move experts, update weights and release memory without telling us.
"""

from dataclasses import dataclass
from typing import Any

import torch
from sglang.srt.distributed.device_communicators.pynccl_allocator import use_symmetric_memory
from sglang.srt.layers.dp_attention import is_allocation_symmetric
from sglang.srt.layers.moe.token_dispatcher import deepep, standard
from sglang.srt.runtime_context import get_parallel
from torch import Tensor

from moe_kernels.activations import Gate
from moe_kernels.formats import Operand, Quantized
from moe_runtime import expert_mlp, fused_experts

_ROWS, _ROUTING = {"hidden_states", "hidden_states_scale"}, {"topk_ids", "topk_weights"}
_KNOWN_FIELDS = {
    standard.StandardDispatchOutput: _ROWS | {"topk_output", "hidden_states_pre_quant"},
    deepep.DeepEPNormalDispatchOutput: _ROWS | _ROUTING | {"num_recv_tokens_per_expert"},
    deepep.DeepEPLLDispatchOutput: _ROWS | _ROUTING | {"masked_m", "expected_m", "per_token_scale"},  # for NVFP4
}


def unsupported_dispatch() -> str | None:
    """What this release's dispatchers may hand a runner that we would overlook."""
    for output, known in _KNOWN_FIELDS.items():
        if new := set(output._fields) - known:
            return f"this release's {output.__name__} has gained {', '.join(sorted(new))}"
    return None


def weights_of(quant_info: Any) -> tuple[Quantized, Quantized]:
    return (quant_info.w13_weight, quant_info.w13_scale), (quant_info.w2_weight, quant_info.w2_scale)


def rows_of(batch: Any) -> Operand:
    values, scales = batch.hidden_states, batch.hidden_states_scale
    return values if scales is None else (values, scales)


def new_output(rows: Tensor) -> Tensor:
    """In NCCL's symmetric memory, where the collective that follows expects it there."""
    with use_symmetric_memory(get_parallel().tp_group, disabled=not is_allocation_symmetric()):
        return torch.empty(rows.shape, dtype=torch.bfloat16, device=rows.device)


@dataclass(frozen=True)
class Experts:
    """A `MoeRunner.fused_func`: from a dispatcher's output to the input of its combine."""

    activation: str | Gate

    def __call__(self, batch: Any, quant_info: Any, config: Any) -> Any:
        if isinstance(batch, standard.StandardDispatchOutput):
            return standard.StandardCombineInput(self._standard(batch, weights_of(quant_info), config))
        # After DeepEP's combine, the model applies the routed scaling factor itself.
        routing = batch.topk_ids, batch.topk_weights
        if isinstance(batch, deepep.DeepEPLLDispatchOutput):
            return deepep.DeepEPLLCombineInput(self._masked(batch, weights_of(quant_info)), *routing)
        sums = fused_experts(rows_of(batch), *weights_of(quant_info), *routing, activation=self.activation)
        return deepep.DeepEPNormalCombineInput(sums, *routing)

    def _standard(self, batch: Any, weights: tuple[Quantized, Quantized], config: Any) -> Tensor:
        """The dispatcher has made the ids local, with -1 for other ranks' experts and for padding."""
        tokens, x = batch.hidden_states, rows_of(batch)
        if batch.hidden_states_pre_quant is not None:  # padded, and `tokens` may then be just a place for the output
            values, scales = batch.hidden_states_pre_quant
            x = values[: len(tokens)], scales[: len(tokens)]
        ids, router_weights = batch.topk_output.topk_ids, batch.topk_output.topk_weights
        if config.routed_scaling_factor not in (None, 1):
            router_weights = router_weights * config.routed_scaling_factor
        if torch.compiler.is_compiling():
            out = None  # the call is then an operator in the graph
        else:
            out = tokens if config.inplace and tokens.dtype == torch.bfloat16 else new_output(tokens)
        return fused_experts(x, *weights, ids, router_weights, activation=self.activation, out=out)

    def _masked(self, batch: Any, weights: tuple[Quantized, Quantized]) -> Tensor:
        """[experts, capacity, H] rows. DeepEP's combine applies the router weights."""
        out, counts, expected = new_output(batch.hidden_states), batch.masked_m, batch.expected_m
        return expert_mlp(rows_of(batch), *weights, counts, out=out, expected_rows=expected, activation=self.activation)
