"""Asks a model through pydantic-ai, which is not imported until the first request."""

from moot_agents.model.completion import Completion, ToolCall
from moot_agents.model.model import Model

__all__ = ["Completion", "Model", "ToolCall"]
