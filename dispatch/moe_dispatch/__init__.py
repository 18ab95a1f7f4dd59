"""Moves tokens to their experts and results back: one interface, and one file for each transport."""

from moe_dispatch.interface import Arrived, Dispatcher, ExpertRows, Outgoing, Setup
from moe_dispatch.link import PeerError

__all__ = ["Arrived", "Dispatcher", "ExpertRows", "Outgoing", "PeerError", "Setup"]
