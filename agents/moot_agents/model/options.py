"""Reads the `model` value of an entry. docs/guides/models.md describes each key."""

from typing import Any, Literal

from msgspec import Struct

from moot.kit import (
    REFERENCE,
    Count,
    Seconds,
    Span,
    UsageError,
    check_url,
    read_table,
    unknown_name,
)
from moot_agents.prices import FREE, Price

EXAMPLE_URL = "http://localhost:8080/v1"
Api = Literal["chat", "responses", "anthropic", "gemini"]
# The fields of a chat completion request that pydantic-ai translates, by its names for them.
SETTINGS = {
    "max_tokens": "max_tokens",
    "max_completion_tokens": "max_tokens",
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "seed": "seed",
    "stop": "stop_sequences",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "parallel_tool_calls": "parallel_tool_calls",
    "tool_choice": "tool_choice",
    "reasoning_effort": "thinking",
}
_SET_BY_US = ("model", "messages", "tools", "stream", "n")


class ModelOptions(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    name: str
    api: Api | None = None
    url: str = ""
    key: str = ""
    headers: dict[str, str] = {}
    parameters: dict[str, Any] = {}
    context_tokens: Count = 32_000
    stream: bool = True
    timeout: Seconds = 300
    retry_for: Span = 60
    cache: Span = 0
    price: Price = FREE


def read_options(value: Any, where: str) -> ModelOptions:
    options = read_table({"name": value} if isinstance(value, str) else value, ModelOptions, where)
    if not options.name.strip():
        raise UsageError(f"{where}: name: give the model's name, as its endpoint knows it")
    if options.url and not REFERENCE.search(options.url):
        check_url(options.url, where, EXAMPLE_URL)
    for name in _SET_BY_US:
        if name in options.parameters:
            raise UsageError(f"{where}: parameters: `{name}` is set for each request; remove it")
    if options.api == "gemini" and (unknown := options.parameters.keys() - SETTINGS.keys()):
        raise UsageError(
            f"{where}: parameters: {unknown_name('parameter', min(unknown), SETTINGS)}"
        )
    return options
