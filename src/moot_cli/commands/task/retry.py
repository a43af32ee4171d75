"""`moot task retry` starts a task again, with the work that it had finished."""

import asyncio
from typing import Annotated
from urllib.parse import quote

import typer

from moot.protocol.errors import TaskNotFound
from moot.protocol.types import new_id
from moot.runtime.retries.opening import Retried, RetryRequest
from moot_cli.access import Access
from moot_cli.options import DEFAULT_STATE, AgentName, Format, Gateway, Output, State, Token
from moot_cli.output import emit, note, say, table


def retry(
    task_id: Annotated[str, typer.Argument(metavar="ID", help="The task's id.")],
    step: Annotated[
        str, typer.Option("--from", metavar="STEP", help="Run again from this step on.")
    ] = "",
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only show what would be reused.")
    ] = False,
    agent: AgentName = None,
    gateway: Gateway = None,
    token: Token = None,
    output: Output = Format.TEXT,
    state: State = DEFAULT_STATE,
) -> None:
    """Start a new task from one that has ended, and reuse its finished work. For operators."""
    access, asked = Access(state, gateway, token), RetryRequest(step, dry_run, new_id())
    retried = asyncio.run(_request(access, task_id, agent or "", asked))
    if output is Format.TEXT:
        _show(task_id, retried)
    else:
        emit(retried if dry_run else retried.task, output)


async def _request(access: Access, task_id: str, agent: str, asked: RetryRequest) -> Retried:
    segment = quote(task_id, safe="").replace(".", "%2E")
    path = f"/admin/tasks/{segment}/retry?agent={quote(agent, safe='')}"
    missing = TaskNotFound()
    for url in access.keepers():
        async with access.registry(url) as keeper:
            try:
                return await keeper.request("POST", path, Retried, asked)
            except TaskNotFound as error:
                missing = error
    raise missing


def _show(task_id: str, retried: Retried) -> None:
    task, operations = retried.task, retried.operations
    if retried.retry_of != task_id:
        note(f"Task {task_id} was retried before. This goes on from {retried.retry_of}.")
    if task is not None and retried.existed:
        state = task.status.state.label
        say(f"Task {retried.retry_of} has been retried already, as {task.id} ({state}).")
        return
    counts = f"{sum(each.reused for each in operations)} of {len(operations)} recorded operations"
    if task is not None:
        say(f"Task {task.id} retries {retried.retry_of}, and reuses {counts}.")
    else:
        say(f"A retry of {retried.retry_of} would reuse {counts}.")
    if task is None and operations:
        rows = [
            (
                "· " * each.depth + each.name,
                each.kind,
                "reused" if each.reused else f"runs again: it {each.reason}",
            )
            for each in operations
        ]
        table(("STEP", "KIND", "IN THE RETRY"), rows)
    if retried.parent:
        note(f"Task {retried.parent} called it, and goes on only if you retry that one.")
