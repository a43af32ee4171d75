"""Keeps operators' corrections of the router in the store, and teaches them to the search."""

import asyncio
from datetime import UTC, datetime

from msgspec.structs import replace
from starlette.requests import Request
from starlette.routing import Route

from moot.match.texts import MAX_TEXT, Corrected, words
from moot.mesh.corrections import PATH, Correction, NewCorrection
from moot.protocol import types as t
from moot.protocol.codec import digest, invalid
from moot.protocol.errors import NotFound
from moot.server.audit import Audit
from moot.server.endpoints import endpoint, operator_of, read_json
from moot.server.pipeline import RequestPipeline
from moot.server.tasks.api import TaskSource, select
from moot.settings import unknown_name
from moot.store.database import Database
from moot.store.documents import Documents
from moot.store.listing import TaskQuery
from moot.trust.callers import Caller
from moot_gateway.registry.registry import Registry
from moot_gateway.registry.search import Search
from moot_gateway.router.turn import request_in

PERIOD = 1  # seconds within which a replica learns of another's change
MAX_CORRECTIONS = 5000

_LARGEST = 64 * 1024


class Corrections:
    """Serves /admin/corrections."""

    def __init__(
        self,
        pipeline: RequestPipeline,
        audit: Audit,
        database: Database,
        registry: Registry,
        search: Search,
        tasks: TaskSource,
    ) -> None:
        self._pipeline, self._audit, self._registry = pipeline, audit, registry
        self._search, self._tasks = search, tasks
        self._stored = Documents(database, "corrections", Correction)
        self._stamp: object = None
        self._syncing = asyncio.Lock()

    def routes(self) -> list[Route]:
        return [
            Route(PATH, endpoint(self._list)),
            Route(PATH, endpoint(self._add), methods=["POST"]),
            Route(PATH + "/{id}", endpoint(self._remove), methods=["DELETE"]),
        ]

    async def sync(self) -> None:
        """Bring the search up to date with the store, which replicas and erasures also change."""
        async with self._syncing:
            if (stamp := await self._stored.stamp()) != self._stamp:
                found = [each.value async for each in self._stored.scan()]
                await self._search.correct({Corrected(c.text, c.agent, c.skill) for c in found})
                self._stamp = stamp

    async def _list(self, request: Request) -> list[Correction]:
        await operator_of(self._pipeline, request, named=True)
        found = [each.value async for each in self._stored.scan()]
        found.sort(key=lambda each: each.created, reverse=True)
        return [replace(each, applies=self._applies(each)) for each in found]

    def _applies(self, correction: Correction) -> bool:
        return not correction.agent or correction.skill in self._skills(correction.agent)

    def _skills(self, name: str) -> list[str]:
        agent = self._registry.agents.get(name)
        return [skill.id for skill in agent.card.skills] if agent else []

    async def _add(self, request: Request) -> Correction:
        caller = await operator_of(self._pipeline, request, named=True)
        asked = await read_json(request, NewCorrection, _LARGEST)
        if asked.none == bool(asked.agent or asked.skill):
            raise invalid("agent", "name the right agent or skill, or else say that none fits")
        text, user = await self._request(caller, asked)
        agent, skill = ("", "") if asked.none else await self._target(asked, text)
        # A request has one correction, so a second replaces the first.
        key = digest(words(text))[:12]
        count, _ = await self._stored.stamp()
        if count >= MAX_CORRECTIONS and not await self._stored.get(key):
            raise invalid("text", f"there are {MAX_CORRECTIONS} corrections; remove some first")
        correction = Correction(key, text, agent, skill, datetime.now(UTC), asked.task, user)
        await self._stored.put(key, correction, user=user)
        await self._changed(caller, "correct", correction)
        return correction

    async def _request(self, caller: Caller, asked: NewCorrection) -> tuple[str, str]:
        """Return the text of the request that was routed wrongly, and whose it is."""
        if bool(asked.task) == bool(asked.text):
            raise invalid("task", "give either a task's id or a request's text")
        text, user = asked.text, asked.user or caller.user
        if asked.task:
            query = TaskQuery(id=asked.task, agent=asked.task_agent)
            (summary,) = (await select(self._tasks, query)).tasks
            history = (await self._tasks.read(summary)).history
            first = next((each for each in history if each.role is t.Role.USER), None)
            if first is None:
                raise invalid("task", "its agent did not keep the request; give the text instead")
            text, user = request_in(first), summary.user
        elif len(text) > MAX_TEXT:
            raise invalid("text", f"it is longer than {MAX_TEXT} characters")
        if not words(text := text.strip()[:MAX_TEXT]):
            raise invalid(
                "task" if asked.task else "text", "the request has no words to learn from"
            )
        return text, user

    async def _target(self, asked: NewCorrection, text: str) -> tuple[str, str]:
        """Return the agent and the skill, of which the operator may have named only one."""
        agents, agent = self._registry.agents, asked.agent
        if not agent:
            holders = sorted(name for name in agents if asked.skill in self._skills(name))
            if len(holders) != 1:
                some = f"{', '.join(holders[:10])} all have it; name the agent too"
                raise invalid("skill", some if holders else f"no agent has {asked.skill[:100]!r}")
            (agent,) = holders
        if agent not in agents:
            raise invalid("agent", unknown_name("agent", agent[:100], list(agents)))
        if not (skills := self._skills(agent)):
            raise invalid("agent", f"{agent} has no skills")
        if asked.skill and asked.skill not in skills:
            raise invalid("skill", unknown_name("skill", asked.skill[:100], skills))
        return agent, asked.skill or await self._search.best_skill(agent, text) or skills[0]

    async def _remove(self, request: Request) -> Correction:
        caller = await operator_of(self._pipeline, request, named=True)
        key = request.path_params["id"]
        found = await self._stored.get(key) if key.isalnum() else None
        if not (found and await self._stored.delete(key)):
            raise NotFound(f"No correction has the id {key[:100]!r}")
        await self._changed(caller, "uncorrect", found.value)
        return found.value

    async def _changed(self, caller: Caller, event: str, correction: Correction) -> None:
        # The text stays out of the audit trail, which an erasure does not empty.
        detail = f"{correction.id} {correction.skill or '(none fits)'}"
        await self._audit.change(caller, event, agent=correction.agent, detail=detail)
        await self.sync()
