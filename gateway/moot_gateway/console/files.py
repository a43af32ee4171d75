"""Serves the console's own files, which hold no data and so need no credentials."""

import hashlib
from functools import cache
from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response

from moot.protocol.errors import NotFound
from moot.server.bindings.http import error_response
from moot.server.endpoints import unless_cached
from moot.trust.guard import Guard

_FOLDER = Path(__file__).parent / "static"
_TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
# With no Trusted Types policy allowed, the browser itself refuses to make markup from a string.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "content-security-policy": _POLICY,
    "cross-origin-opener-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}


async def page(guard: Guard, request: Request) -> Response:
    """Links are relative, so that the page works under any prefix, with a last slash or without."""
    folder = b"" if request.scope["raw_path"].endswith(b"/") else b"console/"
    body = _files()["index.html"].replace(b'="static/', b'="%sstatic/' % folder)
    if guard.closed and not guard.keyring.client_ca:  # It need not be refused to find that out.
        body = body.replace(b"<html", b"<html data-needs-token")
    return _respond(request, body, "text/html")


async def static(request: Request) -> Response:
    path = request.path_params["path"]
    if path not in _files() or (media_type := _TYPES.get(Path(path).suffix)) is None:
        return error_response(NotFound("The console has no such file"))
    return _respond(request, _files()[path], media_type)


@cache
def _files() -> dict[str, bytes]:
    found = (path for path in _FOLDER.rglob("*") if path.is_file())
    return {path.relative_to(_FOLDER).as_posix(): path.read_bytes() for path in found}


def _respond(request: Request, body: bytes, media_type: str) -> Response:
    headers = {**_HEADERS, "etag": f'"{hashlib.sha256(body).hexdigest()[:32]}"'}
    return unless_cached(request, body, headers, media_type)
