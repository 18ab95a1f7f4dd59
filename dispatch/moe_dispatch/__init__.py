"""Moves tokens to their experts and results back: one interface, and one file for each transport."""

from moe_dispatch.link import PeerError

__all__ = ["PeerError"]
