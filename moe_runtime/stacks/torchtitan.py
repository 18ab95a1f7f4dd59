"""torchtitan's routed experts on `expert_mlp`: `--override moe_runtime.stacks.torchtitan.fp8_experts`."""

from dataclasses import dataclass
from typing import Any

import spmd_types
import torch_remat
from torch import Tensor
from torchtitan.config import derive, override
from torchtitan.distributed.spmd_types import maybe_set_sparse_mesh
from torchtitan.models.common.activation import SwiGLU
from torchtitan.models.common.linear import GroupedLinear
from torchtitan.models.common.moe import RoutedExperts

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
        with spmd_types.no_typecheck():
            y = expert_mlp(rows, self.w13.weight.flatten(1, 2), self.w2.weight, counts).to(rows.dtype)
        if spmd_types.is_type_checking():
            spmd_types.assert_type_like(y, rows)
        return y


@override(target=RoutedExperts.Config, description="Routed experts in FP8, on moe-runtime's kernels")
def fp8_experts(config: Any) -> Any:
    """Raises for experts that compute anything but plain SwiGLU."""
    parts = [
        (config, RoutedExperts),
        (config.w13, GroupedLinear),
        (config.w2, GroupedLinear),
        (config.activation_fn, SwiGLU),
    ]
    for part, kind in parts:
        if type(part) is not kind.Config:
            raise ValueError(f"the experts have a {type(part).__qualname__}; fp8_experts needs a plain {kind.__name__}")
    return derive(config, Fp8Experts.Config)
