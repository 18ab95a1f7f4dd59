"""A group of Ray actors that are the ranks of one process group."""
