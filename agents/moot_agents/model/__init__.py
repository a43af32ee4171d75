"""Asks a model at an OpenAI-compatible endpoint. Importing this does not import `openai`."""

from moot_agents.model.completion import Completion, ToolCall
from moot_agents.model.model import Model

__all__ = ["Completion", "Model", "ToolCall"]
