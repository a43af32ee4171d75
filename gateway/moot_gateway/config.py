"""The parts of moot.toml that are the gateway's."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from moot.settings import read_table


class Config(Struct, forbid_unknown_fields=True):
    agents: dict[str, dict[str, Any]] = {}
    settings: dict[str, Any] = {}


def read(document: Mapping[str, Any]) -> Config:
    """Check the file, or raise UsageError. It starts nothing, so `moot up` can call it first."""
    return read_table(document, Config, "moot.toml")
