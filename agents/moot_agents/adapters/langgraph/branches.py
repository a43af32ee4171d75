"""Keeps the concurrent branches of one node apart when the node runs again.

LangGraph numbers a node's interrupts, subgraphs and tasks in the order in which they happen, and
gives a rerun the answers and checkpoints by those numbers. Concurrent branches, such as the calls
of a ToolNode, happen in any order, so one would get what belongs to another.

LangGraph has no hook for this, so the counters in a node's scratchpad are replaced, in the graphs
that Moot runs and in no other. The replacements count within each tool call. In a branch that the
node's own code started, they go by the interrupt's value or the call's input.
"""

import asyncio
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import fields
from itertools import count
from types import FrameType
from typing import Any

from langchain_core.runnables.config import var_child_runnable_config
from langgraph._internal._scratchpad import PregelScratchpad
from langgraph.errors import GraphInterrupt
from langgraph.pregel import _algo, _runner
from langgraph.types import Interrupt, StateSnapshot, _interrupt_id

from moot.kit import digest
from moot_agents.adapters.conversation import as_json
from moot_agents.adapters.langgraph.records import PendingInterrupt

_TOOL_CALL = "lc_tool_call_id"  # ToolNode puts this in the metadata of each call.
_active: ContextVar["Branches"] = ContextVar("branches")
_scheduled_by: ContextVar[dict[str, Any]] = ContextVar("branch")


class Branches:
    """Holds the answers and the numbers that belong to the branches of one task's graph."""

    def __init__(self, thread_id: str) -> None:
        self.thread_id = thread_id
        self.lock = threading.Lock()
        self._answers: dict[str, tuple[Any, Any]] = {}  # the prompt and the answer, by id
        self._raised: dict[str, tuple[str, Interrupt[Any]]] = {}  # with the node's namespace
        self._numbers: dict[str, dict[str, int]] = {}
        self._unsaved: list[tuple[str, str, int]] = []
        self._taken: set[str] = set()

    def activate(self) -> None:
        """Apply to the graphs that run in the current context."""
        _active.set(self)

    def add_answer(self, question: PendingInterrupt, answer: Any) -> None:
        self._answers[question.id] = question.prompt, answer

    def answer(self, key: str, namespace: str, interrupt: Interrupt[Any], place: int | None) -> Any:
        """Return an interrupt's answer, or raise it. `place` is None in a concurrent branch."""
        if key not in self._answers and (numbered := self._numbered(namespace, interrupt, place)):
            self._answers[key] = self._answers[numbered]
            self._taken.add(numbered)
        if key in self._answers:
            return self._answers[key][1]
        self._raised[key] = namespace, interrupt
        raise GraphInterrupt((interrupt,))

    def _numbered(self, namespace: str, interrupt: Interrupt[Any], place: int | None) -> str:
        """Find the question among those that format 1 stored under LangGraph's own ids."""
        for number in count():
            if (key := _interrupt_id(namespace, number)) not in self._answers:
                break
            prompt = self._answers[key][0]
            fits = prompt == as_json(interrupt.value) if place is None else number == place
            if fits and key not in self._taken:
                return key
        return ""

    def _tool_calls(self) -> Iterator[asyncio.Task[Any]]:
        """Find the calls that this graph's ToolNodes have left running."""
        for task in asyncio.all_tasks():
            frame = getattr(task.get_coro(), "cr_frame", None)
            if frame and frame.f_code.co_qualname == "ToolNode._arun_one":
                config = frame.f_locals["tool_runtime"].config
                if config["configurable"].get("thread_id") == self.thread_id:
                    yield task

    async def interrupts(self, state: StateSnapshot) -> list[Interrupt[Any]]:
        """Return every interrupt of the paused nodes, of which LangGraph reports one for each.

        A ToolNode stops at its first interrupt while its other calls go on. Were their questions
        left for the next run, a call that is approved in this one would run in both.
        """
        while running := list(self._tool_calls()):
            await asyncio.wait(running)
        paused = tuple(f"{task.name}:{task.id}" for task in state.tasks if task.interrupts)
        found = {each.id: each for each in state.interrupts}
        raised, self._raised = self._raised, {}
        for key, (namespace, interrupt) in list(raised.items()):
            if namespace.startswith(paused):
                found.setdefault(key, interrupt)
        return list(found.values())

    def number(self, counter: str, key: str) -> int:
        """Return the number that `key` had in an earlier run, or else the next free one."""
        known = self._numbers.setdefault(counter, {})
        if key not in known:
            known[key] = max(known.values(), default=-1) + 1
            self._unsaved.append((counter, key, known[key]))
        return known[key]

    def take_numbers(self) -> list[tuple[str, str, int]]:
        """Return the numbers that are still to be stored."""
        with self.lock:
            numbers, self._unsaved = self._unsaved, []
        return numbers

    def restore_numbers(self, numbers: list[tuple[str, str, int]]) -> None:
        for counter, key, number in numbers:
            self._numbers.setdefault(counter, {})[key] = number


class _CallCounter:
    """Numbers a node's subgraphs, or its tasks."""

    def __init__(self, branches: Branches, name: str) -> None:
        self._branches, self._name = branches, name
        self._seen: Counter[str] = Counter()

    def __call__(self) -> int:
        caller = sys._getframe(1)
        is_scheduled = caller.f_code.co_name == "_acall_impl"
        branch = digest(_scheduled_by.get() if is_scheduled else _branch(caller, "input"))
        with self._branches.lock:
            self._seen[branch] += 1
            return self._branches.number(self._name, f"{branch}:{self._seen[branch]}")


class _InterruptCounter:
    """Tells `interrupt`, its only caller, where in the list `resume` its answer is."""

    def __init__(self, branches: Branches, resume: list[Any], own: Callable[[], int]) -> None:
        self._branches, self._resume, self._own = branches, resume, own
        self._seen: Counter[str] = Counter()

    def __call__(self) -> int:
        caller = sys._getframe(1)
        given, branches = caller.f_locals, self._branches
        if given["conf"].get("thread_id") != branches.thread_id:
            return self._own()  # A node runs this graph apart, and answers it itself.
        namespace, adapter = given["conf"]["checkpoint_ns"], given["adapter"]
        schema = adapter.json_schema() if adapter else given["response_schema"]
        branch = _branch(caller, "value")
        base = digest([namespace, branch])
        with branches.lock:
            place = self._seen[base]
            self._seen[base] += 1
            key = digest([base, place])
            interrupt = Interrupt(given["value"], key, response_schema=schema)
            answer = branches.answer(key, namespace, interrupt, None if branch else place)
            self._resume.append(answer)
            return len(self._resume) - 1


def _branch(frame: FrameType, argument: str) -> dict[str, Any]:
    """Describe the branch in which a function was called. It is empty for the node's own."""
    config: Mapping[str, Any] = var_child_runnable_config.get() or {}
    call = config.get("metadata", {}).get(_TOOL_CALL)
    branch = {"call": call} if call else {}
    if _is_concurrent(frame, in_tool_call=bool(call)):
        branch["argument"] = as_json(frame.f_locals[argument])
        branch["task"] = getattr(frame.f_locals.get("func"), "__name__", "")
    return branch


def _is_concurrent(frame: FrameType, in_tool_call: bool) -> bool:
    """Tell whether the stack lacks the frame by which a node or a tool call was started."""
    root = None
    with suppress(RuntimeError):  # A thread has no event loop.
        task = asyncio.current_task()
        root = getattr(task and task.get_coro(), "cr_frame", None)
    while True:
        module = frame.f_globals.get("__name__", "")
        if module == "langgraph._internal._runnable":
            return False
        if module.startswith("langchain_core.tools"):
            return not in_tool_call
        if module.startswith("langchain_core.runnables"):
            # A plain node is run in a thread by this function. All else here may be parallel.
            return not frame.f_code.co_qualname.startswith("run_in_executor")
        if frame is root or frame.f_back is None:
            return not module.startswith("langgraph.pregel")
        frame = frame.f_back


class _Scratchpad(PregelScratchpad):
    """A retry copies the scratchpad with a new interrupt counter, which is replaced in turn."""

    def __init__(self, **given: Any) -> None:
        own = given["interrupt_counter"]
        given["interrupt_counter"] = _InterruptCounter(_active.get(), given["resume"], own)
        super().__init__(**given)


def _scratchpad(
    parent: Any, writes: Any, task_id: str, *args: Any, **kwargs: Any
) -> PregelScratchpad:
    usual = _usual_scratchpad(parent, writes, task_id, *args, **kwargs)
    if (branches := _active.get(None)) is None:
        return usual
    given = {field.name: getattr(usual, field.name) for field in fields(usual)}
    for name in ("call", "subgraph"):
        given[f"{name}_counter"] = _CallCounter(branches, f"{name}:{task_id}")
    return _Scratchpad(**given)


def _acall(task: Any, func: Any, input: Any, **options: Any) -> Any:
    """Note the branch that calls a `@task`, since its number is drawn in another asyncio task."""
    if _active.get(None):
        _scheduled_by.set(_branch(sys._getframe(), "input"))
    return _usual_acall(task, func, input, **options)


_usual_scratchpad, _usual_acall = _algo._scratchpad, _runner._acall
_runner._acall = _acall
_algo._scratchpad = _scratchpad  # type: ignore[assignment]
