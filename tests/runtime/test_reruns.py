"""Handlers as people first write them. A rerun takes the same path, or the task is held."""

import asyncio
import enum
import sys
import time
from collections import Counter, defaultdict, namedtuple
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta, timezone, tzinfo
from decimal import Decimal
from pathlib import Path
from urllib.error import URLError
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import httpx
import msgspec
import numpy
import pydantic
import pytest

from moot import Agent, Client, Context, Part
from moot import TaskState as S
from moot.protocol.errors import InvalidParams, UnsupportedOperation
from moot.testing import serve
from tests.support.runtime import crash, resume, serving
from tests.support.subject import output, settled, task_when
from tests.support.waiting import eventually

agent = Agent("reruns")
ran = Counter()


@pytest.fixture(scope="module")
async def served():
    async with serving(agent, replay=False) as found:
        yield found


@pytest.fixture
def client(served):
    ran.clear()
    return served.client


async def answered(client, skill, text="go"):
    asked = await client.send(text, skill=skill)
    assert asked.state is S.INPUT_REQUIRED, asked
    return await client.send("yes", task_id=asked.task_id)


def count(name, *_):
    ran[name] += 1
    return ran[name]


@agent.skill
async def charge(ctx: Context):
    receipt = await ctx.step("charge", count, "charge", uuid4().hex)
    return [receipt, (await ctx.ask("Go on?")).text]


@pytest.mark.parametrize(("decision", "charges"), [("use-record", 1), ("run-again", 2)])
async def test_a_varying_argument_holds_the_task(served, client, caplog, decision, charges):
    held = await answered(client, "charge")
    assert (held.state, held.metadata["held"]["reason"]) == (S.WORKING, "records")
    assert "step 'charge'" in held.text and ran["charge"] == 1
    assert "Argument 2 differs" in caplog.text and "ctx.uuid()" in caplog.text
    await resume(served.worker, held.task_id, decision)
    task = await settled(client, held.task_id)
    assert task.artifacts[0].parts[0].data == [charges, "yes"]
    assert ran["charge"] == charges and "held" not in task.metadata


async def test_a_held_task_can_be_cancelled(client):
    task = await client.cancel((await answered(client, "charge")).task_id)
    assert task.status.state is S.CANCELED and "held" not in task.metadata


@agent.skill
async def stamped(ctx: Context):
    return (await ctx.ask(f"Approve? ({time.time()})")).text


async def test_a_varying_prompt_holds_the_task_and_keeps_the_answer(served, client):
    held = await answered(client, "stamped")
    assert held.metadata["held"]["operation"] == "question"
    await resume(served.worker, held.task_id, "use-record")
    assert output(await settled(client, held.task_id)) == "yes"


@agent.skill
async def prices(ctx: Context):
    is_first = count("runs") == 1

    async def branch(item):
        slow = is_first == (item["name"] == "a")
        if ctx.text == "step":
            await ctx.step("look", asyncio.sleep, 0.05 if item["name"] == "a" else 0)
        else:  # On the rerun, the other branch is the slow one.
            await asyncio.to_thread(time.sleep, 0.05 if slow else 0)
        return item["name"], await ctx.step("price", lambda: f"{item['name']}{count('price')}")

    branches = [
        branch({"name": name}) for name in ("ab" if is_first or ctx.text != "swapped" else "ba")
    ]
    found = dict(await asyncio.gather(*branches))
    await ctx.ask("?")
    return found


@pytest.mark.parametrize("slowed_by", ["step", "thread", "swapped"])
async def test_parallel_lambdas_keep_their_own_results(client, slowed_by):
    assert (await answered(client, "prices", slowed_by)).data == {"a": "a2", "b": "b1"}


@agent.skill
async def race(ctx: Context):
    steps = [ctx.step("run", asyncio.sleep, n / 30, n) for n in (3, 2, 0, 1)]
    order = [await each for each in asyncio.as_completed(steps)]
    await ctx.ask("?")
    return order


async def test_a_race_has_the_same_winners(client):
    assert (await answered(client, "race")).data == [0, 1, 2, 3]


@agent.skill
async def impatient(ctx: Context):
    def slow():
        return ctx.step("slow", asyncio.sleep, 60)

    try:
        if ctx.text == "timeout":
            async with asyncio.timeout(1):
                await slow()
        elif ctx.text == "wait_for":
            await asyncio.wait_for(slow(), 1)
        elif ctx.text == "outer":
            async with asyncio.timeout(1):
                await ctx.step("first", asyncio.sleep, 0.7)
                try:
                    await asyncio.wait_for(slow(), 0.8)
                except TimeoutError:
                    return "the inner one"
        else:
            step = asyncio.create_task(slow())
            await (asyncio.wait([step], timeout=1) if ctx.text == "wait" else asyncio.sleep(1))
            step.cancel()
            raise TimeoutError
    except TimeoutError:
        await ctx.ask("?")
        return "timed out"


async def test_an_abandoned_operation_is_not_waited_out_again(client):
    ways = ["timeout", "wait_for", "outer", "wait", "sleep"]
    asked = await asyncio.gather(*(client.send(way, skill="impatient") for way in ways))
    for way, each in zip(ways, asked, strict=True):
        began = time.monotonic()
        assert (await client.send("yes", task_id=each.task_id)).text == "timed out", way
        assert time.monotonic() - began < 0.7, way


@agent.skill
async def stalled(ctx: Context):
    async def block():
        time.sleep(0.6)
        await asyncio.sleep(60)

    try:
        async with asyncio.timeout(0.3):
            with suppress(TimeoutError):
                async with asyncio.timeout(0.6):
                    await ctx.step("block", block)
    except TimeoutError:
        await ctx.ask("?")
        return "the outer one"


async def test_a_time_out_that_fired_late_is_not_taken_for_a_later_one(client):
    assert (await answered(client, "stalled")).text == "the outer one"


@agent.skill
async def not_found(ctx: Context):
    def fetch():
        request = httpx.Request("GET", "http://shop.test/1", headers={"authorization": "secret"})
        httpx.Response(404, json={"why": "gone"}, request=request).raise_for_status()

    try:
        await ctx.step("fetch", fetch)
    except httpx.HTTPStatusError as error:
        response = error.response
        seen = [response.status_code, response.json(), str(error.request.url), str(error)]
        await ctx.ask(repr(seen))
        return seen[:3]


async def test_both_runs_see_an_errors_response(served, client):
    reply = await answered(client, "not_found")
    assert reply.data == [404, {"why": "gone"}, "http://shop.test/1"]
    assert b"secret" not in b"".join((await served.runtime.tasks.records(reply.task_id)).values())


class Colour(enum.StrEnum):
    RED = "red"


@dataclass(frozen=True)
class Line:
    price: Decimal
    tags: set = field(default_factory=set)


class Order(pydantic.BaseModel):
    lines: list[Line]
    due: datetime


class Page(pydantic.BaseModel):
    url: pydantic.HttpUrl


Pair = namedtuple("Pair", "a b")
VALUES = [
    b"%PDF\xff",
    bytearray(b"x"),
    datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin")),
    datetime(2026, 1, 1, tzinfo=timezone(timedelta(hours=5, minutes=30))),
    [datetime(2026, 1, 1), datetime(2026, 1, 1, tzinfo=UTC), date(2026, 1, 1), timedelta(3, 1, 1)],
    Decimal("0.10"),
    {1, 2},
    {(1, 2): frozenset("a"), 3: None, "$": "v"},
    {"$": "bytes", "v": "AA=="},
    (float("inf"), -0.0, 2**70, 1j, True),
    "half an emoji: \ud83d",
    [UUID(int=1), Path("a/b"), Colour.RED, Pair(1, (2,))],
    [Counter("aab"), defaultdict(list, a=[1])],
    Order(lines=[Line(Decimal("1.50"), {"x"})], due=datetime(2026, 1, 1, tzinfo=UTC)),
    Page(url="https://shop.test/a"),
    Part(bytes=b"\x00", filename="a"),
    [numpy.float64(1.5), numpy.int32(7), numpy.float32(0.1), numpy.bool_(True)],
    numpy.arange(6, dtype="int16").reshape(2, 3),
]


@agent.skill
async def values(ctx: Context):
    @dataclass
    class Local:
        x: bytes

    found = [await ctx.step("value", VALUES.__getitem__, n) for n in range(len(VALUES))]
    assert await ctx.step("local", Local, b"x") == Local(b"x")
    await ctx.ask(ascii(found))
    return ascii(found)


async def test_values_come_back_with_their_types(client):
    assert (await answered(client, "values")).text == ascii(VALUES)


class Response(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.client = asyncio.Lock()


class RowId(UUID):
    pass


class LocalZone(tzinfo):
    def utcoffset(self, moment):
        return moment and timedelta(hours=2 if moment.month == 7 else 1)


@agent.skill
async def from_libraries(ctx: Context):
    def fetch():
        made = datetime(2026, 7, 1, tzinfo=LocalZone())
        rows = defaultdict(lambda: 0, a=memoryview(b"x"), id=RowId(int=1))
        return Response(amount=Decimal("1.50"), made=made, rows=rows, python=sys.version_info)

    found = ascii(await ctx.step("fetch", fetch))
    await ctx.ask(found)
    return found


async def test_a_librarys_own_containers_and_zones_come_back_plain(client):
    plain = {
        "amount": Decimal("1.50"),
        "made": datetime(2026, 7, 1, tzinfo=timezone(timedelta(hours=2))),
        "rows": {"a": b"x", "id": UUID(int=1)},
        "python": tuple(sys.version_info),
    }
    assert (await answered(client, "from_libraries")).text == ascii(plain)


@agent.skill
async def unrecordable(ctx: Context):
    await ctx.step("connect", lambda: {"lock": asyncio.Lock()})


async def test_a_value_that_cannot_be_recorded_is_refused_by_name(client):
    reply = await client.send("go", skill="unrecordable")
    assert reply.state is S.FAILED and "step 'connect'" in reply.text and "Lock" in reply.text


@agent.skill
async def awkward(ctx: Context):
    await ctx.write("a\ud83d")
    return {
        "mean": numpy.mean([1, 2]),
        "n": numpy.arange(2),
        "half": ("\ud83d",),
        "k": numpy.int8(3),
    }


async def test_numpy_and_half_an_emoji_cost_no_result(client):
    reply = await client.send("go", skill="awkward")
    assert (reply.text, reply.data) == ("a�", {"mean": 1.5, "n": [0, 1], "half": ["�"], "k": 3})


@agent.skill
async def shrinks(ctx: Context):
    await ctx.artifact("a")
    if count("runs") == 1:
        await ctx.artifact("b")
        await ctx.write("c")
        await asyncio.Event().wait()


async def test_a_crashed_attempts_artifacts_are_no_part_of_the_result(served, client):
    task_id = (await client.send("go", skill="shrinks", wait=False)).task_id
    await task_when(client, task_id, lambda task: output(task) == "abc")
    await crash(served.worker, task_id)
    assert [artifact.text for artifact in (await settled(client, task_id)).artifacts] == ["a"]


@agent.skill
async def identified(ctx: Context):
    async def pay(which):
        ran[ctx.idempotency_key] += 1
        if which == "cut" and count("cut") == 1:
            await asyncio.Event().wait()

    ran[await ctx.now(), await ctx.uuid()] += 1
    for which in ("whole", "whole", "cut"):
        await ctx.step("pay", pay, which)


async def test_time_ids_and_idempotency_keys_are_the_same_on_a_rerun(served, client):
    task_id = (await client.send("go", skill="identified", wait=False)).task_id
    await eventually(lambda: ran["cut"])
    await crash(served.worker, task_id)
    assert (await settled(client, task_id)).status.state is S.COMPLETED
    del ran["cut"]
    ((now, uuid), runs), *keys = ran.items()
    assert (runs, [times for _, times in keys]) == (2, [1, 1, 2])
    assert UUID(uuid) and now.tzinfo is UTC and datetime.now(UTC) - now < timedelta(minutes=1)


@agent.skill
async def twice(ctx: Context):
    for call in ("first", "second"):
        if (await ctx.ask(f"Run the {call} call?")).text == "yes":
            await ctx.step("call", count, call)


async def test_an_answer_to_an_earlier_question_is_refused_with_the_current_one(client):
    first = await client.send("go", skill="twice")
    async with Client(client.url) as stale_tab:
        await stale_tab.get(first.task_id)
        second = await client.send("yes", task_id=first.task_id)
        assert "" != first.question_id != second.question_id
        for late, named in ((stale_tab, None), (client, first.question_id)):
            with pytest.raises(UnsupportedOperation, match="Run the second call"):
                await late.send("yes", task_id=first.task_id, question_id=named)
    assert ran == {"first": 1}
    async with Client(client.url) as plain:  # It has seen no question, so it sends no id.
        assert (await plain.send("yes", task_id=first.task_id)).state is S.COMPLETED


@agent.skill
async def amount(ctx: Context):
    answer = await ctx.ask("How many?", schema={"type": "integer", "minimum": 1})
    return [answer.data, answer.sender]


async def test_an_answer_that_misfits_its_schema_is_refused_and_the_question_stays(client):
    asked = await client.send("go", skill="amount")
    with pytest.raises(InvalidParams, match="minimum"):
        await client.send("0", task_id=asked.task_id)
    assert (await client.send("3", task_id=asked.task_id)).data == [3, "anonymous"]


@pytest.mark.parametrize("fault", ["argument", "branch", "none"])
async def test_serve_fails_a_test_whose_handler_takes_another_path(fault):
    flaky, runs = Agent("flaky"), Counter()

    @flaky.skill
    async def work(ctx: Context):
        runs["handler"] += 1
        name = f"step {runs['handler']}" if fault == "branch" else "step"
        await ctx.step(name, runs.update, ["step", *[uuid4().hex] * (fault == "argument")])

    async def use(**options):
        async with serve(flaky, **options) as client:
            await client.send("go")

    await use(replay=False)
    assert runs["handler"] == 1
    if fault == "none":
        await use()
    else:
        with pytest.raises(AssertionError, match=r"flaky's skill work .* step 'step"):
            await use()
    assert (runs["handler"], runs["step"]) == (3, 2)


class Item:
    def __init__(self, name):
        self.name = name


@agent.skill
async def objects(ctx: Context):
    async def price(name):
        return name, await ctx.step("price", lambda item: item.name.upper(), Item(name))

    names = "abc" if count("runs") == 1 else "cab"
    found = dict(await asyncio.gather(*map(price, names)))
    await ctx.ask("?")
    return found


async def test_parallel_steps_whose_arguments_are_not_json_keep_their_results(client):
    assert (await answered(client, "objects")).data == {"a": "A", "b": "B", "c": "C"}


async def polls_until_a_timeout(ctx):
    polls = 0
    with suppress(TimeoutError):
        async with asyncio.timeout(1.2):
            while True:
                await ctx.step("poll", asyncio.sleep, 0.7)
                await asyncio.sleep(0.9)
                polls += 1
    return polls


async def stops_waiting_for_a_shielded_step(ctx):
    step = asyncio.create_task(ctx.step("slow", asyncio.sleep, 1, "done"))
    with suppress(TimeoutError):
        return await asyncio.wait_for(asyncio.shield(step), 0.2)
    return ["late", await step]


async def takes_what_completes_in_time(ctx):
    steps, found = [ctx.step("slow", asyncio.sleep, each, each) for each in (0, 1.5)], []
    with suppress(TimeoutError):
        for each in asyncio.as_completed(steps, timeout=0.75):
            found.append(await each)
    return found


TIMED = [polls_until_a_timeout, stops_waiting_for_a_shielded_step, takes_what_completes_in_time]


@agent.skill
async def timed(ctx: Context):
    ran[ctx.text, str(await TIMED[int(ctx.text)](ctx))] += 1
    await ctx.ask("Go on?")


async def test_a_timeout_that_cancelled_no_operation_fires_on_the_rerun_too(client):
    await asyncio.gather(*(answered(client, "timed", str(each)) for each in range(len(TIMED))))
    assert sorted(number for number, _ in ran) == ["0", "1", "2"] and set(ran.values()) == {2}


@agent.skill
async def throttled(ctx: Context):
    places = asyncio.Semaphore(1)

    async def fetch(number):
        async with places:
            found = await ctx.step("fetch", lambda: number)
            if number % 10 == 0:
                await ctx.ask(f"Is {found} right?")
            return found

    return [await each for each in asyncio.as_completed([fetch(n) for n in range(1, 21)])]


async def test_as_completed_starts_its_branches_in_the_same_order_on_a_rerun(client):
    reply = await client.send("yes", task_id=(await answered(client, "throttled")).task_id)
    assert reply.data == list(range(1, 21))


class Doubled(msgspec.Struct):
    amount: int

    def __post_init__(self):
        self.amount *= 2


class Upload(pydantic.BaseModel):
    content: bytes = b""
    tags: set[int] = set()


@agent.skill
async def copies(ctx: Context):
    def fail():
        raise URLError(ConnectionRefusedError(111, "Refused"))

    tags = [8, 0] if count("runs") == 1 else [0, 8]  # These two keep their order in a set.
    await ctx.step("tag", count, "tag", Upload(tags=tags))
    await ctx.step("store", count, "store", Upload(content=b"\xff"))
    doubled = await ctx.step("double", Doubled, 1)
    zone = timezone(timedelta(hours=1), "CET")
    moment = await ctx.step("time", lambda: datetime(2020, 1, 1, tzinfo=zone))
    with pytest.raises(URLError) as raised:
        await ctx.step("fail", fail)
    await ctx.ask("Go on?")
    return [doubled.amount, moment.tzname(), raised.value.reason.errno]


async def test_awkward_arguments_values_and_errors_stay_the_same(client):
    assert (await answered(client, "copies")).data == [2, "CET", 111]
    assert ran == {"runs": 2, "tag": 1, "store": 1}
