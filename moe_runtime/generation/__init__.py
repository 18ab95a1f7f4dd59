"""Greedy generation: what is behind `moe-runtime generate`."""
