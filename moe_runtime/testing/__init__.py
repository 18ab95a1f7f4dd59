"""Checks that you can run on your own transport or cluster."""

from moe_runtime.testing.conformance import conform

__all__ = ["conform"]
