"""Fits accelerate and `Trainer` to a model whose ranks hold different experts."""
