"""Generated handlers, cut off at every commit, end as they do when they are left alone.

A step's function waits until the test's clock lets it end, and that clock moves only while the
whole handler waits. So the winner of each race is known, whatever the machine's load.
"""

import asyncio
import random
import time
from collections import Counter
from itertools import count

import pytest

from moot import Agent, Context
from moot import TaskState as S
from moot.protocol.lifecycle import ENDED, WAITING, fold, pause_of
from moot.runtime.replay.awaits import Awaiting, awaiting
from moot.store.tasks import Tasks
from tests.support.runtime import serving

SEEDS = range(16)


def generate(chance, numbers, depth=0, may_ask=True):
    """Return a program: a kind, a number of its own, and the programs inside it."""
    leaves = ["step", "step", "lambda", "lambda", "fail", "stuck", *["ask"] * may_ask]
    branching = ["sequence", "gather", "race", "as_completed", "nested"]
    kind = chance.choice(leaves if depth == 3 else branching + leaves * (depth > 0))
    may_ask &= kind not in ("race", "as_completed")  # A person's speed would decide those.
    inner = [
        generate(chance, numbers, depth + 1, may_ask)
        for _ in range(chance.randint(2, 3) * (kind in branching))
    ]
    return kind, next(numbers), inner


class World:
    """One task's program, and all that has happened outside it."""

    def __init__(self, seed, cut_at):
        chance = random.Random(seed)
        self.program = generate(chance, iter(chance.sample(range(100), 100)))
        self.cut_at, self.commits = cut_at, count(1)
        self.was_cut = False
        self.gates, self.recorded, self.repeated = {}, set(), []
        self.ends = Counter()

    async def effect(self, number, fails=False):
        if number in self.recorded:
            self.repeated.append(number)
        self.gates[number] = gate = asyncio.get_running_loop().create_future()
        await gate
        if fails:
            raise KeyError(number)
        return {number}

    def tick(self):
        """End the step with the lowest number."""
        if waiting := [number for number, gate in self.gates.items() if not gate.done()]:
            self.gates[min(waiting)].set_result(None)


async def interpret(ctx, world, program):
    kind, number, inner = program
    branches = (interpret(ctx, world, each) for each in inner)
    match kind:
        case "step" | "lambda" | "fail":
            try:
                if kind == "lambda":
                    (found,) = await ctx.step("work", lambda: world.effect(number))
                else:
                    (found,) = await ctx.step("work", world.effect, number, kind == "fail")
            except KeyError as error:
                found = -error.args[0]
            world.recorded.add(number)
            return found
        case "stuck":
            try:
                async with asyncio.timeout(0.02):
                    await ctx.step("stuck", asyncio.sleep, 60 + number)
            except TimeoutError:
                return "timed out"
        case "ask":
            return (await ctx.ask(str(number))).text
        case "sequence":
            return [await each for each in branches]
        case "gather":
            return await asyncio.gather(*branches)
        case "nested":
            return await ctx.step("outer", interpret, ctx, world, ("gather", number, inner))
    # Only steps decide a race, since a branch that merely times out has no place on the clock.
    ranked = [("sequence", 0, [each, ("step", 100 + each[1], [])]) for each in inner]
    tasks = [asyncio.create_task(interpret(ctx, world, each)) for each in ranked]
    if kind == "as_completed":
        return [await each for each in asyncio.as_completed(tasks)]
    done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in pending:
        task.cancel()
    await asyncio.gather(*pending, return_exceptions=True)
    return sorted(repr(task.result()) for task in done)


agent, worlds = Agent("generated"), {}


@agent.skill
async def run(ctx: Context):
    world = worlds[ctx.text]
    worlds[ctx.task_id] = world
    return {"result": await interpret(ctx, world, world.program)}


@pytest.fixture(scope="module")
async def served():
    append = Tasks.append

    async def cutting(tasks, task_id, fence, *rest):
        """The crash comes just after a commit, so that the run never learns that it was made."""
        stored = await append(tasks, task_id, fence, *rest)
        world = worlds.get(task_id)
        if stored and world and next(world.commits) == world.cut_at:
            world.was_cut = True
            asyncio.get_running_loop().call_soon(found.worker.woken, task_id)
            asyncio.get_running_loop().call_soon(found.worker._ticker.wake)
            return False
        return stored

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Tasks, "append", lambda *given: asyncio.ensure_future(cutting(*given)))
        async with serving(agent, lease=0.8, replay=False) as found:
            yield found


def is_waiting_for_steps(run, world):
    """Whether the run has done all that it can, and every step under way is at its gate."""
    if not hasattr(run, "replay") or run.journal.closed or run.journal._is_flushing:
        return False
    tree, scheduler = run.replay.tree, run.replay.scheduler
    leaves = tree.active - {scope.parent for scope in tree.active}
    at_work = [scope for scope in leaves if not scope.idle]
    at_gates = sum(not gate.done() for gate in world.gates.values())
    is_quiet = all(awaiting(task) is Awaiting.BRANCHES for task in tree.free)
    is_held_back = scheduler._wants_to_ask
    has_tickets = scheduler._ended or (scheduler._starting and not is_held_back)
    return is_quiet and len(at_work) == at_gates and not has_tickets


async def outcome(served, seed, cut_at):
    worlds[f"{seed} {cut_at}"] = world = World(seed, cut_at)
    task_id = (await served.client.send(f"{seed} {cut_at}", wait=False)).task_id
    calm, end = 0, time.monotonic() + 30
    while True:
        assert time.monotonic() < end, (
            world.program,
            cut_at,
            await served.runtime.tasks.records(task_id),
        )
        await asyncio.sleep(0.003 if task_id in served.worker.runs else 0.02)
        if run := served.worker.runs.get(task_id):
            calm = calm + 1 if is_waiting_for_steps(run, world) else 0
            if calm == 3:
                calm = 0
                world.tick()
            continue
        task = fold(await served.runtime.tasks.log(task_id))
        assert not pause_of(task.metadata), (world.program, cut_at, task.status.message.text)
        if task.status.state in WAITING:
            await served.client.send(f"to {task.status.message.text}", task_id=task_id, wait=False)
        elif task.status.state in ENDED:
            assert task.status.state is S.COMPLETED, task.status.message.text
            assert world.repeated == [], (world.program, cut_at)
            return world, task.artifacts[0].parts[0].data


@pytest.mark.parametrize("seed", SEEDS)
async def test_a_handler_that_is_cut_off_anywhere_ends_the_same(served, seed):
    uncut, expected = await outcome(served, seed, None)
    points = range(1, next(uncut.commits))
    results = await asyncio.gather(*(outcome(served, seed, point) for point in points))
    assert any(world.was_cut for world, _ in results)
    for world, result in results:
        assert result == expected, (world.program, world.cut_at)
