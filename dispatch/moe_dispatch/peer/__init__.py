"""The `peer` transport: stores into the memory of a node's other GPUs."""
