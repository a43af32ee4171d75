"""`ctx.ask`: a question to the task's caller.

Its answer is a message in the task's log, which starts a new run. So a run sees the question only
as already answered, or as still open.
"""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any

import msgspec

from moot._utils.clock import moment_of
from moot.protocol.codec import digest, dumps, loads
from moot.protocol.errors import ParseError, UsageError
from moot.protocol.types import Message, Part
from moot.runtime.failures import Failed
from moot.runtime.operations.recorded import recorded
from moot.runtime.operations.sleep import end_after, end_of
from moot.runtime.pydantic_types import adapter_for, json_schema
from moot.runtime.replay.tickets import Question, Wait
from moot.runtime.state import RunState
from moot.store.outbox import WAKE


class Answer(Message):
    """The message that answers a question. Its `sender` names the user who gave it."""

    sender: str = ""


def question_id(task_id: str, key: str) -> str:
    return digest([task_id, key, "question"])[:12]


async def ask(
    run: RunState,
    parts: list[Part],
    auth: bool,
    timeout: float | None,
    schema: Mapping[str, Any] | None,
) -> Answer:
    async def perform(key: str) -> None:
        await _put(run, parts, auth, end_after(run, key, timeout), schema)

    arguments = [parts, auth, schema] if schema else [parts, auth]
    message = await recorded(run, "ask", "", arguments, perform, Message)
    return as_answer(message, run.spec.caller.user, schema)


async def relay(
    run: RunState,
    key: str,
    parts: list[Part],
    *,
    auth: bool = False,
    until: int | None = None,
    schema: Mapping[str, Any] | None = None,
    is_over: Callable[[], Awaitable[bool]] | None = None,
) -> Message:
    """Ask on behalf of a callee or a tool, under a key that the operation has worked out.

    `is_over` is asked whenever the task is woken. If it says yes, the question is withdrawn with
    TimeoutError, as it is when its time is up.
    """

    async def perform(key: str) -> None:
        await _put(run, parts, auth, until and end_of(run, key, until), schema, is_over)

    return await run.replay.run(run.replay.records.by_key(key), perform, Message)


async def withdraw_question(run: RunState, key: str) -> None:
    """Close the open question inside the operation `key`, which goes on with no answer."""
    records, spec = run.replay.records, run.spec
    if (asked := records.open_question).startswith(f"{key}/"):
        records.open_question = ""
        run.journal.record(asked, records.reopened(asked), counted=False)
        run.journal.resume()
        if spec.parent:  # It has passed the question on, and would go on showing it.
            run.enqueue(WAKE, "parent", [spec.caller.subject, spec.parent])
        await run.journal.sync()


async def _put(
    run: RunState,
    parts: list[Part],
    auth: bool,
    until: int | None,
    schema: Any,
    is_over: Callable[[], Awaitable[bool]] | None = None,
) -> None:
    async def check() -> bool | None:
        return (is_over is not None and await is_over()) or None

    if run.compensating:
        raise Failed("An undo cannot ask the caller, since the task has ended")
    details = {"schema": schema, "until": until and moment_of(until).isoformat()}
    shown = {name: value for name, value in details.items() if value}
    question = Question(parts=parts, auth=auth, details=shown, may_lapse=is_over is not None)
    run.journal.count(len(dumps([parts, details])))
    await run.replay.wait(Wait(kind="question", text="", until=until, question=question), check)
    raise TimeoutError("Nobody answered the question in time")


def read_schema(schema: Any) -> dict[str, Any] | None:
    """Return a JSON Schema, given one or a type that describes one."""
    if schema is None:
        return None
    from moot.tools.schemas import check_schema  # It brings jsonschema, which is slow to import.

    try:
        if hasattr(schema, "model_json_schema"):
            schema = json_schema(schema)
        elif not isinstance(schema, Mapping) and (adapter := adapter_for(schema)):
            schema = json_schema(adapter)
        found = dict(
            loads(dumps(schema if isinstance(schema, Mapping) else msgspec.json.schema(schema)))
        )
        check_schema(found, "schema")
    except (TypeError, UsageError) as error:
        raise Failed(f"The schema given to ctx.ask is not valid: {error}") from None
    return found


def fitting_value(message: Message, schema: Mapping[str, Any]) -> tuple[Any, str]:
    """Return an answer's value, and what is wrong with it, if anything.

    An answer with no data is read from its text: as it is, as JSON, or as a yes or a no.
    """
    from moot.tools.form import yes_or_no
    from moot.tools.schemas import schema_errors

    readings = [message.text if message.data is None else message.data]
    if message.data is None:
        with suppress(ParseError):
            readings.append(loads(message.text))
        if schema.get("type") == "boolean" and (verdict := yes_or_no(message)) is not None:
            readings.append(verdict)
    problem = ""
    for value in readings:
        if not (problem := schema_errors(value, schema, formats=True)):
            return value, ""
    return None, problem


def as_answer(message: Message, sender: str, schema: Mapping[str, Any] | None) -> Answer:
    answer = Answer(**{**msgspec.structs.asdict(message), "sender": sender})
    if schema and message.data is None and (value := fitting_value(message, schema)[0]) is not None:
        answer.parts.append(Part(data=value))
    return answer
