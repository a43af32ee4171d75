"""Reads the tables [auth], [policy] and [quotas] of moot.toml."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from msgspec import Struct

from moot.protocol.errors import UsageError
from moot.settings import read_table
from moot.trust.keys import NAME
from moot.trust.oidc import Issuer
from moot.trust.policy import Policy, read_policy
from moot.trust.quotas import Quota, read_quotas

TABLES = ("auth", "policy", "quotas")


class _Auth(Struct, forbid_unknown_fields=True):
    oidc: dict[str, Any] = {}


class Rules(NamedTuple):
    issuers: dict[str, Issuer]
    policy: Policy
    quotas: list[Quota]


def read_rules(document: Mapping[str, Any]) -> Rules | None:
    """None if the file has none of the tables. Raises UsageError at a mistake."""
    if not any(table in document for table in TABLES):
        return None
    issuers = {}
    for name, table in read_table(document.get("auth", {}), _Auth, "moot.toml: auth").oidc.items():
        where = f"moot.toml: auth.oidc.{name}"
        if not NAME.fullmatch(name) or name in ("agent", "cert", "group"):
            raise UsageError(f"{where}: choose a plain name other than agent, cert and group")
        issuers[name] = read_table(table, Issuer, where)
    agents = read_table(document.get("agents", {}), dict[str, Any], "moot.toml: agents")
    policy = read_policy(document.get("policy", {}), issuers, agents)
    return Rules(issuers, policy, read_quotas(document.get("quotas", {}), policy, issuers))
