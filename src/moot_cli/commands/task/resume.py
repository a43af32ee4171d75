"""`moot task resume` lets held tasks go on, and moves tasks to the running version."""

import asyncio
from typing import Annotated

import typer
from msgspec.structs import asdict
from typer import Option

from moot.protocol.errors import UsageError
from moot.runtime.replay.records import Decision
from moot.server.tasks.models import Outcome, Resumption
from moot_cli.access import Access
from moot_cli.exits import Exit
from moot_cli.operator_tasks import OperatorTasks, Since, Status, Until, User, Words, selection
from moot_cli.options import DEFAULT_STATE, Format, Gateway, Output, State, Token
from moot_cli.output import emit_each, note, one_line, say


def resume(
    task_id: Annotated[str | None, typer.Argument(metavar="ID", help="The task's id.")] = None,
    everyone: Annotated[
        bool, Option("--all", help="Every task that is held, or whose version is not running.")
    ] = False,
    use_record: Annotated[
        bool, Option("--use-record", help="Take the recorded result of the operation that differs.")
    ] = False,
    run_again: Annotated[
        bool, Option("--run-again", help="Run the operation that differs again.")
    ] = False,
    agent: Annotated[
        str | None, Option("--agent", "-a", metavar="NAME|URL", help="Only this agent's tasks.")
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
    """Move tasks to the version that new tasks get, and try held ones again. It is for operators.

    The exit code is 9 if a task is still held afterwards.
    """
    if use_record and run_again:
        raise UsageError("give --use-record or --run-again, not both")
    decision: Decision | None = "use-record" if use_record else "run-again" if run_again else None
    query = selection(
        task_id, everyone, status=status, user=user, words=words, since=since, until=until
    )
    operator = OperatorTasks(Access(state, gateway, token), agent)

    async def run() -> list[Outcome]:
        outcomes = []
        async for each in operator.act("resume", Resumption(**asdict(query), decision=decision)):
            outcomes.append(each)
            if output is Format.TEXT:
                _show(each)
        return outcomes

    outcomes = asyncio.run(run())
    if output is not Format.TEXT:
        emit_each(outcomes, output)
    elif not outcomes:
        note("No task needs to be resumed.")
    code = operator.finish()
    if any(each.refusal for each in outcomes):
        code = Exit.PROTOCOL
    raise typer.Exit(Exit.HELD if any(each.task.pause == "held" for each in outcomes) else code)


def _show(outcome: Outcome) -> None:
    task = outcome.task
    if outcome.refusal:
        note(f"Task {task.id} was not resumed: {one_line(outcome.refusal)}", style="red")
        return
    say(f"Task {task.id}: {task.status}, under {task.agent} {task.version}")
    if task.pause == "held":
        note(one_line(f"{task.waits_for} {task.advice}"), style="yellow")
