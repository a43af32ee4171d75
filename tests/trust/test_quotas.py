"""Usage and quotas in a mesh whose agents each have a store of their own."""

import asyncio
import csv
import json
import tomllib
from datetime import UTC, date, datetime, timedelta

import pytest

from moot import Agent, Client, Context
from moot.protocol.errors import QuotaExceeded, UsageError
from moot.protocol.types import TaskState
from moot.server.agent_app import running_agent
from moot.settings import Settings
from moot.trust.quotas import counter_of
from moot.trust.rules import read_rules
from tests.support.waiting import eventually
from tests.trust.mesh import QUICK, Mesh, bearer

RULES = """
[policy]
groups = { team = ["ann", "bob"], all = ["*"] }
agents."*" = {}
agents.back.callers = ["* via front", "few*", "ann", "bob"]
[quotas]
few = { user = "few*", per = "day", tasks = 3 }
team = { group = "team", per = "month", cost = 1.00 }
long = { user = "long", per = "day", tokens = 100 }
"""


def desk(name, undone=None):
    agent = Agent(name, f"The {name} desk.")

    @agent.skill()
    async def who(ctx: Context) -> str:
        """Spend."""
        if ctx.text == "forever":
            await ctx.undo("tidy", lambda: undone.append(1))
            while True:
                await ctx.spend(tokens=7)
        await ctx.spend(tokens=10, cost=0.1, model=f"={name}")
        return (await ctx.call("hi", agent="back")).text if ctx.text == "pass" else "done"

    return agent


@pytest.fixture(scope="module")
async def metered(tmp_path_factory):
    async with Mesh(tmp_path_factory.mktemp("metered")) as made:
        made.undone = []
        await made.gateway(RULES)
        await made.join(desk("front", made.undone), desk("back"))
        yield made


async def usage(mesh, asker, **query):
    token = mesh.token(asker, operator=asker == "operator")
    return await mesh.http.get(f"{mesh.url()}/usage", params=query, headers=bearer(token))


async def test_a_callee_is_charged_once_and_users_see_only_their_own(metered):
    await metered.say(metered.proxied("front"), metered.token("=cy"), "pass")
    rows = await metered.rows("usage", "--by", "group,agent", "--user", "=cy")
    amounts = {"group": "all", "tokens": 10, "cost": "0.10"}
    assert rows == [
        {"agent": "back", "tasks": 0, "delegated": 1, **amounts},
        {"agent": "front", "tasks": 1, "delegated": 0, **amounts},
    ]
    text = await metered.moot("usage", "--by", "user,model,day", "--user", "=cy", "-o", "csv")
    today = str(datetime.now(UTC).date())
    assert ["'=cy", "'=front", today, "0", "0", "10", "0.10"] in csv.reader(text.splitlines())
    assert "=cy 1 1 20 0.20" in " ".join((await metered.moot("usage")).split())

    own = await usage(metered, "=cy", by="user,agent,model")
    assert own.json()["total"]["cost"] == "0.20" and "back" not in own.text
    assert (await usage(metered, "dee")).json()["rows"] == []
    assert (await usage(metered, "dee", user="=cy")).status_code == 403
    for query in ({"by": "users"}, {"since": "soon"}, {"group": "tean"}, {"user": "a\0"}):
        assert (await usage(metered, "operator", **query)).status_code == 400


async def test_a_quota_of_tasks_holds_across_stores_and_on_every_binding(metered):
    token = metered.token("few1")
    for url, text in ((metered.url("back"), "hi"), *[(metered.proxied("front"), "pass")] * 2):
        assert (await metered.say(url, token, text)).text == "done"
    tomorrow = datetime.now(UTC).date() + timedelta(1)
    refusal = rf"'few' \(3 tasks a day for few1\) is used up; it resets at {tomorrow}T00:00:00Z"
    for url in (metered.url("back"), metered.proxied("front")):
        for binding in ("JSONRPC", "HTTP+JSON", "GRPC"):
            with pytest.raises(QuotaExceeded, match=refusal):
                await asyncio.wait_for(metered.say(url, token, binding=binding), 5)
    (quota,) = (await usage(metered, "few1")).json()["quotas"]
    assert (quota["quota"], quota["used"], quota["limit"]) == ("few", 3, 3)


@pytest.mark.parametrize("names", [["front"], ["front", "back"]])
async def test_a_burst_overshoots_by_at_most_one_for_each_further_process(metered, names):
    token = metered.token(f"few-{len(names)}")
    one, other = (Client(metered.url(name), token=token) for name in (names[0], names[-1]))
    async with one, other:
        sends = (client.send("hi") for client in (one, other) * 10)
        replies = await asyncio.gather(*sends, return_exceptions=True)
    admitted = sum(not isinstance(each, QuotaExceeded) for each in replies)
    assert 3 <= admitted <= 3 + len(names) - 1


async def test_long_tasks_are_stopped_within_one_charge_each_and_are_undone(metered):
    async with Client(metered.url("front"), token=metered.token("long")) as client:
        sends = (client.send("forever") for _ in range(3))
        replies = await asyncio.gather(*sends, return_exceptions=True)
    ran = [each for each in replies if not isinstance(each, QuotaExceeded)]
    assert all(each.state is TaskState.FAILED and "'long'" in each.text for each in ran)
    assert 100 < (await usage(metered, "long")).json()["total"]["tokens"] <= 100 + 7 * len(ran)
    assert metered.undone


async def test_a_groups_quota_holds_across_restarts_and_outages(mesh, postgres):
    ann, bob = mesh.token("ann"), mesh.token("bob")
    await mesh.gateway(RULES.partition("[quotas]")[0], store=postgres)
    await mesh.join(desk("front"))
    await mesh.join(desk("back"), store=postgres)
    for _ in range(9):
        await mesh.say(mesh.url("back"), ann)
    await mesh.stop("gateway")
    await mesh.gateway(RULES, store=postgres)

    async def is_counted():
        return (await usage(mesh, "bob")).json()["quotas"][0]["used"] == "0.90"

    await eventually(is_counted)
    await mesh.stop("back")
    await mesh.stop("front")
    await mesh.join(desk("front"))
    assert (await mesh.say(mesh.url("front"), bob)).text == "done"
    report = json.loads(await mesh.moot("usage", "-o", "json"))
    assert (report["unreachable"], report["total"]["cost"]) == (["back"], "0.10")

    await mesh.stop("gateway")
    await mesh.stop("front")
    await mesh.lone(desk("front"), join=mesh.url())
    with pytest.raises(QuotaExceeded, match=r"a cost of 1\.00 a month for the group team"):
        await mesh.say(mesh.url("front"), ann)


async def test_replicas_with_no_gateway_share_a_quota_and_a_repeat_is_not_refused(mesh):
    rules, urls = read_rules(tomllib.loads(RULES)), []
    for number in range(2):
        await mesh.lone(desk("front"), rules)
        urls.append(mesh.url("front"))
        mesh._running[f"replica {number}"] = mesh._running.pop("front")
    headers = {"a2a-version": "1.0", **bearer(mesh.token("few"))}
    statuses = []
    for number in (0, 1, 2, 3, 2):
        message = {"messageId": str(number), "role": "ROLE_USER", "parts": [{"text": "hi"}]}
        url = f"{urls[number % 2]}/rest/message:send"
        sent = await mesh.http.post(url, json={"message": message}, headers=headers)
        statuses.append(sent.status_code)
    assert statuses == [200, 200, 200, 429, 200]
    assert (await mesh.rows("usage"))[0]["tasks"] == 3


@pytest.mark.parametrize(
    ("table", "problem"),
    [
        ('group = "tean", per = "day", tasks = 1', "did you mean 'team'"),
        ('user = "team", per = "day", tasks = 1', "is a group's name"),
        ('user = "a", per = "day", token = 1', "did you mean 'tokens'"),
        ('user = "a", per = "week", tasks = 1', '"day" or "month"'),
        ('user = "a", per = "day"', "give a limit"),
        ('per = "day", tasks = 1', "either `user` or `group`"),
        ('user = "a", per = "day", cost = nan', "cost must be a number"),
        ('user = "a", per = "day", tasks = -1', "tasks"),
    ],
)
def test_a_mistake_in_a_quota_is_named(table, problem):
    with pytest.raises(UsageError, match=rf"quotas\.q: .*{problem}"):
        read_rules(tomllib.loads(f"{RULES}q = {{ {table} }}"))


def test_each_period_has_a_counter_of_its_own():
    daily, monthly, _ = read_rules(tomllib.loads(RULES)).quotas
    days = date(2027, 12, 1), date(2027, 12, 31), date(2028, 1, 1), date(2028, 2, 29)
    assert len({counter_of(daily, "few", day).key for day in days}) == 4
    counters = [counter_of(monthly, "ann", day) for day in days]
    assert len({each.key for each in counters}) == 3
    assert [each.resets[:10] for each in counters] == [
        *["2028-01-01"] * 2,
        "2028-02-01",
        "2028-03-01",
    ]


async def test_an_erased_users_totals_stay_under_a_pseudonym(metered):
    await metered.say(metered.url("front"), metered.token("leaver"), "pass")
    before = (await usage(metered, "operator")).json()["total"]
    await metered.moot("erase", "leaver", "--yes")
    after = await usage(metered, "operator")
    assert after.json()["total"] == before and "leaver" not in after.text
    assert [row["cost"] for row in after.json()["rows"] if "erased" in row["user"]] == ["0.20"]


async def test_quotas_count_an_erased_user_afresh_at_every_agent(metered):
    async def say(agent):
        await metered.say(metered.url(agent), metered.token("few-left"), "hi")

    async def used():
        return [q["used"] for q in (await usage(metered, "few-left")).json()["quotas"]]

    for agent in "front", "front", "back":
        await say(agent)
    await metered.moot("erase", "few-left", "--yes")
    assert await used() == [0]
    for agent in "back", "back", "front":
        await say(agent)
    assert await used() == [3]
    with pytest.raises(QuotaExceeded):
        await say("back")


async def test_a_task_stops_at_its_next_step_once_another_has_overspent_until_the_reset(mesh):
    agent, steps, workers = Agent("front", "Works."), [], []

    @agent.skill()
    async def who(ctx: Context) -> str:
        """Work."""
        while ctx.text == "steps":
            steps.append(await ctx.step("wait", asyncio.sleep, 0.05))
        await ctx.spend(tokens=int(ctx.text))
        return "done"

    settings = Settings(**QUICK, state=str(mesh.state))
    rules, token = read_rules(tomllib.loads(RULES)), mesh.token("long")
    async with running_agent(agent, settings, rules=rules, observe=workers.append) as host:
        url = host.addresses.local.url
        stepping = asyncio.create_task(mesh.say(url, token, "steps"))
        await eventually(lambda: steps)
        assert (await mesh.say(url, token, "101")).state is TaskState.FAILED
        assert "The quota 'long'" in (await asyncio.wait_for(stepping, 20)).text
        with pytest.raises(QuotaExceeded):
            await mesh.say(url, token, "1")
        workers[0].runtime.time_skipped += 86_400 * 10**6
        assert (await mesh.say(url, token, "1")).text == "done"
