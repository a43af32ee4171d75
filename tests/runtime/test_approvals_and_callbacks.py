"""Questions to others and callbacks, at one agent."""

import asyncio
from contextlib import asynccontextmanager
from datetime import timedelta
from types import SimpleNamespace

import httpx
import pytest

from moot import Agent, Client, Failed, TaskState
from moot.protocol.errors import Forbidden, InvalidParams, TaskNotFound, UnsupportedOperation
from moot.runtime.questions import answer_as
from moot.server.agent_app import running_agent
from moot.settings import Settings
from moot.testing import serve
from moot.trust.callers import Caller
from moot.trust.policy import read_policy
from moot.trust.rules import read_rules
from moot.trust.tokens import issue
from tests.support.runtime import skip
from tests.support.waiting import eventually
from tests.support.webhook import receiver

POLICY = {"groups": {"managers": ["ann", "max", "mia"]}}
DAY = timedelta(days=1)


@asynccontextmanager
async def desk(tmp_path, handler, **settings):
    agent, workers = Agent("desk", "Waits."), {}
    agent.skill(id="work", description="Waits.")(handler)
    chosen = Settings(**{"state": str(tmp_path), "port": 0, "grace": 0, "auth": True, **settings})
    rules, observe = read_rules({"policy": POLICY}), lambda each: workers.update(desk=each)
    async with (
        running_agent(agent, chosen, rules=rules, observe=observe) as host,
        httpx.AsyncClient(base_url=host.addresses.local.url) as http,
    ):
        clients, url = {}, host.addresses.local.url

        def token(name):
            return issue(tmp_path, name, operator=name == "boss", lifetime=600)

        def user(name):
            return clients.setdefault(name, Client(url, token=token(name)))

        async def get(path, name):
            got = await http.get(path, headers={"authorization": f"Bearer {token(name)}"})
            return got.raise_for_status().json()

        async def inbox(name):
            return (await get("/inbox", name))["questions"]

        async def waiting(task_id, kind):
            async def is_waiting():
                task = await user("ann").get(task_id)
                return task.metadata.get("waiting", {}).get("kind") == kind and task

            return await eventually(is_waiting, 10)

        async def start(kind, text="private"):
            return await waiting((await user("ann").send(text, wait=False)).task_id, kind)

        async def ended(task):
            async def has_ended():
                now = await user("ann").get(task.id)
                return now.status.state is not TaskState.WORKING and now

            now = await eventually(has_ended, 10)
            return now.artifacts[0].text if now.artifacts else now.status.message.text

        parts = {"user": user, "get": get, "inbox": inbox, "start": start, "ended": ended}
        try:
            yield SimpleNamespace(http=http, workers=workers, waiting=waiting, **parts)
        finally:
            await asyncio.gather(*(client.aclose() for client in clients.values()))


async def test_only_those_asked_see_a_question_and_the_first_answer_wins(tmp_path, store_url):
    async def work(ctx):
        answer = await ctx.ask("How much?", to="group:managers", schema={"type": "integer"})
        return f"{answer.sender} said {answer.data + 1}"

    async with (
        receiver() as hook,
        desk(tmp_path, work, store=store_url, question_webhook=hook.url) as at,
    ):
        task = await at.start("approval")
        assert task.status.state is TaskState.WORKING
        assert task.metadata["waiting"]["to"] == ["group:managers"]
        assert await at.inbox("ann") == await at.inbox("eve") == await at.inbox("boss") == []
        [entry] = await at.inbox("max")
        assert (entry["question"], entry["from"]) == ("How much?", "ann")
        assert await eventually(lambda: hook.bodies) == [entry]
        [listed] = [each async for each in at.user("max").tasks(state="input-required")]
        assert listed == await at.user("max").get(entry["id"])
        assert "private" not in repr([listed, await at.user("max").get(task.id)])
        for name in (task.id, entry["id"]):
            with pytest.raises(Forbidden, match="group:managers"):
                await at.user("ann").send("1", task_id=name)
            with pytest.raises(TaskNotFound):
                await at.user("eve").send("1", task_id=name)
            with pytest.raises(TaskNotFound):
                await at.user("eve").get(name)
            with pytest.raises(TaskNotFound):
                await at.user("max").cancel(name)
        with pytest.raises(InvalidParams, match="schema"):
            await at.user("max").send("lots", task_id=entry["id"])

        sends = (at.user(name).send("41", task_id=entry["id"]) for name in ("max", "mia"))
        replies = await asyncio.gather(*sends, return_exceptions=True)
        [late] = [each for each in replies if isinstance(each, UnsupportedOperation)]
        winner = "mia" if late is replies[0] else "max"
        assert f"too late: {winner}" in str(late)
        assert await at.ended(task) == f"{winner} said 42"
        audited = repr(await at.get("/admin/audit", "boss"))
        assert audited.count("'answer'") == 1 and f"{entry['id']}: 41" in audited
        assert await at.inbox("max") == [] and len(hook.bodies) == 1


async def test_a_question_closes_when_it_times_out_loses_a_race_or_is_cancelled(tmp_path):
    async def work(ctx):
        try:
            if ctx.text == "race":
                async with asyncio.timeout(DAY.total_seconds()):
                    await ctx.ask("Yes?", to="max")
            else:
                await ctx.ask("Yes?", to="max", timeout=DAY)
        except TimeoutError:
            return (await ctx.ask("Still?", to="max")).text

    async with desk(tmp_path, work) as at:
        tasks = [await at.start("approval", text) for text in ("race", "timeout", "cancel")]
        first = await at.inbox("max")
        await at.user("ann").cancel(tasks.pop().id)
        skip(at, days=2)

        async def asked_again():
            return [each["question"] for each in await at.inbox("max")] == ["Still?"] * 2

        await eventually(asked_again, 10)
        for entry in first:
            with pytest.raises(UnsupportedOperation, match="too late"):
                await at.user("max").send("yes", task_id=entry["id"])
            assert (await at.user("max").get(entry["id"])).status.state is TaskState.CANCELED
        with pytest.raises(InvalidParams, match="several questions"):
            await at.user("max").send("yes", task_id=tasks[0].id)
        for task in tasks:
            await answer_as(at.workers["desk"], task.id, "max", "fine")
            assert await at.ended(task) == "fine"


async def test_questions_and_own_tasks_are_paged_together(tmp_path):
    async def work(ctx):
        await ctx.ask(ctx.text, to="ann" if ctx.text == "other" else None)

    async with desk(tmp_path, work) as at:
        for _ in range(3):
            await at.user("ann").send("own")
            await at.start("approval", "other")
        texts, query = [], "/rest/tasks?status=TASK_STATE_INPUT_REQUIRED&pageSize=2&A2A-Version=1.0"
        page = {"nextPageToken": ""}
        for _ in range(3):
            page = await at.get(f"{query}&pageToken={page['nextPageToken']}", "ann")
            texts += [task["status"]["message"]["parts"][0]["text"] for task in page["tasks"]]
            assert page["totalSize"] == 6
        assert texts == ["other", "own"] * 3 and not page["nextPageToken"]
        assert [each["question"] for each in await at.inbox("ann")] == texts


async def test_bad_patterns_fail_at_the_call(tmp_path):
    async def work(ctx):
        await ctx.ask("Yes?", **ctx.data)

    async with desk(tmp_path, work) as at:
        for options, said in [
            ({"to": "group:manager"}, "unknown group 'manager'; did you mean 'managers'"),
            ({"to": "managers"}, "write 'group:managers'"),
            ({"to": "corp:max"}, "unknown prefix 'corp'"),
            ({"to": ""}, "names nobody"),
            ({"to": []}, "must be a pattern"),
            ({"to": "max", "auth": True}, "either"),
            ({"to": "max", "timeout": -1}, "negative"),
        ]:
            reply = await at.user("ann").send(options)
            assert reply.state is TaskState.FAILED and said in reply.text


@pytest.mark.parametrize(
    ("to", "caller", "outright", "expected"),
    [
        ("group:staff", Caller("corp", "corp:max"), False, True),
        ("group:staff", Caller("corp", "corp:max"), True, False),
        ("corp:*", Caller("corp", "corp:*"), True, False),
        ("corp:max", Caller("corp", "corp:max"), True, True),
        ("max", Caller("corp", "corp:max"), False, False),
        ("*", Caller(), False, False),
        ("*", Caller("agent", "bot"), False, False),
        ("agent:bot", Caller("agent", "bot"), False, True),
        ("agent:bot", Caller("agent", "bot", "ann"), False, False),
        ("max", Caller("agent", "bot", "max"), False, False),
        ("group:staff via bot", Caller("agent", "bot", "corp:max"), False, True),
        ("group:staff via bot", Caller("agent", "bot", "corp:max"), True, False),
        ("max via bot", Caller("moot", "max"), False, False),
    ],
)
def test_who_is_asked(to, caller, outright, expected):
    policy = read_policy({"groups": {"staff": ["corp:max"]}}, ["corp"], [])
    assert policy.asks([to], caller, outright=outright) is expected


async def test_a_callback_takes_one_post_of_any_kind(tmp_path, store_url):
    urls = {}

    async def work(ctx):
        callback = await ctx.callback()
        urls[ctx.task_id] = callback.url
        if ctx.text == "early":
            await ctx.sleep(DAY)
        message = await callback.wait()
        return repr(message.data or message.text or message.parts[0].bytes)

    async with desk(tmp_path, work, store=store_url, max_callback=1000) as at:
        latin, post = {"content-type": "text/plain; charset=latin-1"}, at.http.post
        for body, expected in [
            ({"json": {"a": [1]}}, {"a": [1]}),
            ({"data": {"a": ["1", "é"], "b": ""}}, {"a": ["1", "é"], "b": ""}),
            ({"data": {"a": "é"}, "files": {"f": ("f.bin", b"\xff")}}, {"a": "é"}),
            ({"content": b"caf\xe9", "headers": latin}, "café"),
            ({"content": b"\xff", "headers": {"content-type": "image/png"}}, b"\xff"),
        ]:
            task = await at.start("callback")
            assert (await post(urls[task.id], **body)).json()["status"] == "accepted"
            assert await at.ended(task) == repr(expected)

        task = await at.start("sleep", "early")
        url, broken = urls[task.id], {"content-type": "application/json"}
        assert (await at.http.get(url)).status_code == 405
        assert (await post(url, content="{", headers=broken)).status_code == 400
        assert (await post(url, content=b"\xff")).status_code == 400
        assert (await post(url, content="x" * 1001)).status_code == 413
        assert (await post(f"{url[:-8]}00000000", content="x")).status_code == 404
        assert (await post(url, content="first")).status_code == 200
        assert (await post(url, content="second")).json()["status"] == "repeated"
        skip(at, days=2)
        assert await at.ended(task) == "'first'"
        assert (await post(url, content="third")).status_code == 200


async def test_a_late_callback_is_told_so_and_a_new_wait_opens_it_again(tmp_path):
    urls = []

    async def work(ctx):
        callback = await ctx.callback()
        urls.append(callback.url)
        try:
            await callback.wait(timeout=DAY)
        except TimeoutError:
            await ctx.sleep(DAY)
        raise Failed(f"{(await callback.wait()).text} at {callback.url}")

    async with desk(tmp_path, work, callback_rate=5) as at:
        task = await at.start("callback")
        skip(at, days=1.5)
        await at.waiting(task.id, "sleep")
        late = await at.http.post(urls[0], content="late")
        assert late.status_code == 410 and "timed out" in late.text
        skip(at, days=1.5)
        await at.waiting(task.id, "callback")
        assert (await at.http.post(urls[0], content="paid")).status_code == 200
        assert (await at.ended(task)).startswith("paid at")
        seen = [await at.user("ann").get(task.id), await at.get("/admin/audit", "boss")]
        assert urls[0][-64:] not in repr(
            [*seen, await at.get(f"/traces/{task.id}/records", "boss")]
        )
        flood = await asyncio.gather(*(at.http.post(urls[0]) for _ in range(20)))
        assert any(each.status_code == 429 and "callback_rate" in each.text for each in flood)


@pytest.mark.parametrize(("days", "winner"), [(0, "callback"), (2, "sleep")])
async def test_a_race_goes_to_what_happened_first_while_the_task_could_not_run(
    tmp_path, days, winner
):
    urls = []

    async def work(ctx):
        callback = await ctx.callback()
        urls.append(callback.url)
        waits = {"sleep": ctx.sleep(DAY), "callback": callback.wait()}
        branches = [asyncio.create_task(each, name=name) for name, each in waits.items()]
        done, _ = await asyncio.wait(branches, return_when=asyncio.FIRST_COMPLETED)
        return " ".join(each.get_name() for each in done)

    async with desk(tmp_path, work) as at:
        task, worker = await at.start("callback"), at.workers["desk"]
        worker.draining = True
        skip(at, days=days)
        assert (await at.http.post(urls[0])).status_code == 200
        skip(at, days=2)
        worker.draining = False
        assert await at.ended(task) == winner


@pytest.mark.parametrize("to", ["*", ["max", "*"]])
async def test_a_claimant_cannot_leave_her_token_off_to_approve_her_own_task(to):
    agent = Agent("desk")

    @agent.skill
    async def work(ctx):
        return (await ctx.ask("May I?", to=to)).sender

    async with serve(agent) as nobody:
        reply = await nobody.result((await nobody.send("mine", wait=False)).task_id)
        assert reply.state is TaskState.FAILED
        assert "Send the task with a token" in reply.text


async def test_nor_can_she_by_going_through_another_agent():
    front, desk = Agent("front"), Agent("desk")

    @front.skill
    async def relay(ctx):
        return (await ctx.call("mine", agent="desk")).text

    @desk.skill
    async def work(ctx):
        return (await ctx.ask("May I?", to="*")).sender

    async with serve(front, desk) as nobody:
        reply = await nobody.result((await nobody.send("mine", wait=False)).task_id)
    assert "sent with no token cannot ask *" in reply.text
