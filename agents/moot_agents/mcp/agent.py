"""Builds an agent with no code, in which each tool of its MCP servers is a skill."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec import Struct

from moot import Agent, Context, Rejected, Reply
from moot.kit import Form, Tool, UsageError, read_table, unknown_name
from moot_agents import card_files
from moot_agents.approval import Approve, approvers_of, check_patterns, refusal, widened
from moot_agents.mcp_servers import read_servers, unlisted_servers
from moot_agents.wrapping import blaming


class _McpEntry(Struct, forbid_unknown_fields=True):
    mcp: Any
    description: str = ""
    tags: list[str] = []
    card: str = ""
    approve: Approve = []


def build(name: str, table: Mapping[str, Any], folder: Path) -> Agent:
    where = f"agents.{name}"
    entry = read_table(table, _McpEntry, where)
    servers = read_servers(name, entry.mcp, folder)
    description = entry.description or f"Tools over MCP: {', '.join(servers)}."
    card = card_files.named(entry.card, folder, where)
    with blaming(where):
        agent = Agent(name, description, card=card, mcp=servers)

    @agent.startup
    async def add_skills(tools: list[Tool]) -> None:
        unlisted = unlisted_servers(servers, tools)
        if not (tools or unlisted):
            raise UsageError(f"{where}: no tool is on offer; check `tools` and `read_only`")
        check_patterns(entry.approve, tools, where, unlisted)
        uses = Counter(tool.name for tool in tools)
        for tool in tools:
            skill = tool.name if uses[tool.name] == 1 else f"{tool.server}.{tool.name}"
            _add_skill(agent, skill, tool, entry)
        if unlisted:
            _add_general_skills(agent, unlisted, entry)

    return agent


def _add_general_skills(agent: Agent, servers: list[str], entry: _McpEntry) -> None:
    """A card is the same for all users, so it cannot have the tools that only a user may list."""
    tags, names = list(dict.fromkeys([*entry.tags, *servers])), " and ".join(servers)

    async def offered(ctx: Context) -> list[Tool]:
        return [tool for tool in await ctx.tools() if tool.server in servers]

    @agent.skill(tags=tags, description=f"List the tools that you may use at {names}.")
    async def list_tools(ctx: Context) -> list[dict[str, Any]]:
        return [
            {
                "tool": tool.name if len(servers) == 1 else f"{tool.server}.{tool.name}",
                "description": tool.description,
                "arguments": tool.input_schema,
            }
            for tool in await offered(ctx)
        ]

    @agent.skill(tags=tags, description=f"Call a tool of {names}, as you.")
    async def call_tool(ctx: Context, tool: str, arguments: dict[str, Any] | None = None) -> Reply:
        tools, given = await offered(ctx), arguments or {}
        found = [each for each in tools if tool in (each.name, f"{each.server}.{each.name}")]
        if len(found) != 1:
            known = {f"{each.server}.{each.name}" for each in tools}
            raise Rejected(unknown_name("tool", tool[:200], known))
        approvers = approvers_of(widened(entry.approve, tools), found[0])
        if reason := await refusal(ctx, tool, given, approvers):
            raise Rejected(reason)
        return await ctx.tool(f"{found[0].server}.{found[0].name}", given)


def _add_skill(agent: Agent, skill: str, tool: Tool, entry: _McpEntry) -> None:
    title = tool.title or tool.name.replace("_", " ")

    @agent.skill(
        id=skill,
        name=title,
        description=tool.description.strip() or title,
        tags=list(dict.fromkeys([*entry.tags, tool.server])),
        schema=tool.input_schema,
    )
    async def call_tool(ctx: Context) -> Reply:
        arguments = await _gather_arguments(ctx, tool)
        if reason := await refusal(ctx, skill, arguments, approvers_of(entry.approve, tool)):
            raise Rejected(reason)
        return await ctx.tool(f"{tool.server}.{tool.name}", arguments)


async def _gather_arguments(ctx: Context, tool: Tool) -> dict[str, Any]:
    """Read a tool's arguments from the message, and ask for those that are missing."""
    form = Form(tool.input_schema)
    problem = form.take_request(ctx.message)
    while missing := form.missing():
        others = f" It also needs {', '.join(missing[1:])}." if missing[1:] else ""
        question = f"{tool.name} needs {form.describe(missing[0])}.{others} What is {missing[0]}?"
        answer = await ctx.ask(problem + question)
        problem = form.take_answer(missing[0], answer.text if answer.data is None else answer.data)
    return form.values
