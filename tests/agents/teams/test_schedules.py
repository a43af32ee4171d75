import asyncio
import time
import tomllib
from contextlib import aclosing
from datetime import UTC, datetime

import httpx
import pytest
from msgspec.structs import replace

from moot.protocol.codec import digest
from moot.store.connect import connect
from moot.store.documents import Documents
from moot.trust.tokens import issue
from moot_gateway.app import running_gateway
from moot_gateway.ingress.schedules import Progress, Schedule, ScheduleRunner
from tests.agents.teams.mesh import member, mesh_of, settings_for, team
from tests.support.waiting import eventually


@pytest.fixture(autouse=True)
def brisk(monkeypatch):
    monkeypatch.setattr("moot_gateway.ingress.schedules._POLL", 0.1)


def table(agent="a", name="s", **keys):
    lines = [
        f"{key} = {value!r}" for key, value in {"agent": agent, "message": "m", **keys}.items()
    ]
    return "\n".join([f"[schedules.{name}]", *lines, ""])


def ticks(agent):
    return [message.metadata["tick"] for message in agent.heard]


@pytest.mark.parametrize(
    ("cron", "day", "expected"),
    [
        ("30 2 * * *", "2027-03-27", ["27 01:30", "28 01:00"]),  # 02:30 does not exist on the 28th,
        ("30 2 * * *", "2027-10-30", ["30 00:30", "31 00:30"]),  # and comes twice on the 31st.
        ("0 9 * * mon", "2027-01-03", ["04 08:00"]),
    ],
)
def test_ticks_follow_the_time_zone(cron, day, expected):
    rule = Schedule(agent="a", message="m", cron=cron, timezone="Europe/Paris")
    done = start = datetime.fromisoformat(f"{day}T00:00Z").timestamp()
    fired = []
    for now in range(int(start), int(start) + 2 * 86400, 600):
        if tick := rule.latest_tick(done, now + 0.5):
            assert tick == now
            done = tick
            fired.append(f"{datetime.fromtimestamp(tick, UTC):%d %H:%M}")
    assert fired == expected


async def test_two_gateways_send_each_tick_once_and_the_tasks_can_be_found(tmp_path, store_url):
    a, toml = member("a"), table(cron="* * * * * *")
    a._dedupe = False  # So that a second sending would show.
    twin = running_gateway(settings_for(tmp_path, store=store_url), tomllib.loads(toml))
    async with mesh_of(tmp_path, a, toml=toml, store=store_url) as mesh, twin:
        await eventually(lambda: len(a.heard) >= 2)
        token = issue(tmp_path, "tester", operator=True, lifetime=3600)
        operator = {"authorization": f"Bearer {token}"}
        async with httpx.AsyncClient(headers=operator, timeout=60) as http:
            assert (await http.get(f"{mesh.url}/traces/{a.heard[0].task_id}")).status_code == 200
    assert len(ticks(a)) == len(set(ticks(a)))


async def test_gateways_with_a_schedules_old_and_new_times_send_each_tick_once(tmp_path):
    a, changed = member("a"), tomllib.loads(table(cron="* * * * * 0-6"))
    a._dedupe = False
    twin = running_gateway(settings_for(tmp_path), changed)
    async with mesh_of(tmp_path, a, toml=table(cron="* * * * * *")), twin:
        earlier = len(a.heard)
        await eventually(lambda: len(a.heard) >= earlier + 3)
    assert len(ticks(a)) == len(set(ticks(a)))


@pytest.mark.parametrize(("owed", "expected"), [("@yearly", 1), ("0 0 1 7 *", 0)])
def test_new_times_owe_only_the_ticks_since_one_that_the_old_times_owed(owed, expected):
    done, now = (datetime(*day, tzinfo=UTC).timestamp() for day in [(2030, 7, 1), (2031, 1, 2)])
    rule = Schedule(agent="a", message="m", cron="@monthly")
    progress = rule.take_over(Progress(done, done, times=(owed, "UTC", None)), now)
    assert bool(rule.latest_tick(progress.done, now)) == expected


async def test_a_tick_cut_off_after_sending_is_sent_again_and_runs_once(tmp_path, monkeypatch):
    send, sent = ScheduleRunner._send, []

    async def die_once(self, tick):
        sent.append((await send(self, tick)).task.id)
        if len(sent) == 1:
            raise RuntimeError("the gateway stops here")
        return await send(self, tick)

    monkeypatch.setattr(ScheduleRunner, "_send", die_once)
    a = member("a")
    async with mesh_of(tmp_path, a, toml=table(idle=0.01), lease=1):
        await eventually(lambda: len(sent) == 2)
    assert sent[0] == sent[1] and len(a.heard) == 1


async def test_of_ticks_missed_while_down_the_latest_is_sent_if_it_is_recent(tmp_path, caplog):
    toml = table(cron="@yearly", catch_up=1e9) + table(name="strict", cron="0 0 29 2 *", catch_up=2)
    async with aclosing(await connect(settings_for(tmp_path).store_url("gateway"))) as database:
        stored = Documents(database, "schedules", Progress)

        async def both():
            return len([each async for each in stored.scan()]) == 2

        async with mesh_of(tmp_path, toml=toml):
            await eventually(both)
        # Both were last up in 2001, and `s` under the earlier release.
        await stored.put("strict", replace((await stored.get("strict")).value, done=1e9))
        await stored.put(f"s/{digest(['@yearly', 'UTC', None])}", Progress(1e9, 1e9))
        await stored.delete("s")

        async def settled():
            return (await stored.get("strict")).value.done > 1e9

        a = member("a")
        async with mesh_of(tmp_path, a, toml=toml):
            await eventually(settled)
            await eventually(lambda: a.heard)
    assert ticks(a) == [f"{datetime.now(UTC).year}-01-01T00:00:00Z"]


async def test_a_quiet_room_is_nudged_once_for_each_quiet_stretch(tmp_path):
    async def answer(ctx):
        if ctx.text.endswith("take your time"):
            await asyncio.sleep(0.7)  # Long enough for a nudge in the middle of it.
        return "yes"

    a = member("a", answer)
    room = team("room", ["a"], "room", gate="mention", people=["caller-a"])
    toml = table("room", idle=0.3, message="@a wake up")
    async with mesh_of(tmp_path, a, room, toml=toml) as mesh:
        await eventually(lambda: a.heard)
        await asyncio.sleep(0.7)  # Long enough for a wrong second nudge.
        assert len(a.heard) == 1
        spoken = time.time()
        await mesh.send("room", "I am here")
        await eventually(lambda: len(a.heard) == 2)
        assert time.time() - spoken >= 0.3
        await mesh.send("room", "I am still here")
        await mesh.send("room", "@a take your time")
        assert a.heard[-1].text.endswith("take your time")
    assert "scheduler: @a wake up" in a.heard[1].text
    async with aclosing(await connect(settings_for(tmp_path).store_url("gateway"))) as database:
        [stored] = [each async for each in Documents(database, "schedules", Progress).scan()]
    assert stored.value.began > spoken + 0.3  # which holds other gateways back as well
