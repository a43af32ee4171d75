"""The gateway's part in an erasure: reaching its agents, and its own record of a user's tasks."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress

from starlette.requests import Request
from starlette.routing import Route

from moot.protocol import types as t
from moot.protocol.errors import A2AError, Unavailable
from moot.protocol.lifecycle import ENDED
from moot.server.admin import user_data
from moot.server.admin.erasures import OWED_PATH, Erasures, Place
from moot.server.admin.user_data import Holding, Items, UserReply, UserRequest
from moot.server.endpoints import agent_of, endpoint
from moot.server.pipeline import RequestPipeline
from moot.server.service import CallContext
from moot.store.database import Database
from moot.store.forwarded import Forwarded
from moot.store.user_data import delete_all
from moot.trust.callers import owner_as_caller
from moot_gateway.proxy.factory import ForwarderFactory
from moot_gateway.registry.registry import Registry
from moot_gateway.router.memory import Memory
from moot_gateway.tasks.stores import AgentStores

_TIMEOUTS = {"survey": 5, "export": 25, "cancel": 60, "erase": 600}


class MeshMembers:
    """Reaches each store of each of Moot's own agents."""

    def __init__(self, registry: Registry, stores: AgentStores) -> None:
        self._registry, self._stores = registry, stores

    def places(self) -> list[Place]:
        return [
            Place(name, store)
            for name, agent in sorted(self._registry.agents.items())
            if not agent.is_external
            for store in sorted(agent.stores) or [""]
        ]

    async def ask(self, place: Place, asked: UserRequest) -> UserReply:
        agent, store = self._registry.agents.get(place.service), place.store or None
        if agent is None or not agent.at_store(store):
            raise Unavailable("it is not running")
        reply = await self._stores.post_in_turn(
            agent, store, user_data.PATH, asked, UserReply, _TIMEOUTS[asked.action]
        )
        if reply is None:
            raise Unavailable("it does not answer")
        return reply


class ForwardedRecords(Holding):
    """The gateway's record of the tasks that it passed on for a user."""

    def __init__(
        self, database: Database, registry: Registry, forwarders: ForwarderFactory, memory: Memory
    ) -> None:
        self._database = database
        self._registry, self._forwarders, self._memory = registry, forwarders, memory

    async def survey(self, user: str) -> UserReply:
        return UserReply({"routes to tasks": sum([1 async for _ in self._all(user)])})

    async def export(self, user: str, after: str) -> Items:
        """Only those of other vendors, since Moot's agents export their tasks whole."""
        tasks = [each async for each in self._all(user) if not each.route.store]
        for position, task in sorted((ascii([each.agent, each.id]), each) for each in tasks):
            if position > after:
                shown = {"id": task.id, "agent": task.agent, "title": task.route.title}
                shown |= {"problem": task.route.problem} if task.route.problem else {}
                yield position, {"kind": "external task", "value": shown}

    async def cancel(self, user: str) -> None:
        """Another vendor keeps its data, but can be asked to stop its work."""
        unfinished = [each async for each in self._all(user) if each.state not in ENDED]
        await asyncio.gather(*map(self._cancel, unfinished))

    async def _cancel(self, task: Forwarded) -> None:
        if (agent := self._registry.live(task.agent)) and agent.is_external:
            call = CallContext("", {}, caller=owner_as_caller(task.owner))
            with suppress(A2AError, TimeoutError):
                async with asyncio.timeout(_TIMEOUTS["survey"]):
                    forwarder = self._forwarders.for_agent(agent)
                    await forwarder.cancel(call, t.CancelRequest(task.id))

    async def erase(self, user: str) -> int:
        # What the router stored in format 1 is tied to nobody, and is found only by its tasks.
        contexts = {(task.owner, task.context_id) async for task in self._all(user)}
        await asyncio.gather(*(self._memory.forget(*each) for each in contexts))
        for owner in await self._owners(user):
            await delete_all(self._database, "delete_owners_forwarded", {"owner": owner})
            await self._database.write(("delete_forwarded_owner", {"owner": owner}))
        return 0

    async def _owners(self, user: str) -> list[str]:
        rows = await self._database.read("list_forwarded_owners")
        return [owner for (owner,) in rows if owner_as_caller(owner).user == user]

    async def _all(self, user: str) -> AsyncIterator[Forwarded]:
        for owner in await self._owners(user):
            after = {"updated_at": -1, "id": "", "agent": ""}
            while rows := await self._database.read("list_owners_forwarded", owner=owner, **after):
                for task in map(Forwarded.read, rows):
                    yield task
                after = {"updated_at": task.updated_at, "id": task.id, "agent": task.agent}


def owed_route(pipeline: RequestPipeline, erasures: Erasures) -> Route:
    """Return the route at which an agent that starts learns whose tasks it must not resume."""

    @endpoint
    async def owed(request: Request) -> list[str]:
        return await erasures.owed_by((await agent_of(pipeline, request)).caller.subject)

    return Route(OWED_PATH, owed)
