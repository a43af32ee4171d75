"""What the gateway does besides registering and forwarding. Each is a module with:

TABLES     the top-level tables of moot.toml that it reads
check      given the whole file, raises UsageError at a mistake; it starts nothing
install    starts its work on an exit stack, and gives its routes
"""

from collections.abc import Mapping
from contextlib import AsyncExitStack
from importlib import import_module
from typing import TYPE_CHECKING, Any, Protocol, cast

if TYPE_CHECKING:
    from starlette.routing import BaseRoute

    from moot.server.pipeline import RequestPipeline
    from moot_gateway.state import Gateway

_MODULES = (
    "admin.routes",
    "external.routes",
    "router.feature",
    "catalog.routes",
    "ingress.mcp.endpoint",
    "team_cycles",
    "registry.topics",
    "ingress.schedules",
    "traces.routes",
    "console",
)


class Feature(Protocol):
    TABLES: tuple[str, ...]

    def check(self, document: Mapping[str, Any]) -> object: ...

    async def install(
        self, gateway: "Gateway", pipeline: "RequestPipeline", stack: AsyncExitStack
    ) -> "list[BaseRoute]": ...


def features() -> list[Feature]:
    return [cast(Feature, import_module(f"moot_gateway.{name}")) for name in _MODULES]
