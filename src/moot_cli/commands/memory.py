"""`moot memory` shows and deletes what agents remember about a user."""

import asyncio
from typing import Annotated
from urllib.parse import urlencode

import msgspec
import typer

from moot.protocol.errors import NotFound, UsageError
from moot.protocol.memories import (
    FORGET_PATH,
    LONGEST_QUERY,
    MOST_LISTED,
    PATH,
    ForgetRequest,
    Forgotten,
    ListedMemory,
    MemoryPage,
    MemoryQuery,
)
from moot_cli.access import REMOVE_HINT, Access
from moot_cli.exits import Exit
from moot_cli.options import DEFAULT_STATE, Format, Gateway, Output, State, Token
from moot_cli.output import confirm, emit, emit_each, note, one_line, say

app = typer.Typer(
    help="Show or delete what agents remember about you.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

Agent = Annotated[str, typer.Option("--agent", "-a", metavar="NAME", help="Only this agent's.")]
User = Annotated[str, typer.Option(metavar="NAME", help="For an operator: this user's memories.")]
Shared = Annotated[
    str, typer.Option(metavar="NAME", help="For an operator: those shared under this name.")
]


@app.command("list")
def list_memories(
    text: Annotated[
        str, typer.Argument(metavar="[TEXT]", help="Put those that bear most on this first.")
    ] = "",
    agent: Agent = "",
    user: User = "",
    shared: Shared = "",
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="Show at most this many.")] = 50,
    gateway: Gateway = None,
    token: Token = None,
    output: Output = Format.TEXT,
    state: State = DEFAULT_STATE,
) -> None:
    """List what is remembered about you, latest first."""
    access = Access(state, gateway, token)
    query = MemoryQuery(agent=agent, user=user, shared=shared, text=text[:LONGEST_QUERY])
    pages = [asyncio.run(_fetch(access, url, query, limit)) for url in access.admin_urls(agent)]
    found = [each for page in pages for each in page.memories][:limit]
    total = sum(page.total for page in pages)
    if output is not Format.TEXT:
        emit_each(found, output)
    elif not found:
        note("No memories.")
    for each in found if output is Format.TEXT else ():
        _show(each)
    if total > limit and not text:
        note(f"These are {len(found)} of {total}; raise --limit for more.", style="dim")
    _exit_if_unreachable(pages, "may remember more")


async def _fetch(access: Access, url: str, query: MemoryQuery, limit: int) -> MemoryPage:
    found: list[ListedMemory] = []
    unreachable: list[str] = []
    query = msgspec.structs.replace(query)
    async with access.registry(url) as service:
        while True:
            query.limit = min(limit - len(found), MOST_LISTED)
            path = f"{PATH}?{urlencode(msgspec.to_builtins(query))}"
            page = await service.request("GET", path, MemoryPage)
            found += page.memories
            unreachable += page.unreachable
            if not page.next or len(found) >= limit:
                return MemoryPage(found, page.total, page.next, unreachable)
            query.before = page.next


def _show(memory: ListedMemory) -> None:
    """Print a memory whole, since a person decides by what they see."""
    facts = [memory.id, memory.agent, f"{memory.when:%Y-%m-%d %H:%M} UTC"]
    facts += [f"derived from {', '.join(memory.cites)}"] if memory.cites else []
    facts += ["superseded"] if memory.superseded else []
    say("  ".join(map(one_line, facts)), style="dim" if memory.superseded else "bold")
    for line in memory.text.splitlines():
        say(f"  {line}")


@app.command()
def forget(
    ids: Annotated[
        list[str] | None, typer.Argument(metavar="[ID]...", help="Ids from `moot memory list`.")
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Forget every memory.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="With --all, do not ask first.")] = False,
    agent: Agent = "",
    user: User = "",
    shared: Shared = "",
    gateway: Gateway = None,
    token: Token = None,
    output: Output = Format.TEXT,
    state: State = DEFAULT_STATE,
) -> None:
    """Forget memories, and those that were derived from them, for good."""
    if everything == bool(ids):
        raise UsageError("give either the ids of memories, or --all")
    if everything and not yes:
        whose = f"shares as {shared}" if shared else f"remembers about {user or 'you'}"
        if not confirm(f"Forget all that {agent or 'every agent'} {whose}?"):
            raise UsageError("nothing was forgotten; answer y, or give --yes")
    access = Access(state, gateway, token)
    asked = ForgetRequest(agent=agent, user=user, shared=shared, ids=ids or [], all=everything)
    done = [
        asyncio.run(access.request("POST", FORGET_PATH, Forgotten, asked, url=url))
        for url in access.admin_urls(agent)
    ]
    count, found = sum(each.count for each in done), [key for each in done for key in each.ids]
    if output is Format.TEXT:
        say(f"Forgot {count} {'memory' if count == 1 else 'memories'}.")
    else:
        emit({"ids": found, "count": count}, output)
    missing = [each for each in asked.ids if each not in found]
    if everything or missing:
        _exit_if_unreachable(done, "forgot nothing; run this again later")
    if missing:
        raise NotFound(f"There is no memory {one_line(missing[0], 60)}; see `moot memory list`")


def _exit_if_unreachable(answers: list[MemoryPage] | list[Forgotten], result: str) -> None:
    if names := sorted({name for each in answers for name in each.unreachable}):
        note(f"{', '.join(names)} did not answer, and {result}.", style="yellow")
        note(REMOVE_HINT, style="dim")
        raise typer.Exit(Exit.IO)
