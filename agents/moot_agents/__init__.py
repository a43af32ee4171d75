"""Ready-made agents, written on Moot's public API."""

from typing import TYPE_CHECKING

from moot._utils.lazy import importer
from moot_agents.entries import from_entry

if TYPE_CHECKING:
    from moot_agents.adapters.langgraph import from_langgraph, langgraph_tools
    from moot_agents.adapters.openai_agents import from_openai_agent, openai_agent_tools
    from moot_agents.model_agent import ModelAgent

__all__ = [
    "ModelAgent",
    "from_entry",
    "from_langgraph",
    "from_openai_agent",
    "langgraph_tools",
    "openai_agent_tools",
]

_HOMES = {
    "ModelAgent": "model_agent",
    "from_langgraph": "adapters.langgraph",
    "from_openai_agent": "adapters.openai_agents",
    "langgraph_tools": "adapters.langgraph",
    "openai_agent_tools": "adapters.openai_agents",
}
_EXTRAS = {"adapters.langgraph": "langgraph", "adapters.openai_agents": "openai-agents"}

if not TYPE_CHECKING:
    __getattr__ = importer(__name__, _HOMES, _EXTRAS)
