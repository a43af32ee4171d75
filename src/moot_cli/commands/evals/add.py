"""`moot eval add` turns a real task into a case."""

import asyncio
import json
from contextlib import suppress
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer
from msgspec.structs import replace

from moot.protocol.errors import (
    A2AError,
    Forbidden,
    MethodNotFound,
    NotFound,
    Unauthenticated,
    UnsupportedOperation,
    UsageError,
)
from moot.protocol.files import token_of
from moot.protocol.types import Artifact, Part, Role, Task
from moot.settings import read_text
from moot.store.listing import TaskQuery
from moot.testing.evals.adding import case_of, name_for, with_case
from moot.testing.evals.cases import cases_in
from moot.testing.evals.yaml_fields import dump
from moot_cli.access import Access, is_url
from moot_cli.commands.task.basic import fetch_task
from moot_cli.commands.trace import fetch_trace
from moot_cli.files import files_in, replace_file, save
from moot_cli.operator_tasks import OperatorTasks
from moot_cli.options import DEFAULT_STATE, AgentName, Gateway, State, Token
from moot_cli.output import note, say

_MOST_EARLIER = 50
_MOST_LISTED = 10_000


def add(
    task_id: Annotated[str, typer.Argument(metavar="TASK_ID", help="The task's id.")],
    file: Annotated[
        Path, typer.Argument(metavar="CASES", help="The file to add to, or to create.")
    ] = Path("cases.yaml"),
    name: Annotated[
        str | None, typer.Option(metavar="TEXT", help="The case's name. [default: the request]")
    ] = None,
    alone: Annotated[
        bool, typer.Option("--alone", help="Leave out the earlier tasks of its conversation.")
    ] = False,
    agent: AgentName = None,
    gateway: Gateway = None,
    token: Token = None,
    state: State = DEFAULT_STATE,
) -> None:
    """Add a case that sends what a task was sent, and expects what it answered.

    The rest of the file stays as it is. An operator may use any user's task.
    """
    access = Access(state, gateway, token)
    task, answerer, skill = asyncio.run(_fetch(access, task_id, agent))
    earlier = [] if alone else asyncio.run(_earlier(access, task, agent))
    asyncio.run(_download(access, [*earlier, task], agent))
    taken = {case.name for case in cases_in(read_text(file), file)} if file.exists() else set()
    name = " ".join((name or "").split()) or name_for(task, taken)
    if name in taken:
        raise UsageError(f"{file} already has a case named {name!r}; give another --name")
    saved: list[Path] = []

    def keep(part: Part) -> str:
        [(filename, content)] = files_in([Artifact("", [part])])
        # A case sends a file under the name that it has here, so no number may be added to that.
        folders = (file.with_name(f"{file.stem}-files") / str(number) for number in count(1))
        folder = next(each for each in folders if not (each / filename).exists())
        saved.append(save(folder, filename, content))
        return saved[-1].relative_to(file.parent).as_posix()

    raw = file.read_bytes() if file.exists() else b""
    encoding = json.detect_encoding(raw)
    try:
        case = {"name": name, **case_of(task, earlier, answerer, skill, keep)}
        replace_file(file, with_case(raw.decode(encoding), file, case).encode(encoding))
    except BaseException:
        for path in saved:
            path.unlink()
        raise
    say(dump([case]), end="")
    note(f"Added to {file}. It expects what the task answered, so correct it if that was wrong.")


async def _fetch(access: Access, task_id: str, agent: str | None) -> tuple[Task, str, str]:
    """Return the task, the name of its agent and, if that tells, its skill."""
    task = await fetch_task(access, task_id, agent)
    with suppress(A2AError):
        root = await fetch_trace(access, task_id, agent)
        return task, root.agent, root.name
    async with access.connect(agent) as client:
        return task, task.metadata.get("agent") or (await client.card()).name, ""


async def _earlier(access: Access, task: Task, agent: str | None) -> list[Task]:
    """Return the tasks that its caller had finished in the same conversation, oldest first."""
    if not task.context_id:
        return []
    ids: list[str] = []
    with suppress(UnsupportedOperation, MethodNotFound):  # A2A 0.3 cannot list tasks.
        async with access.connect(agent) as client:
            ids = [each.id async for each in client.tasks(context_id=task.context_id)]
    if task.id not in ids and not is_url(agent):
        with suppress(Forbidden, Unauthenticated, NotFound):
            operator = OperatorTasks(access, agent)
            owner = (await operator.read(task.id)).summary.owner
            query = TaskQuery(context=task.context_id, owner=owner)
            ids = [each.id for each in await operator.tasks(query, _MOST_LISTED)]
    older = ids[ids.index(task.id) + 1 :] if task.id in ids else []
    if len(older) > _MOST_EARLIER:
        raise UsageError(f"over {_MOST_EARLIER} tasks of its conversation came first; give --alone")
    return [await fetch_task(access, each, agent) for each in reversed(older)]


async def _download(access: Access, tasks: list[Task], agent: str | None) -> None:
    """Put the content of each stored file in place of its link, which would expire."""
    sent = [each.parts for task in tasks for each in task.history if each.role is Role.USER]
    links = [(parts, n) for parts in sent for n, part in enumerate(parts) if token_of(part)]
    if not links:
        return
    async with access.connect(agent) as client:
        with TemporaryDirectory(prefix="moot-") as folder:
            for parts, number in links:
                path = await client.download(parts[number], Path(folder, "file"))
                parts[number] = replace(parts[number], url=None, bytes=path.read_bytes())
