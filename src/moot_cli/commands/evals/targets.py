"""Finds the agents that cases are run against, and starts those that are given as files."""

import re
from collections.abc import Sequence
from contextlib import AsyncExitStack, chdir
from pathlib import Path
from typing import Any

from moot import Agent
from moot.client.client import Client
from moot.protocol.errors import NotFound, UsageError
from moot.settings import Limits
from moot.testing import serve
from moot.testing.evals.cases import Case
from moot.testing.evals.running import neighbour
from moot_cli import config, loader, service_setup
from moot_cli.access import Access

_FILE = re.compile(r"(?!\w+://)(?P<path>.*\.(?P<kind>py|toml))(?::(?P<name>[^/]*))?")


async def connect(
    stack: AsyncExitStack,
    access: Access,
    cases: Sequence[Case],
    targets: list[str],
    judge: str | None,
) -> tuple[dict[str, Client], Client | None]:
    """Return a client for each name that the cases use, and one for `judge` if it is given."""
    files = [found for each in targets if (found := _FILE.fullmatch(each))]
    if targets[1:] and len(files) < len(targets):
        raise UsageError("only files can be given together; give --agent one name or URL")
    here, first = Path.cwd(), next(iter(targets), None)
    served = await _serve(stack, files, here) if files else None

    async def reach(name: str, case: Case, field: str) -> Client:
        try:
            # With a file under test, the same name in a running mesh would be other code.
            if served:
                return await stack.enter_async_context(neighbour(served, name))
            if first and "://" in first and name:
                direct = await stack.enter_async_context(access.connect(first))
                other = await stack.enter_async_context(neighbour(direct, name))
                await other.card()
                return other
            return await stack.enter_async_context(access.connect(name or first))
        except (UsageError, NotFound) as error:
            if not name:
                raise
            advice = "; give its file with another --agent" if served else ""
            raise UsageError(f"{case.file}, line {case.line}: {field}: {error}{advice}") from None

    clients: dict[str, Client] = {"": served} if served else {}
    for case in cases:
        needed = {"to": case.to} | ({"judge": case.judge} if case.needs_judge and not judge else {})
        for field, name in needed.items():
            if name not in clients:
                clients[name] = await reach(name, case, field)
    if not (judge and any(case.needs_judge for case in cases)):
        return clients, None
    if found := _FILE.fullmatch(judge):
        return clients, await _serve(stack, [found], here, enter=not served)
    return clients, await stack.enter_async_context(access.connect(judge))


async def _serve(
    stack: AsyncExitStack, files: list[re.Match[str]], here: Path, *, enter: bool = True
) -> Client:
    """Of a moot.toml's settings only the limits apply: its store may be the real one."""
    agents: list[Agent] = []
    limits: dict[str, Any] = {}
    for found in files:
        if found["kind"] == "py":
            agents.append(loader.from_python(found[0], here))
            continue
        mesh = config.read(here / found["path"])
        if not (name := found["name"]):
            raise UsageError(f"name one agent, as in {found[0]}:NAME, or run all with `moot up`")
        service_setup.use_environment(mesh, name)
        with chdir(mesh.folder):
            agents.append(loader.from_config(mesh, name))
        if found is files[0]:
            written = mesh.settings_of(name)
            limits = {key: written[key] for key in Limits.__struct_fields__ if key in written}
            if enter:
                stack.enter_context(chdir(mesh.folder))
    return await stack.enter_async_context(serve(*agents, replay=False, **limits))
