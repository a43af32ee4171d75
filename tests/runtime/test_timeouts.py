"""Time-outs around waits end as they do in plain asyncio, however often the task is suspended.

A program is a tree. Each is also run without Moot, on an event loop whose clock jumps from timer
to timer, and that run says what is right. Times are in hours.
"""

import asyncio
import random
import selectors
import time
from collections import defaultdict
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace

import anyio
import pytest

from moot import Agent, Context, TaskState
from moot.testing import serve
from tests.support.runtime import serving, skip
from tests.support.waiting import eventually

HOUR = 3600
KINDS = {}


def kind(function):
    KINDS[function.__name__] = function
    return function


class Node:
    def __init__(self, name, hours, *inner):
        self.name, self.seconds, self.inner = name, hours * HOUR, inner

    def __repr__(self):
        return f"{self.name}({', '.join(map(repr, (round(self.seconds / HOUR, 2), *self.inner)))})"

    async def __call__(self, world):
        result = await (KINDS.get(self.name) or OTHERS[self.name])(world, self)
        world.results[repr(self)].add(repr(result))
        return result

    async def in_turn(self, world):
        return [await each(world) for each in self.inner]

    @asynccontextmanager
    async def started(self, world, inner=None):
        tasks = [asyncio.create_task(each(world)) for each in inner or self.inner]
        try:
            yield tasks
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)


def work(hours):
    return Node("work", hours)


async def sleep_and_act(world, node):
    await world.ctx.sleep(node.seconds)
    await world.ctx.step("act", lambda what: world.effects.append(what), repr(node))
    return repr(node)


@kind
async def in_step(world, node):
    return await world.ctx.step("outer", lambda _: node.in_turn(world), repr(node))


@kind
async def gather(world, node):
    return await asyncio.gather(*(each(world) for each in node.inner))


@kind
async def timeout(world, node):
    with suppress(TimeoutError):
        async with asyncio.timeout(node.seconds):
            return await node.in_turn(world)


@kind
async def wait_for(world, node):
    with suppress(TimeoutError):
        return await asyncio.wait_for(node.in_turn(world), node.seconds)


@kind
async def wait(world, node):
    async with node.started(world) as tasks:
        await asyncio.wait(tasks, timeout=node.seconds)
        return [task.done() and task.result() for task in tasks]


@kind
async def shield(world, node):
    async with node.started(world, node.inner[:1]) as (task,):
        try:
            return await asyncio.wait_for(asyncio.shield(task), node.seconds)
        except TimeoutError:
            return [await node.inner[-1](world), await task]


@kind
async def poll(world, node):
    async with node.started(world) as tasks:
        polls = 0
        while (await asyncio.wait(tasks, timeout=node.seconds))[1]:
            polls += 1
        return polls


@kind
async def extended(world, node):
    """The time-out is set, and then moved, by a branch inside it."""

    async def parts():
        for each in node.inner:
            limit.reschedule(asyncio.get_running_loop().time() + node.seconds)
            done.append(await each(world))

    done = []
    with suppress(TimeoutError):
        async with asyncio.timeout(None) as limit:
            await asyncio.gather(parts())
    return done


@kind
async def reads(world, node):
    """Quick work outside any step, which each run does again, beats its time-outs."""
    async with node.started(world) as tasks:
        if world.is_real:
            await asyncio.wait_for(asyncio.to_thread(time.sleep, 0.01), 20)
            await asyncio.wait_for(asyncio.sleep(0.01), 20)
            await asyncio.wait_for(asyncio.get_running_loop().run_in_executor(None, int), 20)
        return await asyncio.gather(*tasks)


async def cancel_scope(world, node):
    done = []

    async def part(each):
        done.append(await each(world))

    with anyio.move_on_after(node.seconds):
        async with anyio.create_task_group() as group:
            for each in node.inner:
                group.start_soon(part, each)
    return done


async def call(world, node):
    if not world.is_real:
        return repr(await node.inner[0](world))
    programs[repr(node.inner[0])] = node.inner[0], world
    return (await world.ctx.call(repr(node.inner[0]), agent=agent.name)).text


OTHERS = {"work": sleep_and_act, "cancel_scope": cancel_scope, "call": call}


def new_world(ctx=None):
    return SimpleNamespace(ctx=ctx, is_real=ctx is None, effects=[], results=defaultdict(set))


def in_plain_asyncio(program):
    """Return the result and the effects, and the least time between two timers."""
    jumps = []

    class Selector(selectors.SelectSelector):
        def select(self, timeout=None):
            jumps.extend([timeout] if timeout else [])
            return []

    async def step(name, function, *args):
        return await result if asyncio.iscoroutine(result := function(*args)) else result

    world = new_world(SimpleNamespace(sleep=asyncio.sleep, step=step))
    loop = asyncio.SelectorEventLoop(Selector())
    loop.time, loop._clock_resolution = lambda: sum(jumps), 0.001
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        return (repr(runner.run(program(world))), world.effects), min(jumps)


def generate(chance, depth=0):
    if depth == 2 or (depth and chance.random() < 0.4):
        return work(chance.uniform(1, 40))
    inner = [generate(chance, depth + 1) for _ in range(2)]
    return Node(chance.choice([*KINDS]), chance.uniform(10, 60), *inner)


PROGRAMS = [
    Node("in_step", 0, Node("shield", 15, work(34), work(31))),
    Node("gather", 0, Node("in_step", 0, Node("wait_for", 28, work(21), work(24))), work(9)),
    Node("extended", 30, work(20), work(21), work(35)),
    Node("extended", 7, Node("timeout", 5, work(30)), work(3)),
    Node("reads", 0, work(32)),
    Node("cancel_scope", 26, work(4), work(37)),
    Node("poll", 7, Node("call", 0, work(30))),
    Node("shield", 6, work(2), work(19)),
    Node("wait", 22, Node("gather", 0, work(21), work(14))),
    Node("shield", 26, Node("timeout", 10, work(39)), work(35)),
    Node("poll", 11, Node("in_step", 0, work(9), work(28))),
    *(generate(random.Random(seed)) for seed in range(12)),
]

agent, programs = Agent("timeouts"), {}


@agent.skill
async def run(ctx: Context):
    program, world = programs[ctx.text]
    return repr(await program(SimpleNamespace(**{**vars(world), "ctx": ctx})))


async def start(client, program):
    programs[repr(program)] = program, (world := new_world())
    return (await client.send(repr(program), wait=False)).task_id, world


@pytest.mark.parametrize("program", PROGRAMS, ids=repr)
async def test_a_suspended_handler_ends_as_it_would_in_plain_asyncio(program):
    expected, least_gap = await asyncio.to_thread(in_plain_asyncio, program)
    assert least_gap > 60, "Two timers are too close for their order to be certain"
    async with serving(agent) as served:
        task_id, world = await start(served.client, program)
        await served.client.skip(1000 * HOUR)
        assert ((await served.client.result(task_id)).text, world.effects) == expected


async def test_after_downtime_every_run_agrees_on_what_came_first():
    """Leaving `serving` replays each task once more."""
    async with serving(agent) as served:
        started = [await start(served.client, each) for each in PROGRAMS]

        async def have_ended():
            states = [(await served.client.result(task_id)).state for task_id, _ in started]
            skip(served, hours=45)
            return set(states) == {TaskState.COMPLETED}

        await eventually(have_ended)
    for _, world in started:
        assert len(set(world.effects)) == len(world.effects)
        assert {node: seen for node, seen in world.results.items() if len(seen) > 1} == {}


async def test_a_run_that_is_slow_to_start_its_branches_agrees_too():
    async def stalls(world):
        if world.effects:
            time.sleep(0.4)
        return await work(2)(world)

    async with serving(agent) as served:
        task_id, _ = await start(served.client, Node("wait", 12, stalls, work(13)))
        await served.client.result(task_id)
        skip(served, hours=45)
        assert (await served.client.result(task_id)).text == "['work(2.0)', False]"


@pytest.mark.parametrize("start", ["at once", "from the queue"])
async def test_a_time_out_counts_from_when_its_task_began(start):
    patient = Agent("patient")

    @patient.skill(key=(lambda ctx: "one") if start == "from the queue" else None)
    async def waits(ctx: Context):
        nap = asyncio.create_task(ctx.sleep(HOUR))
        await asyncio.sleep(0.02)
        done, _ = await asyncio.wait([nap], timeout=2 * HOUR)
        return "in time" if done else "late"

    async with serve(patient) as client:
        for _ in range(2):
            tasks = [await client.send("go", wait=False) for _ in range(2)]
            await client.skip(24 * HOUR)
            assert [(await client.result(each.task_id)).text for each in tasks] == ["in time"] * 2
