"""Finds the healthy agents that a caller may use, by text and by filters."""

import asyncio
import dataclasses
import threading
import time
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from moot.match.embedder import is_endpoint, load, shown
from moot.match.index import Index, Match, Ranking
from moot.match.texts import Corrected
from moot.mesh.registry_client import Query
from moot.protocol.cards.model import Card
from moot.protocol.codec import invalid
from moot.protocol.errors import Unavailable, UsageError
from moot.settings import Settings
from moot.telemetry import log
from moot.trust.callers import Caller
from moot.trust.guard import Guard, with_skills
from moot_gateway.registry.filters import Key, keys_of, keys_wanted, skill_passes
from moot_gateway.registry.models import RegisteredAgent
from moot_gateway.registry.registry import Registry

T = TypeVar("T")
Where = Callable[[RegisteredAgent], bool]

NOISE = {"lexical": 0.08, "semantic": 0.14}  # what an unrelated text can score by chance
MODEL_THREAD = "moot-model"
_MOST_RANKED = 1000
_SEARCHES = 16  # at once, where each waits for an endpoint
_BATCH = 64  # cards whose texts are embedded together
_FIRST_PAUSE, _LONGEST_PAUSE = 1, 60  # seconds before a model that failed is tried again


class Hit(NamedTuple):
    """An agent that was found, with its best skill if the search had a text."""

    agent: RegisteredAgent  # It has only the skills that the caller may use.
    match: Match | None


class Search:
    """Keeps an index of the registry's agents, and searches it."""

    def __init__(self, registry: Registry, settings: Settings, guard: Guard) -> None:
        self._registry, self._settings, self._guard = registry, settings, guard
        self._index = Index()
        self._indexed: dict[str, Card] = {}
        self._corrected: set[Corrected] = set()
        self._live: set[str] = set()
        self._listed: dict[str, Card] = {}  # The live agents, once they are in the index.
        self._names: list[str] = []  # sorted
        self._holders: defaultdict[Key, set[str]] = defaultdict(set)
        # One thread keeps the index's changes in order. Searches have their own, so that they do
        # not wait while a large card is embedded.
        self._writer = ThreadPoolExecutor(1, "moot-index")
        self._reader = ThreadPoolExecutor(
            _SEARCHES if is_endpoint(settings.search_model) else 1, "moot-search"
        )
        registry.watchers.append(self._update)

    @property
    def method(self) -> str:
        return self._index.method

    async def find(
        self,
        caller: Caller,
        query: Query,
        *,
        failing: bool = False,
        down: bool = False,
        where: Where | None = None,
    ) -> list[Hit]:
        """Return hits by rank if the query has a text, or else by name. `where` is one more filter.

        An agent whose instances are all ejected is found only by its name, or with `failing`.
        One that has no instance is found only by a text, with `down`.
        """

        async def hits() -> list[Hit]:
            if query.text:
                return (await self.rank(caller, query, failing=failing, down=down, where=where))[0]
            self._check(query)
            listed = islice(self.listed(caller, query, failing=failing), query.limit)
            return [Hit(registered, None) for registered in listed]

        return await hits() or (await hits() if await self._registry.catch_up() else [])

    async def rank(
        self,
        caller: Caller,
        query: Query,
        *,
        failing: bool = False,
        down: bool = False,
        where: Where | None = None,
    ) -> tuple[list[Hit], Ranking]:
        """Return what `find` does for a text, and the ranking that it came from."""
        self._check(query)
        agents, names, allows = self._registry.agents, self._candidates(query), self._guard.allows
        narrows = bool(query.skill or query.tag or query.media_type)

        def allow(agent: str, skill_id: str) -> bool:
            if (names is not None and agent not in names) or not (registered := agents.get(agent)):
                return False
            if narrows and not any(
                skill.id == skill_id and skill_passes(query, registered.card, skill)
                for skill in registered.card.skills
            ):
                return False
            passes = _passes(query, registered, failing) or (down and not registered.is_live)
            if not (passes and allows(caller, agent, skill_id)):
                return False
            return where is None or bool((seen := self.visible(caller, registered)) and where(seen))

        limit = min(query.limit, _MOST_RANKED)
        ranking = await _on(
            self._reader, self._index.rank, query.text, limit=limit, allow=allow, among=names
        )
        look_up = self._registry.named if down else self._registry.live
        found = [(look_up(each.agent), each) for each in ranking.matches]
        hits = [Hit(seen, m) for e, m in found if e and (seen := self.visible(caller, e))]
        return hits, ranking

    async def best_skill(self, agent: str, text: str) -> str:
        """Return the agent's skill that suits a text best, or "" if none scores at all."""
        search = partial(self._index.search, allow=lambda name, _: name == agent, among={agent})
        return next((each.skill for each in await _on(self._reader, search, text)), "")

    async def correct(self, requests: set[Corrected]) -> None:
        """Rank with these corrections, in place of the earlier ones."""
        self._corrected = requests
        await _on(self._writer, self._index.correct, requests)

    def listed(
        self, caller: Caller, query: Query, *, failing: bool = False
    ) -> Iterator[RegisteredAgent]:
        """Yield the agents that pass the filters, by name. Do not await while iterating."""
        names = self._candidates(query)
        ordered = self._names if names is None else sorted(names)
        narrows = bool(query.skill or query.tag or query.media_type)
        for name in ordered:
            agent = self._registry.agents.get(name)
            seen = agent and _passes(query, agent, failing) and self.visible(caller, agent)
            if seen and (
                not narrows or any(skill_passes(query, seen.card, s) for s in seen.card.skills)
            ):
                yield seen

    def visible(self, caller: Caller, agent: RegisteredAgent) -> RegisteredAgent | None:
        """Return the agent with only the skills that the caller may use, or None if it has none."""
        card = self.visible_card(caller, agent.name, agent.card)
        if card is None:
            return None
        return agent if card is agent.card else dataclasses.replace(agent, card=card)

    def visible_card(self, caller: Caller, name: str, card: Card) -> Card | None:
        if not self._guard.allows(caller, name):
            return None
        skills = [skill for skill in card.skills if self._guard.allows(caller, name, skill.id)]
        if len(skills) == len(card.skills):
            return card
        return with_skills(card, skills) if skills else None

    def _check(self, query: Query) -> None:
        if len(query.text) > self._settings.max_query:
            longest = self._settings.max_query
            raise invalid("text", f"it is longer than {longest} characters (max_query)")
        if query.text.isspace():
            raise invalid("text", "it is blank; say what to search for")
        if query.limit < 1:
            raise invalid("limit", "it must be at least 1")

    def _candidates(self, query: Query) -> set[str] | None:
        """The agents that have every key that the query wants, or None if it wants none."""
        passing = sorted((self._holders.get(key, set()) for key in keys_wanted(query)), key=len)
        return set.intersection(*passing) if passing else None

    async def _update(self, agent: RegisteredAgent) -> None:
        name = agent.name
        card = agent.card if name in self._registry.agents else None
        if self._indexed.get(name) is card and agent.is_live == (name in self._live):
            return
        listed = card if agent.is_live else None
        (self._live.add if listed else self._live.discard)(name)
        if card is None:
            del self._indexed[name]
            work = self._writer.submit(self._index.remove, name)
        else:
            self._indexed[name] = card
            work = self._writer.submit(self._index.put, name, card)
        # An agent is listed only once it can be ranked, or the router would pass it over.
        done = asyncio.wrap_future(work)
        done.add_done_callback(lambda _: self._list(name, listed))
        await asyncio.shield(done)

    def _list(self, name: str, card: Card | None) -> None:
        if old := self._listed.pop(name, None):
            del self._names[bisect_left(self._names, name)]
            for key in keys_of(name, old):
                self._holders[key].discard(name)
                if not self._holders[key]:
                    del self._holders[key]
        if card is not None:
            self._listed[name] = card
            insort(self._names, name)
            for key in keys_of(name, card):
                self._holders[key].add(name)

    async def load_embedder(self) -> None:
        """Rank by words until the model is ready, whenever it fails, and if there is none."""
        pause = _FIRST_PAUSE
        while True:
            began = time.monotonic()
            try:
                reason: BaseException = await self._rank_by_meaning()
            except UsageError as error:
                if not error.is_transient:
                    log.info("search ranks by words: %s", error)
                    return
                reason = error
            if time.monotonic() - began > 2 * _LONGEST_PAUSE:
                pause = _FIRST_PAUSE
            if pause == _FIRST_PAUSE:
                log.warning("search ranks by words until its model is back: %s", reason)
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    async def _rank_by_meaning(self) -> Unavailable:
        """Build an index with the model and use it. Return only if the model fails."""
        settings, failure = self._settings, Future[Unavailable]()
        failure.set_running_or_notify_cancel()
        cache = settings.folder / "data" / "vectors"
        embedder = await _in_daemon(load, settings.search_model, cache)
        index = await _in_daemon(Index, embedder, failure.set_result)
        done, corrected = dict[str, Card](), None
        # The work is off the writer's thread, so that agents can join meanwhile.
        while not failure.done():
            names = {*done, *self._indexed}
            if stale := [n for n in names if done.get(n) is not self._indexed.get(n)]:
                cards = {n: self._indexed[n] for n in stale if n in self._indexed}
                for name in set(stale) - cards.keys():
                    index.remove(name)
                    del done[name]
                await _in_daemon(_put_all, index, cards)
                done |= cards
            elif corrected is not self._corrected:
                await _in_daemon(index.correct, corrected := self._corrected)
            else:
                self._index = index
                log.info("search ranks by meaning, with %s", shown(settings.search_model))
                break
        return await asyncio.wrap_future(failure)


def _put_all(index: Index, cards: dict[str, Card]) -> None:
    """Put cards in batches, so that the vectors of each batch are kept if a later one fails."""
    remaining = iter(cards.items())
    while batch := dict(islice(remaining, _BATCH)):
        index.put_all(batch)


def _passes(query: Query, agent: RegisteredAgent, failing: bool) -> bool:
    healthy = agent.is_live if failing or query.name else agent.is_healthy
    return healthy and query.verified in (None, agent.verified)


async def _on(thread: ThreadPoolExecutor, work: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    return await asyncio.wrap_future(thread.submit(work, *args, **kwargs))


async def _in_daemon(function: Callable[..., T], *args: Any) -> T:
    """A download must not keep the gateway from stopping, as a pool's thread would."""
    future: Future[T] = Future()

    def work() -> None:
        future.set_running_or_notify_cancel()
        try:
            future.set_result(function(*args))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=work, name=MODEL_THREAD, daemon=True).start()
    return await asyncio.wrap_future(future)
