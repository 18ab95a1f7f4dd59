"""Compiles the CUDA sources with NVRTC, caches the binaries and launches them.

Only `compiler` and `driver` need `cuda-bindings`.
"""
