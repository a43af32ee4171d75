"""Reads the table [quotas] of moot.toml, and works out whom each quota counts and over what time.

Days and months are those of UTC.
"""

from collections.abc import Collection, Iterable, Mapping
from datetime import date, timedelta
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct

from moot._utils.money import billionths, money_text
from moot.protocol.codec import digest
from moot.protocol.errors import UsageError
from moot.settings import read_table
from moot.trust.keys import NAME
from moot.trust.policy import ANY, Policy, matches

Period = Literal["day", "month"]
Unit = Literal["tasks", "tokens", "cost"]
_Limit = Annotated[int, Meta(ge=0, le=10**18)]
_MOST_COST = 10**9


class Quota(Struct, frozen=True):
    name: str
    members: list[str]  # These are patterns, as in a policy.
    group: str  # If it has one, the members share the limits. If not, each has them alone.
    per: Period
    limits: dict[Unit, int]  # Money is in billionths.

    def covers(self, user: str) -> bool:
        return any(matches(member, user) for member in self.members)


class QuotaCounter(NamedTuple):
    """One quota over one period, for one user or for a whole group."""

    quota: Quota
    user: str  # This is empty for a group.
    start: date

    @property
    def key(self) -> str:
        """What agents and the gateway know it by. A change of its limits leaves this the same."""
        counted = self.user or sorted(self.quota.members)
        return digest([counted, self.quota.per, str(self.start), sorted(self.quota.limits)])

    @property
    def users(self) -> list[str] | None:
        """The users that it counts, or None if a pattern stands for them."""
        if self.user:
            return [self.user]
        return None if any(ANY in each for each in self.quota.members) else self.quota.members

    @property
    def resets(self) -> str:
        is_daily = self.quota.per == "day"
        end = self.start + timedelta(1) if is_daily else (self.start + timedelta(31)).replace(day=1)
        return f"{end}T00:00:00Z"

    def counts(self, user: str) -> bool:
        return user == self.user if self.user else self.quota.covers(user)

    def refusal(self, unit: Unit) -> str:
        quota, limit = self.quota, self.quota.limits[unit]
        noun = unit.removesuffix("s") if limit == 1 else unit
        amount = f"a cost of {money_text(limit)}" if unit == "cost" else f"{limit} {noun}"
        whom = self.user or f"the group {quota.group}"
        return (
            f"The quota {quota.name!r} ({amount} a {quota.per} for {whom}) is used up; "
            f"it resets at {self.resets}"
        )


def counters_of(quotas: Iterable[Quota], user: str, today: date) -> list[QuotaCounter]:
    return [counter_of(quota, user, today) for quota in quotas if quota.covers(user)]


def counter_of(quota: Quota, user: str, today: date) -> QuotaCounter:
    start = today if quota.per == "day" else today.replace(day=1)
    return QuotaCounter(quota, "" if quota.group else user, start)


def members_of(groups: Mapping[str, list[str]], group: str) -> list[str]:
    """Return a group's patterns. What a member uses counts by whichever agent they came."""
    return [member.partition(" via ")[0] for member in groups[group]]


class _Written(Struct, forbid_unknown_fields=True, kw_only=True):
    user: str | None = None
    group: str | None = None
    per: str
    tasks: _Limit | None = None
    tokens: _Limit | None = None
    cost: float | None = None


def read_quotas(table: Any, policy: Policy, issuers: Collection[str]) -> list[Quota]:
    """Check moot.toml's [quotas], and put each group's members in its place."""
    quotas = []
    for name, value in read_table(table, dict[str, Any], "moot.toml: quotas").items():
        where = f"moot.toml: quotas.{name}"
        if not (isinstance(value, dict) and NAME.fullmatch(name)):
            raise UsageError(f"{where}: a quota is a table with a plain name, as [quotas.daily]")
        written = read_table(value, _Written, where)
        try:
            quotas.append(_quota(name, written, policy, issuers))
        except (UsageError, ValueError) as error:
            raise UsageError(f"{where}: {error}") from None
    return quotas


def _quota(name: str, written: _Written, policy: Policy, issuers: Collection[str]) -> Quota:
    if (written.user is None) == (written.group is None):
        raise UsageError("give either `user` or `group`")
    if written.per not in ("day", "month"):
        raise UsageError(f'per must be "day" or "month", not {written.per!r}')
    who = f"group:{written.group}" if written.user is None else written.user
    if " via " in who:
        raise UsageError("a quota counts all that a user does, so it takes no `via`")
    policy.check_patterns([who], issuers)
    is_group = who.startswith("group:")
    members = members_of(policy.groups, who.removeprefix("group:")) if is_group else [who]
    cost = None if written.cost is None else billionths(written.cost, "cost", _MOST_COST)
    given: dict[Unit, int | None] = {"tasks": written.tasks, "tokens": written.tokens, "cost": cost}
    limits = {unit: limit for unit, limit in given.items() if limit is not None}
    if not limits:
        raise UsageError("give a limit: `tasks`, `tokens` or `cost`")
    per: Period = "day" if written.per == "day" else "month"
    return Quota(name, members, written.group or "", per, limits)
