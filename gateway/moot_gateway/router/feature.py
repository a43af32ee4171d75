"""The router as a feature: it reads the [router] table."""

from collections.abc import Mapping
from contextlib import AsyncExitStack
from typing import Any

from starlette.routing import BaseRoute

from moot.server.pipeline import RequestPipeline
from moot.settings import read_table
from moot_gateway.router.choice import Config
from moot_gateway.router.service import Router
from moot_gateway.state import Gateway

TABLES = ("router",)


def check(document: Mapping[str, Any]) -> Config:
    return read_table(document.get("router", {}), Config, "moot.toml: [router]")


async def install(
    gateway: Gateway, pipeline: RequestPipeline, stack: AsyncExitStack
) -> list[BaseRoute]:
    gateway.router = Router(gateway, check(gateway.config))
    return []
