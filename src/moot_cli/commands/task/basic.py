"""`moot task` gets, lists, cancels and follows tasks."""

import asyncio
from typing import Annotated

import typer

from moot.protocol import lifecycle
from moot.protocol.types import Event, Role, Task, TaskState
from moot_cli.access import Access
from moot_cli.options import (
    DEFAULT_STATE,
    AgentName,
    Format,
    Gateway,
    Output,
    Save,
    State,
    Timeout,
    Token,
)
from moot_cli.output import emit, emit_each, note, one_line, say, table
from moot_cli.view import View

TaskId = Annotated[str, typer.Argument(metavar="ID", help="The task's id.")]
_STATES = [state.label for state in TaskState if state is not TaskState.UNSPECIFIED]


def get(
    task_id: TaskId,
    agent: AgentName = None,
    save: Save = None,
    gateway: Gateway = None,
    token: Token = None,
    output: Output = Format.TEXT,
    state: State = DEFAULT_STATE,
) -> None:
    """Print a task's result so far."""
    access = Access(state, gateway, token)

    async def fetch() -> Task:
        async with access.connect(agent) as client:
            return await client.get(task_id)

    task = asyncio.run(fetch())
    view = View(access, agent, output, save)
    if output is Format.TEXT:
        note(f"Task {task.id}: {task.status.state.label} (context {task.context_id})", style="dim")
    view.add(Event(task=task))
    raise typer.Exit(view.finish())


def list_tasks(
    agent: AgentName = None,
    context: Annotated[
        str | None, typer.Option(metavar="ID", help="Only this conversation's tasks.")
    ] = None,
    status: Annotated[
        str | None, typer.Option(metavar="STATE", help=f"Only one of: {', '.join(_STATES)}.")
    ] = None,
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="Show at most this many.")] = 50,
    gateway: Gateway = None,
    token: Token = None,
    output: Output = Format.TEXT,
    state: State = DEFAULT_STATE,
) -> None:
    """List your tasks, latest first."""

    async def fetch() -> list[Task]:
        tasks: list[Task] = []
        async with Access(state, gateway, token).connect(agent) as client:
            async for task in client.tasks(context_id=context, state=status):
                if len(tasks) == limit:
                    note(f"There are more than these {limit}; raise --limit.", style="dim")
                    break
                tasks.append(task)
        return tasks

    tasks = asyncio.run(fetch())
    if output is not Format.TEXT:
        emit_each(tasks, output)
    elif tasks:
        table(("TASK", "AGENT", "STATE", "UPDATED", "MESSAGE"), (_row(t, agent) for t in tasks))
    else:
        note("No tasks.")


def _row(task: Task, agent: str | None) -> tuple[object, ...]:
    time = task.status.timestamp
    opening = next((message.text for message in task.history if message.role is Role.USER), "")
    return (
        task.id,
        task.metadata.get("agent", agent or ""),
        task.status.state.label,
        f"{time.astimezone():%Y-%m-%d %H:%M:%S}" if time else "",
        one_line(opening, 80),
    )


def cancel(
    task_id: TaskId,
    agent: AgentName = None,
    gateway: Gateway = None,
    token: Token = None,
    output: Output = Format.TEXT,
    state: State = DEFAULT_STATE,
) -> None:
    """Cancel a task, and all that it delegated."""

    async def ask() -> Task:
        async with Access(state, gateway, token).connect(agent) as client:
            return await client.cancel(task_id)

    task = asyncio.run(ask())
    if output is Format.TEXT:
        say(f"Task {task.id}: {task.status.state.label}")
    else:
        emit(task, output)


def subscribe(
    task_id: TaskId,
    agent: AgentName = None,
    timeout: Timeout = None,
    save: Save = None,
    gateway: Gateway = None,
    token: Token = None,
    output: Output = Format.TEXT,
    state: State = DEFAULT_STATE,
) -> None:
    """Follow a task until it ends or asks a question."""
    access = Access(state, gateway, token)
    view = View(access, agent, output, save)

    async def follow() -> None:
        async with view.within(timeout), access.connect(agent) as client:
            async for event in client.subscribe(task_id):
                view.add(event)
                if lifecycle.settles(event):
                    break

    asyncio.run(follow())
    raise typer.Exit(view.finish())
