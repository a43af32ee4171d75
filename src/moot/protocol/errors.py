"""These are the errors that Moot raises on purpose.

MootError               its text is one line, fit to show to a person
├── UsageError          a mistake in a flag, a setting or a user's file
├── BadCard             a card that cannot be used or does not verify
└── A2AError            crosses the wire; knows its form on each binding
    ├── the five JSON-RPC errors and the nine of A2A section 5.4
    ├── Forbidden, NotFound, TooLarge, QuotaExceeded
    ├── Unauthenticated
    │   └── Revoked
    └── Retryable       nothing was acknowledged; the same request may work later
        ├── Busy
        └── Unavailable
            ├── Unreachable
            │   └── Untrusted
            └── TimedOut
"""

from typing import Any, ClassVar

_TYPE = "type.googleapis.com/google.rpc."


class MootError(Exception):
    """The base of Moot's errors. Its text is one line that is fit to show to a person."""


class UsageError(MootError):
    """An argument, a flag, a setting or a file has a mistake. The text says what to do.

    Args:
        message: One line that says what is wrong.
        is_transient: The cause may be an outage instead, so that trying again later may help.
    """

    def __init__(self, message: str = "", *, is_transient: bool = False) -> None:
        super().__init__(message)
        self.is_transient = is_transient


class BadCard(MootError):
    """An Agent Card cannot be used, or its signature does not verify."""


class A2AError(MootError):
    """An error that crosses the wire. Raised as it is, it means an internal error.

    Each subclass states its form on every binding: the JSON-RPC `code`, the `http_status`, the
    `grpc_status` and the `reason` in its details.

    Args:
        message: One line that says what went wrong. Without it, `default_message` is used.
        field: The path of the request's field that caused the error, if there is one.
    """

    default_message: ClassVar[str] = "Internal error"
    code: ClassVar[int] = -32603
    http_status: ClassVar[int] = 500
    grpc_status: ClassVar[str] = "INTERNAL"
    reason: ClassVar[str] = "INTERNAL_ERROR"

    def __init__(self, message: str = "", *, field: str = "") -> None:
        super().__init__(message or self.default_message)
        self.field = field

    def details(self) -> list[dict[str, Any]]:
        """Describe the error for a response.

        Returns:
            The google.rpc details in their ProtoJSON form: an ErrorInfo, followed by a BadRequest
            if the error names a field.
        """
        info = {"@type": f"{_TYPE}ErrorInfo", "reason": self.reason, "domain": "a2a-protocol.org"}
        if not self.field:
            return [info]
        violation = {"field": self.field, "description": str(self)}
        return [info, {"@type": f"{_TYPE}BadRequest", "fieldViolations": [violation]}]


class _Invalid(A2AError):
    http_status, grpc_status = 400, "INVALID_ARGUMENT"


class _Precondition(A2AError):
    http_status, grpc_status = 400, "FAILED_PRECONDITION"


class ParseError(_Invalid):
    """The body is not valid JSON, or is nested too deeply."""

    default_message = "Invalid JSON payload"
    code, reason = -32700, "JSON_PARSE"


class InvalidRequest(_Invalid):
    """The body is JSON, but is not a valid request."""

    default_message = "Request payload validation error"
    code, reason = -32600, "INVALID_REQUEST"


class MethodNotFound(A2AError):
    """The server has no such method."""

    default_message = "Method not found"
    code, reason, http_status, grpc_status = -32601, "METHOD_NOT_FOUND", 404, "UNIMPLEMENTED"


class InvalidParams(_Invalid):
    """A parameter of the request is missing or is not valid."""

    default_message = "Invalid parameters"
    code, reason = -32602, "INVALID_PARAMS"


class TaskNotFound(A2AError):
    """The task does not exist, or the caller may not see it."""

    default_message = "Task not found"
    code, reason, http_status, grpc_status = -32001, "TASK_NOT_FOUND", 404, "NOT_FOUND"


class TaskNotCancelable(_Precondition):
    """The task cannot be canceled, because it has already ended."""

    default_message = "The task has already ended"
    code, reason = -32002, "TASK_NOT_CANCELABLE"


class PushNotSupported(_Precondition):
    """The agent does not send push notifications."""

    default_message = "This agent does not send push notifications"
    code, reason = -32003, "PUSH_NOTIFICATION_NOT_SUPPORTED"


class UnsupportedOperation(_Precondition):
    """The agent does not support the operation, or not in the task's present state."""

    default_message = "This operation is not supported"
    code, reason = -32004, "UNSUPPORTED_OPERATION"


class ContentTypeNotSupported(_Invalid):
    """The agent does not accept or cannot produce a media type in the request."""

    default_message = "This media type is not supported"
    code, reason = -32005, "CONTENT_TYPE_NOT_SUPPORTED"


class InvalidAgentResponse(A2AError):
    """The agent answered with something that is not valid A2A."""

    default_message = "The agent's response is not valid A2A"
    code, reason = -32006, "INVALID_AGENT_RESPONSE"


class ExtendedCardNotConfigured(_Precondition):
    """The agent has no extended card."""

    default_message = "This agent has no extended card"
    code, reason = -32007, "EXTENDED_AGENT_CARD_NOT_CONFIGURED"


class ExtensionRequired(_Precondition):
    """The agent requires an extension that the request did not declare."""

    default_message = "This agent requires an extension that the request did not declare"
    code, reason = -32008, "EXTENSION_SUPPORT_REQUIRED"


class VersionNotSupported(_Precondition):
    """The agent does not speak the A2A version that was asked for."""

    default_message = "This A2A version is not supported"
    code, reason = -32009, "VERSION_NOT_SUPPORTED"


# A2A leaves the codes below to the server. They lie outside the range that JSON-RPC reserves, and
# unlike those above they set the HTTP status on the JSON-RPC binding too.


class Unauthenticated(A2AError):
    """The request has no credentials, or they are not valid."""

    default_message = "Credentials are missing or not valid"
    code, reason, http_status, grpc_status = -31401, "UNAUTHENTICATED", 401, "UNAUTHENTICATED"


class Revoked(Unauthenticated):
    """The credentials have been revoked. Only its `reason` sets it apart on the wire."""

    default_message = "The credentials have been revoked"
    reason = "CREDENTIALS_REVOKED"


class Forbidden(A2AError):
    """The caller is known, but is not allowed to do this."""

    default_message = "The caller may not do this"
    code, reason, http_status, grpc_status = -31403, "PERMISSION_DENIED", 403, "PERMISSION_DENIED"


class NotFound(A2AError):
    """The agent, or whatever else the request names, does not exist."""

    default_message = "No such agent"
    code, reason, http_status, grpc_status = -31404, "NOT_FOUND", 404, "NOT_FOUND"


class TooLarge(A2AError):
    """The request or its answer is over a size limit."""

    default_message = "The request is too large"
    code, reason, http_status, grpc_status = -31413, "TOO_LARGE", 413, "RESOURCE_EXHAUSTED"


class QuotaExceeded(A2AError):
    """A quota is used up. Trying again is of no use until it resets, and the text says when."""

    default_message = "A quota is used up"
    code, reason, http_status, grpc_status = -31429, "QUOTA_EXCEEDED", 429, "RESOURCE_EXHAUSTED"


class Retryable(A2AError):
    """Nothing was acknowledged, and the same request may work later.

    Args:
        message: One line that says what went wrong. Without it, `default_message` is used.
        field: The path of the request's field that caused the error, if there is one.
        retry_after: The number of seconds to wait before trying again.
    """

    default_message = "Try again later"

    def __init__(self, message: str = "", *, field: str = "", retry_after: float = 1) -> None:
        super().__init__(message, field=field)
        self.retry_after = retry_after


class Busy(Retryable):
    """The service is at a limit of rate or load. Try again after `retry_after` seconds."""

    default_message = "Too many requests"
    code, reason = -31429, "RESOURCE_EXHAUSTED"
    http_status, grpc_status = 429, "RESOURCE_EXHAUSTED"


class Unavailable(Retryable):
    """The service cannot answer for now. Try again after `retry_after` seconds."""

    default_message = "The service is unavailable for now"
    code, reason, http_status, grpc_status = -31503, "UNAVAILABLE", 503, "UNAVAILABLE"


class Unreachable(Unavailable):
    """No connection could be made, so nothing was sent."""

    default_message = "No connection could be made, so nothing was sent"


class Untrusted(Unreachable):
    """The server's certificate does not verify, so nothing was sent."""

    default_message = "The server's certificate does not verify, so nothing was sent"


class TimedOut(Unavailable):
    """The agent did not answer in time. It may still be working on the request."""

    default_message = "The agent did not answer in time"
    code, reason, http_status, grpc_status = -31504, "DEADLINE_EXCEEDED", 504, "DEADLINE_EXCEEDED"
