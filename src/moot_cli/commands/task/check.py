"""`moot task check` replays a store's unfinished tasks against some code, and changes nothing."""

import asyncio
import re
from collections import Counter
from contextlib import AsyncExitStack, aclosing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from moot.protocol.errors import UsageError
from moot.settings import Settings
from moot_cli import config, service_setup
from moot_cli.exits import Exit
from moot_cli.options import DEFAULT_STATE, Format, Output, State, Store
from moot_cli.output import emit_each, note, table

if TYPE_CHECKING:
    from moot import Agent

_AT_ONCE = 20


class Checked(msgspec.Struct):
    id: str
    skill: str
    version: str  # that the task has
    outcome: str
    detail: str


def check(
    target: Annotated[
        str,
        typer.Argument(
            metavar="AGENT", help="FILE.py, FILE.py:variable, a module or moot.toml:NAME"
        ),
    ],
    store: Store = None,
    output: Output = Format.TEXT,
    state: State = DEFAULT_STATE,
) -> None:
    """Replay the unfinished tasks against this code, with every operation's effect switched off.

    Each task fits, would be held, or diverges: it would run a new step and leave a record unused.
    The exit code is 1 unless all fit.
    """
    agent, settings = _load(target, store, state)
    checked = asyncio.run(_replay_all(agent, settings))
    if output is not Format.TEXT:
        emit_each(checked, output)
    elif checked:
        rows = ((c.id, c.skill, c.version, _verdict(c)) for c in checked)
        table(("TASK", "SKILL", "VERSION", "RESULT"), rows)
    for version, count in sorted(Counter(each.version for each in checked).items()):
        if version != agent.version:
            note(
                f"Tasks of version {version}: {count}. This code is {agent.version}, so keep "
                f"{version} running, or move them with `moot task resume --all`.",
                style="yellow",
            )
    fitting = sum(each.outcome == "fits" for each in checked)
    note(f"{fitting} of {len(checked)} unfinished tasks fit.")
    raise typer.Exit(Exit.DONE if fitting == len(checked) else Exit.PROTOCOL)


def _verdict(task: Checked) -> str:
    wording = {"fits": "fits", "held": "would be held ", "diverges": "diverges: "}
    return wording[task.outcome] + task.detail


def _load(target: str, store: str | None, state: Path) -> tuple["Agent", Settings]:
    from moot_cli import loader

    found = re.fullmatch(r"(.*\.toml)(?::(.*))?", target)
    if found is None:
        settings = config.load_settings({}, state=str(state), store=store)
        return loader.from_python(target, Path()), settings
    mesh = config.read(Path(found[1]))
    if not (name := found[2]):
        raise UsageError(f"name one agent, as in {found[1]}:NAME")
    service_setup.use_environment(mesh, name)
    settings = config.load_settings(mesh.settings_of(name), state=str(state), store=store)
    settings = service_setup.enter_folder(mesh, name, settings)
    return loader.from_config(mesh, name), settings


async def _replay_all(agent: "Agent", settings: Settings) -> list[Checked]:
    # These are slow to import, and the other task commands need none of them.
    from moot.agent import started
    from moot.runtime.execution.dry_run import dry_run
    from moot.runtime.state import Runtime, read_spec
    from moot.server.agent_app import GuardAuthorizer
    from moot.store.connect import connect
    from moot.store.identity import bound_stores
    from moot.store.tasks import TaskRow
    from moot.telemetry import Telemetry
    from moot.trust.guard import Guard
    from moot.trust.keyring import Keyring
    from moot.trust.keys import slug

    name = slug(agent.name)
    url = settings.store or bound_stores(settings.folder).get(name) or settings.store_url(name)
    async with AsyncExitStack() as stack:
        database = await stack.enter_async_context(aclosing(await connect(url, read_only=True)))
        definition, toolbox = await stack.enter_async_context(started(agent, settings))
        runtime = Runtime(
            name,
            definition,
            settings=settings,
            database=database,
            toolbox=toolbox,
            peers=None,
            authorizer=GuardAuthorizer(Guard(name, Keyring())),
            telemetry=Telemetry(),
            store_thread=None,
        )
        await runtime.files.links.load(create=False)
        turns = asyncio.Semaphore(_AT_ONCE)

        async def replay(row: TaskRow) -> Checked:
            async with turns:
                verdict = await dry_run(runtime, row)
            # A task may have been moved since it began, which only a store of format 2 records.
            moved = await runtime.tasks.get(row.id) if database.format > 1 else None
            version = (moved and moved.version) or read_spec(row.origin).version
            return Checked(row.id, verdict.skill, version, verdict.outcome, verdict.detail)

        rows = [row async for row in runtime.tasks.begun(ended=False)]
        if not (rows or await database.read("has_agent", agent=name)):
            note(f"The store has never had a task of an agent named {name}.", style="yellow")
        return await asyncio.gather(*map(replay, rows))
