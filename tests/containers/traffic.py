"""Tasks that are under way while something happens to the stack, and the checks on them."""

import asyncio
import time
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from moot.protocol.errors import TimedOut, Unavailable
from moot.protocol.lifecycle import ENDED, is_held, pause_of
from moot.protocol.types import TaskState, new_id
from tests.containers.mesh.shop import STEPS

_PATIENCE = 240
_RECEIPTS = {"quick": 2, "asks": 2, "sleeps": 2, "works": STEPS + 2}


@dataclass
class Job:
    kind: str
    task_id: str = ""
    receipts: list = field(default_factory=list)  # These are all that the caller has seen.

    @property
    def versions(self):
        return [each.split("/")[0] for each in self.receipts]

    @property
    def containers(self):
        return {each.split("/")[1] for each in self.receipts}


async def _persist(call, *arguments, **options):
    """Repeat a request while the mesh is away, as the guarantees tell a caller to."""
    deadline = time.monotonic() + _PATIENCE
    while True:
        try:
            return await call(*arguments, **options)
        except (Unavailable, TimedOut):
            if time.monotonic() > deadline:
                raise
            await asyncio.sleep(0.5)


class Traffic:
    def __init__(self, client):
        self.client, self.jobs = client, []

    async def _send(self, kind):
        reply = await _persist(self.client.send, kind, wait=False, message_id=new_id())
        self.jobs.append(job := Job(kind, reply.task_id))
        return job

    async def _watch(self, job, condition):
        deadline = time.monotonic() + _PATIENCE
        while True:
            task = await _persist(self.client.get, job.task_id)
            words = "".join(each.text for each in task.artifacts).split()
            receipts = [word for word in words if "/" in word]
            # A rerun streams its output again from the start, so either list may be the longer.
            assert all(a == b for a, b in zip(job.receipts, receipts, strict=False)), (job, task)
            job.receipts = max(job.receipts, receipts, key=len)
            if condition(task):
                return words
            assert task.status.state not in ENDED and not is_held(task), task
            assert time.monotonic() < deadline, task
            await asyncio.sleep(0.5)

    async def _begin(self, kind):
        job = await self._send(kind)
        is_under_way = {
            "asks": lambda task: task.status.state is TaskState.INPUT_REQUIRED,
            "sleeps": lambda task: pause_of(task.metadata),
            "works": lambda task: len(job.receipts) > 1,
        }
        await self._watch(job, is_under_way[kind])
        return job

    async def _finish(self, job):
        if job.kind == "asks":
            await _persist(
                self.client.send, "yes", task_id=job.task_id, wait=False, message_id=new_id()
            )
        words = await self._watch(job, lambda task: task.status.state is TaskState.COMPLETED)
        assert words == [*job.receipts, job.kind]
        assert len(set(job.receipts)) == _RECEIPTS[job.kind]

    async def _trickle(self, jobs, is_over):
        for _ in range(2 * _PATIENCE):
            jobs.append(await self._send("quick"))
            await asyncio.sleep(0.5)
            if is_over.is_set():
                return

    @asynccontextmanager
    async def under_way(self):
        """Keep tasks asking, sleeping, working and arriving during the block, and then check them.

        Each must complete with exactly its result, and with every receipt that it had given. The
        agent must list these tasks and no others. It gives the tasks that began before the block.
        """
        begun = await asyncio.gather(*map(self._begin, ("asks", "sleeps", "works") * 6))
        arrived, is_over = [], asyncio.Event()
        async with asyncio.TaskGroup() as group:
            group.create_task(self._trickle(arrived, is_over))
            yield begun
            is_over.set()
        await asyncio.gather(*map(self._finish, begun))
        for job in arrived:
            await self._finish(job)
        listed = [task.id async for task in self.client.tasks()]
        assert sorted(listed) == sorted(job.task_id for job in self.jobs)
