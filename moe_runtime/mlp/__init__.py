"""The experts on one rank: the compute path, `expert_mlp` and `fused_experts`."""
