"""Drives tasks through a mesh while things go wrong.

The tasks stream, ask, sleep, wait for approvals and callbacks, undo, pass files and call an agent
with no port. Processes are killed, stopped, frozen and rolled to new versions, PostgreSQL is
crashed, and connections are cut. One handler takes its process down, and another blocks its event
loop for longer than a lease. The seed fixes the order of faults.
"""

import argparse
import asyncio
import random
import sys
import tempfile
import time
from contextlib import redirect_stdout, suppress
from io import StringIO
from itertools import chain
from pathlib import Path

import uvloop

from tests.chaos import checks, outside
from tests.chaos.faults import Faults
from tests.chaos.jobs import KINDS, Job, misbehave, perform
from tests.chaos.mesh import running_mesh
from tests.support.postgres import local_server
from tests.support.waiting import eventually

_MOST_FAULTS = 80
# In a large run, no process is replaced after the first share of the tasks, and memory is
# compared between the second share and the end.
_LARGE, _STEADY, _WARM = 20_000, 0.6, 0.7
_MOST_GROWTH = 20  # MB


class Run:
    def __init__(self, mesh, tasks, seed):
        self.mesh, self.tasks = mesh, tasks
        self.faults = Faults(random.Random(seed), mesh)
        self.kinds = KINDS[:2]
        self.jobs, self.done, self.problems = [], 0, []
        self.memory = {}  # each service's MB at two points

    async def _caller(self):
        while len(self.jobs) < self.tasks:
            self.jobs.append(job := Job.numbered(len(self.jobs), self.kinds))
            await perform(job, self.mesh)
            self.done += 1
            if self.tasks >= _LARGE and self.done % (self.tasks // 20) == 0:
                troubled = sum(bool(each.problems) for each in self.jobs)
                print(time.strftime("%X"), self.done, "done,", troubled, "wrong", file=sys.stderr)

    async def _reached(self, count):
        while self.done < min(count, self.tasks):
            await asyncio.sleep(0.05)

    async def _make_faults(self, until, *, replacing=True):
        for make in self.faults.in_rounds(replacing):
            await asyncio.gather(
                self.faults.pause(), self._reached(self.done + self.tasks // _MOST_FAULTS)
            )
            if self.done >= until:
                return
            await make()

    async def _watch_memory(self):
        faults = asyncio.create_task(self._make_faults(self.tasks, replacing=False))
        await self._reached(self.tasks * _WARM)
        before = self.mesh.memory()
        await faults
        for name, (pid, size) in self.mesh.memory().items():
            self.memory[name] = before[name][1], size
            if pid != before[name][0] or size - before[name][1] > _MOST_GROWTH:
                self.problems.append(f"{name} grew or was replaced: {self.memory[name]} MB")

    async def go(self, at_once, bad, upgrade):
        mesh = self.mesh
        if not upgrade:
            await self._widen()
        async with asyncio.TaskGroup() as group:
            callers = [group.create_task(self._caller()) for _ in range(at_once)]
            endless = [group.create_task(self.faults.supervise())]
            if upgrade:
                await self._make_faults(self.tasks / 2)
                await self.faults.upgrade()
                await self._widen()
            people = outside.manager, outside.bank, outside.operator
            endless += [group.create_task(person(mesh)) for person in people]
            misbehaving = [group.create_task(misbehave(mesh.worker, skill)) for skill in bad]
            if self.tasks < _LARGE:
                await self._make_faults(self.tasks)
            else:
                await self._make_faults(self.tasks * _STEADY)
                await self._watch_memory()
            await asyncio.gather(*callers)
            self.problems += chain(*await asyncio.gather(*misbehaving))
            await self._check(len(bad))
            for task in endless:
                task.cancel()

    async def _widen(self):
        await self.mesh.add_outbound()
        self.kinds = KINDS

    async def _check(self, others):
        mesh, jobs = self.mesh, self.jobs
        with suppress(AssertionError):
            await eventually(lambda: not any(checks.webhooks(jobs, mesh.hook)))
        self.problems += [f"job {job.number}: {each}" for job in jobs for each in job.problems]
        self.problems += checks.webhooks(jobs, mesh.hook)
        self.problems += checks.effects(jobs, mesh.marks.read_text().splitlines())
        await eventually(lambda: self.faults.is_whole(), what="every service to be back")
        stored = len(jobs) + sum(job.kind == "call" for job in jobs) + others
        self.problems += [each async for each in checks.listing(mesh, stored)]


async def drive(folder, postgres, tasks, seed, at_once, bad=(), fencing=True, old=None, **settings):
    """Return the finished run. With `old`, its first half is on that interpreter's Moot."""
    async with running_mesh(folder, postgres, settings, fencing, old) as mesh:
        run = Run(mesh, tasks, seed)
        await run.go(at_once, bad, upgrade=bool(old))
    return run


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--upgrade-from", metavar="PYTHON", help="has the earlier release")
    parser.add_argument("--no-fencing", action="store_true", help="show that the checks can fail")
    parser.add_argument("--keep", metavar="FOLDER", type=Path, help="where to leave the logs")
    options, began = parser.parse_args(), time.monotonic()
    with (
        tempfile.TemporaryDirectory() as folder,
        local_server(durable=True) as postgres,
        redirect_stdout(StringIO()),
    ):
        (folder := options.keep or Path(folder)).mkdir(exist_ok=not options.keep)
        at_once, bad = min(max(options.tasks // 200, 40), 300), ("crash", "block")
        arguments = options.tasks, options.seed, at_once, bad, not options.no_fencing
        run = uvloop.run(drive(folder.absolute(), postgres, *arguments, options.upgrade_from))
    print(*run.problems[:20], sep="\n")
    print(f"{run.tasks} tasks in {time.monotonic() - began:.0f} s; faults: {dict(run.faults.made)}")
    for name, (before, after) in run.memory.items():
        print(f"{name}: {before} MB after {_WARM:.0%} of the tasks, and {after} MB at the end")
    print(f"{len(run.problems)} problems")
    sys.exit(bool(run.problems))


if __name__ == "__main__":
    main()
