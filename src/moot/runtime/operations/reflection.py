"""Starts the background tasks in which an agent condenses a user's recent memories.

A reflection is a task that the agent opens for itself, on behalf of the user. So it outlasts
crashes, is charged to the user and is erased with the user, as any task is. The agent's kind
supplies the function that does the condensing.
"""

from collections.abc import Awaitable, Callable
from typing import Any

from msgspec.structs import replace

from moot._utils.clock import micros_now, moment_of
from moot.memory.cache import IndexedSet
from moot.protocol import types as t
from moot.protocol.cards.model import Skill
from moot.protocol.codec import digest, dumps
from moot.runtime.operations.memory import Memories
from moot.runtime.operations.recorded import recorded
from moot.runtime.skills import Handler, TurnRules
from moot.runtime.state import RunState, TaskSpec
from moot.store.database import retry_unavailable
from moot.store.memories import Memory, MemorySet, delete_records
from moot.store.tasks import Status, TaskRow
from moot.store.turns import Turns
from moot.telemetry import trace_headers
from moot.trust.callers import Caller

SKILL = "moot-reflection"
_DUE = 5  # the importance that new memories must add up to
_MOST = 30  # memories in one reflection

# It is given the context and recent memories, oldest first, and returns how many it dealt with.
Reflect = Callable[[Any, list[Memory]], Awaitable[int]]


def handler_of(reflect: Reflect) -> Handler:
    """Return the handler of reflections. One user's take turns, and no caller can ask for one."""

    async def handle(ctx: Any) -> None:
        run: RunState = ctx._run
        # The records hold what the model wrote, which must not outlast a forget. Nothing is awaited
        # after this statement, so it shares the commit that ends the task.
        forget_records = delete_records(run.row.id)
        try:
            if recent := await Memories(run)._read("recent", {}, _recent_ids):
                done = recent[: await reflect(ctx, recent)]
                stored = run.runtime.memories.stored(user=run.spec.caller.user)
                run.journal.also(stored.set_reflected([each.id for each in done]))
        except Exception:
            run.journal.also(forget_records)
            raise
        run.journal.also(forget_records)

    skill = Skill(SKILL, "Reflection", "Condenses a user's recent memories.", ["memory"])
    turns = TurnRules(lambda ctx: ctx.caller.user, 1, 0)
    return Handler(skill, handle, True, False, None, turns, is_internal=True)


async def start_if_due(run: RunState) -> None:
    """Open a reflection if enough is new. It gets the tokens that this task has left."""
    stored = run.runtime.memories.stored(user=run.spec.caller.user)

    async def attempt() -> None:
        head = await stored.head()
        if await _recent(stored, head.reflected):
            # While one is queued or has failed, the next is opened only after some more changes.
            lot = (head.version - head.reflected) // _DUE
            await _open(run, digest([stored.id, head.generation, head.reflected, lot]))

    async def perform(key: str) -> None:
        await retry_unavailable(attempt)

    await recorded(run, "memory", "reflect", None, perform, object)


async def _recent(stored: MemorySet, after: int) -> list[Memory]:
    """Return the next memories to reflect on, or none if they are not yet important enough."""
    found: list[Memory] = []
    position = (after + 1, "")
    while len(found) < _MOST and (rows := await stored.changes(position)):
        found += [row.memory for row in rows if row.memory and not row.memory.cites]
        position = rows[-1].version, rows[-1].id
    is_due = len(found) >= _MOST or sum(each.importance for each in found) >= _DUE
    return found[:_MOST] if is_due else []


async def _recent_ids(indexed: IndexedSet) -> list[str]:
    head = await indexed.stored.head()
    return [each.id for each in await _recent(indexed.stored, head.reflected)]


async def _open(run: RunState, message_key: str) -> None:
    runtime, user, stamp = run.runtime, run.spec.caller.user, micros_now()
    task_id, context_id, state = t.new_id(), t.new_id(), t.TaskState.SUBMITTED
    spec = TaskSpec(
        caller=Caller("agent", runtime.name, user),
        skill=SKILL,
        version=runtime.agent.version,
        budget=replace(
            run.spec.budget, seconds=runtime.settings.deadline, tokens=run.account.free.tokens
        ),
        trace=trace_headers(),
    )
    parts = [t.Part(text="Reflect on recent memories.")]
    task = t.Task(
        id=task_id,
        context_id=context_id,
        status=t.TaskStatus(state, None, moment_of(stamp)),
        history=[t.Message(t.new_id(), t.Role.USER, parts, context_id, task_id)],
        metadata={"waiting": {"kind": "turn"}},
    )
    row = TaskRow(task_id, spec.caller.owner, context_id, state, 1, 1, 0, dumps(spec), spec.version)
    turn = Turns(runtime.database, runtime.name, "").wait(task_id, SKILL, digest(user), stamp)
    status, log = Status(state, stamp, ""), dumps([t.Event(task)])
    await runtime.tasks.create(row, message_key, status, log, [turn], user, is_delegated=True)
