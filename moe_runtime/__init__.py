"""An expert-parallel Mixture-of-Experts runtime on FP8 grouped GEMMs."""

from importlib import import_module
from typing import TYPE_CHECKING

from moe_runtime.version import __version__

__all__ = [
    "Cluster",
    "Dispatcher",
    "Experts",
    "Gate",
    "Int4",
    "Mxfp4",
    "Nvfp4",
    "PeerError",
    "PendingCall",
    "RankError",
    "Workspace",
    "__version__",
    "attach",
    "clip_grad_norm_",
    "data_parallel",
    "expert_mlp",
    "fused_experts",
    "load_model",
    "parallelize",
    "query_fused_experts",
    "regroup",
    "save_model",
    "select_experts",
    "sync_weights",
    "uneven_batches",
    "use_layout",
]

# Each name loads on first use, so that the command handles Ctrl-C before it spends seconds importing torch.
_HOMES = {
    "Cluster": "moe_runtime.cluster.cluster",
    "RankError": "moe_runtime.cluster.watch",
    "Dispatcher": "moe_dispatch",
    "Experts": "moe_runtime.layer.experts",
    "Gate": "moe_kernels.activations",
    "Int4": "moe_kernels.four_bit",
    "Mxfp4": "moe_kernels.four_bit",
    "Nvfp4": "moe_kernels.four_bit",
    "PeerError": "moe_dispatch",
    "PendingCall": "moe_runtime.layer.pending",
    "Workspace": "moe_scheduling",
    "attach": "moe_runtime.parallel.tools.attach",
    "clip_grad_norm_": "moe_runtime.parallel.gradient_norm",
    "data_parallel": "moe_runtime.parallel.ddp",
    "expert_mlp": "moe_runtime.mlp.expert_mlp",
    "fused_experts": "moe_runtime.mlp.fused_experts",
    "load_model": "moe_runtime.loading.model",
    "parallelize": "moe_runtime.models.parallelize",
    "query_fused_experts": "moe_runtime.mlp.fused_experts",
    "regroup": "moe_runtime.parallel.regroup",
    "save_model": "moe_runtime.models.saving.model",
    "select_experts": "moe_kernels",
    "sync_weights": "moe_runtime.parallel.sync.transfer",
    "uneven_batches": "moe_runtime.parallel.uneven",
    "use_layout": "moe_runtime.models.parallelize",
}

if TYPE_CHECKING:
    from moe_dispatch import Dispatcher, PeerError
    from moe_kernels import select_experts
    from moe_kernels.activations import Gate
    from moe_kernels.four_bit import Int4, Mxfp4, Nvfp4
    from moe_runtime.cluster.cluster import Cluster
    from moe_runtime.cluster.watch import RankError
    from moe_runtime.layer.experts import Experts
    from moe_runtime.layer.pending import PendingCall
    from moe_runtime.loading.model import load_model
    from moe_runtime.mlp.expert_mlp import expert_mlp
    from moe_runtime.mlp.fused_experts import fused_experts, query_fused_experts
    from moe_runtime.models.parallelize import parallelize, use_layout
    from moe_runtime.models.saving.model import save_model
    from moe_runtime.parallel.ddp import data_parallel
    from moe_runtime.parallel.gradient_norm import clip_grad_norm_
    from moe_runtime.parallel.regroup import regroup
    from moe_runtime.parallel.sync.transfer import sync_weights
    from moe_runtime.parallel.tools.attach import attach
    from moe_runtime.parallel.uneven import uneven_batches
    from moe_scheduling import Workspace
else:

    def __getattr__(name: str) -> object:
        if name == "testing":
            return import_module("moe_runtime.testing")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = value = getattr(import_module(_HOMES[name]), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
