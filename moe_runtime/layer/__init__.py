"""`Experts`: one MoE layer over the ranks of a group."""
