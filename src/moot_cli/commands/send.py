"""`moot send` sends one message and prints the result."""

import asyncio
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from moot import settings
from moot.client.client import Client
from moot.protocol.errors import UsageError
from moot.protocol.types import Event, Message, Part, Role, new_id
from moot_cli.access import Access
from moot_cli.consent import wait_for_consent
from moot_cli.exits import Exit
from moot_cli.files import check_readable, checked_text
from moot_cli.options import (
    DEFAULT_STATE,
    AgentName,
    ContextId,
    Format,
    Gateway,
    Output,
    Save,
    SkillId,
    State,
    Timeout,
    Token,
)
from moot_cli.output import say
from moot_cli.view import View


def send(
    words: Annotated[
        list[str] | None, typer.Argument(metavar="TEXT", help="The message; - reads it from stdin.")
    ] = None,
    agent: AgentName = None,
    data: Annotated[
        str | None, Option(metavar="JSON|@FILE", help="A data part, such as a skill's arguments.")
    ] = None,
    file: Annotated[
        list[Path] | None, Option(metavar="PATH", help="A file to attach, of any size.")
    ] = None,
    skill: SkillId = None,
    task: Annotated[str | None, Option(metavar="ID", help="A waiting task to answer.")] = None,
    question: Annotated[
        str | None, Option(metavar="ID", help="With --task: the question that this answers.")
    ] = None,
    context: ContextId = None,
    no_wait: Annotated[bool, Option("--no-wait", help="Print the task's id and return.")] = False,
    timeout: Timeout = None,
    save: Save = None,
    gateway: Gateway = None,
    token: Token = None,
    output: Output = Format.TEXT,
    state: State = DEFAULT_STATE,
) -> None:
    """Send one message, and print the result as it is written.

    The result goes to stdout and progress to stderr. The exit code is 0 if the task completed or
    asks a question, 6 if it failed, 7 if it was rejected, 8 if it was canceled and 9 if it is held.
    """
    if question and not task:
        raise UsageError("--question needs --task")
    parts = _parts(words or [], data, file or [])
    access = Access(state, gateway, token)
    view = View(access, agent, output, save, answering=bool(task))
    address: dict[str, Any] = {"skill": skill, "task_id": task, "context_id": context}
    address["question_id"] = question

    async def run() -> Exit:
        async with view.within(timeout), access.connect(agent) as client:
            if no_wait:
                event = await _hand_over(client, parts, address)
                if event.task and output is Format.TEXT:
                    say(event.task.id)
                    return Exit.DONE
                view.add(event)
            else:
                async for event in client.stream(parts, **address):
                    view.add(event)
                    if view.is_held:
                        break
                if timeout or sys.stderr.isatty():  # A script must not hang for hours unasked.
                    await wait_for_consent(client, view)
            await view.download(client)
        return view.finish()

    raise typer.Exit(asyncio.run(run()))


async def _hand_over(client: Client, parts: list[Part | Path], address: dict[str, Any]) -> Event:
    reply = await client.send(parts, wait=False, **address)
    if reply.task_id:
        return Event(task=await client.get(reply.task_id))
    return Event(message=Message(new_id(), Role.AGENT, list(reply.parts), reply.context_id))


def _parts(words: list[str], data: str | None, paths: list[Path]) -> list[Part | Path]:
    limit = settings.load().max_body
    parts: list[Part | Path] = []
    if words:
        parts.append(Part(text=_stdin(limit) if words == ["-"] else checked_text(" ".join(words))))
    if data is not None:
        parts.append(Part(data=_data(data)))
    for path in paths:
        check_readable(path)
    parts += paths
    if not parts:
        raise UsageError("there is nothing to send; give TEXT, - for stdin, --data or --file")
    return parts


def _stdin(limit: int) -> str:
    raw = sys.stdin.buffer.read(limit + 1)
    if len(raw) > limit:
        raise UsageError(f"stdin is larger than a message may be ({limit} bytes, MOOT_MAX_BODY)")
    return (
        checked_text(raw.decode("utf-8-sig", "surrogateescape"))
        .removesuffix("\n")
        .removesuffix("\r")
    )


def _data(given: str) -> Any:
    if given[:1] == "@":
        value = settings.read_json(settings.read_text(Path(given[1:])), given[1:])
    else:
        try:
            value = settings.read_json(given, "--data")
        except UsageError as error:
            raise UsageError(
                f"""{error}; write it like '{{"name": "value"}}', or as @FILE"""
            ) from None
    if value is None:
        raise UsageError("--data cannot be null")
    return value
