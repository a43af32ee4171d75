"""Stands in for other agents and for MCP servers."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from moot.agent import Agent
from moot.client.reply import Reply
from moot.context import Context
from moot.protocol.errors import InvalidParams
from moot.protocol.types import to_parts
from moot.runtime.inputs import Inputs
from moot.runtime.skills import run_any
from moot.settings import Settings
from moot.tools.toolbox import Toolbox
from moot.tools.types import Tool, ToolError


def fake_agent(name: str, answer: Any, *, skill: str = "", description: str = "") -> Agent:
    """Make an agent with one skill, to serve beside the agent under test.

    Args:
        name: The name by which it is called.
        answer: What it answers, an exception that it raises, such as `Rejected("no")`, or a
            handler, as for `@agent.skill`.
        skill: The id of its skill. By default it is the name.
        description: What it does, for calls and searches that go by meaning.

    Returns:
        The agent.
    """

    async def fixed(ctx: Context) -> Any:
        if isinstance(answer, Exception):
            raise answer
        return answer

    agent = Agent(name, description)
    agent.skill(id=skill or name, description=description)(answer if callable(answer) else fixed)
    return agent


class FakeToolbox(Toolbox):
    """Has functions for tools, and no servers."""

    def __init__(self, functions: Mapping[str, Callable[..., Any]], settings: Settings) -> None:
        super().__init__({}, settings)
        self._fakes: dict[str, tuple[Tool, Callable[..., Any], Inputs | None]] = {}
        for qualified, function in functions.items():
            server, _, name = qualified.rpartition(".")
            parameters = list(inspect.signature(function).parameters.values())
            takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
            inputs = Inputs(function, parameters) if parameters and not takes_any else None
            schema = inputs.schema if inputs else {"type": "object", "properties": {}}
            tool = Tool(name, server or "fake", "", inspect.getdoc(function) or "", schema)
            self._fakes[f"{tool.server}.{name}"] = tool, function, inputs

    async def tools(self) -> list[Tool]:
        return [tool for tool, _, _ in self._fakes.values()]

    async def call(self, name: str, arguments: Mapping[str, Any] | None, **_: Any) -> Reply:
        found = await self.find(name)
        tool, function, inputs = self._fakes[f"{found.server}.{found.name}"]
        given = dict(arguments or {})
        try:
            result = await run_any(function, **(inputs.fill(given, "") if inputs else given))
        except InvalidParams as error:
            raise ToolError(f"{tool.name} was given bad arguments: {error}") from None
        except Exception as error:
            raise ToolError(f"{tool.name} failed: {error}") from error
        return Reply([] if result is None else to_parts(result), tool.server)
