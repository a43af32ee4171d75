"""Holds users to their quotas at one agent.

The agent's store has the truth of what was used here. In a mesh, the agent reports those totals to
the gateway, which answers with the sum of all other stores' reports. Totals are reported, and never
increments, so a report may be lost or repeated. The last answer serves while the gateway is down.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from datetime import timedelta
from typing import Annotated
from weakref import WeakValueDictionary

from msgspec import Meta, Struct

from moot.mesh.registry_client import RegistryClient
from moot.protocol.errors import MootError, QuotaExceeded, Unavailable
from moot.store.database import Database
from moot.store.documents import Documents
from moot.store.identity import service_store_id
from moot.store.usage import Totals, UsageStore, day_of
from moot.telemetry import log
from moot.trust.callers import Caller
from moot.trust.quotas import Quota, QuotaCounter, counter_of, counters_of

REPORT_PATH = "/registry/usage"
CATCH_UP_PERIOD = 1.0
LONGEST_PERIOD = 32  # days
_TIMEOUT = 2.0
_BATCH = 500
_Id = Annotated[str, Meta(pattern=r"^[\w.:-]{1,100}\Z")]


class QuotaReport(Struct, omit_defaults=True):
    """What one store has counted, by counter."""

    store: _Id
    counts: Annotated[dict[_Id, Totals], Meta(max_length=_BATCH)]
    has_fallen: bool = False  # A user has been erased, so these replace higher totals.


def check_room(
    counters: Sequence[QuotaCounter], used: dict[str, Totals], *, is_counted: bool
) -> None:
    """Raise QuotaExceeded if there is no room for a task. A delegated one is not counted."""
    # Of several that are used up, the one that resets last says how long to wait.
    for counter in sorted(counters, key=lambda each: each.resets, reverse=True):
        totals = used.get(counter.key, Totals())
        for unit, limit in counter.quota.limits.items():
            if (is_counted or unit != "tasks") and getattr(totals, unit) >= limit:
                raise QuotaExceeded(counter.refusal(unit))


class Quotas:
    def __init__(
        self,
        database: Database,
        agent: str,
        current: Callable[[], Sequence[Quota]],
        gateway: RegistryClient | None,
        now: Callable[[], int],
    ) -> None:
        self._database, self._agent, self._current = database, agent, current
        self._gateway, self._now = gateway, now
        self._usage = UsageStore(database, agent)
        self._elsewhere = Documents(database, f"quotas/{agent}", Totals)
        self._store = ""
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._is_cut_off = False  # Requests then do not wait for the gateway; `catch_up` tries it.
        self._reported: Sequence[Quota] = ()  # The gateway has all the totals of these.
        self._report_due = 0.0

    def _counters(self, user: str) -> list[QuotaCounter]:
        quotas = self._current()
        return counters_of(quotas, user, day_of(self._now())) if quotas else []

    def on_spending(self, user: str) -> list[QuotaCounter]:
        """Return the counters that limit a user's tokens or money."""
        return [each for each in self._counters(user) if each.quota.limits.keys() != {"tasks"}]

    def covers(self, user: str) -> bool:
        return bool(self._counters(user))

    @asynccontextmanager
    async def admitting(self, caller: Caller) -> AsyncIterator[None]:
        """Raise QuotaExceeded, or let the block store one task.

        Tasks that count against the same quota take turns, so that a burst cannot pass it.
        """
        is_counted, user = not caller.is_delegated, caller.user
        counters = self._counters(user) if is_counted else self.on_spending(user)
        on_tasks = [each for each in counters if is_counted and "tasks" in each.quota.limits]
        async with AsyncExitStack() as stack:
            for key in sorted({each.key for each in on_tasks}):
                await stack.enter_async_context(self._locks.setdefault(key, asyncio.Lock()))
            check_room(counters, await self.used(counters), is_counted=is_counted)
            yield
            if self._gateway is not None:
                await self.used(on_tasks)

    async def overspent(self, counters: list[QuotaCounter]) -> str:
        """Return why a running task must stop, or nothing if it may go on."""
        used = await self.used(counters)
        for counter in sorted(counters, key=lambda each: each.resets, reverse=True):
            for unit, limit in counter.quota.limits.items():
                if unit != "tasks" and getattr(used[counter.key], unit) > limit:
                    return counter.refusal(unit)
        return ""

    async def used(self, counters: Sequence[QuotaCounter]) -> dict[str, Totals]:
        """Report this store's totals, and return the whole mesh's, by counter."""
        own = await self._own(counters)
        if self._gateway is None or not own:
            return own
        fresh = None if self._is_cut_off else await self._report(own)
        elsewhere = await self._remembered(list(own), fresh)
        return {key: own[key] + elsewhere[key] for key in own}

    async def _own(self, counters: Sequence[QuotaCounter]) -> dict[str, Totals]:
        own = {}
        for counter in counters:
            users = await self._usage.by_user(counter.start, counter.users)
            own[counter.key] = sum((users[u] for u in users if counter.counts(u)), Totals())
        return own

    async def forget(self, user: str) -> None:
        """Withdraw what was reported of a user whose totals have moved to a pseudonym.

        Left as it is, it would hide as much new use, and would tie the pseudonym to the name.

        Raises:
            Unavailable: The gateway does not answer.
        """
        today = day_of(self._now())
        for quota in self._current() if self._gateway else ():
            if not quota.covers(user):
                continue
            days = (today - timedelta(n) for n in range(0 if quota.group else LONGEST_PERIOD + 2))
            counts = {counter_of(quota, user, day).key: Totals() for day in days}
            for key in counts:
                await self._elsewhere.delete(key)
            counts |= await self._own([counter_of(quota, user, today)])
            if await self._report(counts, has_fallen=True) is None:
                raise Unavailable("its gateway does not answer")

    async def _remembered(
        self, keys: list[str], fresh: dict[str, Totals] | None
    ) -> dict[str, Totals]:
        """Return what was used elsewhere. It is stored, for a restart with no gateway."""
        found = {}
        for key in keys:
            stored = await self._elsewhere.get(key)
            known = stored.value if stored else Totals()
            found[key] = (fresh or {}).get(key, known)
            if found[key] != known:
                await self._elsewhere.put(key, found[key], ttl=LONGEST_PERIOD * 86_400)
        return found

    async def _report(
        self, counts: dict[str, Totals], *, has_fallen: bool = False
    ) -> dict[str, Totals] | None:
        assert self._gateway is not None
        self._store = self._store or await service_store_id(self._database, self._agent)
        report = QuotaReport(self._store, counts, has_fallen)
        try:
            async with asyncio.timeout(_TIMEOUT):
                others = await self._gateway.request("POST", REPORT_PATH, dict[str, Totals], report)
        except (MootError, TimeoutError) as error:
            if not self._is_cut_off:
                reason = str(error) or "it did not answer in time"
                log.warning("quotas go by the gateway's last figures for now: %s", reason)
            self._is_cut_off = True
            return None
        return others

    async def catch_up(self) -> None:
        """Report every total after a start, a change of quotas or an outage, and every minute.

        The last of these covers a replica that died between a commit and its report.
        """
        quotas, today = self._current(), day_of(self._now())
        is_due = self._is_cut_off or quotas != self._reported or time.monotonic() > self._report_due
        if not (quotas and self._gateway and is_due):
            return
        if self._is_cut_off and await self._report({}) is None:
            return
        # From here on, each new charge reports itself.
        self._is_cut_off, self._reported = False, ()
        counts: dict[str, Totals] = {}
        for quota in quotas:
            own: dict[str, Totals] = {}
            users = await self._usage.by_user(counter_of(quota, "", today).start)
            for user in filter(quota.covers, users):
                key = counter_of(quota, user, today).key
                own[key] = own.get(key, Totals()) + users[user]
            counts |= own
        items = list(counts.items())
        for start in range(0, len(items), _BATCH):
            if await self._report(dict(items[start : start + _BATCH])) is None:
                return
        self._reported, self._report_due = quotas, time.monotonic() + 60
