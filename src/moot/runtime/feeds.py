"""Follows tasks' logs as they grow.

A follower has only a position. It is served from a short tail in memory while it keeps up, and
from the store when it does not, so a slow one holds no queue and delays nobody.
"""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Collection
from contextlib import suppress

from moot.protocol.errors import TaskNotFound, Unavailable
from moot.protocol.types import Event
from moot.store.tasks import Tasks

_TAIL = 4  # commits
_POLL = 0.1
_IDLE = 1.0
_POLLED_PER_SECOND = 1000


class Feed:
    __slots__ = ("changed", "gone", "head", "runs", "tail", "users")

    def __init__(self) -> None:
        self.head = 0  # the last position known to be committed
        self.tail: deque[tuple[int, list[Event]]] = deque(maxlen=_TAIL)
        self.changed = asyncio.Event()
        self.users = 0
        self.runs = 0  # above 0 while this process writes the log, so that it need not be polled
        self.gone = False

    def publish(self, seq: int, events: list[Event]) -> None:
        """Announce committed events, of which the last has position `seq`."""
        self.tail.append((seq - len(events), events))
        self.reach(seq)

    def reach(self, seq: int) -> None:
        if seq > self.head:
            self.head = seq
            self.wake()

    def wake(self) -> None:
        self.changed.set()
        self.changed.clear()

    def after(self, position: int) -> list[Event]:
        found: list[Event] = []
        for start, events in self.tail:
            offset = position + len(found) - start
            if 0 <= offset < len(events):
                found += events[offset:]
        return found


class Feeds:
    def __init__(self, tasks: Tasks) -> None:
        self._tasks = tasks
        self._feeds: dict[str, Feed] = {}
        self._noticed: set[str] = set()
        self._wanted = asyncio.Event()
        self._closed = False

    def hold(self, task_id: str) -> Feed:
        feed = self._feeds.get(task_id) or self._feeds.setdefault(task_id, Feed())
        feed.users += 1
        return feed

    def release(self, task_id: str) -> None:
        feed = self._feeds[task_id]
        feed.users -= 1
        if not feed.users:
            del self._feeds[task_id]

    def publish(self, task_id: str, seq: int, events: list[Event]) -> None:
        if feed := self._feeds.get(task_id):
            feed.publish(seq, events)

    def notice(self, task_ids: list[str]) -> None:
        """Another process has appended to these tasks."""
        self._noticed.update(task_id for task_id in task_ids if task_id in self._feeds)
        if self._noticed:
            self._wanted.set()

    async def follow(self, task_id: str, position: int) -> AsyncGenerator[list[Event], None]:
        """Every event after `position`, in batches, for as long as the caller keeps asking."""
        feed = self.hold(task_id)
        try:
            if not feed.runs and feed.head <= position:
                await self._look((task_id,))
                self._wanted.set()
            while True:
                if feed.head > position:
                    events = feed.after(position) or await self._tasks.events(task_id, position)
                    if not events:
                        raise TaskNotFound
                    position += len(events)
                    yield events
                elif feed.gone:
                    raise TaskNotFound
                elif self._closed:
                    raise Unavailable("The agent is shutting down; subscribe to the task again")
                else:
                    await feed.changed.wait()
        finally:
            self.release(task_id)

    async def poll(self) -> None:
        """Watch for other processes' writes: at once when told, and by polling in any case."""
        loop = asyncio.get_running_loop()
        due = 0.0
        while True:
            watched, self._noticed = self._noticed, set()
            self._wanted.clear()
            if loop.time() >= due:
                watched.update(task_id for task_id, feed in self._feeds.items() if not feed.runs)
                due = loop.time() + _POLL + len(watched) / _POLLED_PER_SECOND
            if watched:
                with suppress(Unavailable):
                    await self._look(watched)
            # With no feeds there is nothing to watch. A new follower looks for itself first.
            wake_at = max(due, loop.time() + (0.01 if self._feeds else _IDLE))
            timer = loop.call_at(wake_at, self._wanted.set)
            await self._wanted.wait()
            timer.cancel()

    async def _look(self, task_ids: Collection[str]) -> None:
        heads = await self._tasks.heads(task_ids)
        for task_id in task_ids:
            if feed := self._feeds.get(task_id):
                feed.reach(heads.get(task_id, 0))
                if task_id not in heads:
                    feed.gone = True
                    feed.wake()

    def close(self) -> None:
        """End every stream with an error, once it has caught up."""
        self._closed = True
        for feed in self._feeds.values():
            feed.wake()
