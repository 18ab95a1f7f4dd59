"""Small transformers models with random weights."""

from moe_runtime.testing.tiny import FAMILIES, tiny_model
from moe_runtime.testing.tiny import save_tiny_model as save_checkpoint

__all__ = ["FAMILIES", "save_checkpoint", "tiny_model"]
