"""The model runner that `generate` and `serve` share, and what is behind `moe-runtime generate`."""
