"""The fused function behind `--moe-runner-backend moe_runtime`.

It keeps no tensor. Each call takes its weights from SGLang and its scratch memory from torch's allocator, so SGLang
may move experts, update weights and release memory without telling us.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from sglang.srt.distributed.device_communicators.pynccl_allocator import use_symmetric_memory
from sglang.srt.layers.dp_attention import is_allocation_symmetric
from sglang.srt.layers.moe.token_dispatcher import deepep, standard
from sglang.srt.runtime_context import get_parallel
from torch import Tensor

from moe_kernels.activations import Gate
from moe_kernels.formats import Operand
from moe_runtime import expert_mlp, fused_experts
from moe_runtime.stacks.sglang.weights import FourBitStorage, Part, Storage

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


def rows_of(batch: Any) -> Operand:
    values, scales = batch.hidden_states, batch.hidden_states_scale
    return values if scales is None else (values, scales)


def new_output(rows: Tensor, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """In NCCL's symmetric memory, where the collective that follows expects it there."""
    with use_symmetric_memory(get_parallel().tp_group, disabled=not is_allocation_symmetric()):
        return torch.empty(rows.shape, dtype=dtype, device=rows.device)


def _weighted_slots(x: Operand, router_weights: Tensor) -> Operand:
    """[T * k, H]: each token once for each of its slots, times that slot's weight."""
    if isinstance(x, Tensor):
        return (x[:, None] * router_weights[..., None]).flatten(0, 1)
    values, scales = x
    copies = values[:, None].expand(-1, router_weights.shape[1], -1)
    return copies.flatten(0, 1), (scales[:, None] * router_weights[..., None]).flatten(0, 1)


@dataclass(frozen=True)
class Experts:
    """A `MoeRunner.fused_func`: from a dispatcher's output to the input of its combine."""

    activation: str | Gate
    storage: Storage | FourBitStorage

    def __call__(self, batch: Any, quant_info: Any, config: Any) -> Any:
        parts = self.storage.parts(quant_info, config.layer)
        if isinstance(batch, standard.StandardDispatchOutput):
            return standard.StandardCombineInput(self._standard(batch, parts, config))
        # After DeepEP's combine, the model applies the routed scaling factor itself.
        routing = batch.topk_ids, batch.topk_weights
        if isinstance(batch, deepep.DeepEPLLDispatchOutput):
            return deepep.DeepEPLLCombineInput(self._masked(batch, parts), *routing)
        return deepep.DeepEPNormalCombineInput(self._sum(fused_experts, rows_of(batch), parts, *routing), *routing)

    def _standard(self, batch: Any, parts: list[Part], config: Any) -> Tensor:
        """The dispatcher has made the ids local, with -1 for other ranks' experts and for padding."""
        tokens, x, dtype = batch.hidden_states, rows_of(batch), config.params_dtype
        if batch.hidden_states_pre_quant is not None:  # padded, and `tokens` may then be just a place for the output
            values, scales = batch.hidden_states_pre_quant
            x = values[: len(tokens)], scales[: len(tokens)]
        ids, router_weights = batch.topk_output.topk_ids, batch.topk_output.topk_weights
        factor = 1 if config.routed_scaling_factor is None else config.routed_scaling_factor
        if torch.compiler.is_compiling():
            out = None  # the call is then an operator in the graph
        else:
            out = tokens if config.inplace and tokens.dtype == dtype else new_output(tokens, dtype)
        if not config.apply_router_weight_on_input:
            router_weights = router_weights if factor == 1 else router_weights * factor
            return self._sum(fused_experts, x, parts, ids, router_weights, out=out)
        x, factors = _weighted_slots(x, router_weights), router_weights.new_full((ids.numel(), 1), factor)
        if ids.shape[1] == 1:
            return self._sum(fused_experts, x, parts, ids, factors, out=out).to(dtype)
        slots = self._sum(fused_experts, x, parts, ids.reshape(-1, 1), factors)
        sums = slots.unflatten(0, ids.shape).sum(1)
        return sums.to(dtype) if out is None else out.copy_(sums)

    def _masked(self, batch: Any, parts: list[Part]) -> Tensor:
        """[experts, capacity, H] rows. DeepEP's combine applies the router weights."""
        out, expected = new_output(batch.hidden_states), batch.expected_m
        return self._sum(expert_mlp, rows_of(batch), parts, batch.masked_m, out=out, expected_rows=expected)

    def _sum(
        self,
        function: Callable[..., Tensor],
        x: Operand,
        parts: list[Part],
        *routing: Tensor,
        out: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        def run(part: Part, out: Tensor | None) -> Tensor:
            gate_up, down, biases = part
            return function(x, gate_up, down, *routing, activation=self.activation, biases=biases, out=out, **options)

        others = [run(part, None) for part in parts[1:]]  # first, since `out` may be `x`
        result = run(parts[0], out)
        for other in others:
            result += other
        return result
