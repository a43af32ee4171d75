"""Starts and stops the agents of one test."""

import asyncio
import tempfile
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from msgspec.structs import replace

from moot.agent import Agent, describe
from moot.mesh.registry_client import Instance, Listing
from moot.protocol.errors import UsageError
from moot.protocol.types import TaskState, new_id
from moot.runtime.execution.dry_run import dry_run
from moot.runtime.state import Runtime
from moot.server.agent_app import running_agent
from moot.settings import Settings, read_table
from moot.testing.client import ServedClient
from moot.testing.fakes import FakeToolbox
from moot.testing.mesh import Mesh
from moot.trust.rules import read_rules


@asynccontextmanager
async def serve(
    agent: Agent,
    *others: Agent,
    user: str = "",
    groups: Mapping[str, Sequence[str]] | None = None,
    tools: Mapping[str, Callable[..., Any]] | None = None,
    replay: bool = True,
    **settings: Any,
) -> AsyncIterator[ServedClient]:
    """Run an agent in this event loop, and give a Client for it.

        async with serve(agent) as client:
            assert (await client.send("one two")).text == "2 words"

    It is the real service, on a free loopback port with a throwaway store.

    Args:
        agent: The agent that the client calls.
        *others: Agents that run beside it. All can call each other.
        user: The name that the client calls under. By default it is anonymous or, if there are
            `groups`, "tester".
        groups: The policy's groups, each with its members.
        tools: Functions by tool name, which stand in for all the agents' MCP servers.
        replay: Whether to replay each ended task that has records when the block is left.
        **settings: Settings for all of the agents, such as `max_calls=3`.

    Yields:
        A client for `agent`, which can also skip time, answer as others and cause crashes.

    Raises:
        AssertionError: A handler took another path when it was replayed, as it would after a crash,
            or no task reached a step that was to crash.
        UsageError: A setting, a name or a group is not valid.
    """
    names = [each.name for each in (agent, *others)]
    if twice := [name for name in names if names.count(name) > 1]:
        raise UsageError(f"two of the agents are named {twice[0]}; give each once")
    async with AsyncExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="moot-"))
        # The environment's settings are for the real service, and must not reach this one.
        local = {"state": folder, "port": 0, "grace": 0}
        chosen = read_table({**local, **settings}, Settings, "serve")
        chosen = replace(chosen, proof_lifetime=0)  # Only a gateway gives proofs, and none runs.
        rules = read_rules({"policy": {"groups": dict(groups)}}) if groups else None
        mesh = Mesh(chosen.folder, stack)
        token = mesh.token(user or "tester") if user or groups else None
        # Stopping is mostly waiting, so all stop at once.
        running = [(each, AsyncExitStack()) for each in (*others, agent)]
        stack.push_async_callback(lambda: asyncio.gather(*(own.aclose() for _, own in running)))
        for each, own in running:
            toolbox = None if tools is None else FakeToolbox(tools, chosen)
            host = await own.enter_async_context(
                running_agent(
                    each, chosen, mesh.registry, rules=rules, observe=mesh.add, toolbox=toolbox
                )
            )
            url = host.addresses.local.url
            card = describe(each, extended=False)
            listing = Listing(host.name, card, True, url, [Instance(url, "test")])
            mesh.registry.listings[host.name] = listing
        first = new_id()[:13]  # Ids begin with the time, and earlier tasks may be of other code.
        yield await stack.enter_async_context(ServedClient(url, mesh, token))
        mesh.check_crashes()
        for worker in mesh.workers.values() if replay else ():
            await _replay(worker.runtime, first)


async def _replay(runtime: Runtime, first: str) -> None:
    rows = [row async for row in runtime.tasks.begun(ended=True) if row.id >= first]
    # With no record, a task has no path that a rerun could leave.
    rows = [row for row in rows if await runtime.tasks.record_keys(row.id)]
    replays = (dry_run(runtime, row) for row in rows if row.state is not TaskState.CANCELED)
    for verdict in await asyncio.gather(*replays):
        if verdict.outcome != "fits":
            how = "would be held " if verdict.outcome == "held" else "takes another path: "
            raise AssertionError(
                f"On a rerun, a task of {runtime.name}'s skill {verdict.skill} {how}"
                f"{verdict.detail}. Take what varies from ctx.now(), ctx.uuid() or a step, or "
                "turn this check off with serve(…, replay=False)."
            )
