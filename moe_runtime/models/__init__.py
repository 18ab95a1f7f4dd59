"""Runs the experts of a transformers model on this runtime."""
