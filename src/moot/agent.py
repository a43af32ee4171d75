"""An agent as its author writes it: a name, skills and tools."""

import inspect
import math
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, Protocol, TypeVar, overload

from msgspec.structs import replace

from moot._utils.lazy import importer
from moot.context import Context
from moot.protocol.cards.model import Capabilities, Card, Extension, Skill
from moot.protocol.cards.reader import read_texts
from moot.protocol.errors import BadCard, UsageError
from moot.protocol.extensions import (
    AUCTION,
    BUDGET,
    DEDUPE,
    QUESTION,
    RESUME,
    SCHEMAS,
    SEPARATE,
    TOPIC_TAG,
    WAITS,
    WITHDRAWN,
)
from moot.runtime.definition import AgentDefinition
from moot.runtime.skills import REPLY, Handler, TurnRules
from moot.settings import Settings, read_table, read_text, unknown_name
from moot.telemetry import log
from moot.tools.toolbox import Toolbox
from moot.tools.types import Tool

F = TypeVar("F", bound=Callable[..., Any])
Startup = Callable[[list[Tool]], Awaitable[None]]

_MODES = ("text/plain", "application/json", "*/*")
# The server is built on this module, so it is imported only when `asgi` is called.
_from_server = importer("moot", {"AgentApp": "server.asgi"})


class AsgiApp(Protocol):
    """An agent as an ASGI application."""

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None: ...

    def lifespan(self, app: object = None) -> AbstractAsyncContextManager[None]:
        """Start the agent on entry, and drain it on exit. Give this to the app that mounts it."""


class Agent:
    """An A2A agent. Give it skills with `@agent.skill`, and run it with `moot serve`.

    Args:
        name: The name by which others call it. It may be left out if `card` has one.
        description: What it does. Searches and routing go by this and by its skills' texts.
        version: The version of its code. A task that has begun stays with its version, and is held
            if no replica runs that version.
        card: The path of a card file, or a card as JSON. Its texts win over those in the code.
        mcp: The agent's MCP servers, by name.
        dedupe: Whether a repeated messageId gets the same task. If False, it opens a new one.
        input_modes: The media types that it accepts.
        output_modes: The media types that it may answer with.
        extensions: Extensions to add to the card, each as `{"uri": …, "required": …}`.

    Raises:
        UsageError: The agent has no name, or an argument is not valid.
        BadCard: The card file is not a valid card.
    """

    def __init__(
        self,
        name: str = "",
        description: str = "",
        *,
        version: str = "1.0.0",
        card: str | os.PathLike[str] | dict[str, Any] | None = None,
        mcp: Mapping[str, Mapping[str, Any]] | None = None,
        dedupe: bool = True,
        input_modes: Sequence[str] = _MODES,
        output_modes: Sequence[str] = _MODES,
        extensions: Sequence[Mapping[str, Any]] = (),
    ) -> None:
        self._file = file = _read_card(card) if card else _blank()
        self.name = name or file.name
        if not self.name.strip():
            raise UsageError('an agent needs a name, as in Agent("greeter", "Says hello.")')
        self.description = file.description or description or self.name
        self.version = file.version or version
        self._mcp = dict(mcp or {})
        self._dedupe = dedupe
        self._keeps_requests = False
        self._input_modes = file.default_input_modes or _texts(input_modes, "input_modes")
        self._output_modes = file.default_output_modes or _texts(output_modes, "output_modes")
        self._extensions = read_table(list(extensions), list[Extension], "extensions")
        self._handlers: dict[str, Handler] = {}
        self._startups: list[Startup] = []
        self._reply: Callable[..., Any] | None = None
        self._bid: Callable[..., Any] | None = None

    @property
    def card_skill_ids(self) -> list[str]:
        """The ids of the skills in the agent's card file. Without a file, the list is empty."""
        return [skill.id for skill in self._file.skills]

    @overload
    def skill(self, function: F, /) -> F: ...

    @overload
    def skill(
        self,
        /,
        *,
        id: str = "",
        name: str = "",
        description: str = "",
        tags: Sequence[str] = (),
        examples: Sequence[str] = (),
        topics: Sequence[str] = (),
        schema: Mapping[str, Any] | None = None,
        resume: bool = True,
        listed: bool = True,
        key: Callable[[Context], Any] | None = None,
        concurrency: int | None = None,
        rate: float | timedelta | None = None,
    ) -> Callable[[F], F]: ...

    def skill(
        self,
        function: F | None = None,
        /,
        *,
        id: str = "",
        name: str = "",
        description: str = "",
        tags: Sequence[str] = (),
        examples: Sequence[str] = (),
        topics: Sequence[str] = (),
        schema: Mapping[str, Any] | None = None,
        resume: bool = True,
        listed: bool = True,
        key: Callable[[Context], Any] | None = None,
        concurrency: int | None = None,
        rate: float | timedelta | None = None,
    ) -> F | Callable[[F], F]:
        """Make a function a skill. Use it as a decorator, with or without arguments.

        Args:
            function: The handler. Its parameters after `ctx` make the skill's input schema.
            id: The skill's id. By default it is the function's name.
            name: The skill's title on the card. By default it is made from the id.
            description: What it does. By default it is the first paragraph of the docstring.
            tags: Words by which the skill can be found.
            examples: Requests that the skill is meant for.
            topics: The topics whose messages the skill receives.
            schema: A JSON Schema for the input, in place of the one made from the parameters.
            resume: Whether to run a task again after a crash. If False, the task fails.
            listed: Whether the public card shows the skill. The extended card always does.
            key: A function that takes the context, reads only the request from it, and returns
                text, a number or a tuple of those. Tasks with one key start in the order in which
                they were accepted. If the function raises an error, the message is refused.
            concurrency: How many tasks with one key may be under way at once, across replicas. It
                is 1 by default. With no `key`, it limits the whole skill.
            rate: How many tasks may start in a second, across replicas, or the time between starts.

        Returns:
            The function, unchanged, or a decorator if no function was given.

        Raises:
            UsageError: An argument or a parameter of the function is not valid, or the id is taken.
        """

        def add(function: F) -> F:
            if not callable(function):
                raise UsageError('@agent.skill takes only keywords, as in @agent.skill(id="count")')
            skill_id = id or function.__name__
            title = name or skill_id.replace("_", " ").replace("-", " ").strip().capitalize()
            summary = " ".join((inspect.getdoc(function) or "").split("\n\n")[0].split())
            skill = Skill(
                skill_id,
                title,
                description or summary or self.description,
                _texts(tags, "tags") or [skill_id],
                _texts(examples, "examples"),
            )
            # A startup hook adds its skills again each time that the agent is served.
            known = self._handlers.get(skill_id)
            if known and getattr(known.function, "__code__", 0) is not getattr(
                function, "__code__", 1
            ):
                raise UsageError(f"the agent {self.name} has two skills with the id {skill_id!r}")
            given = None if schema is None else dict(schema)
            skill = self._with_texts(skill)
            skill.tags = [*skill.tags, *(TOPIC_TAG + each for each in _texts(topics, "topics"))]
            turns = TurnRules.of(skill_id, key, concurrency, rate)
            self._handlers[skill_id] = Handler(skill, function, resume, listed, given, turns)
            return function

        return add if function is None else add(function)

    def reply(self, function: F) -> F:
        """Let a function answer before a task exists. Use it as a decorator.

        Such an answer is not stored, deduplicated or resumed.

        Args:
            function: It takes the context or the message. It returns content for a bare Message,
                or None to open a task.

        Returns:
            The function, unchanged.
        """
        self._reply = function
        return function

    def bid(self, function: F) -> F:
        """Let a function make the agent's bids in auctions. Use it as a decorator.

        Args:
            function: It takes `ctx` and, if it wants it, the usual bid, which comes from fit and
                load. It returns a number, of which the highest wins, or None to refuse.

        Returns:
            The function, unchanged.
        """
        self._bid = function
        return function

    def startup(self, function: Startup) -> Startup:
        """Run a function each time that the agent starts. Use it as a decorator.

        Args:
            function: It is given the tools of the agent's MCP servers, once those are up. It runs
                before the card is made, so it may add skills.

        Returns:
            The function, unchanged.
        """
        self._startups.append(function)
        return function

    def asgi(self, **settings: Any) -> AsgiApp:
        """Make an ASGI app that serves the agent, as in `app.mount("/a2a", agent.asgi())`.

        The agent starts with the first request, or with the app's `lifespan`. It answers only
        callers on this machine, unless `auth`, `join` or `open` is set.

        Args:
            **settings: Settings such as `auth=True`, `store` or `public_url`. Those that are left
                out come from `MOOT_` variables, as for `moot serve`.

        Returns:
            The app, which serves the card, JSON-RPC and REST under the path it is mounted at.

        Raises:
            UsageError: A setting is not valid, or is one that only the server around it can honour.
        """
        app: AsgiApp = _from_server("AgentApp")(self, settings)
        return app

    def _with_texts(self, skill: Skill) -> Skill:
        written = next((each for each in self._file.skills if each.id == skill.id), skill)
        fields = {field: getattr(written, field) for field in Skill.__struct_fields__}
        return replace(skill, **{field: value for field, value in fields.items() if value})


@asynccontextmanager
async def started(
    agent: Agent, settings: Settings, stand_in: Toolbox | None = None
) -> AsyncIterator[tuple[AgentDefinition, Toolbox]]:
    """Start an agent's MCP servers, run its startup hooks, and freeze it.

    For tests, `stand_in` takes the place of the servers.
    """
    async with aclosing(stand_in or Toolbox(agent._mcp, settings)) as toolbox:
        await toolbox.start()
        for startup in agent._startups:
            await startup([*await toolbox.tools(), *await toolbox.public_tools()])
        definition = AgentDefinition(
            version=agent.version,
            card=describe(agent, extended=False),
            extended_card=describe(agent, extended=True),
            handlers=dict(agent._handlers),
            reply=agent._reply,
            bid=agent._bid,
            dedupe=agent._dedupe,
            keeps_requests=agent._keeps_requests,
            input_modes=agent._input_modes,
            context=Context,
        )
        yield definition, toolbox


def describe(agent: Agent, *, extended: bool) -> Card:
    """The agent's card, still without its addresses and its security."""
    if not agent._handlers and agent._reply is None:
        raise UsageError(f"the agent {agent.name} has no skill; add one with @agent.skill")
    for skill in agent._file.skills:
        if skill.id not in agent._handlers and not agent._startups:
            problem = unknown_name("skill", skill.id, agent._handlers)
            raise UsageError(f"the card file of {agent.name} names an {problem}")
    handlers = [each for each in agent._handlers.values() if each.listed or extended]
    handlers = [each for each in handlers if not each.is_internal]
    extensions = [
        Extension(RESUME, "A stream can be resumed from an event's position."),
        Extension(QUESTION, "A question has an id, and an answer to an earlier one is refused."),
        Extension(WAITS, "A task that is suspended or held says so in its metadata."),
        Extension(SEPARATE, "An artifact says if its text parts are not chunks of one text."),
        Extension(WITHDRAWN, "An artifact of a crashed attempt can be taken back."),
        Extension(AUCTION, "A call for proposals gets a bid, and starts no work."),
        Extension(BUDGET, "Deadline, depth, calls and tokens hold for a whole tree of calls."),
    ]
    if agent._dedupe:
        extensions.append(Extension(DEDUPE, "A repeated messageId gets the same task."))
    if schemas := {each.skill.id: _signable(each.schema) for each in handlers if each.schema}:
        extensions.append(Extension(SCHEMAS, "Each skill's input schema.", params=schemas))
    extensions += agent._extensions + agent._file.capabilities.extensions
    whole = Skill(REPLY, agent.name, agent.description, ["reply"])
    return replace(
        agent._file,
        name=agent.name,
        description=agent.description,
        version=agent.version,
        capabilities=Capabilities(True, True, extensions, True),
        default_input_modes=agent._input_modes,
        default_output_modes=agent._output_modes,
        skills=[replace(each.skill, security_requirements=[]) for each in handlers] or [whole],
    )


def _signable(value: Any, names: bool = False) -> Any:
    """Cards lose their empty values when signed, and RFC 8785 has only finite doubles.

    `names` is for the value of `properties`, whose keys are not keywords.
    """
    if isinstance(value, dict) and names:  # `true` is JSON Schema's other way to say "anything".
        return {name: True if each == {} else _signable(each) for name, each in value.items()}
    if isinstance(value, dict):
        return {key: _signable(each, key == "properties") for key, each in value.items()}
    if isinstance(value, list):
        return [_signable(each) for each in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return float(value) if isinstance(value, int) and abs(value) >= 2**53 else value


def _texts(values: Sequence[str], what: str) -> list[str]:
    return [values] if isinstance(values, str) else read_table(list(values), list[str], what)


def _blank() -> Card:
    return Card("", "", "", [], Capabilities(), [], [], [])


def _read_card(source: str | os.PathLike[str] | dict[str, Any]) -> Card:
    where = "card" if isinstance(source, dict) else Path(source)
    try:
        card, warnings = read_texts(
            source if isinstance(source, dict) else read_text(Path(source)).encode()
        )
    except BadCard as error:
        raise BadCard(f"{where}: {error}") from None
    for warning in warnings:
        log.warning("%s: %s", where, warning)
    return card
