"""Defines the tools that let a model find other agents, call them and hand over to them."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple

from moot import CallFailed, Context, Exhausted, Failed, Part, Reply
from moot.kit import SCHEMAS, dumps
from moot_agents.parts import in_words, relay

_MOST_FOUND, _MOST_SEARCHED = 5, 50
_MOST_SKILLS, _LONGEST_DESCRIPTION = 10, 300
_DO_NOT_REPEAT = "\n\nPart of this job has an unknown outcome. Do not have it done again."


class MeshTool(NamedTuple):
    """`run` takes arguments that fit `schema`. It raises Failed; see `ends_task`."""

    name: str
    description: str
    schema: dict[str, Any]
    run: Callable[[Context, dict[str, Any]], Awaitable[str]]


def mesh_tools(only: Sequence[str] | None = None, own: str = "") -> list[MeshTool]:
    """`find_agents` and `call_agent`, for the whole mesh or only for the agents named.

    `own` is the asking agent's name, which a search leaves out.
    """

    async def find(ctx: Context, arguments: dict[str, Any]) -> str:
        return await _find(ctx, arguments.get("query", ""), only, own)

    async def call(ctx: Context, arguments: dict[str, Any]) -> str:
        reply = await _call(ctx, arguments, only)
        return in_words(reply.parts) + (_DO_NOT_REPEAT if reply.outcome_unknown else "")

    query = {"type": "string", "description": "The job to be done, in a few words"}
    return [
        MeshTool(
            "find_agents",
            "Find other agents that can do a job. Gives their names and skills, best first.",
            {"type": "object", "properties": {"query": query}, "required": ["query"]},
            find,
        ),
        MeshTool(
            "call_agent",
            "Give another agent a job, and get its answer.",
            _call_schema(only),
            call,
        ),
    ]


def hand_over_tool(only: Sequence[str] | None = None) -> MeshTool:
    """Its `run` makes the other agent's answer this task's result; the caller should then stop."""

    async def run(ctx: Context, arguments: dict[str, Any]) -> str:
        files = [part for part in ctx.message.parts if part.bytes is not None or part.url]
        reply = await _call(ctx, arguments, only, files)
        await relay(ctx, reply.parts)
        who = reply.agent if ctx.may_see(reply.agent) else "another agent"
        await ctx.status(f"Answered by {who}", final=True)
        return in_words(reply.parts)

    about = "Hand the request over to another agent. Its answer goes to the user, and you are done."
    return MeshTool("hand_over", about, _call_schema(only), run)


def ends_task(error: Failed) -> bool:
    """Whether a tool's failure must end the task, instead of going back to the model.

    A model would simply try again: at a budget that is used up, here or further down the tree,
    or at a tool or an agent that may already have acted.
    """
    ran_out = isinstance(error, Exhausted) or (isinstance(error, CallFailed) and error.exhausted)
    return ran_out or error.outcome_unknown


def _call_schema(only: Sequence[str] | None) -> dict[str, Any]:
    names = {} if only is None else {"enum": list(only)}
    properties = {
        "agent": {"type": "string", "description": "The agent's name", **names},
        "message": {"type": "string", "description": "The whole job: it has seen nothing else"},
        "skill": {"type": "string", "description": "The id of one of its skills"},
        "data": {"type": "object", "description": "The skill's input, if it has a schema"},
    }
    return {"type": "object", "properties": properties, "required": ["agent", "message"]}


async def _find(ctx: Context, query: str, only: Sequence[str] | None, own: str) -> str:
    if only is None:
        for text in (query, ""):  # Where nothing fits, the model is shown who there is.
            found = await ctx.find(text, limit=_MOST_FOUND + 1)
            # A model may repeat whatever it is shown.
            shown = [each for each in found if each.name != own and ctx.may_see(each.name)]
            if found := shown[:_MOST_FOUND]:
                break
    else:
        found = [listing for name in only[:_MOST_SEARCHED] for listing in await ctx.find(name=name)]
    agents = []
    for listing in found:
        extension = listing.card.extension(SCHEMAS)
        schemas = extension.params if extension else {}
        skills = sorted(listing.card.skills, key=lambda skill: skill.id != listing.skill)
        described = [
            {"id": skill.id, "description": skill.description[:_LONGEST_DESCRIPTION]}
            | ({"schema": schemas[skill.id]} if skill.id in schemas else {})
            for skill in skills[:_MOST_SKILLS]
        ]
        about = listing.card.description[:_LONGEST_DESCRIPTION]
        agents.append({"agent": listing.name, "description": about, "skills": described})
    return dumps(agents).decode() if agents else "No other agent is running."


async def _call(
    ctx: Context, arguments: dict[str, Any], only: Sequence[str] | None, files: Sequence[Part] = ()
) -> Reply:
    agent, data = arguments["agent"], arguments.get("data")
    if not agent or (only is not None and agent not in only):
        raise Failed(f"{agent!r} is not an agent that you may call; use find_agents")
    parts = [Part(text=arguments["message"]), *([Part(data=data)] if data else []), *files]
    return await ctx.call(parts, agent=agent, skill=arguments.get("skill") or "")
