"""Reads requests and writes responses, for both HTTP bindings and for the routes beside them."""

from collections.abc import Mapping
from typing import Any

from starlette.requests import HTTPConnection, Request
from starlette.responses import Response

from moot.protocol.codec import dumps
from moot.protocol.errors import A2AError, ContentTypeNotSupported, InvalidRequest, TooLarge
from moot.protocol.wire import error_mapping
from moot.protocol.wire.dialects import parse_version
from moot.server.service import CallContext

JSON = "application/json"


def http_call(request: HTTPConnection, binding: str = "") -> CallContext:
    headers: dict[str, str] = {}
    for raw_name, raw_value in request.scope["headers"]:
        name, value = raw_name.decode("latin-1"), raw_value.decode("latin-1")
        headers[name] = f"{headers[name]}, {value}" if name in headers else value
    return CallContext(
        binding,
        headers,
        agent=request.path_params.get("agent", ""),
        certificate=request.scope.get("state", {}).get("certificate"),
        peer=(request.scope.get("client") or ("",))[0],
        scope=request.scope,
    )


def named_version(request: Request, call: CallContext) -> str:
    """Return the version that the header or the query asks for, or "" if neither does."""
    text = call.headers.get("a2a-version", "")
    if not text and request.scope["query_string"]:
        query = request.query_params
        text = next((query[name] for name in query if name.lower() == "a2a-version"), "")
    return parse_version(text) if text else ""


def media_type(call: CallContext) -> str:
    return call.headers.get("content-type", "").partition(";")[0].strip().lower()


def require_json(call: CallContext) -> None:
    """Refuse a body that is not declared as JSON.

    A script may leave the header out. A browser may not: with no type, or a form's, any web page
    could post to an agent on the user's machine without a CORS check.
    """
    sent = media_type(call)
    if sent == JSON or (sent.startswith("application/") and sent.endswith("+json")):
        return
    if sent or "origin" in call.headers:
        raise ContentTypeNotSupported(f"Content-Type must be {JSON}, not {sent[:100]!r}")


async def read_body(request: Request, limit: int) -> bytes:
    """Return the body, of which no more than `limit` bytes are ever held."""
    declared = dict(request.scope["headers"]).get(b"content-length", b"")
    if declared.isdigit() and (len(declared) > 20 or int(declared) > limit):
        raise _too_large(limit)
    chunks, size = [], 0
    while True:
        message = await request.receive()
        if message["type"] != "http.request":
            raise InvalidRequest("The connection closed before the request was complete")
        chunks.append(message.get("body", b""))
        size += len(chunks[-1])
        if size > limit:
            raise _too_large(limit)
        if not message.get("more_body"):
            return b"".join(chunks)


def _too_large(limit: int) -> TooLarge:
    return TooLarge(f"The request is larger than the limit of {limit} bytes")


def free_frames(error: BaseException | None) -> None:
    """Free the request that an error's frames hold. In a cycle, it would outlive its answer.

    The frames are let go, and not cleared. All the writes of a commit get the same error, so some
    frames are other tasks', and clearing one would close a coroutine that is still waiting.
    """
    while error is not None:
        error.__traceback__ = None
        error = error.__context__


def json_response(
    value: Any, status: int = 200, headers: Mapping[str, str] | None = None, media_type: str = JSON
) -> Response:
    return Response(dumps(value), status, headers or None, media_type)


def error_response(error: A2AError, version: str = "1.0", media_type: str = JSON) -> Response:
    """Return the error in the REST binding's form."""
    body = error_mapping.to_rest(error, version)
    return json_response(body, error.http_status, error_mapping.http_headers(error), media_type)
