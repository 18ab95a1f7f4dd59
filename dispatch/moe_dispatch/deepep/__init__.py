"""Adapters to DeepEP's three modes."""
