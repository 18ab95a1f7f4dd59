"""Brings a trainer's weights to a serving group."""
