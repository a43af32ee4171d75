"""Every error that Moot raises on purpose.

MootError               its text is one line, fit to show to a person
├── UsageError          a mistake in a flag, a setting or a user's file
├── BadCard             a card that cannot be used or does not verify
└── A2AError            crosses the wire; knows its form on each binding
    ├── the five JSON-RPC errors and the nine of A2A section 5.4
    ├── Unauthenticated, Forbidden, NotFound, TooLarge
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
    """An error whose text is fit to show to a person."""


class UsageError(MootError):
    """A mistake in a flag, a setting or a file; the text says what to do."""


class BadCard(MootError):
    """An Agent Card that cannot be used."""


class A2AError(MootError):
    """Internal error"""

    # A subclass's docstring is its default message.
    code: ClassVar[int] = -32603
    http_status: ClassVar[int] = 500
    grpc_status: ClassVar[str] = "INTERNAL"
    reason: ClassVar[str] = "INTERNAL_ERROR"

    def __init__(self, message: str = "", *, field: str = "") -> None:
        super().__init__(message or type(self).__doc__)
        self.field = field

    def details(self) -> list[dict[str, Any]]:
        """The error's google.rpc details, in their ProtoJSON form."""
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
    """Invalid JSON payload"""

    code, reason = -32700, "JSON_PARSE"


class InvalidRequest(_Invalid):
    """Request payload validation error"""

    code, reason = -32600, "INVALID_REQUEST"


class MethodNotFound(A2AError):
    """Method not found"""

    code, reason, http_status, grpc_status = -32601, "METHOD_NOT_FOUND", 404, "UNIMPLEMENTED"


class InvalidParams(_Invalid):
    """Invalid parameters"""

    code, reason = -32602, "INVALID_PARAMS"


class TaskNotFound(A2AError):
    """Task not found"""

    code, reason, http_status, grpc_status = -32001, "TASK_NOT_FOUND", 404, "NOT_FOUND"


class TaskNotCancelable(_Precondition):
    """The task has already ended"""

    code, reason = -32002, "TASK_NOT_CANCELABLE"


class PushNotSupported(_Precondition):
    """This agent does not send push notifications"""

    code, reason = -32003, "PUSH_NOTIFICATION_NOT_SUPPORTED"


class UnsupportedOperation(_Precondition):
    """This operation is not supported"""

    code, reason = -32004, "UNSUPPORTED_OPERATION"


class ContentTypeNotSupported(_Invalid):
    """This media type is not supported"""

    code, reason = -32005, "CONTENT_TYPE_NOT_SUPPORTED"


class InvalidAgentResponse(A2AError):
    """The agent's response is not valid A2A"""

    code, reason = -32006, "INVALID_AGENT_RESPONSE"


class ExtendedCardNotConfigured(_Precondition):
    """This agent has no extended card"""

    code, reason = -32007, "EXTENDED_AGENT_CARD_NOT_CONFIGURED"


class ExtensionRequired(_Precondition):
    """This agent requires an extension that the request did not declare"""

    code, reason = -32008, "EXTENSION_SUPPORT_REQUIRED"


class VersionNotSupported(_Precondition):
    """This A2A version is not supported"""

    code, reason = -32009, "VERSION_NOT_SUPPORTED"


# A2A leaves the codes below to the server. They lie outside the range that JSON-RPC reserves, and
# unlike those above they set the HTTP status on the JSON-RPC binding too.


class Unauthenticated(A2AError):
    """Credentials are missing or not valid"""

    code, reason, http_status, grpc_status = -31401, "UNAUTHENTICATED", 401, "UNAUTHENTICATED"


class Forbidden(A2AError):
    """The caller may not do this"""

    code, reason, http_status, grpc_status = -31403, "PERMISSION_DENIED", 403, "PERMISSION_DENIED"


class NotFound(A2AError):
    """No such agent"""

    code, reason, http_status, grpc_status = -31404, "NOT_FOUND", 404, "NOT_FOUND"


class TooLarge(A2AError):
    """The request is too large"""

    code, reason, http_status, grpc_status = -31413, "TOO_LARGE", 413, "RESOURCE_EXHAUSTED"


class Retryable(A2AError):
    """Try again later"""

    def __init__(self, message: str = "", *, field: str = "", retry_after: float = 1) -> None:
        super().__init__(message, field=field)
        self.retry_after = retry_after


class Busy(Retryable):
    """Too many requests"""

    code, reason = -31429, "RESOURCE_EXHAUSTED"
    http_status, grpc_status = 429, "RESOURCE_EXHAUSTED"


class Unavailable(Retryable):
    """The service is unavailable for now"""

    code, reason, http_status, grpc_status = -31503, "UNAVAILABLE", 503, "UNAVAILABLE"


class Unreachable(Unavailable):
    """No connection could be made, so nothing was sent"""


class Untrusted(Unreachable):
    """The server's certificate does not verify, so nothing was sent"""


class TimedOut(Unavailable):
    """The agent did not answer in time"""

    code, reason, http_status, grpc_status = -31504, "DEADLINE_EXCEEDED", 504, "DEADLINE_EXCEEDED"
