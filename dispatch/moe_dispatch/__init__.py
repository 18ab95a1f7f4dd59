"""Moves tokens to their experts and results back: one interface, and one folder for each transport."""

from moe_dispatch.communicator import PeerError
from moe_dispatch.interface import Arrived, Dispatcher, ExpertRows, Outgoing, Setup

__all__ = ["Arrived", "Dispatcher", "ExpertRows", "Outgoing", "PeerError", "Setup"]
