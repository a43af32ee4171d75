"""`moot chat` holds a conversation with an agent."""

import asyncio
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import typer

from moot.protocol.errors import (
    InvalidParams,
    MootError,
    Retryable,
    TaskNotCancelable,
    UnsupportedOperation,
)
from moot.protocol.lifecycle import WAITING, question_of
from moot_cli.access import Access
from moot_cli.consent import wait_for_consent
from moot_cli.exits import Exit, explain
from moot_cli.files import checked_text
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
    Token,
)
from moot_cli.output import note
from moot_cli.view import View

_HELP = "/new starts afresh, /cancel drops a question, /quit leaves. Ctrl-C cancels a running task."


@dataclass
class _Conversation:
    access: Access
    agent: str | None
    skill: str | None
    form: Format
    save: Path | None
    context_id: str | None
    task_id: str | None = None  # the task that runs, or waits for an answer
    question_id: str | None = None

    async def greet(self) -> None:
        async with self.access.connect(self.agent) as client:
            card = await client.card()
        note(f"{card.name}: {card.description}", style="bold")
        note(_HELP, style="dim")

    async def turn(self, text: str) -> Exit:
        answered, self.task_id = self.task_id, None
        view = View(self.access, self.agent, self.form, self.save, answering=bool(answered))
        try:
            # A connection of its own: nothing tends one while the person is typing.
            async with self.access.connect(self.agent) as client:
                async for event in client.stream(
                    text,
                    skill=self.skill,
                    task_id=answered,
                    question_id=self.question_id if answered else None,
                    context_id=self.context_id,
                ):
                    view.add(event)
                    if view.is_held:
                        break
                await wait_for_consent(client, view)
        except asyncio.CancelledError:
            self.task_id = view.task.id if view.task else answered
            raise
        except Retryable:
            self.task_id = None if view.task else answered  # The question still stands.
            raise
        except (InvalidParams, UnsupportedOperation):
            if answered:
                await self._catch_up(answered)
            raise
        finally:
            view.end_line()
        if result := view.task or view.message:
            self.context_id = result.context_id or self.context_id
        if view.task and view.is_waiting:
            self.task_id, self.question_id = view.task.id, view.question_id
        return view.finish(advise=False)

    async def _catch_up(self, task_id: str) -> None:
        """After a refused answer, the next line answers the question that the task asks by then."""
        async with self.access.connect(self.agent) as client:
            task = await client.get(task_id)
        if task.status.state in WAITING:
            self.task_id, self.question_id = task_id, question_of(task).get("id")

    async def cancel(self) -> Exit:
        task_id, self.task_id = self.task_id, None
        if task_id:
            with suppress(TaskNotCancelable):
                async with self.access.connect(self.agent) as client:
                    await client.cancel(task_id)
                note("Task canceled.", style="yellow")
        return Exit.DONE

    def hear(self, line: str) -> Exit:
        if line == "/new":
            self.context_id = None
        if line in ("/new", "/cancel"):
            return asyncio.run(self.cancel())
        try:
            return asyncio.run(self.turn(checked_text(line)))
        except KeyboardInterrupt:
            return asyncio.run(self.cancel())


def chat(
    agent: AgentName = None,
    skill: SkillId = None,
    context: ContextId = None,
    save: Save = None,
    gateway: Gateway = None,
    token: Token = None,
    output: Output = Format.TEXT,
    state: State = DEFAULT_STATE,
) -> None:
    """Talk with an agent, a line at a time. When it asks a question, your next line answers it."""
    talk = _Conversation(Access(state, gateway, token), agent, skill, output, save, context)
    asyncio.run(talk.greet())
    code = Exit.DONE
    while (line := _read("answer> " if talk.task_id else "> ")) not in ("/quit", "/exit"):
        if line == "/help":
            note(_HELP, style="dim")
        elif line:
            try:
                code = talk.hear(line)
            except MootError as error:
                code = explain(error)
            if code is Exit.HELD:
                raise typer.Exit(code)
    if talk.task_id:
        note(f"Task {talk.task_id} still waits; `moot send --task` answers it.", style="dim")
    # A script wants to know how its last message fared; a person has seen it.
    raise typer.Exit(Exit.DONE if sys.stdin.isatty() else code)


def _read(prompt: str) -> str:
    try:
        if sys.stdin.isatty() and sys.stdout.isatty():
            with suppress(ImportError):
                import readline  # noqa: F401  (gives `input` line editing and history)
            return input(prompt).strip()
        if sys.stdin.isatty():
            note(prompt, end="")
        return input().strip()
    except EOFError:
        return "/quit"
