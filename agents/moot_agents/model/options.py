"""Reads the `model` value of an entry. docs/guides/models.md describes each key."""

from typing import Any

from msgspec import Struct

from moot.kit import REFERENCE, Count, Seconds, Span, UsageError, check_url, read_table

EXAMPLE_URL = "http://localhost:8080/v1"
_SET_BY_US = ("model", "messages", "tools", "stream", "n")


class ModelOptions(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    name: str
    url: str = ""
    key: str = ""
    headers: dict[str, str] = {}
    parameters: dict[str, Any] = {}
    context_tokens: Count = 32_000
    stream: bool = True
    timeout: Seconds = 300
    retry_for: Span = 60
    cache: Span = 0


def read_options(value: Any, where: str) -> ModelOptions:
    options = read_table({"name": value} if isinstance(value, str) else value, ModelOptions, where)
    if not options.name.strip():
        raise UsageError(f"{where}: name: give the model's name, as its endpoint knows it")
    if options.url and not REFERENCE.search(options.url):
        check_url(options.url, where, EXAMPLE_URL)
    for name in _SET_BY_US:
        if name in options.parameters:
            raise UsageError(f"{where}: parameters: `{name}` is set for each request; remove it")
    return options
