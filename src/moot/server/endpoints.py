"""Routes other than the A2A operations: they answer in JSON, and refuse in the REST form."""

from collections.abc import Awaitable, Callable
from functools import wraps
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.responses import Response

from moot.protocol.codec import convert, loads
from moot.server import http
from moot.server.binding import presentable
from moot.server.service import Front
from moot.trust.callers import Caller

T = TypeVar("T")
Endpoint = Callable[[Request], Awaitable[Response]]


def endpoint(function: Callable[[Request], Awaitable[Any]]) -> Endpoint:
    @wraps(function)
    async def serve(request: Request) -> Response:
        try:
            answer = await function(request)
        except Exception as error:
            return http.error_response(presentable(error))
        return answer if isinstance(answer, Response) else http.json_response(answer)

    return serve


async def caller_of(front: Front, request: Request) -> Caller:
    """Authenticate and rate-limit, just as for an A2A operation."""
    call = http.http_call(request)
    await front.admit(call)
    return call.caller


async def read_json(request: Request, kind: type[T], limit: int) -> T:
    http.require_json(http.http_call(request))
    return convert(loads(await http.read_body(request, limit)), kind)
