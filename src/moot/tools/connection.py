"""Keeps one MCP server connected.

The library's client must be entered and left by one task, so each connection has an owner task,
which also reconnects. Calls run in their callers' tasks.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, cast

import httpx2
from mcp import Client, MCPError
from mcp import types as mcp
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError
from pydantic import ValidationError

from moot._utils import backoff
from moot.client.blanking import blank
from moot.protocol.errors import MootError, UsageError
from moot.protocol.types import Part
from moot.settings import Settings
from moot.tools import convert
from moot.tools.auth import RenewingAuth, UserAuth
from moot.tools.config import Server
from moot.tools.pending_calls import PendingCalls, Report, Wanted
from moot.tools.tool_list import ToolList
from moot.tools.transports import (
    UNREADABLE,
    HttpStatus,
    McpTransport,
    StdioTransport,
    StreamableHttpTransport,
    call_status,
)
from moot.tools.types import (
    CutOff,
    Expired,
    InputNeeded,
    Pause,
    Resume,
    TokenRefused,
    Tool,
    ToolError,
)
from moot.tools.variables import scrub

log = logging.getLogger(__name__)

_FIRST_DELAY, _LONGEST_DELAY = 0.1, 10.0
_LONGEST_REASON = 2000
_NOT_SENT = (httpx2.ConnectError, httpx2.ConnectTimeout, SessionNotFoundError)
_ELICITATION = mcp.ElicitationCapability(
    form=mcp.FormElicitationCapability(), url=mcp.UrlElicitationCapability()
)
_Outcome = Pause | tuple[list[Part], bool]  # questions, or a result and whether it is an error


class _Session(NamedTuple):
    client: Client
    transport: McpTransport


class Connection:
    def __init__(
        self,
        name: str,
        server: Server,
        secrets: set[str],
        settings: Settings,
        auth: RenewingAuth | UserAuth | None,
    ) -> None:
        self.name = name
        self._list = ToolList(name, server)
        self._server = server
        self._secrets = secrets
        self._settings = settings
        self._auth = auth
        self._user_tokens = auth.tokens if isinstance(auth, UserAuth) else ()
        self._refusal: TokenRefused | None = None
        self._pending = PendingCalls(settings, self._renew)
        self._session: _Session | None = None
        self._problem = "it has not answered yet"
        self._failures = 0
        self._mistaken = False
        self._attempted = asyncio.Event()
        self._suspected = asyncio.Event()
        # Older stdio servers die or hang when asked for their version, so they get the handshake.
        usual = "legacy" if server.command or server.type == "sse" else "modern"
        self._mode = "legacy" if (server.protocol or usual) == "legacy" else "auto"
        self._owner = asyncio.create_task(self._keep(), name=f"mcp:{name}")

    @property
    def tools(self) -> list[Tool] | None:
        """The tools as last listed, or None until the server has first answered."""
        return self._list.offered

    @property
    def is_refused(self) -> bool:
        """Whether it has ended, because the server opened no session for the user's token."""
        return self._refusal is not None

    @property
    def has_calls(self) -> bool:
        return self._pending.has_calls

    async def started(self) -> None:
        """Wait for the first attempt. Only a remote server may be absent: it may come up later."""
        if self.tools is None and not (self._failures or self._refusal):
            await self._attempted.wait()
        if self.tools is None and (self._server.command or self._mistaken):
            raise UsageError(
                f"MCP server {self.name!r} did not start: {self._problem}",
                is_transient=not self._mistaken,  # What it needs may be down.
            )

    async def aclose(self) -> None:
        await self._pending.aclose()
        self._owner.cancel()
        await asyncio.wait([self._owner])
        self._problem = "the agent is stopping"
        self._attempted.set()

    def suspect(self) -> None:
        """A call has timed out, so find out whether the server's process answers at all."""
        if self._server.command:
            self._suspected.set()

    async def current_tools(self, *, afresh: bool = False) -> list[Tool]:
        """The tools, listed again if that is due. They stay known while the server restarts."""
        if self.tools is None:
            await self._ready()
        elif (afresh or self._list.is_stale) and self._session:
            try:
                async with asyncio.timeout(self._settings.connect_timeout):
                    await self._list.read(self._session.client)
            except (MCPError, MootError, TimeoutError, ValidationError) as error:
                if refusal := _refusal_in(error):
                    raise refusal from None
        return blank(self.tools or [], self._user_tokens)

    async def call(
        self,
        tool: Tool,
        arguments: Mapping[str, Any],
        report: Report,
        meta: Mapping[str, Any] | None,
        resume: Resume | None,
        wanted: Wanted | None,
    ) -> list[Part]:
        if resume and resume.pause.held:
            return await self._pending.resume(tool, resume, report, wanted)
        request = partial(self._rounds, tool, arguments, meta, resume)
        return await self._pending.start(tool, request, report, wanted)

    async def _rounds(
        self,
        tool: Tool,
        arguments: Mapping[str, Any],
        meta: Mapping[str, Any] | None,
        resume: Resume | None,
        report: Report,
    ) -> list[Part]:
        async def progress(progress: float, total: float | None, message: str | None) -> None:
            report(self._clean(convert.progress_text(progress, total, message)))

        async def send(client: Client) -> _Outcome:
            answers = resume.answers.items() if resume else ()
            listed = self._list.listed.get(tool.name)
            taken = listed.input_schema.get("properties", ()) if listed else self._server.arguments
            fixed = {name: value for name, value in self._server.arguments.items() if name in taken}
            result = await client.session.call_tool(
                tool.name,
                {**arguments, **fixed},
                progress_callback=progress,
                input_responses={name: convert.from_answer(a) for name, a in answers} or None,
                request_state=resume.pause.state if resume else None,
                meta=cast("mcp.RequestParamsMeta | None", meta),
                allow_input_required=True,
            )
            if isinstance(result, mcp.InputRequiredResult):
                return blank(convert.to_pause(result), self._user_tokens)
            if listed and listed.output_schema is not None and not result.is_error:
                convert.check_result(result, listed.output_schema)
            return blank(convert.to_parts(result), self._user_tokens), bool(result.is_error)

        delays = backoff.delays(_FIRST_DELAY, 1)
        while isinstance(outcome := await self._request(tool, send, resume), Pause):
            if outcome.questions:
                raise InputNeeded(tool.name, outcome)
            resume = Resume(outcome, {})  # The server only wants to be asked again.
            await asyncio.sleep(next(delays))
        self._failures = 0
        parts, is_error = outcome
        if is_error:
            reason = self._clean(" ".join(part.text for part in parts if part.text))
            raise ToolError(reason[:_LONGEST_REASON] or f"{tool.name} failed and gave no reason")
        return parts

    async def _request(
        self, tool: Tool, send: Callable[[Client], Awaitable[_Outcome]], resume: Resume | None
    ) -> _Outcome:
        """One request, made a second time where the first cannot have done harm."""
        may_repeat = True
        while True:
            client, transport = await self._ready()
            call_status.set(status := HttpStatus())
            try:
                return await send(client)
            except Exception as error:
                if refusal := _refusal_in(error):
                    raise refusal from None
                code = error.code if isinstance(error, MCPError) else None
                if isinstance(error, MCPError) and (pause := convert.pause_of_refusal(error)):
                    return blank(pause, self._user_tokens)
                if code == mcp.INVALID_PARAMS and resume and resume.pause.state is not None:
                    raise Expired(f"{tool.name}: {self._explain(error, transport)}") from None
                not_sent = any(isinstance(cause, _NOT_SENT) for cause in _causes(error))
                cut_off = isinstance(error, ConnectionClosedError)
                # Nothing but a failed call tells that an HTTP+SSE stream is gone.
                if not_sent or (cut_off and self._server.type == "sse"):
                    transport.ended.set()
                if outdated := code == mcp.HEADER_MISMATCH:  # The tool's schema has changed.
                    self._list.invalidate()
                    await self.current_tools()
                repeatable = tool.read_only or tool.idempotent
                if not (may_repeat and (not_sent or outdated or (cut_off and repeatable))):
                    what = f"lost MCP server {self.name!r} during" if cut_off else "could not call"
                    is_unsure = cut_off or _may_have_run(error, status.code)
                    kind = CutOff if is_unsure and not (repeatable or not_sent) else ToolError
                    raise kind(f"{what} {tool.name}: {self._explain(error, transport)}") from None
                may_repeat = False

    async def _elicit(
        self, context: object, params: mcp.ElicitRequestParams
    ) -> mcp.ElicitResult | mcp.ErrorData:
        if answer := await self._pending.ask(blank(convert.to_question(params), self._user_tokens)):
            return convert.from_answer(answer)
        return mcp.ErrorData(
            code=mcp.INVALID_REQUEST, message="No one call can be told to have asked this"
        )

    async def _ready(self) -> _Session:
        """The live session, or else the one that the next attempt brings."""
        if not (self._is_up() or self._owner.done()):
            with suppress(TimeoutError):
                async with asyncio.timeout(self._settings.reconnect_timeout):
                    await self._attempted.wait()
        if self._session and self._is_up():
            return self._session
        if self._refusal:
            raise TokenRefused(self._refusal.token, self._refusal.challenge)
        raise ToolError(f"MCP server {self.name!r} is down: {self._problem}")

    def _renew(self) -> None:
        if self._session:
            self._session.transport.renewed = True
            self._session.transport.ended.set()

    def _is_up(self) -> bool:
        return self._session is not None and not self._session.transport.ended.is_set()

    async def _keep(self) -> None:
        while True:
            transport = self._new_transport()
            began = time.monotonic()
            try:
                await self._serve(transport)
                if transport.renewed:
                    log.info("MCP server %r: starting afresh, to be rid of a call", self.name)
                    continue
                self._problem = self._clean(transport.failure_reason()) or "the connection was lost"
            except Exception as error:
                if self._owner.cancelling():
                    return
                if refusal := _refusal_in(error):
                    self._refusal = refusal
                    self._end_attempt()
                    return
                if self._mode == "legacy" and _wants_discovery(error):
                    self._mode = "auto"
                    continue
                self._problem = self._explain(error, transport)
                self._mistaken = any(isinstance(cause, UsageError) for cause in _causes(error))
                if not transport.was_up:
                    self._end_attempt()
            if transport.was_up and time.monotonic() - began > _LONGEST_DELAY:
                self._failures = 0
            delay = backoff.delay(self._failures, _FIRST_DELAY, _LONGEST_DELAY)
            self._failures += 1
            if self.tools is not None or not (self._server.command or self._mistaken):
                log.warning(
                    "MCP server %r: %s; retrying in %.1f s", self.name, self._problem, delay
                )
            await asyncio.sleep(delay)

    def _new_transport(self) -> McpTransport:
        if self._server.command:
            return StdioTransport(self._server, self._settings, self._log_remark)
        return StreamableHttpTransport(self._server, self._settings, self._auth, self._user_tokens)

    async def _serve(self, transport: McpTransport) -> None:
        """Connect, and stay until the transport ends."""
        self._pending.new_session()
        client = Client(
            transport.open(),
            mode=self._mode,
            cache=None,
            message_handler=partial(self._notice, transport),
            validate_tool_results=False,  # The library cannot read every legal `pattern`.
            elicitation_callback=self._elicit,
            elicitation_capabilities=_ELICITATION,
        )
        async with asyncio.timeout(self._settings.idle_timeout) as starting, client:
            await self._list.read(client)
            starting.reschedule(None)
            transport.was_up = True
            self._session = _Session(client, transport)
            self._end_attempt()
            following = asyncio.create_task(self._list.follow(client))
            watching = asyncio.create_task(self._end_if_hung(client, transport))
            try:
                await transport.ended.wait()
            finally:
                following.cancel()
                watching.cancel()
                self._session = None

    async def _end_if_hung(self, client: Client, transport: McpTransport) -> None:
        """A server may do one thing at a time, so it gets as long as the calls ahead may take."""
        while True:
            self._suspected.clear()
            await self._suspected.wait()
            try:
                async with asyncio.timeout(self._settings.tool_timeout):
                    with suppress(MCPError, MootError, ValidationError):  # An error is an answer.
                        await client.session.list_tools()
            except TimeoutError:
                log.warning("MCP server %r no longer answers, so it is restarted", self.name)
                return transport.ended.set()

    def _end_attempt(self) -> None:
        self._attempted.set()
        self._attempted = asyncio.Event()

    async def _notice(self, transport: McpTransport, message: object) -> None:
        if isinstance(message, mcp.ToolListChangedNotification):
            self._list.invalidate()
        elif isinstance(message, ValidationError):
            transport.unreadable(message)

    def _log_remark(self, line: str) -> str:
        shown = self._clean(line)
        # Until the server is up, its last words go into the one line that says why it is not.
        level = logging.DEBUG if self.tools is None else logging.INFO
        log.log(level, "%s: %.*s", self.name, _LONGEST_REASON, shown)
        return shown

    def _explain(self, error: Exception, transport: McpTransport) -> str:
        cause = [*_causes(error)][-1]
        if isinstance(cause, MootError):
            reason = str(cause)
        elif isinstance(cause, ValidationError):
            path, problem = cause.errors()[0]["loc"], cause.errors()[0]["msg"]
            reason = f"its reply is not valid MCP: {'.'.join(map(str, path))}: {problem}"
        elif isinstance(cause, MCPError) and cause.message.startswith("Failed to parse JSON"):
            reason = UNREADABLE
        elif isinstance(cause, TimeoutError):
            reason = f"no answer within idle_timeout ({self._settings.idle_timeout:g} s)"
        elif isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout):
            url = httpx2.URL(self._server.url)
            reason = f"cannot connect to {url.netloc.decode()} ({cause or 'timed out'})"
        else:
            reason = transport.failure_reason() or str(cause) or type(cause).__name__
        return self._clean(reason)[:_LONGEST_REASON]

    def _clean(self, text: str) -> str:
        return scrub(text, self._secrets.union(self._auth.tokens if self._auth else ()))


def _causes(error: BaseException) -> Iterator[BaseException]:
    """The error and what lies under the library's wrapping of it, outermost first."""
    yield error
    if isinstance(error, BaseExceptionGroup):
        yield from _causes(error.exceptions[0])
    elif isinstance(error, MCPError) and error.__cause__:
        yield from _causes(error.__cause__)


def _may_have_run(error: Exception, status: int) -> bool:
    """Tell a lost or unreadable result from a refusal. A proxy's 5xx says nothing of the tool."""
    if status >= 300:
        return status >= 500
    if not isinstance(error, MCPError):
        return isinstance(error, ToolError | ValidationError)
    # These are the library's own errors for a response that holds no readable result.
    is_unreadable = error.code in (mcp.PARSE_ERROR, mcp.INVALID_REQUEST)
    return is_unreadable or error.message.startswith("SSE stream failed")


def _refusal_in(error: BaseException) -> TokenRefused | None:
    return next((each for each in _causes(error) if isinstance(each, TokenRefused)), None)


def _wants_discovery(error: Exception) -> bool:
    codes = (mcp.UNSUPPORTED_PROTOCOL_VERSION, mcp.METHOD_NOT_FOUND)
    return any(isinstance(cause, MCPError) and cause.code in codes for cause in _causes(error))
