"""Serves `moot erase` and `moot export`, at a gateway or at an agent that has none.

An erasure is stored as an order, and is worked on until every store has carried it out. All the
user's tasks are cancelled before any is removed, since an undo may call another agent.
"""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Protocol

from msgspec import Struct
from starlette.requests import Request
from starlette.routing import Route

from moot._utils.periodic import PeriodicTask, background
from moot.mesh.registry_client import RegistryClient
from moot.protocol.codec import digest, invalid
from moot.protocol.errors import A2AError, MootError, Unavailable
from moot.server.admin import user_data
from moot.server.admin.user_data import Holding, LocalUserData, UserName, UserReply, UserRequest
from moot.server.audit import Audit
from moot.server.endpoints import endpoint, operator_of, read_json
from moot.server.pipeline import RequestPipeline
from moot.store.database import Database
from moot.store.documents import Documents

OWED_PATH = "/registry/erasures"
_LONGEST_REQUEST = 16_384
_ANSWER_WITHIN = 25  # seconds, after which the work goes on in the background
_UNDO_WAIT = 15
_PERIOD = 2


class Place(Struct, frozen=True, omit_defaults=True):
    """One store of one service. An empty `store` stands for whichever the service has."""

    service: str
    store: str = ""


class Members(Protocol):
    """The agents of a gateway's mesh."""

    def places(self) -> list[Place]: ...

    async def ask(self, place: Place, asked: UserRequest) -> UserReply:
        """Raises Unavailable if no instance with that store answers."""


class ErasureRequest(Struct, rename="camel", omit_defaults=True, forbid_unknown_fields=True):
    """An operator's request to erase a user, or to see what that would remove."""

    user: UserName
    dry_run: bool = False


class ExportRequest(Struct, omit_defaults=True, forbid_unknown_fields=True):
    """An operator's request for one page of what one store holds of a user."""

    user: UserName
    place: Place
    after: str = ""


class Holder(Struct):
    """What one store held of a user."""

    place: Place
    counts: dict[str, int] = {}
    owed: str = ""  # why it has not answered, or has not finished


class ErasureReport(Struct):
    """Where a user's data is, or was."""

    holders: list[Holder]
    pseudonym: str = ""


class _Order(Struct):
    user: str  # It is emptied once no store is owed.
    pseudonym: str
    owed: list[Holder]
    cancelled: list[Place] = []


class Erasures:
    def __init__(
        self,
        pipeline: RequestPipeline,
        audit: Audit,
        database: Database,
        local: LocalUserData,
        members: Members | None = None,
    ) -> None:
        self._pipeline, self._audit, self._database = pipeline, audit, database
        self._local, self._members, self._here = local, members, Place(audit.service)
        self._orders = Documents(database, f"erasures/{audit.service}", _Order)
        self._job = PeriodicTask(self._work, _PERIOD)
        self._passes: dict[str, list[asyncio.Future[None]]] = {}

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[list[Route]]:
        async with background(self._job()):
            yield [
                Route("/admin/erasures", endpoint(self._erase), methods=["POST"]),
                Route("/admin/exports", endpoint(self._export), methods=["POST"]),
            ]

    async def owed_by(self, service: str) -> list[str]:
        """Return the users whose tasks one of the service's stores has yet to cancel."""
        return [
            order.user
            async for stored in self._orders.scan()
            for order in [stored.value]
            if any(
                o.place.service == service and o.place not in order.cancelled for o in order.owed
            )
        ]

    async def _erase(self, request: Request) -> ErasureReport:
        answer_by = time.monotonic() + _ANSWER_WITHIN  # A silent agent's survey takes some of it.
        caller = await operator_of(self._pipeline, request, named=True)
        asked = await read_json(request, ErasureRequest, _LONGEST_REQUEST)
        places = [*(self._members.places() if self._members else ()), self._here]
        holders = await asyncio.gather(*(self._survey(each, asked.user) for each in places))
        if asked.dry_run:
            return ErasureReport(holders)
        key = digest(asked.user)
        earlier = await self._orders.get(key)
        pseudonym = earlier.value.pseudonym if earlier else f"erased-{secrets.token_hex(6)}"
        places += [o.place for o in earlier.value.owed if o.place not in places] if earlier else []
        await self._audit.change(caller, "erase", detail=pseudonym)
        owed = [Holder(each, owed="it is still at work on it") for each in places]
        await self._orders.put(key, _Order(asked.user, pseudonym, owed))
        self._passes.setdefault(key, []).append(done := asyncio.get_running_loop().create_future())
        self._job.wake()
        await asyncio.wait([done], timeout=answer_by - time.monotonic())
        stored = await self._orders.get(key)
        reasons = {each.place: each.owed for each in stored.value.owed} if stored else {}
        counts = {each.place: each.counts for each in holders}
        return ErasureReport(
            [Holder(each, counts.get(each, {}), reasons.get(each, "")) for each in places],
            pseudonym,
        )

    async def _export(self, request: Request) -> UserReply:
        caller = await operator_of(self._pipeline, request, named=True)
        asked = await read_json(request, ExportRequest, _LONGEST_REQUEST)
        if not asked.after.isprintable():
            raise invalid("after", "it must be the `next` of the page before")
        if not asked.after:
            await self._audit.change(caller, "export", agent=asked.place.service, detail=asked.user)
        return await self._ask(asked.place, UserRequest("export", asked.user, after=asked.after))

    async def _ask(self, place: Place, asked: UserRequest) -> UserReply:
        if place == self._here:
            return await self._local(asked)
        if self._members is None:
            raise Unavailable("it is not running")
        return await self._members.ask(place, asked)

    async def _survey(self, place: Place, user: str) -> Holder:
        try:
            return Holder(place, (await self._ask(place, UserRequest("survey", user))).counts)
        except A2AError as error:
            return Holder(place, owed=str(error))

    async def _work(self) -> None:
        waiting, self._passes = self._passes, {}
        try:
            async for stored in self._orders.scan():
                await self._advance(stored.key, stored.value, stored.version)
        finally:
            for done in (each for futures in waiting.values() for each in futures):
                done.set_result(None)

    async def _advance(self, key: str, order: _Order, version: int) -> None:
        """Do all that can be done now. If the order has been given again meanwhile, that stays."""
        unchanged, give_up = digest(order), time.monotonic() + _UNDO_WAIT
        while order.owed and time.monotonic() < give_up:
            replies = await asyncio.gather(*(self._cancel(order, each) for each in order.owed))
            if not any(reply and reply.busy for reply in replies):
                reached = [each for each, reply in zip(order.owed, replies, strict=True) if reply]
                await self._remove(order, reached)
                break
            await asyncio.sleep(0.1)
        if not order.owed:
            order.user = ""
        if digest(order) != unchanged:
            version = await self._orders.put(key, order, version=version) or 0
        if version and not order.owed:
            await self._database.purge()
            await self._orders.delete(key, version=version)

    async def _cancel(self, order: _Order, holder: Holder) -> UserReply | None:
        """Cancel only once, since a task that begins later may be a call that an undo has made."""
        is_first = holder.place not in order.cancelled
        reply = await self._try(holder, UserRequest("cancel" if is_first else "survey", order.user))
        if reply is not None:
            holder.owed = "it waits for undos to finish"
            order.cancelled += [holder.place] if is_first else []
        return reply

    async def _remove(self, order: _Order, reached: list[Holder]) -> None:
        """This service goes last, since the others send it their audit entries."""

        async def remove_at(holder: Holder) -> bool:
            reply = await self._try(holder, UserRequest("erase", order.user, order.pseudonym))
            if reply is None:
                return False
            if reply.left or reply.problem:
                holder.owed = reply.problem or f"{reply.left} task(s) there owe an undo"
                return False
            order.owed.remove(holder)
            return True

        here = next((each for each in order.owed if each.place == self._here), None)
        finished = await asyncio.gather(*(remove_at(each) for each in reached if each is not here))
        if here is not None:
            await remove_at(here)
        elif any(finished):
            await self._local(UserRequest("rename", order.user, order.pseudonym))

    async def _try(self, holder: Holder, asked: UserRequest) -> UserReply | None:
        try:
            return await self._ask(holder.place, asked)
        except A2AError as error:
            holder.owed = str(error)
            return None


def member_route(pipeline: RequestPipeline, local: LocalUserData) -> Route:
    """Return the route by which a gateway has one of its agents act."""

    @endpoint
    async def act(request: Request) -> UserReply:
        await operator_of(pipeline, request, named=True)
        return await local(await read_json(request, UserRequest, _LONGEST_REQUEST))

    return Route(user_data.PATH, act, methods=["POST"])


async def cancel_owed(registry: RegistryClient, tasks: Holding) -> None:
    """Keep an agent that returns from going on with the tasks of a user who was erased."""
    with suppress(MootError, TimeoutError):
        async with asyncio.timeout(2):
            users = await registry.request("GET", OWED_PATH, list[str])
        for user in users:
            await tasks.cancel(user)
