"""The `collective` transport: all-to-all on NCCL or gloo."""
