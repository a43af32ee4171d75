"""Serves the JSON-RPC 2.0 binding (specification 9).

A request with no id is a notification: success gets no reply, but a refusal does, with a null id,
because otherwise the caller would believe that its message had been accepted.
"""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from jsonrpcserver import Error, Result, Success
from jsonrpcserver.async_dispatcher import call as call_method
from jsonrpcserver.dispatcher import to_response
from jsonrpcserver.request import Request as RpcRequest
from jsonrpcserver.response import to_serializable_one
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from moot.client.transports.in_flight import current_transfer
from moot.protocol.cards.model import CARD_PATH, JSONRPC
from moot.protocol.codec import loads
from moot.protocol.errors import A2AError, InvalidRequest, MethodNotFound, VersionNotSupported
from moot.protocol.operations import Operation
from moot.protocol.wire import error_mapping
from moot.protocol.wire.dialects import VERSIONS, dialect
from moot.server.bindings.http import (
    free_frames,
    http_call,
    json_response,
    named_version,
    read_body,
    require_json,
)
from moot.server.bindings.sse import EventStream, data_event
from moot.server.errors import presentable
from moot.server.service import CallContext, Pipeline

_METHODS = {
    name: (version, operation)
    for version in VERSIONS
    for operation, name in dialect(JSONRPC, version).names.items()
}
_USAGE_HINT = (
    "This is an A2A agent, which takes JSON-RPC by POST. Try `moot send -a URL TEXT`.\n"
    f"Its card is at {CARD_PATH}, under its base URL.\n"
)


def routes(pipeline: Pipeline, prefix: str = "") -> list[Route]:
    serve = _Binding(pipeline).serve
    paths = dict.fromkeys((f"{prefix}/rpc", f"{prefix}/rpc/", prefix or "/", f"{prefix}/"))
    return [_Endpoint(path, serve, methods=["POST"]) for path in paths]


class _Endpoint(Route):
    """Calls the binding with no wrapper around it, since that handles every error itself."""

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] == "POST":
            response = await self.endpoint(Request(scope, receive))
        else:  # A service's address is printed for people, who open it in a browser or with curl.
            response = PlainTextResponse(_USAGE_HINT, 405, {"allow": "POST"})
        await response(scope, receive, send)


class _RpcMethod:
    """One operation, as jsonrpcserver calls it."""

    def __init__(self, pipeline: Pipeline, operation: Operation, version: str) -> None:
        self._pipeline, self._operation = pipeline, operation
        self._dialect = dialect(JSONRPC, version)

    async def __call__(self, call: CallContext, params: Any) -> Result:
        operation = self._operation
        try:
            request = self._dialect.read_request(operation, params)
            if params:
                params.clear()  # The envelope must not keep a large message in memory.
            response = await self._pipeline.invoke(call, operation, request)
            if operation.streams:
                return Success(response)
            return Success(self._dialect.write_response(operation, response))
        except Exception as caught:  # The library would show the caller an exception's text.
            error = presentable(caught)
            return Error(error.code, str(error), error)


class _Binding:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._methods: dict[str, Any] = {
            name: _RpcMethod(pipeline, operation, version)
            for name, (version, operation) in _METHODS.items()
        }

    async def serve(self, request: Request) -> Response:
        call, body = http_call(request, JSONRPC), None
        settings = self._pipeline.settings
        try:
            # A bad version is refused later, when the reply can carry the request's id.
            with suppress(VersionNotSupported):
                call.version = named_version(request, call) or "0.3"
            await self._pipeline.admit(call)
            require_json(call)
            body = loads(await read_body(request, settings.max_body), settings.max_nesting)
            if isinstance(body, list):
                return await self._serve_batch(request, call, body)
            return await self._serve_one(request, call, body)
        except Exception as caught:
            error = presentable(caught)
            status, headers = error_mapping.jsonrpc_status(error), error_mapping.http_headers(error)
            request_id, body = _id(body), None
            free_frames(caught)
            return json_response(_failure(request_id, error), status, headers)

    async def _serve_one(self, request: Request, call: CallContext, body: Any) -> Response:
        operation = _operation(request, call, body)
        if operation.streams and "id" not in body:
            raise InvalidRequest("A streaming request needs an id", field="id")
        result = await self._dispatch(call, body)
        if "id" not in body:
            return Response(status_code=204)
        request_id = body["id"]
        if not operation.streams:
            return json_response(_success(request_id, result), headers=call.extension_headers())
        write = partial(dialect(JSONRPC, call.version).write_response, operation)
        return EventStream(
            result,
            lambda event: _success(request_id, write(event)),
            lambda error: data_event(_failure(request_id, error)),
            self._pipeline.settings,
            call.extension_headers(),
        )

    async def _serve_batch(
        self, request: Request, first: CallContext, batch: list[Any]
    ) -> Response:
        """Run the requests in order. Each is admitted by itself, so each counts against a rate."""
        if not 0 < len(batch) <= self._pipeline.settings.max_batch:
            raise InvalidRequest(
                f"A batch must hold 1 to {self._pipeline.settings.max_batch} requests"
            )
        if transfer := current_transfer.get():
            transfer.is_batch = True
        replies = []
        used: dict[str, None] = {}
        for index, body in enumerate(batch):
            call = replace(first)
            try:
                if index:
                    await self._pipeline.admit(call)
                if _operation(request, call, body).streams:
                    raise InvalidRequest("A batch cannot hold a streaming request", field="method")
                result = await self._dispatch(call, body)
            except A2AError as error:
                replies.append(_failure(_id(body), error))
                continue
            used |= dict.fromkeys(call.activated)
            if "id" in body:
                replies.append(_success(body["id"], result))
        headers = replace(first, activated=tuple(used)).extension_headers()
        return json_response(replies, headers=headers) if replies else Response(status_code=204)

    async def _dispatch(self, call: CallContext, body: dict[str, Any]) -> Any:
        # The params go as one argument, so that the dialect checks them and names the field.
        request = RpcRequest(body["method"], [body.get("params") or None], body.get("id"))
        outcome = await call_method(request, call, self._methods[request.method])
        reply: Any = to_serializable_one(to_response(request, outcome))
        if "error" in reply:
            raise reply["error"]["data"]
        return reply["result"]


def _operation(request: Request, call: CallContext, body: Any) -> Operation:
    """Check the envelope, and settle the version: the method's own, unless another is named."""
    _check_envelope(body)
    named, method = named_version(request, call), body["method"]
    if method not in _METHODS:
        raise MethodNotFound(f"Method not found: {method[:100]!r}", field="method")
    call.version, operation = _METHODS[method]
    if named and named != call.version:
        raise MethodNotFound(
            f"Method not found in A2A {named}: {method} needs A2A-Version {call.version}",
            field="method",
        )
    return operation


def _check_envelope(body: Any) -> None:
    if not isinstance(body, dict):
        raise InvalidRequest("Invalid request: expected a JSON object")
    if body.get("jsonrpc") != "2.0":
        field, expected = "jsonrpc", '"2.0"'
    elif not isinstance(body.get("method"), str):
        field, expected = "method", "a string"
    elif body.get("id") is not _id(body):
        field, expected = "id", "a string, a number or null"
    elif not isinstance(body.get("params"), dict | list | None):
        field, expected = "params", "an object"
    else:
        return
    raise InvalidRequest(f"Invalid request: {field}: expected {expected}", field=field)


def _id(body: Any) -> Any:
    """The request's id, where it has one that a reply may carry."""
    request_id = body.get("id") if isinstance(body, dict) else None
    return request_id if type(request_id) in (str, int, float) else None


def _success(request_id: Any, result: Any) -> dict[str, Any]:
    return {"jsonrpc": "2.0", "id": request_id, "result": result}


def _failure(request_id: Any, error: A2AError) -> dict[str, Any]:
    return {"jsonrpc": "2.0", "id": request_id, "error": error_mapping.to_jsonrpc(error)}
