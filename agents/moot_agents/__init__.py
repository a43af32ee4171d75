"""This package has the ready-made kinds of agent. It imports only `moot` and `moot.kit`."""

from typing import TYPE_CHECKING

from moot.kit import importer
from moot_agents.entries import from_entry

if TYPE_CHECKING:
    from moot_agents.adapters.executor.agent import from_executor
    from moot_agents.adapters.langgraph.agent import from_langgraph, langgraph_tools
    from moot_agents.adapters.openai_agents.agent import from_openai_agent, openai_agent_tools
    from moot_agents.model.agent import ModelAgent

__all__ = [
    "ModelAgent",
    "from_entry",
    "from_executor",
    "from_langgraph",
    "from_openai_agent",
    "langgraph_tools",
    "openai_agent_tools",
]

_HOMES = {
    "ModelAgent": "model.agent",
    "from_executor": "adapters.executor.agent",
    "from_langgraph": "adapters.langgraph.agent",
    "from_openai_agent": "adapters.openai_agents.agent",
    "langgraph_tools": "adapters.langgraph.agent",
    "openai_agent_tools": "adapters.openai_agents.agent",
}
_EXTRAS = {
    "adapters.executor.agent": "a2a-sdk",
    "adapters.langgraph.agent": "langgraph",
    "adapters.openai_agents.agent": "openai-agents",
}

if not TYPE_CHECKING:
    __getattr__ = importer(__name__, _HOMES, _EXTRAS)
