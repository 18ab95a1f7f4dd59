"""For your own tests: Ray nodes on this machine with faults to inject, a tiny model, and the conformance suite."""

from moe_runtime.testing.conformance import conform
from moe_runtime.testing.nodes import LocalNodes, local_cluster
from moe_runtime.testing.tiny import save_tiny_model, tiny_model

__all__ = ["LocalNodes", "conform", "local_cluster", "save_tiny_model", "tiny_model"]
