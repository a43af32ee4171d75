"""`moot task inbox` and `moot task answer` list and answer the questions that wait for a user."""

import asyncio
from contextlib import suppress
from datetime import datetime
from typing import Annotated

import typer

from moot._utils.urls import path_segment
from moot.protocol.codec import dumps, well_formed
from moot.protocol.errors import TaskNotFound
from moot.protocol.questions import Inbox, InboxEntry
from moot.protocol.types import Task
from moot_cli.access import REMOVE_HINT, Access
from moot_cli.options import DEFAULT_STATE, Format, Gateway, Output, State, Token
from moot_cli.output import emit, emit_each, note, one_line, say


def inbox(
    limit: Annotated[
        int, typer.Option(min=1, max=1000, metavar="N", help="Show at most this many.")
    ] = 100,
    gateway: Gateway = None,
    token: Token = None,
    output: Output = Format.TEXT,
    state: State = DEFAULT_STATE,
) -> None:
    """List the questions that wait for you, latest first."""
    access = Access(state, gateway, token)
    found = asyncio.run(access.request_each("GET", f"/inbox?limit={limit}", Inbox))
    entries = [entry for each in found for entry in each.questions][:limit]
    if output is not Format.TEXT:
        emit_each(entries, output)
    elif not entries:
        note("No questions.")
    for entry in entries if output is Format.TEXT else ():
        _show(entry)
    if sum(each.total for each in found) > limit:
        note(f"There are more than these {limit}; raise --limit.", style="dim")
    if any(each.incomplete for each in found):
        note("Some agents are not running, and their questions are not listed.", style="yellow")
        note(REMOVE_HINT, style="dim")


def _show(entry: InboxEntry) -> None:
    """Print a question whole, since a person decides by what they see."""
    until = entry.until and f"{datetime.fromisoformat(entry.until).astimezone():%Y-%m-%d %H:%M}"
    facts = {"from": entry.user, "at": entry.agent, "to": " or ".join(entry.to), "until": until}
    say(one_line(" ".join([entry.id, *(f"{k} {v}" for k, v in facts.items() if v)])), style="bold")
    for part in entry.parts:
        attached = f"[{part.filename or part.url or part.media_type or 'file'}]"
        shown = attached if part.data is None else dumps(part.data).decode()
        for line in (shown if part.text is None else part.text).splitlines():
            say(f"  {line}")
    if entry.schema:
        say(f"  The answer must fit {dumps(entry.schema).decode()}", style="dim")


def answer(
    question_id: Annotated[str, typer.Argument(metavar="ID", help="An id from `moot task inbox`.")],
    text: Annotated[str, typer.Argument(metavar="TEXT", help="The answer, as text or as JSON.")],
    gateway: Gateway = None,
    token: Token = None,
    output: Output = Format.TEXT,
    state: State = DEFAULT_STATE,
) -> None:
    """Answer a question that waits for you."""
    access = Access(state, gateway, token)
    path, body = f"/inbox/{path_segment(question_id)}", {"text": well_formed(text)}

    async def send() -> Task:
        for url in access.admin_urls():
            with suppress(TaskNotFound):
                return await access.request("POST", path, Task, body, url=url)
        raise TaskNotFound("No such question waits for you; see `moot task inbox`")

    task = asyncio.run(send())
    if output is Format.TEXT:
        say(f"Answered {task.id}.")
    else:
        emit(task, output)
