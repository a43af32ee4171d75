"""Ready-made agents, written on Moot's public API."""

from typing import TYPE_CHECKING

from moot.lazy import importer

if TYPE_CHECKING:
    from moot_agents.entries import from_entry
    from moot_agents.model_agent import ModelAgent

__all__ = ["ModelAgent", "from_entry"]

if not TYPE_CHECKING:
    __getattr__ = importer(__name__, {"ModelAgent": "model_agent", "from_entry": "entries"})
