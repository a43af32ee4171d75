"""Lets users see and delete their memories, at a gateway or at an agent that has none."""

from collections.abc import Awaitable, Callable, Sequence
from itertools import zip_longest
from typing import Protocol, TypeVar

from msgspec.structs import asdict, replace
from starlette.requests import Request
from starlette.routing import Route

from moot.memory.cache import IndexedSet
from moot.protocol.codec import invalid
from moot.protocol.errors import Forbidden, NotFound, Unauthenticated
from moot.protocol.memories import (
    FORGET_PATH,
    PATH,
    ForgetRequest,
    Forgotten,
    ListedMemory,
    MemoryPage,
    MemoryQuery,
    Whose,
)
from moot.runtime.state import Runtime
from moot.server.admin.user_data import Holding, Items, UserReply
from moot.server.endpoints import caller_of, endpoint, operator_of, read_json, read_query
from moot.server.pipeline import RequestPipeline
from moot.server.usage import HIDDEN
from moot.trust.callers import Caller

LIST_AT_AGENT, FORGET_AT_AGENT = "/admin/memories/list", "/admin/memories/forget"
_MOST_BYTES = 256 * 1024  # of a request

W = TypeVar("W", bound=Whose)
T = TypeVar("T")
Wanted = Callable[[str], bool]  # It is given an agent's name.
Answers = Sequence[tuple[str, T | None]]  # Each store's agent and answer, or None if it gave none.


class MemorySource(Protocol):
    async def pages(self, query: MemoryQuery, wanted: Wanted) -> Answers[MemoryPage]: ...

    async def forget(self, asked: ForgetRequest, wanted: Wanted) -> Answers[Forgotten]: ...


class MemoryRoutes:
    """Decides whose memories a caller may reach, and joins the answers of the agents' stores."""

    def __init__(self, pipeline: RequestPipeline, source: MemorySource) -> None:
        self._pipeline, self._guard, self._source = pipeline, pipeline.guard, source

    def routes(self) -> list[Route]:
        return [
            Route(PATH, endpoint(self._list)),
            Route(FORGET_PATH, endpoint(self._forget), methods=["POST"]),
        ]

    async def _list(self, request: Request) -> MemoryPage:
        caller = await caller_of(self._pipeline, request)
        query = self._allowed(caller, read_query(request, MemoryQuery))
        answers = await self._source.pages(query, self._wanted(caller, query))
        _check_agent(query, answers)
        pages = [page for _, page in answers if page]
        if query.text:  # Agents' scores cannot be compared, so their rankings take turns.
            ranks = zip_longest(*(page.memories for page in pages))
            found = [each for rank in ranks for each in rank if each]
        else:
            found = [each for page in pages for each in page.memories]
            found.sort(key=lambda each: each.position, reverse=True)
        has_more = len(found) > query.limit or any(page.next for page in pages)
        found = found[: query.limit]
        if query.user not in ("", caller.name):
            await self._audit(caller, "read-memories", query, len(found))
        return MemoryPage(
            [replace(each, agent=self._shown(caller, each.agent)) for each in found],
            sum(page.total for page in pages),
            _cursor(found[-1]) if found and has_more and not query.text else "",
            self._unreachable(caller, answers),
        )

    async def _forget(self, request: Request) -> Forgotten:
        caller = await caller_of(self._pipeline, request)
        asked = self._allowed(caller, await read_json(request, ForgetRequest, _MOST_BYTES))
        if asked.all == bool(asked.ids):
            raise invalid("ids", "give either the ids of memories, or `all`")
        answers = await self._source.forget(asked, self._wanted(caller, asked))
        _check_agent(asked, answers)
        done = [each for _, each in answers if each]
        count = sum(each.count for each in done)
        await self._audit(caller, "forget", asked, count)
        ids = [key for each in done for key in each.ids]
        return Forgotten(ids, count, self._unreachable(caller, answers))

    def _allowed(self, caller: Caller, asked: W) -> W:
        """Return the request with its user filled in, if the caller may make it."""
        if asked.user and asked.shared:
            raise invalid("shared", "shared memories have no user; give only one of the two")
        if not self._guard.is_operator(caller):
            if not caller.issuer:
                raise Unauthenticated("Memories belong to a user; send that user's token")
            if caller.on_behalf_of:
                raise Forbidden("An agent may not reach a user's memories at other agents")
            if asked.shared or asked.user not in ("", caller.name):
                raise Forbidden("Only an operator may reach memories other than its own")
        return asked if asked.shared else replace(asked, user=asked.user or caller.name)

    def _wanted(self, caller: Caller, asked: Whose) -> Wanted:
        """A user reaches its memories whatever the policy says, but a narrowed token does not."""
        return lambda agent: (
            self._guard.in_scope(caller, agent, "*")
            and asked.agent in ("", self._shown(caller, agent))
        )

    def _shown(self, caller: Caller, agent: str) -> str:
        return agent if self._guard.may_see(caller, agent) else HIDDEN

    def _unreachable(self, caller: Caller, answers: Answers[object]) -> list[str]:
        return sorted({self._shown(caller, agent) for agent, each in answers if each is None})

    async def _audit(self, caller: Caller, event: str, asked: Whose, count: int) -> None:
        assert self._pipeline.audit is not None
        detail = f"{count} of the memories of {asked.user or f'the name {asked.shared}'}"
        await self._pipeline.audit.change(caller, event, agent=asked.agent, detail=detail)


class AgentMemories(Holding):
    """The memories in one agent's store."""

    def __init__(self, runtime: Runtime, pipeline: RequestPipeline) -> None:
        self._runtime, self._pipeline, self._cache = runtime, pipeline, runtime.memories

    def routes(self) -> list[Route]:
        def for_gateway(path: str, kind: type[W], work: Callable[[W], Awaitable[object]]) -> Route:
            async def serve(request: Request) -> object:
                await operator_of(self._pipeline, request, named=True)
                return await work(await read_json(request, kind, _MOST_BYTES))

            return Route(path, endpoint(serve), methods=["POST"])

        alone = [] if self._runtime.settings.join else MemoryRoutes(self._pipeline, self).routes()
        return [
            for_gateway(LIST_AT_AGENT, MemoryQuery, self._page),
            for_gateway(FORGET_AT_AGENT, ForgetRequest, self._forget),
            *alone,
        ]

    async def pages(self, query: MemoryQuery, wanted: Wanted) -> Answers[MemoryPage]:
        name = self._runtime.name
        return [(name, await self._page(query))] if wanted(name) else []

    async def forget(self, asked: ForgetRequest, wanted: Wanted) -> Answers[Forgotten]:
        name = self._runtime.name
        return [(name, await self._forget(asked))] if wanted(name) else []

    async def _indexed(self, whose: Whose) -> IndexedSet | None:
        stored = self._cache.stored(user=whose.user, name=whose.shared)
        if not (await stored.head()).version:
            return None
        await (indexed := self._cache.get(stored)).follow()
        self._cache.keep(indexed)
        return indexed

    async def _page(self, query: MemoryQuery) -> MemoryPage:
        if (indexed := await self._indexed(query)) is None:
            return MemoryPage()
        if query.text:
            ids = await indexed.search(query.text, query.limit, self._runtime.now() / 1e6)
        else:
            seconds, _, key = query.before.partition(" ")
            ids = indexed.index.latest((float(seconds or "inf"), key), query.limit + 1)
        index, agent = indexed.index, self._runtime.name
        superseded, total = set(filter(index.is_superseded, ids)), len(index.rows)
        found = [
            ListedMemory(agent, **asdict(row.memory), superseded=row.id in superseded)
            for row in await indexed.stored.get(ids[: query.limit])
            if row.memory
        ]
        return MemoryPage(found, total, _cursor(found[-1]) if found and ids[query.limit :] else "")

    async def _forget(self, asked: ForgetRequest) -> Forgotten:
        if (indexed := await self._indexed(asked)) is None:
            return Forgotten()
        before = set(indexed.index.rows)
        known = [each for each in dict.fromkeys(asked.ids) if each in before]
        if asked.all:
            await indexed.stored.forget_all()
        elif known:
            await self._runtime.database.write(*indexed.stored.forget(*known))
        await indexed.follow()
        return Forgotten(known, len(before - indexed.index.rows.keys()))

    async def survey(self, user: str) -> UserReply:
        return UserReply({"memories": await self._cache.stored(user=user).count()})

    async def export(self, user: str, after: str) -> Items:
        stored, position = self._cache.stored(user=user), (0, "")
        if after[:20].isdigit():
            position = int(after[:20]), after[20:]
        while rows := await stored.changes(position):
            for row in rows:
                if row.memory:
                    yield f"{row.version:020}{row.id}", {"kind": "memory", "value": row.memory}
            position = rows[-1].version, rows[-1].id

    async def erase(self, user: str) -> int:
        await (stored := self._cache.stored(user=user)).delete()
        self._cache.drop(stored.id)
        return 0


def _check_agent(asked: Whose, answers: Answers[object]) -> None:
    """A mistyped name must not read as an agent that remembers nothing."""
    if asked.agent and not answers:
        raise NotFound(f"No agent named {asked.agent[:100]!r} keeps memories that you may reach")


def _cursor(memory: ListedMemory) -> str:
    return "{:.6f} {}".format(*memory.position)
