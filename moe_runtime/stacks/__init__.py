"""Adapters to trainers and servers. Each imports its stack only when that stack loads it."""
