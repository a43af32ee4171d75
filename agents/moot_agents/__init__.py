"""Ready-made agents, written on Moot's public API."""

from moot_agents.entries import from_entry

__all__ = ["from_entry"]
