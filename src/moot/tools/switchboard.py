"""Questions that a server puts in mid-call, as MCP did before 2026.

The request has to stay open for the answer, but a task that asks is stopped. So each request runs
in an asyncio task of its own, which is *held* here until the answer comes or nobody wants it.

Over stdio a question does not say which call it is for, and it must never reach the wrong person.
It is placed only once a single call is left that can have asked it. Tools that are known to ask
take turns, so that this is soon.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import nullcontext, suppress
from contextvars import ContextVar
from typing import Any

from moot.protocol.types import Part, new_id
from moot.settings import Settings
from moot.tools.types import Answer, Expired, InputNeeded, Pause, Question, Resume, Tool, ToolError

Report = Callable[[str], None]
Request = Callable[[Report], Coroutine[Any, Any, list[Part]]]
Wanted = Callable[[], Awaitable[bool]]

_ONLY = "question"
_CHECK_EVERY = 1.0


class _Call:
    def __init__(self, tool: Tool, request: Request, report: Report) -> None:
        self.tool, self.report = tool, report
        self.confused = self.abandoned = False
        self.asking = asyncio.Lock()
        self.question: asyncio.Future[Question] = asyncio.Future()
        self.answer: asyncio.Future[Answer] = asyncio.Future()
        self.task = asyncio.create_task(self._run(request))
        self.task.add_done_callback(lambda task: task.cancelled() or task.exception())

    async def _run(self, request: Request) -> list[Part]:
        _current.set(self)
        return await request(lambda text: self.report(text))


# Over HTTP a question arrives on its call's own stream, and the library passes the context on.
_current: ContextVar[_Call | None] = ContextVar("tool_call", default=None)


class Switchboard:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._running: set[_Call] = set()
        self._held: dict[str, tuple[_Call, asyncio.Task[None]]] = {}
        self._askers: set[str] = set()
        self._turn = asyncio.Lock()
        self._unplaced: list[set[_Call]] = []
        self._changed = asyncio.Event()

    async def start(
        self, tool: Tool, request: Request, report: Report, wanted: Wanted | None
    ) -> list[Part]:
        """The request's result. Raises InputNeeded, and holds the call while it is `wanted`."""
        may_repeat = tool.read_only or tool.idempotent
        while True:
            async with self._turn_of(tool):
                call = _Call(tool, request, report)
                try:
                    return await self._follow(call, wanted)
                except ToolError as error:
                    if isinstance(error, InputNeeded) or not call.confused:
                        raise
            if not may_repeat:
                raise ToolError(
                    f"{tool.name} and another call each asked a question at the same moment, and "
                    "the server does not say which is whose; call it again"
                )
            may_repeat = False

    async def resume(
        self, tool: Tool, resume: Resume, report: Report, wanted: Wanted | None
    ) -> list[Part]:
        async with self._turn_of(tool):
            call, keeper = self._held.pop(resume.pause.held, (None, None))
            if keeper:
                keeper.cancel()
            if call is None or call.task.done() or call.answer.done():
                raise Expired(f"the call to {tool.name} is no longer open")
            call.report, call.question = report, asyncio.Future()
            call.answer.set_result(resume.answers[_ONLY])
            return await self._follow(call, wanted)

    async def ask(self, question: Question) -> Answer | None:
        """Wait for the answer to a server's question. None if it cannot be put to anyone."""
        call = _current.get()
        if call is None:
            call = await self._asker()
        if call is None or call.task.done():
            return None
        async with call.asking:
            call.answer = asyncio.Future()
            if call.question.done():
                return None
            call.question.set_result(question)
            await _either(call.answer, call.task)
        return call.answer.result() if call.answer.done() else Answer("cancel")

    async def aclose(self) -> None:
        tasks = [task for call, keeper in self._held.values() for task in (call.task, keeper)]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _turn_of(self, tool: Tool) -> asyncio.Lock | nullcontext[None]:
        return self._turn if tool.name in self._askers else nullcontext()

    async def _follow(self, call: _Call, wanted: Wanted | None) -> list[Part]:
        self._running.add(call)
        try:
            await _either(call.task, call.question)
        except asyncio.CancelledError:
            call.abandoned = True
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
        with suppress(TimeoutError):
            async with asyncio.timeout(self._settings.tool_timeout):
                room = len(self._held) <= self._settings.max_running
                while room and not call.task.done() and (wanted is None or await wanted()):
                    await asyncio.wait([call.task], timeout=_CHECK_EVERY)
        del self._held[ticket]
        call.task.cancel()

    async def _asker(self) -> _Call | None:
        """The one call, of those under way now, that is still there when the others are done."""
        suspects = set(self._running)
        self._unplaced.append(suspects)
        try:
            if len(self._unplaced) > 1:
                self._give_up()
            while not any(call.abandoned for call in suspects):
                suspects &= self._running
                if len(suspects) < 2:
                    self._askers.update(call.tool.name for call in suspects)
                    return next(iter(suspects), None)
                await self._changed.wait()
            for call in suspects:
                call.confused = True
            return None
        finally:
            self._unplaced = [each for each in self._unplaced if each is not suspects]

    def _give_up(self) -> None:
        """Two calls are asking, so neither will end and show which question is the other's."""
        for suspects in self._unplaced:
            for call in suspects & self._running:
                call.confused = True
                self._askers.add(call.tool.name)
            suspects.clear()
        self._wake()

    def _wake(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()


async def _either(*futures: asyncio.Future[Any]) -> None:
    await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
