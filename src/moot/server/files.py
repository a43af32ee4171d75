"""Takes uploads and serves links, alike at an agent and at a gateway."""

import asyncio
import re
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing, nullcontext, suppress
from functools import partial
from urllib.parse import quote

from msgspec import Struct
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import BaseRoute, Route
from starlette.types import Receive, Scope, Send

from moot.client.transports.in_flight import current_transfer
from moot.files.service import Files
from moot.files.sources import Offer, Stage
from moot.protocol.codec import invalid
from moot.protocol.errors import (
    A2AError,
    Busy,
    Forbidden,
    InvalidRequest,
    QuotaExceeded,
    Unavailable,
)
from moot.protocol.files import FileLimits, Link, is_reference, media_type_for, plain_name
from moot.protocol.types import Part
from moot.runtime.state import Runtime
from moot.server.address import Addresses
from moot.server.admin.user_data import Holding, Items, UserReply
from moot.server.bindings import http
from moot.server.endpoints import admitted, endpoint, read_query
from moot.server.pipeline import RateLimiter, RequestPipeline
from moot.server.service import CallContext
from moot.settings import GATEWAY
from moot.store.files import ownership
from moot.store.files.blobs import CHUNK
from moot.store.files.store import File, Use, too_large
from moot.telemetry import log
from moot.trust.guard import forbidden

Chunks = AsyncGenerator[bytes, None]
# It raises unless the policy and the quotas let the caller open a task.
Authorize = Callable[[CallContext], Awaitable[None]]
_RANGE = re.compile(r"bytes=([0-9]{0,18})-([0-9]{0,18})")
_FORMS = ("multipart/form-data", "application/x-www-form-urlencoded")
_KEPT_FOR_COPY = 30 * 86_400  # seconds that an upload waits for an agent that has yet to copy it


class _Asked(Struct):
    copy: Stage = ""


class FileRoutes:
    """An upload needs a caller who may send a message. A link's token is its only credential."""

    def __init__(
        self, files: Files, pipeline: RequestPipeline, addresses: Addresses, authorize: Authorize
    ) -> None:
        self._files, self._pipeline, self._settings = files, pipeline, pipeline.settings
        self._addresses, self._authorize = addresses, authorize
        self._by_address = RateLimiter(pipeline.settings.rate)
        files.revoked = lambda: pipeline.guard.keyring.revoked

    def routes(self, prefix: str = "") -> list[BaseRoute]:
        return [
            Route(f"{prefix}/files", endpoint(self._limits)),
            Route(f"{prefix}/files", endpoint(self._upload), methods=["POST"]),
            Route(f"{prefix}/files/{{token}}", endpoint(self._download)),
            Route(f"{prefix}/files/{{token}}/proof", endpoint(self._proof)),
        ]

    def link(self, call: CallContext, part: Part) -> Part:
        """Return a part of a response as its caller is to see it."""
        is_direct = call.scope is not None and not call.proof.forwarded
        base = self._seen_by(call) if is_direct else self._files.base_url()
        links = self._files.links
        # An agent takes its callee's files once it has the answer, and the callee may be down then.
        copier = _agent(call) if is_reference(part) else ""
        return links.given(links.linked(part, call.caller.user, base), call.proof, copier)

    def _seen_by(self, call: CallContext) -> str:
        if call.scope is None:
            return self._addresses.advertised().url
        return self._addresses.seen_by(Request(call.scope)).url

    async def _limits(self, request: Request) -> FileLimits:
        await admitted(self._pipeline, request)
        is_gateway = self._files.store.service == GATEWAY
        return FileLimits(self._settings.max_file, self._settings.max_body, is_gateway)

    async def _upload(self, request: Request) -> Part:
        call, limits = await admitted(self._pipeline, request), self._settings
        user, store = call.caller.user, self._files.store
        try:
            await self._authorize(call)
            declared = int(call.headers.get("content-length", "0")[:20])
            if declared > limits.max_file:
                raise too_large(limits.max_file)
            if declared + sum(size for _, size in await store.uploads(user)) > limits.max_uploads:
                raise QuotaExceeded(
                    f"Your uploads would be over {limits.max_uploads} bytes (max_uploads); "
                    "each counts until its link expires"
                )
            like = _described(request, call)
            if transfer := current_transfer.get():
                transfer.window = 2 * CHUNK
            # The link is made after the use, and its expiry is rounded up.
            use = Use(f"upload by {user}", None, user, limits.link_lifetime + 2)
            file = await store.write(self._body(request), use, limits.max_file)
        except A2AError as error:
            if not isinstance(error, Forbidden):  # `endpoint` records that one.
                self._pipeline.refused(call, error, "upload")
            raise
        self._pipeline.accepted(call, "upload", _audited(file))
        links = self._files.links
        return links.given(
            links.link(file.id, file.size, self._seen_by(call), like, user), call.proof
        )

    async def _body(self, request: Request) -> AsyncIterator[bytes]:
        pieces = request.stream()
        try:
            while piece := await asyncio.wait_for(anext(pieces), self._settings.stall_timeout):
                yield piece
        except (ClientDisconnect, TimeoutError):
            raise InvalidRequest("The upload stopped before it was complete") from None

    async def _reader(self, request: Request, *, is_copy: bool) -> CallContext:
        """A link needs no credential. One only names an agent, or a reader in the audit trail.

        An agent that is not recognised yet must try again, and not be taken for a stranger.
        """
        call = http.http_call(request)
        self._by_address.take(("", call.peer))
        if "authorization" in call.headers:
            with nullcontext() if is_copy else suppress(A2AError):
                call.proof = await self._pipeline.guard.prove(call.headers, call.certificate)
                call.caller = call.proof.caller
        return call

    async def _proof(self, request: Request) -> Offer:
        """Tell an agent what it needs to take its own hold on a link's file."""
        call, copy = await self._reader(request, is_copy=True), read_query(request, _Asked).copy
        return await self._describe(call, request.path_params["token"], copy)

    async def _describe(self, call: CallContext, token: str, copy: Stage) -> Offer:
        files, agent = self._files, _agent(call)
        link, stored = await files.find(token, agent)
        if agent and copy:
            await files.store.keep_uploads(
                link.file, agent, _KEPT_FOR_COPY if copy == "begun" else 0
            )
        return Offer(stored.file, files.links.for_copier(link, agent))

    async def _download(self, request: Request) -> Response:
        named = Link.of(token := request.path_params["token"])
        call = await self._reader(request, is_copy=bool(named and named.copier))
        if self._pipeline.streams >= self._settings.max_streams:
            raise Busy("Too many streams are open (max_streams); try again later")
        link, read = await self._content(call, token)
        start, end = _range(call.headers.get("range", ""), link.size) or (0, link.size)
        headers = _headers(link)
        if start >= link.size > 0:
            return Response(None, 416, {**headers, "content-range": f"bytes */{link.size}"})
        headers["content-length"] = str(end - start)
        if is_partial := end - start < link.size:
            headers["content-range"] = f"bytes {start}-{end - 1}/{link.size}"
        chunks = _first(read(start), end - start)
        # A refusal must come before the status does.
        opening = await anext(chunks, b"")
        rest = 0 if request.method == "HEAD" else end - start
        return _Download(self._pipeline, opening, chunks, rest, 206 if is_partial else 200, headers)

    async def _content(self, call: CallContext, token: str) -> tuple[Link, Callable[[int], Chunks]]:
        """Return what a link says, and what reads its file from an offset."""
        files = self._files
        try:
            link, stored = await files.find(token, _agent(call))
        except Forbidden as error:
            self._pipeline.refused(call, error, "download")
            raise
        self._pipeline.accepted(call, "download", _audited(stored.file))
        return link, partial(files.passing, stored)


def agent_file_routes(
    runtime: Runtime, pipeline: RequestPipeline, addresses: Addresses
) -> list[BaseRoute]:
    async def authorize(call: CallContext) -> None:
        if not runtime.authorizer.permits(call.caller, ""):
            raise forbidden(call.caller, f"call {runtime.name!r}")
        async with runtime.quotas.admitting(call.caller):
            pass

    routes = FileRoutes(runtime.files, pipeline, addresses, authorize)
    pipeline.link = routes.link
    return routes.routes()


def _agent(call: CallContext) -> str:
    return call.caller.subject if call.caller.is_agent else ""


def _audited(file: File) -> str:
    """A name may be personal, and entries outlast an erasure."""
    return f"file {file.id[:16]}, {file.size} bytes"


def _described(request: Request, call: CallContext) -> Part:
    if call.headers.get("content-encoding", "identity").lower() != "identity":
        raise invalid("Content-Encoding", "an upload's body is the file itself")
    if (kind := http.media_type(call)) == _FORMS[0]:
        raise invalid("Content-Type", "an upload's body is the file itself, and not a form")
    name = plain_name(request.query_params.get("name", ""))
    # curl calls any body a form unless it is told otherwise.
    given = "" if kind in _FORMS else call.headers.get("content-type", "")
    return Part(bytes=b"", filename=name, media_type=media_type_for(name, given))


def _range(header: str, size: int) -> tuple[int, int] | None:
    """Return the one range that is asked for. Any other header is ignored, as HTTP allows."""
    found = _RANGE.fullmatch(header)
    if found is None or not size or not any(found.groups()):
        return None
    first, last = found.groups()
    if not first:
        return max(size - int(last), 0), size
    if last and int(last) < int(first):
        return None
    return int(first), min(int(last) + 1, size) if last else size


def _headers(link: Link) -> dict[str, str]:
    """A file comes from a caller or an agent, so a browser must never run it at this origin."""
    name = plain_name(link.name) or "file"
    fallback = re.sub(r"[^\w. -]", "_", name, flags=re.ASCII)
    encoded = quote(name, safe="")
    return {
        "content-type": media_type_for(name, link.media_type).strip(),
        "content-disposition": f"attachment; filename=\"{fallback}\"; filename*=UTF-8''{encoded}",
        "x-content-type-options": "nosniff",
        "content-security-policy": "sandbox; default-src 'none'",
        "cache-control": "private, no-store",
        "accept-ranges": "bytes",
    }


async def _first(chunks: Chunks, count: int) -> Chunks:
    async with aclosing(chunks):
        async for chunk in chunks:
            yield chunk[:count]
            if (count := count - len(chunk)) <= 0:
                return


class _Download(StreamingResponse):
    """Counts as a stream. It stops when its reader has gone or stalls, or its source fails."""

    def __init__(
        self,
        pipeline: RequestPipeline,
        opening: bytes,
        rest: Chunks,
        length: int,
        status: int,
        headers: dict[str, str],
    ) -> None:
        super().__init__(self._chunks(opening, length), status, headers)
        self._pipeline, self._rest = pipeline, rest

    async def _chunks(self, opening: bytes, length: int) -> Chunks:
        if length:
            yield opening
            del opening
            async for chunk in self._rest:
                yield chunk

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        stall = self._pipeline.settings.stall_timeout
        self._pipeline.streams += 1
        sending = asyncio.create_task(
            self.stream_response(lambda message: asyncio.wait_for(send(message), stall))
        )
        leaving = asyncio.create_task(self.listen_for_disconnect(receive))
        try:
            await asyncio.wait([sending, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._pipeline.streams -= 1
            sending.cancel()
            leaving.cancel()
            outcome, _ = await asyncio.gather(sending, leaving, return_exceptions=True)
            await self._rest.aclose()
        if isinstance(outcome, Exception):  # The reader sees that the body is short.
            log.warning("a download was cut off: %s", str(outcome) or "its reader stalled")


class UserFiles(Holding):
    """A user's uploads. It comes after their tasks, whose files it also clears away."""

    def __init__(self, files: Files) -> None:
        self._files, self._store = files, files.store

    async def survey(self, user: str) -> UserReply:
        return UserReply({"uploads": len(await self._store.uploads(user))})

    async def export(self, user: str, after: str) -> Items:
        for file_id, size in await self._store.uploads(user):
            if file_id > after:
                base = self._files.base_url()
                part = self._files.links.link(file_id, size, base, Part(url=""), user)
                yield file_id, {"kind": "upload", "value": part}

    async def erase(self, user: str) -> int:
        await self._store.delete_uploads(user)
        if not await self._store.sweep():
            raise Unavailable(f"{ownership.PROBLEM}; {ownership.ADVICE}")
        return 0
