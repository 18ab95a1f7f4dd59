"""Data parallelism beside expert parallelism, and weight sync from a trainer to a server."""
