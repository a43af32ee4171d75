"""Sends an agent a message by the clock or when it has been idle, as `[schedules.NAME]` says.

Each schedule has one stored `Progress`, which gateways share even while a deploy changes its times.
A gateway claims a tick in it by compare-and-set before it sends, and settles it afterwards. If it
dies between the two, another takes the claim over and sends the same messageId, which gets the
same task. All times are the database's, in seconds.
"""

import asyncio
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Annotated, Any
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError
from msgspec import Meta, Struct
from msgspec.structs import replace

from moot._utils.periodic import PeriodicTask
from moot.protocol import operations as op
from moot.protocol import types as t
from moot.protocol.codec import digest
from moot.protocol.errors import A2AError, Busy, NotFound, Retryable, Unreachable, UsageError
from moot.protocol.extensions import DEDUPE
from moot.server.pipeline import RequestPipeline
from moot.server.service import CallContext
from moot.settings import Settings, read_table, unknown_name
from moot.store.database import Database
from moot.store.documents import Documents, clock
from moot.store.forwarded import ForwardedTasks
from moot.telemetry import log
from moot.trust.callers import SCOPE, Caller
from moot.trust.keys import NAME
from moot_gateway.proxy.task_list import PendingSends
from moot_gateway.registry.registry import Registry

SCHEDULER = Caller("moot", "scheduler", scopes=(SCOPE,))

_POLL = 0.5
_SHORTHANDS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
}


Times = tuple[str, str, float | None]  # a schedule's `cron`, `timezone` and `idle`


class Progress(Struct, omit_defaults=True):
    """How far a schedule has got. All gateways share it through the store."""

    began: float  # No quiet stretch starts before this.
    done: float  # Every tick up to this one has been sent or given up.
    sending: float = 0  # The tick that a gateway has claimed,
    claimed: float = 0  # and when.
    times: Times = ("", "UTC", None)  # those of the gateway that started last

    def settled(self) -> "Progress":
        return Progress(self.began, self.sending, times=self.times)


class Schedule(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A [schedules.NAME] table."""

    agent: str
    message: Annotated[str, Meta(min_length=1)] | dict[str, Any]
    skill: str = ""
    cron: str = ""
    timezone: str = "UTC"
    idle: Annotated[float, Meta(gt=0, le=1e9)] | None = None
    catch_up: Annotated[float, Meta(ge=2)] = 3600

    @property
    def times(self) -> Times:
        return self.cron, self.timezone, self.idle

    def take_over(self, progress: Progress, now: float) -> Progress:
        """New times owe nothing for the past, except from a tick that the old ones still owed."""
        cron, timezone, _ = progress.times
        old = replace(self, cron=cron, timezone=timezone)
        owed = old.latest_tick(progress.done, now) if cron and self.cron else None
        return Progress(now, owed - 1 if owed else now, times=self.times)

    def latest_tick(self, after: float, now: float) -> float | None:
        """Return the last moment that the cron expression names after `after`, up to `now`."""
        backwards = self._ticks(int(now) + 1, reverse=True)
        tick = next((each.timestamp() for each in backwards if each.timestamp() <= now), after)
        return tick if tick > after else None

    def _ticks(self, start: float, *, reverse: bool = False) -> CronSim:
        moment = datetime.fromtimestamp(start, ZoneInfo(self.timezone))
        return CronSim(_SHORTHANDS.get(self.cron.strip(), self.cron), moment, reverse)

    def check(self) -> None:
        if not NAME.fullmatch(self.agent):
            raise UsageError(f"agent: {self.agent!r} cannot be an agent's name")
        if bool(self.cron) == (self.idle is not None):
            raise UsageError('give either cron, as in "0 9 * * 1-5", or idle, in seconds')
        try:
            ZoneInfo(self.timezone)
        except (KeyError, ValueError, OSError):
            raise UsageError(
                f"timezone: {self.timezone!r} is unknown; give a name such as Europe/Paris"
            ) from None
        if (word := self.cron.strip()).startswith("@") and word not in _SHORTHANDS:
            raise UsageError(f"cron: {unknown_name('shorthand', word, _SHORTHANDS)}")
        try:
            if self.cron:
                next(self._ticks(datetime.now(UTC).timestamp()))
        except (CronSimError, StopIteration) as error:
            raise UsageError(
                f"cron: {str(error).lower() or 'that day never comes'} in {self.cron!r}; "
                "the fields are minute, hour, day, month and weekday"
            ) from None


def read_schedules(document: Mapping[str, Any]) -> dict[str, Schedule]:
    """Read the [schedules] tables of moot.toml, or raise UsageError."""
    tables = read_table(document.get("schedules", {}), dict[str, Any], "moot.toml: schedules")
    schedules = {}
    for name, table in tables.items():
        where = f"moot.toml: schedules.{name}"
        if not NAME.fullmatch(name):
            raise UsageError(f"{where}: a name is up to 64 letters, digits, '.', '_' and '-'")
        if not isinstance(table, dict):
            raise UsageError(f"{where}: each schedule is a table of its own, [schedules.NAME]")
        schedules[name] = read_table(table, Schedule, where)
        try:
            schedules[name].check()
        except UsageError as error:
            raise UsageError(f"{where}: {error}") from None
    return schedules


class ScheduleRunner:
    """Sends the ticks of one schedule."""

    def __init__(
        self,
        name: str,
        rule: Schedule,
        *,
        pipeline: RequestPipeline,
        settings: Settings,
        database: Database,
        registry: Registry,
        forwarded: ForwardedTasks,
        pending: PendingSends,
    ) -> None:
        self._pipeline, self._settings, self._database = pipeline, settings, database
        self._registry, self._forwarded, self._pending = registry, forwarded, pending
        self._name, self._rule = name, rule
        self._stored = Documents(database, "schedules", Progress)
        self._has_taken_over = False
        self._last_warning = ""
        self._quiet_until = 0.0

    async def run(self) -> None:
        """Poll the schedule until cancelled."""
        await PeriodicTask(self.poll, _POLL)()

    async def poll(self) -> None:
        """Claim and send a tick, if one is due."""
        now = await clock(self._database) / 1000
        stored = await self._stored.get(self._name)
        if stored is None:
            await self._stored.put(self._name, await self._first_progress(now), version=0)
            return
        progress = stored.value
        if progress.sending and now < progress.claimed + self._settings.lease:
            return
        # Only once, since a gateway with the old times may run on beside this one for a while.
        self._has_taken_over |= progress.times == self._rule.times
        if not (self._has_taken_over or progress.sending):
            taken = self._rule.take_over(progress, now)
            await self._stored.put(self._name, taken, version=stored.version)
            return
        if self._rule.idle and not progress.sending and self._is_awaited():
            if now > progress.began + self._rule.idle / 4:  # So that other gateways know too.
                await self._stored.put(
                    self._name, replace(progress, began=now), version=stored.version
                )
            return
        tick = progress.sending or await self._due(progress, now)
        if not tick:
            return
        if not self._registry.live(self._rule.agent):
            self._warn(f"{self._rule.agent} is not running")
            return
        claim = replace(progress, sending=tick, claimed=now)
        if version := await self._stored.put(self._name, claim, version=stored.version):
            outcome = await self._fire(claim, again=bool(progress.sending))
            await self._stored.put(self._name, outcome, version=version)

    async def _first_progress(self, now: float) -> Progress:
        """A store of format 1 has the progress under the schedule's name and times together."""
        times = self._rule.times
        if earlier := await self._stored.get(f"{self._name}/{digest(times)}"):
            return Progress(
                earlier.value.began, max(earlier.value.done, earlier.value.sending), times=times
            )
        return Progress(now, now, times=times)

    def _is_awaited(self) -> bool:
        """A blocking send's task is not on record until the reply comes."""
        return any(
            agent == self._rule.agent and owner != SCHEDULER.owner
            for owner, agent, _ in self._pending.values()
        )

    async def _due(self, progress: Progress, now: float) -> float | None:
        idle = self._rule.idle
        if idle is None:
            return self._rule.latest_tick(progress.done, now)
        if now < self._quiet_until:
            return None
        since = int((progress.done - idle - 1) * 1e6)
        latest = await self._forwarded.last_activity(
            self._rule.agent, since, except_owner=SCHEDULER.owner
        )
        tick = max(latest / 1e6, progress.began) + idle
        is_new = tick > progress.done  # Each quiet stretch has one tick.
        # Nothing that happens meanwhile can make a tick due any sooner.
        self._quiet_until = min(tick, now + idle) if is_new else now + idle
        return tick if is_new and tick <= now else None

    async def _fire(self, claim: Progress, *, again: bool) -> Progress:
        """Send a tick, and give what to store. `again`: it may have been sent before."""
        tick, agent = claim.sending, self._registry.agents.get(self._rule.agent)
        if claim.claimed - tick > self._rule.catch_up:
            return self._give_up(claim, "it is too late now (catch_up)")
        if again and not (agent and agent.card.extension(DEDUPE)):
            return self._give_up(claim, "it was cut off, and the agent might run it twice")
        try:
            async with asyncio.timeout(self._settings.delivery_timeout):
                event = await self._send(tick)
        except (Retryable, NotFound, TimeoutError) as error:
            self._warn(str(error) or "no answer in time")
            if not again and isinstance(error, Unreachable | Busy | NotFound):
                return replace(claim, sending=0)  # Nothing was sent: a later tick may replace it.
            return claim
        except A2AError as error:
            return self._give_up(claim, str(error))
        self._last_warning = ""
        opened = f"task {event.task.id}" if event.task else "no task"
        log.info("schedule %s sent %s its message: %s", self._name, self._rule.agent, opened)
        return claim.settled()

    async def _send(self, tick: float) -> t.Event:
        rule = self._rule
        metadata = {"schedule": self._name, "tick": _shown(tick)}
        metadata |= {"skill": rule.skill} if rule.skill else {}
        message_id = digest([self._name, tick, rule.agent])
        message = t.Message(message_id, t.Role.USER, t.to_parts(rule.message), metadata=metadata)
        request = t.SendRequest(message, t.SendConfiguration(return_immediately=True))
        call = CallContext("schedule", {}, agent=rule.agent, caller=SCHEDULER)
        event: t.Event = await self._pipeline.invoke(call, op.SEND, request)
        return event

    def _warn(self, reason: str) -> None:
        if reason != self._last_warning:
            log.warning("schedule %s will try again: %s", self._name, reason)
        self._last_warning = reason

    def _give_up(self, claim: Progress, reason: str) -> Progress:
        tick = _shown(claim.sending)
        log.warning("schedule %s skipped its tick of %s: %s", self._name, tick, reason)
        return claim.settled()


def _shown(tick: float) -> str:
    return datetime.fromtimestamp(tick, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
