"""The workers of one test, with their shared clock and their planned crashes."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from moot.protocol.errors import TaskNotFound
from moot.runtime import keys
from moot.runtime.inspection.call_tree import task_tree
from moot.runtime.inspection.models import Node
from moot.runtime.journal import halt
from moot.runtime.state import read_spec
from moot.runtime.worker import Worker
from moot.testing.registry import Registry
from moot.trust.tokens import issue

_LONGEST_WORK = 30.0  # seconds that tasks get to come to rest
_POLL = 0.002
_CRASHABLE = ("step", "attempt", "compensate", "tool")


class Mesh:
    def __init__(self, state: Path, stack: AsyncExitStack) -> None:
        self.registry, self.stack = Registry(), stack
        self.workers = self.registry.workers
        self._crashes: list[tuple[str, bool]] = []  # each a step's label, and whether after it
        self._state = state

    def add(self, worker: Worker) -> None:
        self.registry.add(worker)
        worker.runtime.intercept = partial(self._perform, worker)

    def token(self, user: str) -> str:
        return issue(self._state, user, lifetime=86400)

    async def until_quiet(self) -> None:
        """Return once no task runs or is about to."""
        give_up, before = time.monotonic() + _LONGEST_WORK, None
        workers = self.workers.values()
        while time.monotonic() < give_up:
            # One agent may wake another that was already looked at, so two looks must agree.
            is_idle = all([await each.is_idle() for each in workers])
            begun = [each.runs_begun for each in workers] if is_idle else None
            if is_idle and begun == before:
                return
            before = begun
            await asyncio.sleep(0 if is_idle else _POLL)
        busy = {run.spec.skill for each in workers for run in each.runs.values()}
        raise TimeoutError(
            f"Tasks were still at work after {_LONGEST_WORK:g} s (skills: {sorted(busy)}). "
            "Only waits on ctx, such as ctx.sleep, can be skipped."
        )

    async def skip(self, left: int) -> None:
        """Move the clock on by some microseconds, stopping wherever something falls due."""
        while True:
            await self.until_quiet()
            due_in = await self._next_due_in()
            if not left and (due_in is None or due_in > 0):
                return
            step = left if due_in is None else min(left, max(due_in, 0))
            left -= step
            for worker in self.workers.values():
                worker.runtime.time_skipped += step

    async def _next_due_in(self) -> int | None:
        return min(
            [
                moment - worker.runtime.now()
                for worker in self.workers.values()
                for moment in (
                    await worker.runtime.parking.next_wake(),
                    *worker.admission.due.values(),
                )
                if moment is not None
            ],
            default=None,
        )

    async def call_tree(self, task_id: str) -> list[tuple[Worker, str]]:
        """Return a task and the unfinished tasks below it, each with its worker."""
        workers = self.workers.values()
        tree = [(each, task_id) for each in workers if await each.runtime.tasks.get(task_id)]
        unfinished = [
            (read_spec(row.origin).parent, each, row.id)
            for each in workers
            async for row in each.runtime.tasks.begun(ended=False)
        ]
        for _, member in tree:
            tree += [(worker, child) for parent, worker, child in unfinished if parent == member]
        return tree

    async def trace(self, task_id: str) -> Node:
        """Return a task's tree of calls, as a gateway would join it."""
        for worker in self.workers.values():
            if row := await worker.runtime.tasks.get(task_id):
                root = (await task_tree(worker, row)).node
                for node in list(root.walk()):
                    node.children = [
                        await self.trace(child.task_id) if child.gap == "elsewhere" else child
                        for child in node.children
                    ]
                return root
        raise TaskNotFound

    def plan_crash(self, step: str, after: bool) -> None:
        label = keys.label_of(keys.base("", "step", step, "") + ":1")  # as a key spells the name
        self._crashes.append((label, after))

    async def _perform(
        self, worker: Worker, task_id: str, key: str, work: Callable[[], Awaitable[Any]]
    ) -> Any:
        if keys.kind_of(key) not in _CRASHABLE:
            return await work()
        name = keys.label_of(key)
        if keys.kind_of(key) == "tool" and name not in dict(self._crashes):
            name = name.partition(".")[2] or name  # A model agent calls a tool as SERVER.TOOL.
        if (name, False) in self._crashes:
            await self._crash(worker, task_id, (name, False))
        result = await work()
        if (name, True) in self._crashes:
            await self._crash(worker, task_id, (name, True))
        return result

    async def _crash(self, worker: Worker, task_id: str, planned: tuple[str, bool]) -> NoReturn:
        self._crashes.remove(planned)
        worker.cut_off(task_id)
        await halt()

    def check_crashes(self) -> None:
        if self._crashes:
            name, after = self._crashes[0]
            how = " without an error" if after else ""
            raise AssertionError(
                f"The step {name!r} was to crash, but no task ran such a step{how}."
            )
