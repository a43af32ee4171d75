"""Tasks begin in every way while processes are killed, and the list still equals the stores."""

import asyncio
import random
import sqlite3
from contextlib import closing, suppress

import httpx

from moot.protocol.errors import MootError
from tests.support.waiting import eventually

DESK = """
import asyncio
from moot import Agent, Context
agent = Agent("desk")

@agent.skill(tags=["topic:orders"])
async def order(ctx: Context):
    way, _, verb = ctx.text.partition(" ")
    if way == "send" and not ctx.caller.is_agent:
        return await ctx.send(ctx.text, agent="desk")
    if way == "publish" and not ctx.caller.is_agent:
        return await ctx.publish(ctx.text, topic="orders")
    await asyncio.sleep(0.2)
    if verb == "fail":
        raise ValueError
    if verb == "sleep":
        await ctx.sleep(3600)
    if verb == "ask":
        await ctx.ask("Sure?")
"""
CONFIG = """
[schedules.quiet]
agent = "desk"
idle = 1
message = "schedule fail"
"""
WAYS = ["blocking", "unwatched", "direct", "send", "publish"]


async def test_the_list_equals_the_stores(services):
    chooser = random.Random(18)
    (services.folder / "desk.py").write_text(DESK)
    (services.folder / "mesh.toml").write_text(CONFIG)
    gateway = await services.gateway("--auth", "--config", "mesh.toml")
    desk = await services.agent("desk.py", join=gateway, lease=1)
    headers = {"authorization": f"Bearer {services.token('root', operator=True)}"}

    async def begin(way, verb, user):
        service, name = (desk, "") if way == "direct" else (gateway, "desk")
        with suppress(MootError):
            async with service.client(name, token=services.token(user)) as client:
                await client.send(f"{way} {verb}", wait=way == "blocking" and verb != "sleep")

    def stored():
        with closing(sqlite3.connect(services.state / "data" / "desk.db")) as store:
            rows = store.execute("SELECT id, 'TASK_STATE_' || state, user_name FROM moot_tasks")
            return set(rows)

    sends = []
    for victim in chooser.sample([gateway, desk], 2):
        before = len(stored())
        for way in chooser.sample(WAYS * 4, 20):
            verb, user = chooser.choice(["buy", "fail", "sleep", "ask"]), chooser.choice("ab")
            sends.append(asyncio.create_task(begin(way, verb, user)))
        await eventually(lambda least=before + 10: len(stored()) >= least)
        await victim.crash_and_restart()
    await asyncio.gather(*sends)
    for way in WAYS:  # On a slow machine, every send of one way may have given up meanwhile.
        await begin(way, "buy", "a")

    async with httpx.AsyncClient(base_url=gateway.url, headers=headers, timeout=30) as http:

        async def listed(**query):
            found, page = [], {"next": ""}
            while not found or page["next"]:
                query |= {"cursor": page["next"], "limit": 7}
                page = (await http.get("/admin/tasks", params=query)).json()
                found += page["tasks"] or [None]
            return [task for task in found if task]

        async def is_at_rest():
            tasks = await listed()
            titled = [task for task in tasks if task["title"]]
            ways = {task["title"].split()[0] for task in titled}
            sent = {task["title"].split()[0] for task in titled if '"agent"' in task["owner"]}
            busy = [t for t in tasks if t["state"] == "TASK_STATE_WORKING" and not t["pause"]]
            return not busy and ways == {*WAYS, "schedule"} and sent == {"send", "publish"}

        await eventually(is_at_rest)
        compared = False
        while not compared:  # A comparison counts only if the store stood still during it.
            truth = stored()
            whole, failed = await listed(), await listed(status="failed")
            compared = truth == stored()
    assert sorted((t["id"], t["state"], t["user"]) for t in whole) == sorted(truth)
    assert {t["id"] for t in failed} == {id for id, state, _ in truth if "FAILED" in state}
