"""Builds a model from a checkpoint, of whose experts each rank reads only its own."""
