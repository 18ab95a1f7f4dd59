"""torchtitan's routed experts on `expert_mlp`: `--override moe_runtime.stacks.torchtitan.fp8_experts`."""

from dataclasses import dataclass
from typing import Any

import spmd_types
import torch_remat
from torch import Tensor
from torchtitan.config import derive, override
from torchtitan.distributed.spmd_types import maybe_set_sparse_mesh
from torchtitan.models.common.activation import ClampedSwiGLU, SwiGLU
from torchtitan.models.common.linear import GroupedLinear
from torchtitan.models.common.moe import RoutedExperts
from torchtitan.models.gpt_oss.moe import GptOssGroupedLinear

from moe_kernels.activations import Gate
from moe_runtime.mlp.expert_mlp import expert_mlp

__all__ = ["fp8_experts"]


class Fp8Experts(RoutedExperts):
    """Has the submodules, and so the parameters and checkpoints, of its base."""

    @dataclass(kw_only=True, slots=True)
    class Config(RoutedExperts.Config):
        pass

    # torchtitan's sharding rules name these arguments.
    def forward(
        self,
        x_TD: Tensor,
        topk_scores_TK: Tensor,
        topk_expert_ids_TK: Tensor,
        num_local_tokens_per_expert_E: Tensor,
        *,
        padding_mask_T: Tensor | None = None,
    ) -> Tensor:
        routing = topk_scores_TK, topk_expert_ids_TK, num_local_tokens_per_expert_E
        rows, counts, way_back = self.token_dispatcher.dispatch(x_TD, *routing)
        name = "expert_mlp"
        compute = torch_remat.region(
            self._compute, self.remat_region_name(name), recompute=self.remat_should_recompute(name)
        )
        with maybe_set_sparse_mesh():
            y = compute(rows, counts)
            if self.output_postprocess is not None:
                torch_remat.recompute_needs_tensor(y)
                y = self.output_postprocess(y)
        return self.token_dispatcher.combine(y, way_back, x_TD)

    def _compute(self, rows: Tensor, counts: Tensor) -> Tensor:
        w13, w2, function = self.w13, self.w2, self.activation_fn
        gate = Gate(function.alpha, function.limit, shift=1) if isinstance(function, ClampedSwiGLU) else "swiglu"
        with spmd_types.no_typecheck():
            biases = (w13.bias.flatten(1), w2.bias) if isinstance(w2, GptOssGroupedLinear) else None
            y = expert_mlp(rows, w13.weight.flatten(1, 2), w2.weight, counts, activation=gate, biases=biases)
            y = y.to(rows.dtype)
        if spmd_types.is_type_checking():
            spmd_types.assert_type_like(y, rows)
        return y


def _check_kind(config: Any, *kinds: Any) -> Any:
    """The one of these classes that it builds. A subclass may compute something else."""
    for kind in kinds:
        if type(config) is kind.Config:
            return kind
    names = " or ".join(kind.__name__ for kind in kinds)
    raise ValueError(f"the experts have a {type(config).__qualname__}; fp8_experts needs a plain {names}")


@override(target=RoutedExperts.Config, description="Routed experts in FP8, on moe-runtime's kernels")
def fp8_experts(config: Any) -> Any:
    """Raises for experts that compute anything but SwiGLU or its clamped form, with or without gpt-oss's biases."""
    _check_kind(config, RoutedExperts)
    _check_kind(config.activation_fn, SwiGLU, ClampedSwiGLU)
    _check_kind(config.w2, _check_kind(config.w13, GroupedLinear, GptOssGroupedLinear))
    return derive(config, Fp8Experts.Config)
