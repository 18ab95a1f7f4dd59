"""Saves a parallelized model as an ordinary transformers checkpoint."""
