"""Answers `GET /usage`, at a gateway or at an agent that has none."""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from datetime import date
from itertools import product
from typing import Annotated, Any, Protocol

from msgspec import Meta, Struct
from msgspec.structs import asdict, replace
from starlette.requests import Request
from starlette.routing import Route

from moot._utils.clock import micros_now
from moot._utils.money import money_text
from moot.protocol.codec import digest, invalid
from moot.protocol.errors import Forbidden
from moot.runtime.state import Runtime
from moot.server.admin.user_data import Holding, Items
from moot.server.endpoints import caller_of, endpoint, operator_of, read_query
from moot.server.pipeline import RequestPipeline
from moot.settings import unknown_name
from moot.store.usage import Totals, UsageRow, day_of
from moot.trust.policy import ANY, matches
from moot.trust.quotas import QuotaCounter, counter_of, counters_of, members_of

PATH, ROWS_PATH = "/usage", "/admin/usage"
DIMENSIONS = ("user", "group", "agent", "model", "day")
AMOUNTS = ("tasks", "delegated", "tokens", "cost")
HIDDEN = "(other)"  # It stands for the agents that a user may not know of.
_Name = Annotated[str, Meta(max_length=1000, pattern=r"^[^\x00]*\Z")]


class RowsQuery(Struct, forbid_unknown_fields=True):
    since: date | None = None
    until: date | None = None
    user: _Name = ""


class UsageQuery(RowsQuery):
    by: _Name = "user"
    group: _Name = ""
    agent: _Name = ""
    model: _Name = ""


class QuotaUse(Struct):
    """How much of one limit is used. Money is decimal text, since JSON's numbers are not exact."""

    quota: str
    user: str
    group: str
    per: str
    unit: str
    limit: int | str
    used: int | str
    resets: str


class UsageReport(Struct):
    since: date
    until: date
    by: list[str]
    rows: list[dict[str, Any]]  # Each has the keys in `by`, and those in AMOUNTS.
    total: dict[str, Any]
    quotas: list[QuotaUse]
    unreachable: list[str]  # What these agents have counted is missing, wholly or in part.


class UsageSource(Protocol):
    async def rows(self, query: RowsQuery) -> tuple[list[UsageRow], list[str]]:
        """Return the rows that could be had, and the names of the agents that gave none."""

    async def used(self, counters: Sequence[QuotaCounter]) -> dict[str, Totals]: ...


class AgentUsage(Holding):
    """One agent's own figures. They outlast an erasure, under the pseudonym."""

    def __init__(self, runtime: Runtime, pipeline: RequestPipeline) -> None:
        self._runtime, self._pipeline = runtime, pipeline

    def routes(self) -> list[Route]:
        alone = [] if self._runtime.settings.join else [usage_route(self._pipeline, self)]
        return [Route(ROWS_PATH, endpoint(self._rows)), *alone]

    async def _rows(self, request: Request) -> list[UsageRow]:
        await operator_of(self._pipeline, request)
        return (await self.rows(read_query(request, RowsQuery)))[0]

    async def rows(self, query: RowsQuery) -> tuple[list[UsageRow], list[str]]:
        since, until = query.since or date.min, query.until or date.max
        return await self._runtime.tasks.usage.rows(since, until, query.user), []

    async def used(self, counters: Sequence[QuotaCounter]) -> dict[str, Totals]:
        return await self._runtime.quotas.used(counters)

    async def export(self, user: str, after: str) -> Items:
        rows = await self._runtime.tasks.usage.rows(user=user)
        for position, row in sorted((f"{row.day}/{digest(row.model)}", row) for row in rows):
            if position > after:
                yield position, {"kind": "usage", "value": asdict(row) | _summed([row])}

    async def rename(self, user: str, pseudonym: str) -> None:
        await self._runtime.tasks.usage.rename_user(user, pseudonym)
        await self._runtime.quotas.forget(user)


def usage_route(pipeline: RequestPipeline, source: UsageSource) -> Route:
    @endpoint
    async def usage(request: Request) -> UsageReport:
        caller, guard = await caller_of(pipeline, request), pipeline.guard
        query = read_query(request, UsageQuery)
        if guard.is_operator(caller):
            return await _report(pipeline, source, query, lambda agent: True)
        if query.user not in ("", caller.name):
            raise Forbidden("Only an operator may see another user's usage")
        own = replace(query, user=caller.name)
        return await _report(pipeline, source, own, lambda agent: guard.allows(caller, agent))

    return Route(PATH, usage)


async def _report(
    pipeline: RequestPipeline, source: UsageSource, query: UsageQuery, sees: Callable[[str], bool]
) -> UsageReport:
    today, groups = day_of(micros_now()), pipeline.guard.keyring.policy.groups
    until = query.until or today
    since = query.since or until.replace(day=1)
    by = list(dict.fromkeys(each.strip() for each in query.by.split(",") if each.strip()))
    for name in set(by) - set(DIMENSIONS):
        raise invalid("by", unknown_name("column", name, DIMENSIONS))
    if since > until:
        raise invalid("since", f"it is after {until}")

    def groups_of(user: str) -> list[str]:
        return [g for g in groups if any(matches(each, user) for each in members_of(groups, g))]

    known = groups_of(query.user) if query.user else groups
    if query.group and query.group not in known:
        raise invalid("group", unknown_name("group", query.group, known))
    found, unreachable = await source.rows(RowsQuery(since, until, query.user))
    memberships = {user: groups_of(user) for user in {row.user for row in found}}
    rows = [row if sees(row.agent) else replace(row, agent=HIDDEN, model="") for row in found]
    rows = [
        row
        for row in rows
        if query.agent in ("", row.agent)
        and query.model in ("", row.model)
        and query.group in ("", *memberships[row.user])
    ]
    parts: dict[tuple[str, ...], list[UsageRow]] = defaultdict(list)
    for row in rows:
        within = [query.group] if query.group else memberships[row.user] or [""]
        for key in product(*(within if name == "group" else [getattr(row, name)] for name in by)):
            parts[key].append(row)
    missing = {agent if sees(agent) else HIDDEN for agent in unreachable}
    return UsageReport(
        since,
        until,
        by,
        [dict(zip(by, key, strict=True)) | _summed(parts[key]) for key in sorted(parts)],
        _summed(rows),
        await _quotas(source.used, list(_counters(pipeline, query, rows, today))),
        sorted(agent for agent in missing if query.agent in ("", agent)),
    )


def _summed(rows: list[UsageRow]) -> dict[str, Any]:
    return {name: _shown(name, sum(getattr(row, name) for row in rows)) for name in AMOUNTS}


def _shown(unit: str, amount: int) -> int | str:
    return money_text(amount) if unit == "cost" else amount


def _counters(
    pipeline: RequestPipeline, query: UsageQuery, rows: list[UsageRow], today: date
) -> Iterator[QuotaCounter]:
    """Yield one user's counters, or those of every group, named user and user in the rows."""
    quotas, seen = pipeline.guard.keyring.quotas, {row.user for row in rows}
    if query.user:
        yield from counters_of(quotas, query.user, today)
        return
    for quota in quotas:
        users = {*filter(quota.covers, seen), *(each for each in quota.members if ANY not in each)}
        for user in [""] if quota.group else sorted(users):
            yield counter_of(quota, user, today)


async def _quotas(
    read: Callable[[Sequence[QuotaCounter]], Awaitable[dict[str, Totals]]],
    counters: list[QuotaCounter],
) -> list[QuotaUse]:
    used = await read(counters)
    return [
        QuotaUse(
            quota=each.quota.name,
            user=each.user,
            group=each.quota.group,
            per=each.quota.per,
            unit=unit,
            limit=_shown(unit, limit),
            used=_shown(unit, getattr(used.get(each.key, Totals()), unit)),
            resets=each.resets,
        )
        for each in counters
        for unit, limit in each.quota.limits.items()
    ]
