"""Runs one task of a model agent: it asks the model, runs its tool calls and asks again."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from moot import Context, Exhausted, Failed, Part
from moot.kit import Tool, UsageError, digest, unknown_name
from moot_agents.approval import Approve, approvers_of, refusal, widened
from moot_agents.mesh_tools import MeshTool, ends_task, hand_over_tool, mesh_tools
from moot_agents.model.completion import ToolCall, estimate_tokens
from moot_agents.model.model import Model
from moot_agents.model.prompt import Prompt
from moot_agents.model.schemas import SchemaMismatch, read_json
from moot_agents.parts import in_words

HAND_OVER = "hand_over"
_MOST_AT_ONCE = 64
_LONGEST_NAME = 64


@dataclass(frozen=True)
class Job:
    """How one skill is done."""

    agent: str
    model: Model
    instructions: str
    output: Mapping[str, Any] | None
    agents: Sequence[str] | None  # None: any agent
    approve: Approve
    max_turns: int

    def mesh_tools(self) -> list[MeshTool]:
        if self.agents is not None and not self.agents:
            return []
        # Another agent's answer would not be held to this one's schema.
        last = [hand_over_tool(self.agents)] if self.output is None else []
        return [*mesh_tools(self.agents, self.agent), *last]


class _OfferedTool(NamedTuple):
    tool: Tool
    run: Callable[[dict[str, Any]], Awaitable[str]]


class _Result(NamedTuple):
    text: str
    worked: bool = False


def as_tool(tool: MeshTool) -> Tool:
    return Tool(tool.name, "", description=tool.description, input_schema=tool.schema)


async def work(ctx: Context, job: Job, recalled: str = "") -> Part | None:
    offers = await _offers(ctx, job)
    tools = [replace(offer.tool, name=name) for name, offer in offers.items()]
    fixed = estimate_tokens([job.output, *([t.name, t.description, t.input_schema] for t in tools)])
    prompt = Prompt(job.instructions, ctx.history, ctx.message, recalled)
    for turn in range(1, job.max_turns + 1):
        messages = prompt.within(job.model.options.context_tokens - fixed)
        reply = await job.model.complete(
            ctx, messages, tools=tools, schema=job.output, stream=True, within=prompt.within
        )
        if not reply.calls:
            if not reply.text:
                raise Failed(f"The model {job.model.options.name} gave an empty answer")
            return None if job.output is None else _data_part(reply.data)
        if reply.text and job.output is None:
            await ctx.write("\n\n")
        hands_over = len(reply.calls) == 1 and _is_hand_over(offers.get(reply.calls[0].name))
        if turn == job.max_turns and not hands_over:
            break  # No model would read what the tools gave.
        results = await _run_all(ctx, job, offers, reply.calls)
        if hands_over and results[0].worked:
            return None
        prompt.current.append(reply.message)
        for call, result in zip(reply.calls, results, strict=True):
            prompt.current.append({"role": "tool", "tool_call_id": call.id, "content": result.text})
    raise Exhausted.of("max_turns", job.max_turns)


def _data_part(value: Any) -> Part:
    return Part(text="null") if value is None else Part(data=value)


def _is_hand_over(offer: _OfferedTool | None) -> bool:
    return offer is not None and (offer.tool.server, offer.tool.name) == ("", HAND_OVER)


async def _offers(ctx: Context, job: Job) -> dict[str, _OfferedTool]:
    """By the name that the model knows. The list is recorded, so a rerun makes the same prompt."""

    async def call(tool: Tool, arguments: dict[str, Any]) -> str:
        return in_words((await ctx.tool(f"{tool.server}.{tool.name}", arguments)).parts)

    async def list_tools() -> Any:
        return msgspec.to_builtins(await ctx.tools())

    offers = {
        each.name: _OfferedTool(as_tool(each), partial(each.run, ctx)) for each in job.mesh_tools()
    }
    served = msgspec.convert(await ctx.step("tools", list_tools), list[Tool])
    names = [*offers, *(tool.name for tool in served)]
    for tool in served:
        name = tool.name if names.count(tool.name) == 1 else f"{tool.server}_{tool.name}"
        name = re.sub(r"[^A-Za-z0-9_-]", "_", name)
        if name in offers or len(name) > _LONGEST_NAME:
            name = f"{name[: _LONGEST_NAME - 9]}_{digest([tool.server, tool.name])[:8]}"
        offers[name] = _OfferedTool(tool, partial(call, tool))
    return offers


async def _run_all(
    ctx: Context, job: Job, offers: dict[str, _OfferedTool], calls: list[ToolCall]
) -> list[_Result]:
    """Ask for each approval, one at a time; then run what is allowed, all at once."""
    if len(calls) > _MOST_AT_ONCE:
        return [_error(f"Call at most {_MOST_AT_ONCE} tools at once")] * len(calls)
    cleared = [await _clear(ctx, job, offers, call, len(calls) == 1) for call in calls]
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(_run(ctx, each)) for each in cleared]
    return [task.result() for task in tasks]


async def _clear(
    ctx: Context, job: Job, offers: dict[str, _OfferedTool], call: ToolCall, alone: bool
) -> tuple[_OfferedTool, dict[str, Any]] | _Result:
    """What to run, or else what to tell the model."""
    offer = offers.get(call.name)
    if offer is None:
        return _error(unknown_name("tool", call.name[:_LONGEST_NAME], offers))
    if _is_hand_over(offer) and not alone:
        return _error(f"{HAND_OVER} must be your only call")
    try:
        arguments = _arguments(call.arguments.strip() or "{}", offer.tool.input_schema)
    except SchemaMismatch as mismatch:
        return _error(f"Bad arguments for {call.name}: {mismatch}")
    approve = widened(job.approve, [each.tool for each in offers.values()])
    if reason := await refusal(ctx, call.name, arguments, approvers_of(approve, offer.tool)):
        return _error(reason)
    return offer, arguments


def _arguments(text: str, schema: dict[str, Any]) -> dict[str, Any]:
    given: dict[str, Any] = read_json(text, {"type": "object"})
    with suppress(UsageError):  # The server is the judge of a schema that we cannot follow.
        read_json(text, schema)
    return given


async def _run(ctx: Context, cleared: tuple[_OfferedTool, dict[str, Any]] | _Result) -> _Result:
    if isinstance(cleared, _Result):
        return cleared
    offer, arguments = cleared
    await ctx.status(f"Using {offer.tool.name}")
    try:
        return _Result(await offer.run(arguments) or "Done.", worked=True)
    except Failed as error:
        if ends_task(error):
            raise
        return _error(error.reason)


def _error(reason: str) -> _Result:
    return _Result(f"Error: {reason}")
