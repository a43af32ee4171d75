"""Finds live agents by name, skill, tag and text."""

import asyncio
import heapq
import threading
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import msgspec

from moot.match.index import Index, Match
from moot.protocol.card import Card
from moot.protocol.codec import invalid
from moot.protocol.errors import UsageError
from moot.settings import Settings
from moot.telemetry import log
from moot.trust.callers import Caller
from moot_gateway.registry import Entry, Registry

T = TypeVar("T")


class Query(msgspec.Struct, forbid_unknown_fields=True):
    text: str = ""
    name: str = ""
    skill: str = ""
    tag: str = ""
    limit: int = 10


class Hit(NamedTuple):
    entry: Entry
    match: Match | None


class Search:
    def __init__(self, registry: Registry, settings: Settings) -> None:
        self._registry, self._settings = registry, settings
        self._index = Index()
        self._indexed: dict[str, Card] = {}
        self._holders: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
        # One thread keeps the index's changes in order, and the model off the event loop.
        self._thread = ThreadPoolExecutor(1, "moot-search")
        registry.watchers.append(self._update)

    @property
    def method(self) -> str:
        return self._index.method

    async def find(self, caller: Caller, query: Query) -> list[Hit]:
        """By rank where there is a text, else by name."""
        if len(query.text) > self._settings.max_query:
            raise invalid("text", f"it is longer than {self._settings.max_query} characters")
        if query.limit < 1:
            raise invalid("limit", "it must be at least 1")
        entries, names = self._registry.entries, self._candidates(query)
        if not query.text.strip():
            first = heapq.nsmallest(query.limit, self._indexed if names is None else names)
            return [Hit(entries[name], None) for name in first]

        def allow(agent: str, skill_id: str) -> bool:
            if names is None:
                return True
            return agent in names and any(
                skill.id == skill_id
                and query.skill in ("", skill.id)
                and query.tag in ("", *skill.tags)
                for skill in entries[agent].card.skills
            )

        matches = await self._off_loop(
            self._index.search, query.text, limit=query.limit, allow=allow
        )
        return [Hit(entries[each.agent], each) for each in matches if each.agent in self._indexed]

    def _candidates(self, query: Query) -> set[str] | None:
        """The agents that pass the filters, or None if there are no filters."""
        filters = [("name", query.name), ("skill", query.skill), ("tag", query.tag)]
        passing = [self._holders.get(each, set()) for each in filters if each[1]]
        return set.intersection(*passing) if passing else None

    async def _update(self, entry: Entry) -> None:
        name, card = entry.name, entry.card if entry.is_live else None
        old = self._indexed.get(name)
        if old is card:
            return
        for key in _keys(name, old):
            self._holders[key].discard(name)
            if not self._holders[key]:
                del self._holders[key]
        for key in _keys(name, card):
            self._holders[key].add(name)
        if card is None:
            del self._indexed[name]
            await self._off_loop(self._index.remove, name)
        else:
            self._indexed[name] = card
            await self._off_loop(self._index.put, name, card)

    async def add_meaning(self) -> None:
        """Rank by words until the model is ready, and for good if there is none."""
        from moot.match.embedder import load

        settings = self._settings
        try:
            embedder = await _in_daemon(load, settings.search_model, settings.folder / "data")
        except UsageError as reason:
            log.info("search ranks by words: %s", reason)
            return
        index, done = Index(embedder), dict[str, Card]()
        while stale := [
            n for n in {*done, *self._indexed} if done.get(n) is not self._indexed.get(n)
        ]:
            for name in stale:
                if card := self._indexed.get(name):
                    done[name] = card
                    await self._off_loop(index.put, name, card)
                elif done.pop(name, None):
                    await self._off_loop(index.remove, name)
        self._index = index
        log.info("search ranks by meaning, with %s", settings.search_model)

    async def _off_loop(self, function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        return await asyncio.wrap_future(self._thread.submit(function, *args, **kwargs))


def _keys(name: str, card: Card | None) -> set[tuple[str, str]]:
    if card is None:
        return set()
    tags = {("tag", tag) for skill in card.skills for tag in skill.tags}
    return {("name", name), *(("skill", skill.id) for skill in card.skills), *tags}


async def _in_daemon(function: Callable[..., T], *args: Any) -> T:
    """A download must not keep the gateway from stopping, as a pool's thread would."""
    future: Future[T] = Future()

    def work() -> None:
        future.set_running_or_notify_cancel()
        try:
            future.set_result(function(*args))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return await asyncio.wrap_future(future)
