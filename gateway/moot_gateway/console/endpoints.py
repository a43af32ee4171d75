"""Holds what the console's JSON routes share."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from moot.protocol.codec import invalid
from moot.server import endpoints
from moot.server.bindings.http import json_response
from moot.server.endpoints import caller_of, endpoint
from moot.server.pipeline import RequestPipeline
from moot.trust.callers import ANONYMOUS, Caller

T = TypeVar("T")
Handler = Callable[[Caller, Request], Awaitable[Any]]

_HEADERS = {"cache-control": "no-store", "x-content-type-options": "nosniff"}


def route(pipeline: RequestPipeline | None, address: str, handler: Handler) -> Route:
    """Return a route that answers in JSON.

    `address` is a verb and a path. With no `pipeline`, the route takes no credentials.
    """
    verb, path = address.split()

    async def serve(request: Request) -> Response:
        caller = await caller_of(pipeline, request) if pipeline else ANONYMOUS
        return json_response(await handler(caller, request), headers=_HEADERS)

    return Route(path, endpoint(serve), methods=[verb])


def read_query(request: Request, kind: type[T]) -> T:
    for name, value in request.query_params.items():
        if "\0" in value:  # PostgreSQL's text cannot hold one.
            raise invalid(name[:50], "it holds a null character")
    return endpoints.read_query(request, kind)
