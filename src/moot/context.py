"""What a handler is given: the request, and all that it can do."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from datetime import datetime, timedelta
from decimal import Decimal
from functools import cached_property
from typing import Any, ParamSpec, TypeVar, overload

from msgspec.structs import replace

from moot.client.reply import Reply
from moot.mesh.registry_client import Listing
from moot.protocol.codec import well_formed
from moot.protocol.errors import UsageError
from moot.protocol.extensions import PUBLIC
from moot.protocol.types import Message
from moot.runtime.budget import Budget
from moot.runtime.failures import Failed
from moot.runtime.operations import approval, ask, call, callback, send, sleep, step, tool
from moot.runtime.operations.ask import Answer
from moot.runtime.operations.call import CallRequest
from moot.runtime.operations.callback import Callback
from moot.runtime.operations.files import TaskFiles
from moot.runtime.operations.memory import Memories
from moot.runtime.operations.notes import Notes
from moot.runtime.operations.recorded import recorded
from moot.runtime.operations.sleep import Duration
from moot.runtime.operations.spend import spend
from moot.runtime.output import frozen_parts
from moot.runtime.replay.records import Effect
from moot.runtime.state import RunState
from moot.tools.types import Tool, ToolError
from moot.trust.callers import Caller

P = ParamSpec("P")
T = TypeVar("T")


class Context:
    """A handler's view of its task.

    After a crash, a wait or an answer, the handler runs again from the top. Its *operations*, such
    as `step`, `call` and `ask`, then give what they gave before. Code outside them runs again.
    Any operation raises `Exhausted` when a limit of the task's budget is used up.

    Attributes:
        message: The message that opened the task.
        caller: Who is asking. Its `subject` is the direct caller, and `user` is who that works for.
        skill: The id of the skill that was chosen.
        is_public: Whether people besides the user will see the answer, as in a room. A handler
            that shows others what agents say sets it. It holds for every task that this one then
            opens, and none of those can use the user's memories.
    """

    def __init__(
        self,
        message: Message,
        caller: Caller,
        skill: str,
        load_history: Callable[[], list[Message]],
        run: RunState | None,
    ) -> None:
        self.message, self.caller, self.skill = message, caller, skill
        self.is_public = bool(message.metadata.get(PUBLIC))
        self._load_history, self._task = load_history, run
        self._visible: dict[str, bool] = {}  # for each agent that `find` has given

    @property
    def text(self) -> str:
        """The text parts of the opening message, joined by newlines."""
        return self.message.text

    @property
    def data(self) -> Any:
        """The value of the opening message's first data part, or None if it has none."""
        return self.message.data

    @cached_property
    def history(self) -> list[Message]:
        """The messages and results of the caller's earlier tasks in this context, oldest first."""
        return self._load_history()

    @property
    def task_id(self) -> str:
        """The id of this task."""
        return self.message.task_id

    @property
    def context_id(self) -> str:
        """The id of the conversation that this task belongs to."""
        return self.message.context_id

    @property
    def remaining(self) -> Budget:
        """What is left of the budget now, as `seconds`, `depth`, `calls` and `tokens`."""
        run, free = self._run, self._run.account.free
        return Budget(max(run.seconds_left, 0), run.account.budget.depth, free.calls, free.tokens)

    @property
    def notes(self) -> Notes:
        """The agent's own durable values, which all its tasks and replicas share."""
        return Notes(self._run)

    @property
    def files(self) -> TaskFiles:
        """Reads and writes files of any size, as streams."""
        return TaskFiles(self._run)

    @property
    def memory(self) -> Memories:
        """What the agent remembers about this task's user, from one conversation to the next."""
        return Memories(self._run, is_public=lambda: self.is_public)

    @property
    def idempotency_key(self) -> str:
        """A string that is the same on each attempt at the current step, and on no other step.

        Give it to an outside system, so that a step that a crash cut off takes effect only once.
        Reading it outside a step or an undo raises `Failed`.
        """
        return step.current_idempotency_key(self._run)

    @property
    def _run(self) -> RunState:
        if self._task is None:
            raise UsageError("a `key` or @agent.reply function has no task; do this in a skill")
        return self._task

    async def write(self, text: str) -> None:
        """Append a chunk to the streamed result.

        Args:
            text: The chunk. An empty one is ignored.

        Raises:
            TypeError: The chunk is not text.
        """
        if not isinstance(text, str):
            raise TypeError("ctx.write takes text; use ctx.artifact for anything else")
        if text:
            await self._emit(Effect("write", [well_formed(str.__str__(text))]))

    async def status(self, text: Any, final: bool = False) -> None:
        """Report progress to whoever follows the task.

        Args:
            text: What to report: text, JSON, bytes or Parts.
            final: If True, this is instead the message that the task closes with.
        """
        await self._emit(Effect("closing" if final else "progress", parts=frozen_parts(text)))

    async def artifact(self, content: Any, name: str = "") -> None:
        """Add a further output to the task.

        Args:
            content: The output: text, JSON, bytes or Parts.
            name: The name that callers see.
        """
        await self._emit(Effect("artifact", parts=frozen_parts(content), name=name))

    async def draft(self, content: Any, name: str = "") -> None:
        """Set aside an artifact that is added only if a limit ends the task.

        Args:
            content: The output: text, JSON, bytes or Parts.
            name: The artifact's name. It replaces an earlier draft of that name.
        """
        await self._emit(Effect("draft", parts=frozen_parts(content), name=name))

    async def spend(
        self, *, tokens: int = 0, cost: float | Decimal | str = 0, model: str = ""
    ) -> None:
        """Charge the task's user, and the budget of its tree of calls. A rerun adds nothing.

        Args:
            tokens: How many tokens were used.
            cost: How much money was spent. It is kept to nine decimals.
            model: The name of the model or service, as `moot usage` is to show it.

        Raises:
            Exhausted: The budget or a quota is used up. The charge counts, and the task fails even
                if the handler catches this.
            ValueError: An amount is negative, is no number, or is too large.
        """
        await spend(self._run, tokens, cost, model)

    @overload
    async def step(
        self, name: str, function: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...

    @overload
    async def step(
        self, name: str, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...

    async def step(
        self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """Run a function once, and record its result or its exception for every rerun.

        Args:
            name: The step's name. Together with the arguments, it identifies the record.
            function: An async function, or a plain one, which runs in a thread. Mark it with
                `moot.retry` to have it tried again when it raises.
            *args: Arguments for the function. They must be the same on every run.
            **kwargs: Keyword arguments for the function, under the same rule.

        Returns:
            A copy of the function's result, with the same type.

        Raises:
            Failed: The result is of a type that cannot be recorded.
            Exception: The function raised it.
        """
        return await step.step(self._run, name, function, args, kwargs)

    async def undo(
        self, name: str, function: Callable[P, Any], /, *args: P.args, **kwargs: P.kwargs
    ) -> None:
        """Register a step that runs only if the task fails, is rejected or is cancelled.

        Undos run in reverse order. Each is recorded, and is tried again until it succeeds.

        Args:
            name: The undo's name.
            function: An async function or a plain one.
            *args: Arguments for the function. They must be the same on every run.
            **kwargs: Keyword arguments for the function, under the same rule.

        Raises:
            Failed: This was called inside a step.
        """
        await step.undo(self._run, name, function, args, kwargs)

    async def now(self) -> datetime:
        """Return the time in UTC. A rerun gets the same time at this place."""
        return await sleep.now(self._run)

    async def uuid(self) -> str:
        """Return a random UUID as a string. A rerun gets the same one at this place."""
        return await sleep.uuid(self._run)

    async def sleep(self, time: Duration | datetime) -> None:
        """Wait, for seconds or for months. The task is suspended, and uses none of its deadline.

        Args:
            time: How long to wait, in seconds or as a timedelta, or a datetime to wait until.

        Raises:
            Failed: The time is negative or NaN, or is a datetime with no time zone.
        """
        await sleep.sleep(self._run, time)

    async def ask(
        self,
        prompt: Any,
        auth: bool = False,
        *,
        to: str | Sequence[str] | None = None,
        timeout: Duration | None = None,
        schema: Any = None,
    ) -> Answer:
        """Ask a question, and wait in the store for its answer.

        Args:
            prompt: The question: text, JSON, bytes or Parts. It must be the same on every run.
            auth: If True, the task waits in AUTH_REQUIRED instead of INPUT_REQUIRED.
            to: Who is asked instead of the caller: a policy pattern such as "group:managers", or
                a list of them. The task's own user may answer only if named outright.
            timeout: How long to wait, in seconds or as a timedelta. By default there is no end.
            schema: A JSON Schema, or a type that describes one. An answer that does not fit it
                is refused, and the question stays open.

        Returns:
            The answer, which is a `Message` whose `sender` names who gave it. With a schema, its
            `data` is the value that fits.

        Raises:
            TimeoutError: Nobody answered in time.
            Failed: The time-out, the schema or a pattern is not valid.
        """
        seconds = None if timeout is None else sleep.seconds_of(timeout, "The timeout of ctx.ask")
        parts = frozen_parts(prompt)
        if to is None:
            return await ask.ask(self._run, parts, auth, seconds, ask.read_schema(schema))
        if auth:
            raise Failed("ctx.ask takes either `auth` or `to`, since only a caller can sign in")
        return await approval.ask(self._run, parts, to, seconds, ask.read_schema(schema))

    async def callback(self) -> Callback:
        """Make a secret URL that an outside system posts to, to let this task go on.

        Returns:
            The callback. Hand out its `url` in a step, and then await its `wait()`.

        Raises:
            Failed: This was called inside an undo.
        """
        return await callback.callback(self._run)

    async def call(
        self,
        content: Any,
        *,
        agent: str = "",
        skill: str = "",
        context_id: str = "",
        metadata: Mapping[str, Any] | None = None,
        timeout: Duration | None = None,
    ) -> Reply:
        """Call another agent, and wait for its result. Its questions go to this task's caller.

        Args:
            content: The message: text, JSON, bytes or Parts.
            agent: The agent's name.
            skill: The id of the skill. With neither this nor `agent`, the text chooses the agent.
            context_id: The id of an earlier conversation with that agent, to continue it.
            metadata: Further values for the message's metadata.
            timeout: How long the agent may work before the call is cancelled. It stands still
                while the agent's task asks, is suspended or is held, and then starts anew.

        Returns:
            The agent's reply.

        Raises:
            CallFailed: No agent fits, or its task did not complete in time or at all.
        """
        run, request = self._run, _request(content, agent, skill, context_id, metadata)
        limit = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        # A time-out is often what is left of a longer one, and so may be past already.
        seconds = limit and sleep.seconds_of(min(max(limit, 0), 1e9), "The timeout of ctx.call")

        async def perform(key: str) -> Reply:
            return await call.call(run, key, self._marked(request), seconds)

        reply = await recorded(run, "call", agent or skill, request, perform, Reply)
        if reply.outcome_unknown:
            run.note_unknown_outcome()
        return reply

    async def send(
        self,
        content: Any,
        *,
        agent: str,
        skill: str = "",
        context_id: str = "",
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        """Give an agent a task without waiting for it. Delivery outlasts this task and crashes.

        Args:
            content: The message: text, JSON, bytes or Parts.
            agent: The agent's name.
            skill: The id of the skill. Without it, the agent chooses one.
            context_id: The id of an earlier conversation with that agent, to continue it.
            metadata: Further values for the message's metadata.

        Raises:
            CallFailed: This agent is in no mesh.
        """
        run, request = self._run, _request(content, agent, skill, context_id, metadata)

        async def perform(key: str) -> None:
            await send.send(run, key, [self._marked(request)])

        await recorded(run, "send", agent, request, perform, object)

    async def publish(self, content: Any, *, topic: str = "", tag: str = "") -> list[str]:
        """Send a message to each subscriber of a topic, or to each agent with a tag.

        Args:
            content: The message: text, JSON, bytes or Parts.
            topic: The topic's name.
            tag: A tag of skills. Give either this or `topic`.

        Returns:
            The names of the agents that will get the message.

        Raises:
            CallFailed: The subscribers could not be looked up.
            TypeError: Both a topic and a tag were given, or neither.
        """
        if bool(topic) == bool(tag):
            raise TypeError("ctx.publish takes either a topic or a tag")
        run, parts = self._run, frozen_parts(content)

        async def perform(key: str) -> list[str]:
            about = {"topic": topic} if topic else {"tag": tag}
            request = self._marked(CallRequest(parts, "", "", "", about))
            return await send.publish(run, key, request, topic, tag)

        return await recorded(run, "publish", topic or tag, [parts, tag], perform, list[str])

    async def find(
        self, text: str = "", *, name: str = "", skill: str = "", tag: str = "", limit: int = 10
    ) -> list[Listing]:
        """Look up the live agents that fit a description and some filters.

        Args:
            text: What the agent should be able to do.
            name: Only the agent with this name.
            skill: Only agents with a skill of this id.
            tag: Only agents with a skill that has this tag.
            limit: How many to return at most.

        Returns:
            The agents, best first. Each has `name`, `card`, `skill` and `score`.

        Raises:
            CallFailed: The registry could not be asked.
        """
        run = self._run

        async def perform(key: str) -> list[Listing]:
            return await call.find(run, text, name, skill, tag, limit)

        query = [text, name, skill, tag, limit]
        found = await recorded(run, "find", "", query, perform, list[Listing])
        for each in found:
            self._visible.setdefault(each.name, not each.is_hidden)
        return found

    def may_see(self, agent: str) -> bool:
        """Return whether the policy lets this task's user know of an agent.

        A handler may be allowed to call an agent that its user may not see. It should then keep
        the name out of its statuses and its result. For an agent that `find` has given, the answer
        is part of that record, so it is the same on every rerun.

        Args:
            agent: The agent's name.
        """
        if agent in self._visible:
            return self._visible[agent]
        return self._run.runtime.authorizer.may_see(self.caller, agent)

    async def tools(self) -> list[Tool]:
        """List the tools of the agent's MCP servers.

        The list is recorded only if a server has `oauth`. It is then the user's own, and the task
        may first wait for the user's consent.

        Raises:
            Failed: A server could not be reached, or the user did not consent.
        """
        return await tool.list_tools(self._run)

    async def tool(self, name: str, arguments: Mapping[str, Any] | None = None) -> Reply:
        """Call a tool of the agent's MCP servers. Its questions go to this task's caller.

        Args:
            name: The tool's name, or `SERVER.TOOL` where two servers have it.
            arguments: The tool's arguments.

        Returns:
            The tool's result.

        Raises:
            Failed: The tool is unknown, reported an error or was cut off.
        """
        run, given = self._run, dict(arguments or {})

        async def perform(key: str) -> Reply:
            try:
                return await tool.call_tool(run, key, name, given, self.status)
            except ToolError as error:
                raise Failed(str(error)) from error

        return await recorded(run, "tool", name, given, perform, Reply)

    def _marked(self, request: CallRequest) -> CallRequest:
        """Pass `is_public` on to the task that a request opens."""
        if not self.is_public:
            return request
        return replace(request, metadata={**request.metadata, PUBLIC: True})

    async def _emit(self, effect: Effect) -> None:
        run = self._run
        run.replay.emit(effect)
        await run.journal.keep_pace()


def _request(
    content: Any, agent: str, skill: str, context_id: str, metadata: Mapping[str, Any] | None
) -> CallRequest:
    return CallRequest(frozen_parts(content), agent, skill, context_id, dict(metadata or {}))
