"""`moot agents` and `moot search`."""

import asyncio
from typing import Annotated

import typer

from moot.protocol.errors import UsageError
from moot_cli.access import Access
from moot_cli.options import DEFAULT_STATE, Format, Gateway, Output, State, Token
from moot_cli.output import emit_each, note, table

Limit = Annotated[int, typer.Option(min=1, metavar="N", help="Show at most this many.")]
BySkill = Annotated[str, typer.Option(metavar="ID", help="Only agents with this skill.")]
ByTag = Annotated[str, typer.Option("--tag", metavar="TAG", help="Only agents with this tag.")]


def agents(
    skill: BySkill = "",
    tag: ByTag = "",
    limit: Limit = 1000,
    gateway: Gateway = None,
    token: Token = None,
    output: Output = Format.TEXT,
    state: State = DEFAULT_STATE,
) -> None:
    """List the agents in the mesh."""
    found = asyncio.run(Access(state, gateway, token).find(skill=skill, tag=tag, limit=limit))
    if output is not Format.TEXT:
        emit_each(found.agents, output)
    elif not found.agents:
        note("No agent matches." if skill or tag else "No agent is registered.")
    else:
        table(
            ("AGENT", "CARD", "SKILLS", "DESCRIPTION"),
            (
                (
                    each.name,
                    "verified" if each.verified else "unverified",
                    _some([skill.id for skill in each.card.skills]),
                    each.card.description,
                )
                for each in found.agents
            ),
        )
    if len(found.agents) == limit:
        note(f"There may be more than these {limit}; raise --limit.", style="dim")


def _some(names: list[str]) -> str:
    return ", ".join(names[:2]) + (f" +{len(names) - 2}" if len(names) > 2 else "")


def search(
    words: Annotated[list[str], typer.Argument(metavar="TEXT", help="What you need done.")],
    tag: ByTag = "",
    limit: Limit = 10,
    gateway: Gateway = None,
    token: Token = None,
    output: Output = Format.TEXT,
    state: State = DEFAULT_STATE,
) -> None:
    """Find agents by what they can do, best first."""
    if not (text := " ".join(words).strip()):
        raise UsageError("say what to search for, or list every agent with `moot agents`")
    found = asyncio.run(Access(state, gateway, token).find(text, tag=tag, limit=limit))
    if output is not Format.TEXT:
        emit_each(found.agents, output)
    elif not found.agents:
        note("No agent matches; `moot agents` lists them all.")
    else:
        rows = []
        for each in found.agents:
            about = next((s for s in each.card.skills if s.id == each.skill), each.card)
            rows.append((each.name, each.skill, f"{each.score:.2f}", about.description))
        table(("AGENT", "SKILL", "SCORE", "DESCRIPTION"), rows)
        doubt = "" if found.agents[0].confident else " None is a sure match."
        note(f"Ranked by {found.method} search.{doubt}", style="dim")
