"""`moot task retry` starts a task again, with the work that it had finished."""

import asyncio
import sys
from typing import Annotated

import typer
from msgspec.structs import replace
from typer import Option

from moot.protocol.errors import A2AError, UsageError
from moot.protocol.types import new_id
from moot.runtime.retries.opening import Retried, RetryRequest
from moot.store.listing import TaskQuery
from moot_cli.access import Access
from moot_cli.exits import Exit
from moot_cli.operator_tasks import OperatorTasks, Since, Status, Until, User, Words, selection
from moot_cli.options import DEFAULT_STATE, Format, Gateway, Output, State, Token
from moot_cli.output import emit, emit_each, note, one_line, say, table


def retry(
    task_id: Annotated[str | None, typer.Argument(metavar="ID", help="The task's id.")] = None,
    step: Annotated[str, Option("--from", metavar="STEP", help="Run again from this step.")] = "",
    undone: Annotated[
        list[str] | None,
        Option(metavar="UNDO=STEP", help="A step that an undo took back. It may be repeated."),
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Only show what would be reused.")] = False,
    everyone: Annotated[
        bool, Option("--all", help="Every task that passes the filters; by default, the failed.")
    ] = False,
    agent: Annotated[
        str | None, Option("--agent", "-a", metavar="NAME|URL", help="Only this agent's tasks.")
    ] = None,
    context: Annotated[
        str | None, Option(metavar="ID", help="With --all: only this conversation's tasks.")
    ] = None,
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
    """Start a new task from one that has ended, and reuse its work. It is for operators."""
    filters = {"context": context, "user": user, "words": words, "since": since, "until": until}
    query = selection(task_id, everyone, status=status, **filters)
    operator = OperatorTasks(Access(state, gateway, token), agent)
    asked = RetryRequest(step, dry_run, new_id(), undone=_by_undo(undone or []))
    if task_id is None:
        query = replace(query, status=query.status or "failed")
        raise typer.Exit(asyncio.run(_retry_all(operator, query, asked, output)))
    retried = asyncio.run(operator.post(task_id, "retry", asked, Retried))
    if output is Format.TEXT:
        _show(task_id, retried)
    else:
        emit(retried if dry_run else retried.task, output)


def _by_undo(pairs: list[str]) -> dict[str, list[str]]:
    steps: dict[str, list[str]] = {}
    for pair in pairs:
        undo, equals, step = pair.partition("=")
        if not (undo and equals):
            raise UsageError(f"--undone takes UNDO=STEP, or UNDO= for no step, and not {pair!r}")
        steps.setdefault(undo, []).extend([step] if step else [])
    return steps


async def _retry_all(
    operator: OperatorTasks, query: TaskQuery, asked: RetryRequest, output: Format
) -> Exit:
    """The list is read whole first, so that a retry that fails at once is not retried too."""
    task_ids = [each.id for each in await operator.tasks(query, sys.maxsize)]
    selected, look = set(task_ids), replace(asked, dry_run=True)
    done: dict[str, Retried] = {}  # by the task that is gone on from, which several may share
    code = Exit.DONE
    for task_id in reversed(task_ids):
        try:
            retried = await operator.post(task_id, "retry", look, Retried)
            # The retry of a task goes down to the calls that failed.
            if retried.existed or retried.parent in selected or retried.retry_of in done:
                continue
            if not asked.dry_run:
                retried = await operator.post(task_id, "retry", asked, Retried)
        except A2AError as error:
            note(f"Task {task_id} was not retried: {one_line(str(error))}", style="red")
            code = Exit.PROTOCOL
            continue
        done[retried.retry_of] = retried
        if output is Format.TEXT:
            _show(task_id, retried)
    if output is not Format.TEXT:
        emit_each([each if asked.dry_run else each.task for each in done.values()], output)
    note(f"Tasks {'to retry' if asked.dry_run else 'retried'}: {len(done)} of {len(task_ids)}.")
    return operator.finish() or code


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
