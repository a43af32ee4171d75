"""Tracks a handler's operations under way, and the asyncio tasks that it has started.

A *branch* is one such task, as made by `gather` or a `TaskGroup`. A task factory on the event loop
notices each, since asyncio offers no other way to learn of them.
"""

import asyncio
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias

from moot.runtime.replay.awaits import Awaiting, awaiting, given_to_as_completed
from moot.runtime.replay.records import Effect, Record

Task: TypeAlias = asyncio.Task[Any]

current_scope: ContextVar["Scope | None"] = ContextVar("scope", default=None)

_NO_RECORD = Record()  # The handler itself has none.


class Scope:
    """An operation under way, or the handler itself."""

    is_stored = False  # The store knows that it has begun.
    is_new = False  # No earlier run did any of its work.
    is_plain = True  # It has reached no operation inside it.
    is_unrepeatable = False  # It has handed out work that may be done, and has no result yet.
    spent = 0  # tokens charged directly in it
    idle = 0  # how many things inside it wait for their turn, or for the outside world
    _started: Counter[str] | None = None
    _in_order: dict[Any, Any] | None = None

    def __init__(
        self,
        tree: "ScopeTree",
        key: str,
        parent: "Scope | None",
        record: Record,
        task: Task | None,
        has_code: bool,
    ) -> None:
        self.tree, self.key, self.parent, self.record = tree, key, parent, record
        self.has_code = has_code  # It runs the author's code, so the tasks it starts are branches.
        self.task: Task | None = task
        self.effects: list[Effect] = []
        self.branches: dict[Task, str] = {}

    def chain(self) -> Iterator["Scope"]:
        """Yield this operation and those that contain it."""
        scope = self
        while scope.parent is not None:
            yield scope
            scope = scope.parent

    def next_of(self, given: Any, coroutine: Any) -> Any:
        """Return the coroutine to start in place of one that `as_completed` is starting.

        It goes through a set of them, whose order differs between runs. Behind a semaphore, a rerun
        would then reach other operations first. So they are started in the order of their list.
        """
        if not self._in_order and isinstance(given, list | tuple | dict):
            orders = (filter(asyncio.iscoroutine, kind(given)) for kind in (set, dict.fromkeys))
            self._in_order = dict(zip(*orders, strict=True))
        return self._in_order.pop(coroutine, coroutine) if self._in_order else coroutine

    def adopt(self, task: Task) -> None:
        parent = asyncio.current_task(task.get_loop())
        path = self.branches.get(parent, "") if parent else "?"
        self._started = self._started or Counter()
        self._started[path] += 1
        self.branches[task] = f"{path}.{self._started[path]}"
        self.tree.parents[task] = parent
        self.tree.free.add(task)
        task.add_done_callback(self.forget)

    def forget(self, task: Task) -> None:
        self.branches.pop(task, None)
        self.tree.parents.pop(task, None)
        self.tree.free.discard(task)


class ScopeTree:
    """The scopes and branches of one run. Make it in the task that will call the handler."""

    def __init__(self) -> None:
        task = asyncio.current_task()
        assert task is not None
        _install_factory(task.get_loop())
        self.root = Scope(self, "", None, _NO_RECORD, task, True)
        self.active: set[Scope] = set()
        self.parents: dict[Task, Task | None] = {task: None}
        self.free: set[Task] = {task}
        """The branches that are in the author's own code, and not inside a plain operation."""
        current_scope.set(self.root)

    @property
    def current(self) -> Scope:
        scope = current_scope.get()
        return scope if scope is not None and scope.tree is self else self.root

    @property
    def is_sequential(self) -> bool:
        return len(self.parents) == 1

    @property
    def is_working(self) -> bool:
        """Whether an operation is under way that is not merely waiting."""
        return any(not scope.idle for scope in self.active)

    def is_idle(self, *also: Awaiting) -> bool:
        """Return whether nothing can happen until the scheduler lets a branch go on."""
        idle = (Awaiting.BRANCHES, *also)
        return not self.is_working and all(awaiting(each) in idle for each in self.free)

    def lineage(self, task: Task | None) -> Iterator[Task]:
        """Yield a branch and those that started it."""
        while task is not None:
            yield task
            task = self.parents.get(task)

    def lineages(self, tasks: Iterable[Task | None]) -> set[Task]:
        """Return these branches and those that started them."""
        found: set[Task] = set()
        while level := set(filter(None, tasks)) - found:
            found |= level
            tasks = map(self.parents.get, level)
        return found

    def occupy(self, task: Task | None) -> None:
        """Note that a branch is inside Moot."""
        if (scope := self.current).is_plain and scope.has_code:
            scope.is_plain = False
            self.vacate(scope.task)  # From now on, the step's code is like the handler's.
        if task is not None:
            self.free.discard(task)

    def vacate(self, task: Task | None) -> None:
        """Note that a branch is back in the author's own code."""
        if task is not None and task in self.parents:
            self.free.add(task)

    @contextmanager
    def idle(self) -> Iterator[None]:
        """Mark the current operation as waiting, so that it does not keep the task running."""
        chain = list(self.current.chain())
        for scope in chain:
            scope.idle += 1
        self.occupy(task := asyncio.current_task())
        try:
            yield
        finally:
            self.vacate(task)
            for scope in chain:
                scope.idle -= 1

    def close(self, scope: Scope) -> None:
        """A task that outlives the step that started it belongs to some library."""
        self.active.discard(scope)
        scope.has_code = False
        for task in [*scope.branches]:
            scope.forget(task)

    def cancel(self) -> None:
        """Stop what the handler started and left running. This also breaks the reference cycles."""
        if not self.is_sequential or self.active:
            for task in {*(scope.task for scope in self.active), *self.parents.keys() - self.free}:
                if task is not None and task is not self.root.task:
                    task.cancel()
        self.close(self.root)
        self.parents.clear()
        self.free.clear()
        self.root.task, self.root.tree = None, weakref.proxy(self)


class _TaskFactory:
    def __init__(self, previous: Any) -> None:
        self._previous = previous

    def __call__(self, loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> Task:
        context = options.get("context")
        scope = current_scope.get() if context is None else context.get(current_scope)
        if scope is not None and scope.has_code and (given := given_to_as_completed()):
            coroutine = scope.next_of(given, coroutine)
        task: Task
        if self._previous is None:
            task = asyncio.Task(coroutine, loop=loop, **options)
        else:
            task = self._previous(loop, coroutine, **options)
        if scope is not None and scope.has_code and task not in scope.branches:
            scope.adopt(task)
        return task


def _install_factory(loop: asyncio.AbstractEventLoop) -> None:
    if not isinstance(factory := loop.get_task_factory(), _TaskFactory):
        loop.set_task_factory(_TaskFactory(factory))
