"""Checks the parts of moot.toml that the gateway reads."""

from collections.abc import Mapping
from typing import Any

from moot.protocol.errors import UsageError
from moot.settings import unknown_name
from moot_gateway.features import FEATURES


def read(document: Mapping[str, Any]) -> Mapping[str, Any]:
    """Check the file, or raise UsageError. It starts nothing, so `moot up` can call it first."""
    known = {"agents", "settings", *(table for feature in FEATURES for table in feature.tables)}
    for table in document:
        if table not in known:
            raise UsageError(f"moot.toml: {unknown_name('table', table, known)}")
    for feature in FEATURES:
        if feature.check is not None:
            feature.check(document)
    return document
