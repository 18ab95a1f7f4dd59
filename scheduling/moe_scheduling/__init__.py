"""Decisions and memory: where experts live, which layout a call takes, and scratch space. Sends nothing."""

from moe_scheduling.planning import plan_placement
from moe_scheduling.workspace import Workspace

__all__ = ["Workspace", "plan_placement"]
