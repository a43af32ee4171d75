"""What a handler is given: the request, and all that it can do."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar

from moot.client.reply import Reply
from moot.mesh.registry_client import Listing
from moot.protocol.errors import UsageError
from moot.protocol.types import Message
from moot.runtime.budget import Budget, Usage
from moot.runtime.failures import Exhausted, Failed
from moot.runtime.operations import call as calls
from moot.runtime.operations import send as posting
from moot.runtime.operations.notes import Notes
from moot.runtime.operations.tool import call_tool
from moot.runtime.output import frozen_parts
from moot.runtime.replay import Effect
from moot.runtime.skills import run_any
from moot.runtime.state import RunState
from moot.telemetry import span
from moot.tools.types import Tool, ToolError
from moot.trust.callers import Caller

T = TypeVar("T")


class Context:
    """A handler's view of its task.

    After a crash or an answer the handler runs again from the top, and `step`, `call`, `send`,
    `find`, `tool` and `ask` give what they gave before. Code outside them runs again.
    """

    def __init__(
        self,
        message: Message,
        caller: Caller,
        skill: str,
        history: list[Message],
        run: RunState | None,
    ) -> None:
        self.message = message
        """The message that opened the task."""
        self.caller = caller
        """Who is asking: `subject`, and the `user` that it works for."""
        self.skill = skill
        """The id of the skill that was chosen."""
        self.history = history
        """The conversation before this task, oldest first."""
        self._task = run

    @property
    def text(self) -> str:
        return self.message.text

    @property
    def data(self) -> Any:
        """The value of the message's first data part, or None."""
        return self.message.data

    @property
    def task_id(self) -> str:
        return self.message.task_id

    @property
    def context_id(self) -> str:
        return self.message.context_id

    @property
    def remaining(self) -> Budget:
        """What is left of the budget now: `seconds`, `depth`, `calls` and `tokens`."""
        run, free = self._run, self._run.account.free
        return Budget(max(run.seconds_left, 0), run.account.budget.depth, free.calls, free.tokens)

    @property
    def notes(self) -> Notes:
        """The agent's own durable values, shared by all its tasks and replicas."""
        return Notes(self._run)

    @property
    def _run(self) -> RunState:
        if self._task is None:
            raise UsageError("an @agent.reply function has no task; do this in a skill")
        return self._task

    async def write(self, text: str) -> None:
        """Append a chunk to the streamed result."""
        if not isinstance(text, str):
            raise TypeError("ctx.write takes text; use ctx.artifact for anything else")
        if text:
            await self._emit(Effect("write", [text]))

    async def status(self, text: Any, final: bool = False) -> None:
        """Report progress or, with `final`, set the message that the task closes with."""
        await self._emit(Effect("closing" if final else "progress", parts=frozen_parts(text)))

    async def artifact(self, content: Any, name: str = "") -> None:
        """Add a further output: text, JSON, bytes or Parts."""
        await self._emit(Effect("artifact", parts=frozen_parts(content), name=name))

    async def draft(self, content: Any, name: str = "") -> None:
        """Set aside an artifact that is added only if a limit ends the task.

        It replaces the earlier draft of that name.
        """
        await self._emit(Effect("draft", parts=frozen_parts(content), name=name))

    async def spend(self, *, tokens: int) -> None:
        """Charge this tree's budget. Raises, and fails the task, when it is used up."""
        if tokens < 0:
            raise ValueError("tokens cannot be negative")
        run = self._run
        await self._emit(Effect("charge", usage=Usage(tokens=int(tokens))))
        if not run.replay.retracing:
            run.runtime.metrics.tokens.add((self.skill,), int(tokens))
        try:
            run.account.check_tokens()
        except Exhausted as error:
            run.replay.emit(Effect("exhausted", name=error.reason))
            raise

    async def ask(self, prompt: Any, auth: bool = False) -> Message:
        """Ask the caller, and give the answer. The task waits in the store, for any time."""
        parts, replay = frozen_parts(prompt), self._run.replay
        return await replay.ask(replay.key("ask", "", [parts, auth]), parts, auth)

    async def step(
        self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """Run a function, plain or async, and record its JSON result or its exception."""

        async def perform(key: str) -> Any:
            with span(f"step {name}"):
                return await run_any(function, *args, **kwargs)

        return await self._recorded("step", name, [args, kwargs], perform, object)

    async def call(
        self,
        content: Any,
        *,
        agent: str = "",
        skill: str = "",
        context_id: str = "",
        metadata: Mapping[str, Any] | None = None,
        timeout: float | None = None,
    ) -> Reply:
        """Call the agent with this name or skill or, given neither, the one that fits the text.

        Its questions are put to this task's caller. Raises CallFailed.
        """
        request = calls.CallRequest(
            frozen_parts(content), agent, skill, context_id, dict(metadata or {})
        )

        async def perform(key: str) -> Reply:
            return await calls.call(self._run, key, request, timeout)

        return await self._recorded("call", agent or skill, request, perform, Reply)

    async def send(
        self,
        content: Any,
        *,
        agent: str,
        skill: str = "",
        context_id: str = "",
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        """Give an agent a task without waiting for it. Delivery outlives this task and crashes."""
        request = calls.CallRequest(
            frozen_parts(content), agent, skill, context_id, dict(metadata or {})
        )

        async def perform(key: str) -> None:
            await posting.send(self._run, key, [request])

        await self._recorded("send", agent, request, perform, object)

    async def publish(self, content: Any, *, topic: str = "", tag: str = "") -> list[str]:
        """Send to each subscriber of a topic, or to each agent with a tag. Gives their names."""
        if bool(topic) == bool(tag):
            raise TypeError("ctx.publish takes either a topic or a tag")
        parts = frozen_parts(content)

        async def perform(key: str) -> list[str]:
            return await posting.publish(self._run, key, parts, topic, tag)

        return await self._recorded("publish", topic or tag, [parts, tag], perform, list[str])

    async def find(
        self, text: str = "", *, name: str = "", skill: str = "", tag: str = "", limit: int = 10
    ) -> list[Listing]:
        """The live agents that fit, best first. Each has `name`, `card`, `skill` and `score`."""

        async def perform(key: str) -> list[Listing]:
            return await calls.find(self._run, text, name, skill, tag, limit)

        query = [text, name, skill, tag, limit]
        return await self._recorded("find", "", query, perform, list[Listing])

    async def tools(self) -> list[Tool]:
        """The tools of the agent's MCP servers."""
        try:
            return await self._run.runtime.toolbox.tools()
        except ToolError as error:
            raise Failed(str(error)) from error

    async def tool(self, name: str, arguments: Mapping[str, Any] | None = None) -> Reply:
        """Call a tool of the agent's MCP servers. Raises Failed with the tool's reason."""
        given = dict(arguments or {})

        async def perform(key: str) -> Reply:
            try:
                return await call_tool(self._run, key, name, given, self.status)
            except ToolError as error:
                raise Failed(str(error)) from error

        return await self._recorded("tool", name, given, perform, Reply)

    async def _emit(self, effect: Effect) -> None:
        run = self._run
        run.replay.emit(effect)
        await run.journal.keep_pace()

    async def _recorded(
        self,
        kind: str,
        name: str,
        arguments: Any,
        perform: Callable[[str], Awaitable[Any]],
        result: type[T],
    ) -> T:
        run = self._run
        await run.count_step()
        key = run.replay.key(kind, name, arguments)
        try:
            return await run.replay.run(key, lambda: perform(key), result)
        except Exhausted as error:
            run.replay.emit(Effect("exhausted", name=error.reason))
            raise
