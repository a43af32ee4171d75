"""Opens the retry of a task, for an operator or for the retry of the task that called it."""

from collections.abc import Awaitable, Callable
from typing import Annotated

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from moot.protocol import types as t
from moot.protocol.errors import Busy, Forbidden, TaskNotFound, UnsupportedOperation
from moot.protocol.lifecycle import ENDED, FAILURES, fold
from moot.runtime import keys
from moot.runtime.budget import grant
from moot.runtime.execution.task_log import TaskLog
from moot.runtime.lineage import RETRY_OF, Lineage, retry_key
from moot.runtime.retries.plan import Plan, PlannedOperation
from moot.runtime.state import Runtime, TaskSpec, read_spec
from moot.store.tasks import UNDO_OWED, TaskRow
from moot.telemetry import trace_headers

# Stores a task with these records, and gives it. Of two retries of one task, both get the first.
Open = Callable[[t.Message, TaskSpec, dict[str, bytes]], Awaitable[t.Task]]


class RetryRequest(Struct, rename="camel", omit_defaults=True, forbid_unknown_fields=True):
    """An operator's request. One that repeats a `request_id` opens nothing."""

    step: Annotated[str, Meta(max_length=1000)] = field(default="", name="from")
    dry_run: bool = False
    request_id: Annotated[str, Meta(max_length=100)] = ""
    proof: str = ""  # A gateway sets this for a task that it knows its user to have opened.
    undone: dict[str, list[str]] = {}  # the steps that each undo took back


class Retried(Struct, rename="camel", kw_only=True):
    """What a retry did, or in a dry run what it would do."""

    agent: str
    retry_of: str  # The task that was asked for or, if that has been retried, its latest retry.
    parent: str = ""  # the task that called it
    task: t.Task | None = None  # A dry run has one only if it exists already.
    existed: bool = False
    operations: list[PlannedOperation] = []


async def retry(runtime: Runtime, open_task: Open, task_id: str, asked: RetryRequest) -> Retried:
    """Retry a task for an operator.

    Raises:
        TaskNotFound: This agent has no such task.
        UnsupportedOperation: The task or its undos have not ended, its skill is gone, or the
            operator must say what is to run again.
        Forbidden: Its owner may no longer use the skill.
        InvalidParams: It has no such step.
    """
    if (row := await runtime.tasks.get(task_id)) is None:
        raise TaskNotFound
    row, existing = await _latest(runtime, row, asked)
    spec = read_spec(row.origin)
    parent = "" if spec.is_sent else spec.parent
    retried = Retried(agent=runtime.name, retry_of=row.id, parent=parent)
    if existing is not None:
        task = runtime.files.linked(await _task(runtime, existing), spec.caller.user)
        return replace(retried, task=task, existed=True)
    if obstacle := _obstacle(row):
        raise UnsupportedOperation(obstacle)
    if spec.skill not in runtime.agent.handlers:
        raise UnsupportedOperation(f"The agent no longer has the skill {spec.skill}")
    if not runtime.authorizer.permits(spec.caller, spec.skill):
        raise Forbidden(f"{spec.caller} may no longer use this skill")
    message, plan, lineage = await _prepare(runtime, row, asked)
    retried.operations = plan.operations
    if not asked.dry_run:
        fresh = replace(
            spec,
            version=runtime.agent.version,
            budget=grant({}, runtime.settings),
            trace=trace_headers(),
            parent="",  # The task that called the old one does not wait for this one.
            is_sent=spec.caller.is_agent,
            retry=lineage,
            proof=asked.proof or spec.proof,
        )
        task = await open_task(message, fresh, plan.records)
        retried.task = runtime.files.linked(task, spec.caller.user)
    return retried


async def retry_for_call(
    runtime: Runtime, open_task: Open, request: t.SendRequest, spec: TaskSpec
) -> t.Task | None:
    """Go on from the task that an earlier try of this call opened. Return None if there is none."""
    named = request.metadata.get(RETRY_OF)
    if not (spec.caller.is_agent and isinstance(named, str) and named.isprintable()):
        return None
    row = await runtime.tasks.get(named)
    if row is None or row.owner != spec.caller.owner:
        return None
    asked = RetryRequest(request_id=request.message.message_id)
    row, existing = await _latest(runtime, row, asked)
    if existing is not None or row.state is t.TaskState.COMPLETED:
        return await _task(runtime, existing or row)
    if obstacle := _obstacle(row):
        raise Busy(obstacle)
    try:
        _, plan, lineage = await _prepare(runtime, row, asked)
    except UnsupportedOperation as refusal:
        raise UnsupportedOperation(f"its task {row.id} must be retried first. {refusal}") from None
    old = read_spec(row.origin)
    spec = replace(spec, earlier=old.earlier, digest=old.digest, retry=lineage)
    return await open_task(request.message, spec, plan.records)


async def _latest(
    runtime: Runtime, row: TaskRow, asked: RetryRequest
) -> tuple[TaskRow, TaskRow | None]:
    """Return the task to go on from, and its retry if that already answers the request."""
    while (later := await runtime.tasks.get_by_message(retry_key(row.id))) is not None:
        lineage = read_spec(later.origin).retry
        assert lineage is not None
        is_repeat = bool(asked.request_id) and lineage.request == asked.request_id
        serves = later.state not in ENDED or later.state is t.TaskState.COMPLETED
        if is_repeat or (serves and asked.step in ("", lineage.step)):
            return row, later
        row = later
    return row, None


def _obstacle(row: TaskRow) -> str:
    if row.state not in ENDED:
        advice = "resume or cancel it" if row.parked == "held" else "wait for it, or cancel it"
        return f"The task {row.id} is {row.state.label}, and has not ended; {advice}"
    return f"The undos of the task {row.id} have not finished" if row.undo == UNDO_OWED else ""


async def _task(runtime: Runtime, row: TaskRow) -> t.Task:
    if log := await runtime.tasks.log(row.id):
        return fold(log)
    raise TaskNotFound


async def _prepare(
    runtime: Runtime, row: TaskRow, asked: RetryRequest
) -> tuple[t.Message, Plan, Lineage]:
    stored = await runtime.tasks.records(row.id)
    if not (log := await runtime.tasks.log(row.id)):
        raise TaskNotFound
    past, earlier = TaskLog(log), read_spec(row.origin).retry or Lineage(of="", first=row.id)
    has_failed = row.state in FAILURES
    plan = Plan(stored, past.answers, asked.step, asked.undone, has_failed=has_failed)
    lineage = Lineage(
        of=row.id,
        first=earlier.first,
        request=asked.request_id,
        step=asked.step,
        copied_until=plan.copied_until,
        renewed=[*dict.fromkeys(map(keys.in_first_attempt, plan.renewed))],
        renewed_in={**earlier.renewed_in, **dict.fromkeys(earlier.renewed, row.id)},
        children=plan.children_after(earlier.children),
    )
    message = past.message
    references = [*message.reference_task_ids, row.id]
    return replace(message, reference_task_ids=references), plan, lineage
