"""Compiles the CUDA sources with NVRTC, caches the binaries and launches them. Needs `cuda-bindings`."""
