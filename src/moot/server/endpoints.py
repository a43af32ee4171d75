"""Helps to write routes other than the A2A operations, which answer and refuse as REST does."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, TypeVar

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from moot.protocol.codec import convert, explain, invalid, loads
from moot.protocol.errors import Forbidden, Unauthenticated, UsageError
from moot.server.bindings import http
from moot.server.errors import presentable
from moot.server.pipeline import RequestPipeline
from moot.server.service import CallContext
from moot.trust.callers import Caller

T = TypeVar("T")
Endpoint = Callable[[Request], Awaitable[Response]]
_ADMITTED = "moot.admitted"


def endpoint(function: Callable[[Request], Awaitable[Any]]) -> Endpoint:
    @wraps(function)
    async def serve(request: Request) -> Response:
        try:
            answer = await function(request)
        except Exception as error:
            if isinstance(error, Forbidden | Unauthenticated) and _ADMITTED in request.scope:
                pipeline, call = request.scope[_ADMITTED]
                pipeline.refused(call, error, f"{request.method} {request.scope['path']}")
            return http.error_response(presentable(error))
        return answer if isinstance(answer, Response) else http.json_response(answer)

    return serve


async def admitted(
    pipeline: RequestPipeline, request: Request, *, token_only: bool = False
) -> CallContext:
    """Authenticate and rate-limit, as for an A2A operation. A later refusal is audited."""
    call = http.http_call(request)
    await pipeline.admit(call, token_only=token_only)
    request.scope[_ADMITTED] = pipeline, call
    return call


def call_of(request: Request) -> CallContext:
    """Return the call of a request that has been admitted."""
    call: CallContext = request.scope[_ADMITTED][1]
    return call


async def caller_of(pipeline: RequestPipeline, request: Request) -> Caller:
    return (await admitted(pipeline, request)).caller


async def operator_of(
    pipeline: RequestPipeline, request: Request, *, named: bool = False
) -> Caller:
    """Return the caller, who must be an operator.

    With `named`, it is not enough that the service is open and local.
    """
    caller, guard = await caller_of(pipeline, request), pipeline.guard
    if (guard.is_named_operator if named else guard.is_operator)(caller):
        return caller
    refusal = Forbidden if caller.issuer else Unauthenticated
    raise refusal("Only an operator may do this; `moot token NAME --operator` makes a token")


async def agent_of(
    pipeline: RequestPipeline, request: Request, *, token_only: bool = False
) -> CallContext:
    call = await admitted(pipeline, request, token_only=token_only)
    if not call.caller.is_agent:
        refusal = Forbidden if call.caller.issuer else Unauthenticated
        raise refusal("Only an agent of this mesh may do this")
    return call


@contextmanager
def as_invalid(field: str) -> Iterator[None]:
    """Report a mistake as one in a field of the request."""
    try:
        yield
    except UsageError as error:
        raise invalid(field, str(error)) from None


def read_query(request: Request, kind: type[T]) -> T:
    try:
        return msgspec.convert(dict(request.query_params), kind, strict=False)
    except msgspec.ValidationError as error:
        path, problem = explain(error)
        raise invalid(path or "query", problem) from None


async def read_json(request: Request, kind: type[T], limit: int) -> T:
    http.require_json(http.http_call(request))
    return convert(loads(await http.read_body(request, limit)), kind)


def unless_cached(
    request: Request, body: bytes, headers: dict[str, str], media_type: str
) -> Response:
    """Answer with the body, or with 304 if the caller already has the `etag` in `headers`."""
    if headers["etag"] in request.headers.get("if-none-match", ""):
        return Response(status_code=304, headers=headers)
    return Response(body, headers=headers, media_type=media_type)
