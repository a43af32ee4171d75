"""Runs agents inside a test."""

import asyncio
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from msgspec.structs import replace

from moot.agent import Agent, describe
from moot.client.client import Client
from moot.match.index import Index
from moot.mesh.registry_client import Found, Instance, Listing, RegistryClient
from moot.protocol.types import TaskState, new_id
from moot.runtime.execution.dry_run import dry_run
from moot.runtime.state import Runtime
from moot.runtime.worker import Worker
from moot.server.agent_app import running_agent
from moot.settings import Settings, read_table

__all__ = ["serve"]


@asynccontextmanager
async def serve(
    agent: Agent, *others: Agent, replay: bool = True, **settings: Any
) -> AsyncIterator[Client]:
    """Run an agent in this event loop, and give a Client for it.

        async with serve(agent) as client:
            assert (await client.send("one two")).text == "2 words"

    It is the real service, on a free loopback port with a throwaway store.

    Args:
        agent: The agent that the client calls.
        *others: Agents that run beside it. All can call each other.
        replay: Whether to replay each ended task that has records when the block is left.
        **settings: Settings for all of the agents, such as `max_calls=3`.

    Yields:
        A client for `agent`.

    Raises:
        AssertionError: A handler took another path when it was replayed, as it would after a crash.
        UsageError: A setting is not valid.
    """
    async with AsyncExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="moot-"))
        # The environment's settings are for the real service, and must not reach this one.
        local = {"state": folder, "port": 0, "grace": 0}
        chosen, mesh = read_table({**local, **settings}, Settings, "serve"), _Mesh()
        # Stopping is mostly waiting, so all stop at once.
        running = [(each, AsyncExitStack()) for each in (*others, agent)]
        stack.push_async_callback(lambda: asyncio.gather(*(own.aclose() for _, own in running)))
        for each, own in running:
            host = await own.enter_async_context(
                running_agent(each, chosen, mesh, observe=mesh.add)
            )
            url = host.addresses.local.url
            card = describe(each, extended=False)
            mesh.listings[host.name] = Listing(host.name, card, True, url, [Instance(url, "test")])
        first = new_id()[:13]  # Ids begin with the time, and earlier tasks may be of other code.
        yield await stack.enter_async_context(Client(url))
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


class _Mesh(RegistryClient):
    """Answers look-ups as a gateway would."""

    def __init__(self) -> None:
        self.listings: dict[str, Listing] = {}
        self.workers: dict[str, Worker] = {}

    def add(self, worker: Worker) -> None:
        self.workers[worker.runtime.name] = worker

    async def request(self, method: str, path: str, kind: Any, body: Any = None) -> Any:
        if path.startswith("/registry/wake/"):
            agent, task_id = path.split("/")[-2:]
            return await self.workers[agent].wake(task_id)
        assert path == "/registry/audience"
        tagged = {
            name: [skill.id for skill in listing.card.skills if body["tag"] in skill.tags]
            for name, listing in self.listings.items()
        }
        return {name: skills for name, skills in tagged.items() if skills}

    async def find(
        self, text: str = "", *, name: str = "", skill: str = "", tag: str = "", limit: int = 10
    ) -> Found:
        def allowed(agent: str, skill_id: str) -> bool:
            return name in ("", agent) and any(
                each.id == skill_id and skill in ("", each.id) and tag in ("", *each.tags)
                for each in self.listings[agent].card.skills
            )

        if not text:
            found = [
                listing
                for agent, listing in sorted(self.listings.items())
                if any(allowed(agent, each.id) for each in listing.card.skills)
            ]
            return Found(found[:limit], "lexical")
        index = Index()
        for agent, listing in self.listings.items():
            index.put(agent, listing.card)
        ranked = [
            replace(
                self.listings[hit.agent], skill=hit.skill, score=hit.score, confident=hit.confident
            )
            for hit in index.search(text, limit=limit, allow=allowed)
        ]
        return Found(ranked, index.method)
