"""`ctx.ask(to=…)`: a question to someone other than the task's caller.

The task stays WORKING. Those who are asked see the question under an id of its own, so an answer
can never be taken for that of a later question.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from moot._utils.clock import moment_of
from moot.protocol.codec import digest, dumps
from moot.protocol.errors import UsageError
from moot.protocol.extensions import QUESTION
from moot.protocol.questions import new_question_id
from moot.protocol.types import Message, Part, Role, Task, TaskState, TaskStatus
from moot.runtime.failures import Failed
from moot.runtime.operations import outside
from moot.runtime.operations.ask import Answer, as_answer
from moot.runtime.operations.recorded import recorded
from moot.runtime.operations.sleep import end_after
from moot.runtime.replay.tickets import Wait
from moot.runtime.state import RunState
from moot.store.outbox import ANNOUNCEMENT
from moot.store.waits import Terms, WaitRow
from moot.trust.callers import ANONYMOUS
from moot.trust.policy import ANY


async def ask(
    run: RunState,
    parts: list[Part],
    to: str | Sequence[str],
    timeout: float | None,
    schema: Mapping[str, Any] | None,
) -> Answer:
    patterns = tuple(to) if isinstance(to, list | tuple) else (to,)
    if not patterns or not all(isinstance(each, str) for each in patterns):
        raise Failed(f"The `to` of ctx.ask must be a pattern or a list of them, not {to!r:.60}")
    runtime, caller = run.runtime, run.spec.caller
    terms = Terms(tuple(map(str, patterns)), caller.user, caller.name, run.spec.skill)

    async def perform(key: str) -> Answer:
        if run.compensating:
            raise Failed("An undo cannot ask a question, since the task has ended")
        await outside.hear_from_gateway(run, runtime.authorizer.has_policy)
        wait_id = new_question_id(runtime.name, digest([run.row.id, key]))
        until = end_after(run, key, timeout)
        details = {"id": wait_id, "to": terms.to, "from": terms.user, "schema": schema}
        details["until"] = moment_of(until).isoformat() if until else None
        metadata = {QUESTION: {name: value for name, value in details.items() if value}}
        question = dumps(Message(wait_id, Role.AGENT, parts, wait_id, wait_id, metadata))

        def admit() -> None:
            """A question that is open stays so, even if a new policy drops its group."""
            try:
                runtime.authorizer.check_patterns(terms.to)
            except UsageError as error:
                raise Failed(f"The `to` of ctx.ask is not valid: {error}") from None
            _check_user_is_known(terms, runtime.authorizer.requires_proofs())
            run.journal.count(len(question))
            if runtime.settings.question_webhook:
                run.enqueue(ANNOUNCEMENT, wait_id, None)

        text = f"Waiting for an answer from {' or '.join(terms.to)}"
        wait = Wait(kind="approval", text=text, until=until, details={"to": list(terms.to)})
        found = await outside.resolution(run, key, wait_id, wait, terms, question, admit)
        if found is None:
            raise TimeoutError("Nobody answered the question in time")
        return msgspec.json.decode(found, type=Answer)

    arguments = {"prompt": parts, "to": terms.to, "schema": schema}
    answer = await recorded(run, "approval", "", arguments, perform, Answer)
    return as_answer(answer, answer.sender, schema)


def _check_user_is_known(terms: Terms, is_proved: bool) -> None:
    """Refuse a question that the task's own user could answer by showing a token only then."""
    broad = [each for each in terms.to if ANY in each]
    # In an open mesh, an agent that was sent no token calls others in its own name.
    is_relayed = terms.user.startswith("agent:") and not is_proved
    if broad and (terms.user == ANONYMOUS.user or is_relayed):
        raise Failed(
            f"A task that was sent with no token cannot ask {broad[0]}, because its sender "
            "could be among those who may answer. Send the task with a token"
        )


def question_in(row: WaitRow) -> Message:
    assert row.question is not None
    return msgspec.json.decode(row.question, type=Message)


def answer_in(row: WaitRow) -> Answer | None:
    return msgspec.json.decode(row.resolution, type=Answer) if row.resolution else None


def question_task(row: WaitRow, now: int, task_id: str) -> Task:
    """Return a question as those who are asked see it. It ends when it is answered or closed."""
    question = question_in(row)
    question.task_id = task_id
    status = TaskStatus(TaskState.INPUT_REQUIRED, question, moment_of(row.opened_at))
    if reason := row.why_closed(now):
        answer = answer_in(row)
        text = f"Answered by {answer.sender}" if answer else f"The question is closed: {reason}"
        note = Message(f"{row.id}-end", Role.AGENT, [Part(text=text)], row.id, task_id)
        state = TaskState.COMPLETED if answer else TaskState.CANCELED
        status = TaskStatus(state, note, moment_of(row.closed_at or now))
    return Task(id=task_id, context_id=row.id, status=status, history=[question])
