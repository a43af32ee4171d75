"""Serves the HTTP+JSON binding (specification 11)."""

import re
from functools import partial
from urllib.parse import quote, unquote

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from moot.protocol.cards.model import REST
from moot.protocol.codec import loads
from moot.protocol.errors import A2AError, ContentTypeNotSupported, MethodNotFound
from moot.protocol.wire import error_mapping, rest
from moot.protocol.wire.dialects import dialect
from moot.server.bindings import http
from moot.server.bindings.sse import EventStream, data_event
from moot.server.errors import presentable
from moot.server.service import CallContext, Pipeline

_VERBS = ["GET", "POST", "PUT", "PATCH", "DELETE"]
_REFUSED = re.compile(r";\s*q=0(\.0*)?\s*(;|$)")


def routes(pipeline: Pipeline, prefix: str = "") -> list[Route]:
    async def serve(request: Request) -> Response:
        call = http.http_call(request, REST)
        try:
            return await _serve(pipeline, request, call)
        except Exception as error:
            refusal = presentable(error)
            http.free_frames(error)
            return http.error_response(refusal, call.version, _answer_type(call))

    return [Route(prefix + path, serve, methods=_VERBS) for path in ("/rest/{path:path}", "/rest")]


async def _serve(pipeline: Pipeline, request: Request, call: CallContext) -> Response:
    path, settings = _raw_path(request), pipeline.settings
    implied = "0.3" if path.startswith("/v1/") else "1.0"
    call.version = version = http.named_version(request, call) or implied
    await pipeline.admit(call)
    found = rest.match(version, request.method, path)
    if found is None:
        hint = "; its paths begin with /v1" if version != implied == "1.0" else ""
        raise MethodNotFound(f"A2A {version} has no operation at {path[:200]!r}{hint}")
    if request.method not in found.verbs:
        allowed = ", ".join(found.verbs)
        return _refuse(call, MethodNotFound(f"This path takes {allowed}"), 405, {"allow": allowed})

    raw = await http.read_body(request, settings.max_body) if request.method == "POST" else b""
    if raw:
        try:
            http.require_json(call)
        except ContentTypeNotSupported as error:
            # A2A's 400 is for a part's media type; for the body's own, HTTP has a status.
            return _refuse(call, error, 415, {})
    body = loads(raw, settings.max_nesting) if raw else None
    query = request.query_params if request.scope["query_string"] else {}
    operation, payload = found.operation, rest.from_http(version, found, query, body)
    del raw, body  # These must not keep a large message in memory.
    response = await pipeline.invoke(call, operation, payload)

    write = partial(dialect(REST, version).write_response, operation)
    if operation.streams:
        write_error = partial(_error_event, version)
        return EventStream(response, write, write_error, settings, call.extension_headers())
    return http.json_response(write(response), 200, call.extension_headers(), _answer_type(call))


def _raw_path(request: Request) -> str:
    """The path below /rest as it was sent, in which an id's slash or colon is still escaped."""
    below: str = request.path_params.get("path", "")
    raw = (request.scope.get("raw_path") or b"").decode("latin-1")
    if "%" not in raw:
        return f"/{below}"
    above = request.scope["path"].removesuffix(below)
    sent = raw.split("/", above.count("/"))[-1]
    return "/" + (sent if unquote(sent) == below else quote(below, safe="/:"))


def _answer_type(call: CallContext) -> str:
    """The JSON type that the caller accepts; failing that, the one that it sent."""
    accept, sent = call.headers.get("accept", "").lower(), http.media_type(call)
    if rest.MEDIA_TYPE not in accept and sent != rest.MEDIA_TYPE:
        return http.JSON
    wanted = [each.split(";")[0].strip() for each in accept.split(",") if not _REFUSED.search(each)]
    known = [each for each in wanted if each in (rest.MEDIA_TYPE, http.JSON)]
    if known:
        return sent if sent in known else known[0]
    return http.JSON if rest.MEDIA_TYPE in accept else rest.MEDIA_TYPE


def _refuse(call: CallContext, error: A2AError, status: int, headers: dict[str, str]) -> Response:
    body = error_mapping.to_rest(error, call.version, status)
    return http.json_response(body, status, headers, _answer_type(call))


def _error_event(version: str, error: A2AError) -> bytes:
    return data_event(error_mapping.to_rest(error, version), b"event: error\n")
