"""`moot task` gets, lists, cancels and follows tasks."""

import asyncio
from contextlib import AbstractContextManager, suppress
from typing import Annotated

import msgspec
import typer

from moot.protocol import lifecycle
from moot.protocol.errors import (
    Forbidden,
    NotFound,
    TaskNotCancelable,
    TaskNotFound,
    Unauthenticated,
    UsageError,
)
from moot.protocol.files import has_urls
from moot.protocol.types import Event, Role, Task, TaskState, TaskStatus
from moot.server.tasks.models import TaskSummary
from moot.store.listing import TaskQuery
from moot_cli.access import Access, is_url
from moot_cli.consent import wait_for_consent
from moot_cli.exits import Exit
from moot_cli.operator_tasks import (
    STATUSES,
    OperatorTasks,
    Since,
    Status,
    Until,
    User,
    Words,
    query_of,
    require_all,
    selection,
)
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
from moot_cli.output import emit, emit_each, note, one_line, say, show_list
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
    """Print a task's result so far. An operator may read any task."""
    access = Access(state, gateway, token)
    task = asyncio.run(fetch_task(access, task_id, agent))
    view = View(access, agent, output, save)
    if output is Format.TEXT:
        note(f"Task {task.id}: {task.status.state.label} (context {task.context_id})", style="dim")
    view.add(Event(task=task))

    async def download() -> None:
        async with access.connect(agent) as client:
            await view.download(client)

    if save and has_urls(task):
        asyncio.run(download())
    raise typer.Exit(view.finish())


async def fetch_task(access: Access, task_id: str, agent: str | None) -> Task:
    try:
        async with access.connect(agent) as client:
            return await client.get(task_id)
    except TaskNotFound:
        with _if_operator():
            if not is_url(agent):
                return (await OperatorTasks(access, agent).read(task_id)).task
        raise


def list_tasks(
    agent: AgentName = None,
    context: Annotated[
        str | None, typer.Option(metavar="ID", help="Only this conversation's tasks.")
    ] = None,
    everyone: Annotated[
        bool, typer.Option("--all", help="Every user's tasks. It is for operators.")
    ] = False,
    status: Status = None,
    user: User = None,
    words: Words = None,
    since: Since = None,
    until: Until = None,
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="Show at most this many.")] = 50,
    gateway: Gateway = None,
    token: Token = None,
    output: Output = Format.TEXT,
    state: State = DEFAULT_STATE,
) -> None:
    """List your tasks, latest first."""
    filters = {"user": user, "words": words, "since": since, "until": until}
    if everyone:
        query = query_of(context=context, status=status, **filters)
        _list_all(OperatorTasks(Access(state, gateway, token), agent), query, limit, output)
        return
    require_all(**filters)
    if status in STATUSES and status not in _STATES:
        raise UsageError(f"--status {status} needs --all")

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
    header = "TASK", "AGENT", "STATE", "UPDATED", "MESSAGE"
    show_list(tasks, output, header, (_row(task, agent) for task in tasks), "No tasks.")


def _list_all(operator: OperatorTasks, query: TaskQuery, limit: int, output: Format) -> None:
    tasks = asyncio.run(operator.tasks(query, limit + 1))
    if tasks[limit:]:
        note(f"There are more than these {limit}; raise --limit.", style="dim")
    del tasks[limit:]
    header = "TASK", "AGENT", "USER", "STATE", "UPDATED", "MESSAGE", "WHY"
    show_list(list(map(_as_task, tasks)), output, header, map(_summary_row, tasks), "No tasks.")
    operator.finish()


def _as_task(task: TaskSummary) -> Task:
    """With or without --all, a list's JSON is of A2A tasks."""
    about = {
        name: value
        for name, value in msgspec.to_builtins(task).items()
        if value and name not in ("id", "contextId", "state", "updated", "order", "store", "owner")
    }
    status = TaskStatus(task.state, None, task.updated)
    return Task(id=task.id, context_id=task.context_id, status=status, metadata=about)


def _summary_row(task: TaskSummary) -> tuple[object, ...]:
    behind = task.advice if task.waiting.get("kind") == "turn" else ""
    return (
        task.id,
        task.agent,
        task.user,
        task.status + (" (when last seen)" if task.stale else ""),
        f"{task.updated.astimezone():%Y-%m-%d %H:%M:%S}",
        one_line(task.title, 40),
        one_line(behind or task.waits_for or task.problem, 200),
    )


def _if_operator() -> AbstractContextManager[None]:
    """Anyone else is told only that the task was not found."""
    return suppress(Forbidden, Unauthenticated, NotFound)


def _label(task: Task) -> str:
    is_suspended = "waiting" in lifecycle.pause_of(task.metadata)
    label = task.status.state.label
    return "held" if lifecycle.is_held(task) else "suspended" if is_suspended else label


def _row(task: Task, agent: str | None) -> tuple[object, ...]:
    time = task.status.timestamp
    opening = next((message.text for message in task.history if message.role is Role.USER), "")
    return (
        task.id,
        task.metadata.get("agent", agent or ""),
        _label(task),
        f"{time.astimezone():%Y-%m-%d %H:%M:%S}" if time else "",
        one_line(opening, 80),
    )


def cancel(
    task_id: Annotated[str | None, typer.Argument(metavar="ID", help="The task's id.")] = None,
    agent: AgentName = None,
    everyone: Annotated[
        bool, typer.Option("--all", help="Every task that passes the filters. It is for operators.")
    ] = False,
    status: Status = None,
    user: User = None,
    words: Words = None,
    since: Since = None,
    until: Until = None,
    gateway: Gateway = None,
    token: Token = None,
    output: Output = Format.TEXT,
    state: State = DEFAULT_STATE,
) -> None:
    """Cancel a task, and all that it delegated. An operator may cancel any task."""
    access = Access(state, gateway, token)
    query = selection(
        task_id, everyone, status=status, user=user, words=words, since=since, until=until
    )
    if task_id is None:
        raise typer.Exit(asyncio.run(_cancel_all(OperatorTasks(access, agent), query, output)))

    async def ask() -> Task:
        try:
            async with access.connect(agent) as client:
                return await client.cancel(query.id)
        except TaskNotFound:
            with _if_operator():
                if not is_url(agent):
                    async for outcome in OperatorTasks(access, agent).act("cancel", query):
                        if outcome.refusal:
                            raise TaskNotCancelable(outcome.refusal) from None
                        return _as_task(outcome.task)
            raise

    task = asyncio.run(ask())
    if output is Format.TEXT:
        say(f"Task {task.id}: {task.status.state.label}")
    else:
        emit(task, output)


async def _cancel_all(operator: OperatorTasks, query: TaskQuery, output: Format) -> Exit:
    canceled, code = [], Exit.DONE
    async for outcome in operator.act("cancel", query):
        task = outcome.task
        if outcome.refusal:
            note(f"Task {task.id} was not canceled: {one_line(outcome.refusal)}", style="red")
            code = Exit.PROTOCOL
            continue
        canceled.append(_as_task(task))
        if output is Format.TEXT:
            say(f"Task {task.id}: {task.state.label}")
    if output is not Format.TEXT:
        emit_each(canceled, output)
    note(f"Tasks canceled: {len(canceled)}.")
    return operator.finish() or code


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
    """Follow a task until it ends, asks a question or is held."""
    access = Access(state, gateway, token)
    view = View(access, agent, output, save)

    async def follow() -> None:
        async with view.within(timeout), access.connect(agent) as client:
            async for event in client.subscribe(task_id):
                view.add(event)
                if lifecycle.settles(event) or view.is_held:
                    break
            await wait_for_consent(client, view)
            await view.download(client)

    asyncio.run(follow())
    raise typer.Exit(view.finish())
