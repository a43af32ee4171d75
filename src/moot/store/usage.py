"""What each user has used of one agent, and what agents report against quotas.

Money is a whole number of billionths. A day is a date in UTC.
"""

import asyncio
from collections.abc import Collection, Mapping
from datetime import date
from typing import NamedTuple

import msgspec
from msgspec import Struct

from moot._utils.clock import moment_of
from moot.protocol.codec import dumps
from moot.settings import Allowance
from moot.store.database import Database, Statement


class Totals(Struct, frozen=True):
    """An amount in each unit that a quota can limit."""

    tasks: Allowance = 0
    tokens: Allowance = 0
    cost: Allowance = 0

    def __add__(self, other: "Totals") -> "Totals":
        return Totals(self.tasks + other.tasks, self.tokens + other.tokens, self.cost + other.cost)


class UsageRow(Struct, frozen=True, array_like=True):
    user: str
    agent: str
    model: str
    day: str
    delegated: int
    tasks: int
    tokens: int
    cost: int


class Charge(NamedTuple):
    user: str
    day: date
    model: str
    tokens: int
    cost: int


def day_of(stamp: int) -> date:
    return moment_of(stamp).date()


class UsageStore:
    def __init__(self, database: Database, agent: str) -> None:
        self._database, self._agent = database, agent

    def count_task(self, user: str, stamp: int, *, is_delegated: bool) -> Statement:
        """Count a task, in the commit that creates it."""
        delegated = int(is_delegated)
        values = {"agent": self._agent, "user": user, "day": str(day_of(stamp))}
        return "count_task", {**values, "tasks": 1 - delegated, "delegated": delegated}

    async def charge(
        self, task_id: str, key: str, charge: Charge, *, if_ended: bool = False
    ) -> None:
        """Add to a user's totals, unless the task has been charged under this key before."""
        values = {
            **charge._asdict(),
            "id": task_id,
            "key": key,
            "agent": self._agent,
            "day": str(charge.day),
            "if_ended": int(if_ended),
        }
        await self._database.write(("note_charge", values), ("add_charge", values), task_id=task_id)

    @staticmethod
    def waive(task_id: str, key: str) -> Statement:
        """Count a charge as made, and add nothing to the totals."""
        return "note_charge", {"id": task_id, "key": key, "cost": 0, "if_ended": 0}

    async def cost_of(self, task_id: str) -> int:
        """Return what one task has been charged, without the tasks that it opened."""
        [(cost,)] = await self._database.read("sum_charges", id=task_id)
        return int(cost)

    async def charge_keys(self, task_id: str) -> set[str]:
        return {key for (key,) in await self._database.read("get_charge_keys", id=task_id)}

    async def rows(
        self, since: date = date.min, until: date = date.max, user: str = ""
    ) -> list[UsageRow]:
        """Return the totals of one user or of all, for each model and day. Both ends count."""
        values = {"agent": self._agent, "since": str(since), "until": str(until), "user": user}
        rows = await self._database.read("list_usage_of_user" if user else "list_usage", **values)
        return [UsageRow(*row) for row in rows]

    async def by_user(self, since: date, users: Collection[str] | None = None) -> dict[str, Totals]:
        """Return what these users, or else all, have used from a day on."""
        name = "sum_usage" if users is None else "sum_usage_of_users"
        ids = dumps(list(users or ())).decode()
        rows = await self._database.read(name, agent=self._agent, since=str(since), ids=ids)
        return {user: Totals(*amounts) for user, *amounts in rows}

    async def rename_user(self, old: str, new: str) -> None:
        """Move a user's totals to another name, adding to any that it has. It is safe to repeat."""
        if old != new:
            values = {"agent": self._agent, "old": old, "new": new}
            names = "lock_usage", "copy_usage", "delete_usage"
            await self._database.write(*((name, values) for name in names))


class QuotaReports:
    """The gateway's record of what each source has counted. It holds no user's name."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def put(self, source: str, counts: Mapping[str, Totals], day: date) -> None:
        shared = {"source": source, "day": str(day)}
        reports = (
            {**shared, "counter": counter, **msgspec.structs.asdict(counts[counter])}
            for counter in sorted(counts)
            if counts[counter] != Totals()
        )
        await asyncio.gather(*(self._database.write(("put_quota_report", r)) for r in reports))

    async def lower(self, source: str, counts: Mapping[str, Totals]) -> None:
        """Replace what a source has reported. Only an erasure makes totals fall."""
        reports = (
            {"source": source, "counter": counter, **msgspec.structs.asdict(totals)}
            for counter, totals in counts.items()
        )
        await asyncio.gather(*(self._database.write(("lower_quota_report", r)) for r in reports))

    async def totals(self, counters: Collection[str], but: str = "") -> dict[str, Totals]:
        """Return the sum for each counter, over all sources but one."""
        ids = dumps(list(counters)).decode()
        rows = await self._database.read("sum_quota_reports", ids=ids, source=but)
        return {counter: Totals(*amounts) for counter, *amounts in rows}

    async def expire(self, before: date) -> None:
        await self._database.write(("expire_quota_reports", {"before": str(before)}))
