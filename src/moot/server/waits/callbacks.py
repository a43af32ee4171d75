"""Takes a POST to a callback's URL, alike at an agent and at a gateway."""

from collections.abc import Awaitable, Callable
from email.message import EmailMessage
from email.parser import BytesParser
from email.policy import HTTP
from typing import Annotated, Any, Literal
from urllib.parse import parse_qsl

from msgspec import Meta, Struct
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from moot.protocol.callbacks import CALLBACK_TOKEN, callback_id
from moot.protocol.codec import invalid, loads
from moot.protocol.errors import NotFound
from moot.protocol.types import Part
from moot.server.bindings import http
from moot.server.endpoints import endpoint
from moot.server.pipeline import RateLimiter
from moot.settings import Settings

NO_CALLBACK = "No such callback; check the URL"
_MOST_FIELDS = 1000


class Posted(Struct):
    """A POST to a callback's URL, as a gateway passes it on."""

    id: Annotated[str, Meta(pattern="^[0-9a-f]{64}$")]  # the hash of the token
    parts: list[Part]


class Receipt(Struct):
    """What became of a POST to a callback's URL."""

    status: Literal["accepted", "repeated", "late"]
    message: str


# It is given the agent that the path names, if it names one, the token and the body.
Resolve = Callable[[str, str, list[Part]], Awaitable[Receipt]]


def callback_route(settings: Settings, resolve: Resolve, prefix: str = "") -> Route:
    """Return the route of callbacks' URLs. The token in its path is the only credential."""
    by_address = RateLimiter(settings.rate)
    by_url = RateLimiter(settings.callback_rate, "callback_rate")

    @endpoint
    async def post(request: Request) -> Response:
        call, token = http.http_call(request), request.path_params["token"]
        by_address.take(("", call.peer))
        if not CALLBACK_TOKEN.fullmatch(token):
            raise NotFound(NO_CALLBACK)
        by_url.take(("", callback_id(token)))
        body = await http.read_body(request, settings.max_callback)
        if call.headers.get("content-encoding", "identity").lower() != "identity":
            raise invalid("Content-Encoding", "a callback's body may not be compressed")
        try:
            parts = _read(body, call.headers.get("content-type", ""), settings.max_nesting)
        except (ValueError, LookupError) as error:
            raise invalid("body", f"it does not fit its Content-Type: {error}"[:200]) from None
        receipt = await resolve(call.agent, token, parts)
        return http.json_response(receipt, 410 if receipt.status == "late" else 200)

    return Route(f"{prefix}/callbacks/{{token}}", post, methods=["POST"])


def _read(body: bytes, content_type: str, max_nesting: int) -> list[Part]:
    """Return a body as parts. With no Content-Type it is text, as in any MIME message."""
    head = f"Content-Type: {content_type}\r\n\r\n".encode("latin-1")
    parser = BytesParser(EmailMessage, policy=HTTP)
    declared = parser.parsebytes(head)
    kind, charset = declared.get_content_type(), declared.get_content_charset("utf-8")
    if not body:
        return [Part(text="")]
    if kind == http.JSON or kind.endswith("+json"):
        data = loads(body, max_nesting)
        return [Part(text="null") if data is None else Part(data=data)]
    if kind == "application/x-www-form-urlencoded":
        text = body.decode(charset)
        pairs = parse_qsl(
            text, True, encoding=charset, errors="strict", max_num_fields=_MOST_FIELDS
        )
        return [_form(pairs)]
    if kind == "multipart/form-data":
        if body.count(f"--{declared.get_boundary()}".encode()) > _MOST_FIELDS + 1:
            raise ValueError(f"a form may have {_MOST_FIELDS} fields")
        return _multipart(parser.parsebytes(head + body))
    if kind.startswith("text/") or kind.endswith(("/xml", "+xml")):
        return [Part(text=body.decode(charset))]
    return [Part(bytes=body, media_type=kind)]


def _multipart(form: EmailMessage) -> list[Part]:
    if form.defects:
        raise ValueError("the form is incomplete")
    fields, files = [], []
    for each in form.iter_parts():
        content = each.get_payload(decode=True)
        if not isinstance(content, bytes):
            raise ValueError("a field of the form holds further parts")
        if filename := each.get_filename():
            files.append(Part(bytes=content, filename=filename, media_type=each.get_content_type()))
        else:
            name = str(each.get_param("name", "", "content-disposition"))
            fields.append((name, content.decode(each.get_content_charset("utf-8"))))
    return [_form(fields), *files]


def _form(pairs: list[tuple[str, str]]) -> Part:
    """Return a form's fields as data. A name that comes more than once has a list."""
    values: dict[str, Any] = {}
    for name, value in pairs:
        values.setdefault(name, []).append(value)
    return Part(data={name: each[0] if len(each) == 1 else each for name, each in values.items()})
