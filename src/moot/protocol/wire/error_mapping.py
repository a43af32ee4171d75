"""Maps an A2AError to and from each binding's form (specification 5.4, 9.5, 10.6, 11.6).

Reading takes any vendor's error, or a proxy's, and never raises. It goes by the most exact sign
that it finds: an ErrorInfo reason, a JSON-RPC code, an error's name, and last the status.
"""

import math
import re
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any

from moot.protocol import errors as e
from moot.protocol.codec import loads
from moot.protocol.errors import A2AError, Retryable
from moot.protocol.wire.reading import Json, fields

GRPC_DETAILS = "grpc-status-details-bin"

_LONGEST_MESSAGE = 1000
_LONGEST_WAIT = 3600
# The specification's name for each error. 0.3 peers know an error by it, on REST and gRPC.
_NAMES: dict[type[A2AError], str] = {
    A2AError: "InternalError",
    e.ParseError: "JSONParseError",
    e.InvalidRequest: "InvalidRequestError",
    e.MethodNotFound: "MethodNotFoundError",
    e.InvalidParams: "InvalidParamsError",
    e.TaskNotFound: "TaskNotFoundError",
    e.TaskNotCancelable: "TaskNotCancelableError",
    e.PushNotSupported: "PushNotificationNotSupportedError",
    e.UnsupportedOperation: "UnsupportedOperationError",
    e.ContentTypeNotSupported: "ContentTypeNotSupportedError",
    e.InvalidAgentResponse: "InvalidAgentResponseError",
    e.ExtendedCardNotConfigured: "AuthenticatedExtendedCardNotConfiguredError",
    e.ExtensionRequired: "ExtensionSupportRequiredError",
    e.VersionNotSupported: "VersionNotSupportedError",
}
_TRANSPORT: tuple[type[A2AError], ...] = (
    e.Unauthenticated,
    e.Forbidden,
    e.NotFound,
    e.TooLarge,
    e.Busy,
    e.Unavailable,
    e.TimedOut,
)
_REFUSALS = frozenset(_TRANSPORT) - {e.NotFound}
_BY_CODE = {kind.code: kind for kind in (*_NAMES, *_TRANSPORT)}
_SHARING_A_CODE: tuple[type[A2AError], ...] = (e.Revoked, e.QuotaExceeded)
_BY_REASON = {kind.reason: kind for kind in (*_BY_CODE.values(), *_SHARING_A_CODE)}
_BY_NAME = {name: kind for kind, name in _NAMES.items()}
_BY_HTTP = {kind.http_status: kind for kind in _TRANSPORT} | {
    400: e.InvalidParams,
    405: e.MethodNotFound,
    408: e.TimedOut,
    409: e.TaskNotCancelable,
    415: e.ContentTypeNotSupported,
    422: e.InvalidParams,
    501: e.UnsupportedOperation,
    502: e.Unavailable,
}
_BY_GRPC = {kind.grpc_status: kind for kind in _TRANSPORT} | {
    "INVALID_ARGUMENT": e.InvalidParams,
    "OUT_OF_RANGE": e.InvalidParams,
    "NOT_FOUND": e.TaskNotFound,
    "FAILED_PRECONDITION": e.UnsupportedOperation,
    "UNIMPLEMENTED": e.UnsupportedOperation,
    "ABORTED": e.Unavailable,
    "CANCELLED": e.Unavailable,
}
# Older agents give no more than a status and a sentence.
_BY_WORDS = (
    (re.compile(r"task\b.{0,300}\bnot found", re.I), e.TaskNotFound),
    (re.compile(r"cannot be cancell?ed|not cancell?able", re.I), e.TaskNotCancelable),
    (re.compile(r"push notifications? (is |are )?not supported", re.I), e.PushNotSupported),
)


def to_jsonrpc(error: A2AError) -> Json:
    """The `error` member of a JSON-RPC response."""
    return {"code": error.code, "message": str(error), "data": _details(error)}


def jsonrpc_status(error: A2AError) -> int:
    """JSON-RPC's own errors travel in a 200; the rest are HTTP's business too."""
    return 200 if -32768 <= error.code <= -32000 else error.http_status


def to_rest(error: A2AError, version: str = "1.0", status: int = 0) -> Json:
    body: Json = {
        "error": {
            "code": status or error.http_status,
            "status": error.grpc_status,
            "message": str(error),
            "details": _details(error),
        }
    }
    if version == "0.3":  # It has no standard form; these are the fields that its clients read.
        name = _NAMES.get(_BY_CODE.get(error.code, A2AError), error.reason)
        body |= {"code": error.code, "type": name, "message": str(error)}
    return body


def http_headers(error: A2AError) -> dict[str, str]:
    if isinstance(error, e.Unauthenticated):
        return {"www-authenticate": 'Bearer realm="a2a"'}
    if isinstance(error, Retryable):
        return {"retry-after": str(max(1, math.ceil(error.retry_after)))}
    return {}


def to_grpc(error: A2AError) -> tuple[str, str, bytes]:
    """The status code's name, the message, and the value of the GRPC_DETAILS trailer."""
    from google.protobuf import json_format
    from google.rpc import code_pb2, error_details_pb2, status_pb2  # noqa: F401

    # Clients drop a call whose trailers pass 8 KiB, and the message is in them three times.
    message = _clip(str(error))
    details = _details(error)
    for detail in details:
        for violation in detail.get("fieldViolations", ()):
            violation.update(field=_clip(violation["field"]), description=message)
    status = {"code": code_pb2.Code.Value(error.grpc_status), "message": message}
    packed = json_format.ParseDict(status | {"details": details}, status_pb2.Status())
    return error.grpc_status, message, packed.SerializeToString()


def _clip(text: str) -> str:
    return text.encode(errors="replace")[:800].decode(errors="ignore")


def _details(error: A2AError) -> list[Json]:
    details = error.details()
    if isinstance(error, Retryable):
        delay = f"{error.retry_after:.3f}s"
        details.append({"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": delay})
    return details


def from_http(status: int, headers: Mapping[str, str], body: Any) -> A2AError:
    """From a failed response on either HTTP binding; the body may be bytes or decoded JSON.

    For an error event in a stream, give the status 200.
    """
    if isinstance(body, bytes):
        try:
            body = loads(body, repair=True)
        except e.ParseError:
            text = body[:_LONGEST_MESSAGE].decode(errors="replace")
            body = "" if text.lstrip().startswith("<") else text
    document = body if isinstance(body, dict) else {"error": body}
    return _rebuild(
        document,
        _BY_HTTP.get(status, A2AError),
        f"The agent answered with HTTP {status}" if status != 200 else "",
        _seconds(headers.get("retry-after", "")),
    )


def from_grpc(code: str, message: str | None, trailers: Iterable[Any] | None = None) -> A2AError:
    """From a status code's name, such as NOT_FOUND, its message, and the trailing metadata."""
    from google.protobuf import json_format
    from google.protobuf.message import DecodeError
    from google.rpc import error_details_pb2, status_pb2

    known = (error_details_pb2.ErrorInfo, error_details_pb2.BadRequest, error_details_pb2.RetryInfo)
    raw = next((value for key, value in trailers or () if key == GRPC_DETAILS), b"")
    try:
        details = [
            json_format.MessageToDict(packed)
            for packed in status_pb2.Status.FromString(raw).details
            if any(packed.Is(kind.DESCRIPTOR) for kind in known)
        ]
    except (DecodeError, json_format.Error, ValueError, TypeError):
        details = []
    document = {"message": message, "details": details}
    return _rebuild(document, _BY_GRPC.get(code, A2AError), f"The agent answered with {code}")


def _rebuild(
    document: Json, fallback: type[A2AError], default: str = "", wait: float | None = None
) -> A2AError:
    inner = document.get("error")
    error = fields(document) | (fields(inner) if isinstance(inner, dict) else {})
    texts = (error.get("message"), error.get("detail"), error.get("errorDescription"), inner)
    text = next((text for text in texts if text and isinstance(text, str)), default)
    message = " ".join(text[:_LONGEST_MESSAGE].split())
    facts = _facts(error.get("details", error.get("data")))
    kind = _kind(error, facts, message, fallback)
    violations = facts.get("fieldViolations")
    first = fields(violations[0]) if violations and isinstance(violations, list) else {}
    field = str(first.get("field", ""))[:_LONGEST_MESSAGE]
    problem = " ".join(str(first.get("description", ""))[:_LONGEST_MESSAGE].split())
    if field and problem and field not in message and problem not in message:
        message = f"{message}: {field}: {problem}"
    if issubclass(kind, Retryable):
        waits = (_seconds(str(facts.get("retryDelay", "")).removesuffix("s")), wait, 1)
        return kind(message, field=field, retry_after=next(w for w in waits if w is not None))
    return kind(message, field=field)


def _facts(details: Any) -> Json:
    """The fields of all the details together. ErrorInfo, BadRequest and RetryInfo share none."""
    listed = details if isinstance(details, list) else [details]
    return {key: value for detail in reversed(listed) for key, value in fields(detail).items()}


def _kind(error: Json, facts: Json, message: str, fallback: type[A2AError]) -> type[A2AError]:
    code = error.get("code")
    code = code if isinstance(code, int) else 0
    exact = (
        _BY_REASON.get(str(facts.get("reason")))
        or _BY_CODE.get(code)
        or _BY_NAME.get(str(error.get("type")))
        or _BY_NAME.get(message.partition(":")[0])
    )
    # A vendor that refuses with 401 or 429 must still pick a JSON-RPC code, and picks any.
    overruled = fallback in _REFUSALS and exact not in (*_TRANSPORT, *_SHARING_A_CODE)
    if exact and not overruled:
        return exact
    if fallback is A2AError:  # In a stream the status is in the body.
        fallback = _BY_HTTP.get(code) or _BY_GRPC.get(str(error.get("status")), A2AError)
    if fallback in _REFUSALS:
        return e.TooLarge if "message larger than max" in message else fallback  # gRPC's words.
    return next((kind for words, kind in _BY_WORDS if words.search(message)), fallback)


def _seconds(text: str) -> float | None:
    """A wait given as a number of seconds or as an HTTP date."""
    try:
        wait = float(text)
    except ValueError:
        try:
            wait = (parsedate_to_datetime(text) - datetime.now(UTC)).total_seconds()
        except (ValueError, TypeError, OverflowError):
            return None
    return None if math.isnan(wait) else min(max(wait, 0), _LONGEST_WAIT)
