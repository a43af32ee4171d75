"""Maps requests to and from the REST binding's verbs and paths (specification 11.3)."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from msgspec import to_builtins

from moot.protocol import operations as op
from moot.protocol.cards.model import REST
from moot.protocol.codec import dumps, invalid
from moot.protocol.errors import UnsupportedOperation
from moot.protocol.operations import Operation
from moot.protocol.wire.dialects import dialect
from moot.protocol.wire.reading import fields

MEDIA_TYPE = "application/a2a+json"


class Endpoint(NamedTuple):
    verbs: tuple[str, ...]  # A client uses the first.
    path: str


_CONFIGS = "/tasks/{taskId}/pushNotificationConfigs"
_CURRENT = {
    op.SEND: Endpoint(("POST",), "/message:send"),
    op.STREAM: Endpoint(("POST",), "/message:stream"),
    op.CANCEL: Endpoint(("POST",), "/tasks/{id}:cancel"),
    # The specification's text says POST, and its .proto file GET.
    op.SUBSCRIBE: Endpoint(("POST", "GET"), "/tasks/{id}:subscribe"),
    op.GET_TASK: Endpoint(("GET",), "/tasks/{id}"),
    op.LIST_TASKS: Endpoint(("GET",), "/tasks"),
    op.CREATE_PUSH: Endpoint(("POST",), _CONFIGS),
    op.LIST_PUSH: Endpoint(("GET",), _CONFIGS),
    op.GET_PUSH: Endpoint(("GET",), _CONFIGS + "/{id}"),
    op.DELETE_PUSH: Endpoint(("DELETE",), _CONFIGS + "/{id}"),
    op.EXTENDED_CARD: Endpoint(("GET",), "/extendedAgentCard"),
}
_OLD = {
    operation: Endpoint(verbs, f"/v1{path}") for operation, (verbs, path) in _CURRENT.items()
} | {
    op.SUBSCRIBE: Endpoint(("GET", "POST"), "/v1/tasks/{id}:subscribe"),  # As 0.3 SDKs serve it.
    op.EXTENDED_CARD: Endpoint(("GET",), "/v1/card"),
}
TABLE = {"1.0": _CURRENT, "0.3": _OLD}

_SLOT = re.compile(r"\{(\w+)\}")


class HttpRequest(NamedTuple):
    verb: str
    path: str  # Already percent-encoded; it follows the interface's URL.
    query: dict[str, str]
    body: bytes | None


class MatchedRoute(NamedTuple):
    operation: Operation
    verbs: tuple[str, ...]
    params: dict[str, str]


def to_http(version: str, operation: Operation, request: Any) -> HttpRequest:
    if operation not in dialect(REST, version).names:
        raise UnsupportedOperation(f"A2A {version} has no {operation.name}")
    (verb, *_), template = TABLE[version][operation]
    if request.tenant and version == "1.0":
        template = "/{tenant}" + template
    slots = _SLOT.findall(template)
    path = template.format_map({slot: _segment(request, slot) for slot in slots})
    payload = dialect(REST, version).write_request(operation, request)
    if verb == "POST":
        return HttpRequest(verb, path, {}, dumps(payload))
    query = {
        name: value if isinstance(value, str) else dumps(value).decode()
        for name, value in to_builtins(payload).items()
        if name not in (*slots, "name", "parent")
    }
    return HttpRequest(verb, path, query, None)


def _segment(request: Any, slot: str) -> str:
    value = getattr(request, "task_id" if slot == "taskId" else slot)
    if value in ("", ".", ".."):  # Each of these would lead to another path.
        raise invalid(slot, f"{value!r} cannot be used in a URL")
    return quote(value, safe="")


def _pattern(template: str, prefix: str) -> re.Pattern[str]:
    # An id may hold a colon, as a URN does, but then it cannot end in an action's name.
    slot = r"(?P<\1>[^/]+)(?<!:cancel)(?<!:subscribe)"
    return re.compile(prefix + _SLOT.sub(slot, template) + "/?")


_PATTERNS = {
    version: [
        (_pattern(path, prefix), operation, verbs)
        for prefix in prefixes
        for operation, (verbs, path) in TABLE[version].items()
    ]
    for version, prefixes in (("1.0", ("", "/(?P<tenant>[^/]+)")), ("0.3", ("",)))
}


def match(version: str, verb: str, path: str) -> MatchedRoute | None:
    """The operation at a percent-encoded path. If it lacks `verb`, `verbs` lists what would do."""
    others: list[MatchedRoute] = []
    if verb == "POST" and "%" in path:  # Some clients escape the colon before the action.
        path = re.sub(r"%3[Aa](?=(send|stream|cancel|subscribe)/?$)", ":", path)
    for pattern, operation, verbs in _PATTERNS[version]:
        if found := pattern.fullmatch(path):
            params = {name: unquote(value) for name, value in found.groupdict().items()}
            if verb in verbs:
                return MatchedRoute(operation, verbs, params)
            others.append(MatchedRoute(operation, verbs, params))
    allowed = tuple(verb for other in others for verb in other.verbs)
    return others[0]._replace(verbs=allowed) if others else None


def from_http(version: str, found: MatchedRoute, query: Mapping[str, str], body: Any) -> Any:
    """The request, from the decoded body (None if there is none). The path wins over the rest."""
    if body is not None and not isinstance(body, dict):
        raise invalid("body", "expected a JSON object")
    payload = fields({name: value for name, value in query.items() if value}) | fields(body)
    if version == "1.0":
        payload |= found.params
    elif found.params:
        ids = ("tasks/{}", "tasks/{}/pushNotificationConfigs/{}")[len(found.params) - 1]
        payload["parent"] = ids.format(*found.params.values())
    return dialect(REST, version).read_request(found.operation, payload)
