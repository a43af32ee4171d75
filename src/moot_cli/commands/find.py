"""`moot agents` lists the agents of the mesh, and `moot search` finds them by what they do."""

import asyncio
from typing import Annotated

import typer

from moot.mesh.registry_client import Found, Listing, Query, Revision
from moot.protocol.errors import UsageError
from moot_cli.access import Access
from moot_cli.options import DEFAULT_STATE, Format, Gateway, Output, State, Token
from moot_cli.output import emit_each, note, show_list, table

Limit = Annotated[int, typer.Option(min=1, metavar="N", help="Show at most this many.")]
BySkill = Annotated[str, typer.Option(metavar="ID", help="Only agents with this skill.")]
ByTag = Annotated[str, typer.Option("--tag", metavar="TAG", help="Only agents with this tag.")]
ByMedia = Annotated[
    str, typer.Option(metavar="TYPE", help="Only skills that take or give this, such as image/*.")
]
ByBinding = Annotated[
    str, typer.Option(metavar="NAME", help="Only agents that speak jsonrpc, rest or grpc.")
]
ByProvider = Annotated[str, typer.Option(metavar="NAME", help="Only this organization's agents.")]
ByTrust = Annotated[
    bool | None,
    typer.Option("--verified/--unverified", help="Only agents whose cards are verified, or not."),
]


def _find(access: Access, query: Query) -> Found:
    async def find() -> Found:
        async with access.registry() as registry:
            return await registry.search(query)

    return asyncio.run(find())


def agents(
    skill: BySkill = "",
    tag: ByTag = "",
    media_type: ByMedia = "",
    binding: ByBinding = "",
    provider: ByProvider = "",
    verified: ByTrust = None,
    limit: Limit = 1000,
    history: Annotated[
        str, typer.Option(metavar="NAME", help="Show the cards that this agent has had instead.")
    ] = "",
    gateway: Gateway = None,
    token: Token = None,
    output: Output = Format.TEXT,
    state: State = DEFAULT_STATE,
) -> None:
    """List the agents in the mesh."""
    access = Access(state, gateway, token)
    if history:
        revisions = asyncio.run(_history(access, history))
        header = "VERSION", "FIRST SEEN", "INSTANCES", "SKILLS"
        show_list(revisions, output, header, map(_revision_row, revisions))
        return
    query = Query("", "", skill, tag, limit, media_type, binding, provider, verified)
    found = _find(access, query)
    empty = "No agent is registered." if query == Query(limit=limit) else "No agent matches."
    header = "AGENT", "CARD", "SKILLS", "DESCRIPTION"
    show_list(found.agents, output, header, map(_row, found.agents), empty)
    if len(found.agents) == limit:
        note(f"There may be more than these {limit}; raise --limit.", style="dim")


async def _history(access: Access, name: str) -> list[Revision]:
    async with access.registry() as registry:
        return await registry.history(name)


def _row(agent: Listing) -> tuple[str, ...]:
    skills = _some([skill.id for skill in agent.card.skills])
    return agent.name, _trust(agent), skills, agent.card.description


def _revision_row(revision: Revision) -> tuple[object, ...]:
    first_seen = f"{revision.first_seen.astimezone():%Y-%m-%d %H:%M:%S}"
    skills = ", ".join(skill.id for skill in revision.card.skills)
    return revision.card.version, first_seen, revision.instances, skills


def _trust(agent: Listing) -> str:
    return "verified" if agent.verified else "unverified"


def _some(names: list[str]) -> str:
    return ", ".join(names[:2]) + (f" +{len(names) - 2}" if len(names) > 2 else "")


def search(
    words: Annotated[list[str], typer.Argument(metavar="TEXT", help="What you need done.")],
    skill: BySkill = "",
    tag: ByTag = "",
    media_type: ByMedia = "",
    binding: ByBinding = "",
    provider: ByProvider = "",
    verified: ByTrust = None,
    limit: Limit = 10,
    gateway: Gateway = None,
    token: Token = None,
    output: Output = Format.TEXT,
    state: State = DEFAULT_STATE,
) -> None:
    """Find agents by what they can do, best first."""
    if not (text := " ".join(words).strip()):
        raise UsageError("say what to search for, or list every agent with `moot agents`")
    query = Query(text, "", skill, tag, limit, media_type, binding, provider, verified)
    found = _find(Access(state, gateway, token), query)
    if output is not Format.TEXT:
        emit_each(found.agents, output)
    elif not found.agents:
        note("No agent matches; `moot agents` lists them all.")
    else:
        rows = []
        for each in found.agents:
            about = next((s for s in each.card.skills if s.id == each.skill), each.card)
            rows.append(
                (each.name, each.skill, f"{each.score:.2f}", _trust(each), about.description)
            )
        table(("AGENT", "SKILL", "SCORE", "CARD", "DESCRIPTION"), rows)
        doubt = "" if found.agents[0].confident else " None is a sure match."
        note(f"Ranked by {found.method} search.{doubt}", style="dim")
