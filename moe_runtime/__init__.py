"""An expert-parallel Mixture-of-Experts runtime on FP8 grouped GEMMs."""

from moe_dispatch import PeerError
from moe_runtime.experts import Experts
from moe_runtime.mlp import expert_mlp
from moe_runtime.models import parallelize, use_layout
from moe_runtime.version import __version__
from moe_scheduling import Workspace

__all__ = ["Experts", "PeerError", "Workspace", "__version__", "expert_mlp", "parallelize", "use_layout"]
