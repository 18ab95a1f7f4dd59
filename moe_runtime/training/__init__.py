"""What `moe-runtime train` does: data, the training step, checkpoints and the export."""
