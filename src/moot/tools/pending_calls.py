"""Holds a call open while its server waits for an answer, as MCP required before 2026.

The request has to stay open for the answer, but a task that asks is stopped. So each request runs
in an asyncio task of its own, which is *held* here until the answer comes or nobody wants it.

Over stdio a question does not say which call it is for, and it must never reach the wrong person.
So it is put only if the server has exactly one call that could ask. A held call counts, and so does
any that was cancelled in this session, since nothing tells when the server has stopped it. To make
that the usual case, a tool that is known to ask gets the server to itself.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

from moot._utils.periodic import cancel_all
from moot.protocol.types import Part, new_id
from moot.settings import Settings
from moot.tools.types import (
    Answer,
    CutOff,
    Elicitation,
    Expired,
    InputNeeded,
    Pause,
    Resume,
    Tool,
    ToolError,
)

Report = Callable[[str], None]
Request = Callable[[Report], Coroutine[Any, Any, list[Part]]]
Wanted = Callable[[], Awaitable[bool]]

_ONLY = "question"
_MOMENT = 1.0  # between looks at a held call, and the longest that one call defers to another


class _Call:
    def __init__(self, tool: Tool, request: Request, report: Report) -> None:
        self.tool, self.report = tool, report
        self.confused = False  # A question was refused, and it may have been this call's.
        self.dismissed = False
        self.asking = asyncio.Lock()
        self.question: asyncio.Future[Elicitation] = asyncio.Future()
        self.answer: asyncio.Future[Answer] = asyncio.Future()
        self.task = asyncio.create_task(self._run(request))
        self.task.add_done_callback(lambda task: task.cancelled() or task.exception())

    async def _run(self, request: Request) -> list[Part]:
        _current.set(self)
        return await request(lambda text: self.report(text))


# Over HTTP a question arrives on its call's own stream, and the library passes the context on.
_current: ContextVar[_Call | None] = ContextVar("tool_call", default=None)


class PendingCalls:
    """`renew` ends the session with the server, and with it whatever was cancelled there."""

    def __init__(self, settings: Settings, renew: Callable[[], None]) -> None:
        self._settings, self._renew = settings, renew
        self._open: set[_Call] = set()  # running or held
        self._running: set[_Call] = set()
        self._held: dict[str, tuple[_Call, asyncio.Task[None]]] = {}
        self._askers: set[str] = set()
        self._queued = 0  # calls that wait to have the server to themselves
        self._strays = False
        self._changed = asyncio.Event()

    @property
    def has_calls(self) -> bool:
        return bool(self._open)

    def new_session(self) -> None:
        self._strays = False

    async def start(
        self, tool: Tool, request: Request, report: Report, wanted: Wanted | None
    ) -> list[Part]:
        """The request's result. Raises InputNeeded, and holds the call while it is `wanted`."""
        may_repeat = tool.read_only or tool.idempotent
        while True:
            await self._turn(tool)
            if self._strays and tool.name in self._askers:
                self._renew()
            call = _Call(tool, request, report)
            self._open.add(call)
            call.task.add_done_callback(partial(self._close, call))
            try:
                return await self._follow(call, wanted)
            except ToolError as error:
                if isinstance(error, InputNeeded | CutOff) or not call.confused:
                    raise
            self._askers.add(tool.name)
            if not may_repeat:
                raise ToolError(
                    f"{tool.name} failed after a question was refused, because the server does "
                    "not say which of its calls is asking; call it again, and it will run alone"
                )
            may_repeat = False

    async def resume(
        self, tool: Tool, resume: Resume, report: Report, wanted: Wanted | None
    ) -> list[Part]:
        expired = Expired(f"the call to {tool.name} is no longer open")
        call, expiry = self._held.pop(resume.pause.held, (None, None))
        if call is None or expiry is None:
            raise expired
        expiry.cancel()
        try:
            await self._turn(tool, call)
        except asyncio.CancelledError:
            call.task.cancel()
            raise
        if call.task.done() or call.answer.done():
            call.task.cancel()
            raise expired
        call.report, call.question = report, asyncio.Future()
        call.answer.set_result(resume.answers[_ONLY])
        return await self._follow(call, wanted)

    async def ask(self, question: Elicitation) -> Answer | None:
        """Wait for the answer to a server's question. None if it cannot be put to anyone."""
        call = _current.get() or self._only_call()
        if call is None or call.task.done():
            return None
        async with call.asking:
            if call.dismissed:
                return Answer("cancel")
            if call.question.done():
                return None
            call.answer = asyncio.Future()
            call.question.set_result(question)
            await _either(call.answer, call.task)
        return call.answer.result() if call.answer.done() else Answer("cancel")

    async def aclose(self) -> None:
        tasks = [*(call.task for call in self._open), *(each for _, each in self._held.values())]
        await cancel_all(tasks)

    def _only_call(self) -> _Call | None:
        if len(self._open) == 1 and not self._strays:
            (call,) = self._open
            self._askers.add(call.tool.name)
            return call
        for call in self._open:
            call.confused = True
        return None

    async def _turn(self, tool: Tool, own: _Call | None = None) -> None:
        """Wait until this tool may run. The caller must then begin without awaiting."""
        if tool.name not in self._askers:
            with suppress(TimeoutError):  # Or a stream of short calls would starve the others.
                async with asyncio.timeout(_MOMENT):
                    await self._until(lambda: not self._queued)
            await self._until(lambda: self._askers.isdisjoint(c.tool.name for c in self._running))
        if tool.name in self._askers:
            self._queued += 1
            try:
                await self._until(lambda: self._open <= {own} or bool(own and own.task.done()))
            finally:
                self._queued -= 1
                self._wake()

    async def _follow(self, call: _Call, wanted: Wanted | None) -> list[Part]:
        self._running.add(call)
        try:
            await _either(call.task, call.question)
        except asyncio.CancelledError:
            call.task.cancel()
            await asyncio.wait([call.task])
            raise
        finally:
            self._running.discard(call)
            self._wake()
        if call.task.done():
            return call.task.result()
        ticket = new_id()
        self._held[ticket] = call, asyncio.create_task(self._keep(ticket, call, wanted))
        raise InputNeeded(call.tool.name, Pause({_ONLY: call.question.result()}, held=ticket))

    async def _keep(self, ticket: str, call: _Call, wanted: Wanted | None) -> None:
        """Hold a call until it is unwanted or in another's way; a late answer starts it again."""
        in_the_way = False
        with suppress(TimeoutError):
            async with asyncio.timeout(self._settings.tool_timeout):
                room = len(self._held) <= self._settings.max_running
                while room and not call.task.done() and (wanted is None or await wanted()):
                    await asyncio.wait([call.task], timeout=_MOMENT)
                    if in_the_way := self._queued > 0 and not self._running:
                        break
        del self._held[ticket]
        if in_the_way and not call.answer.done():
            # If it then ends by itself, the session need not be renewed.
            call.dismissed = True
            call.answer.set_result(Answer("cancel"))
            await asyncio.wait([call.task], timeout=_MOMENT)
        call.task.cancel()

    def _close(self, call: _Call, task: asyncio.Task[Any]) -> None:
        self._open.discard(call)
        self._strays |= task.cancelled()
        self._wake()

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._changed.wait()

    def _wake(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()


async def _either(*futures: asyncio.Future[Any]) -> None:
    await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
