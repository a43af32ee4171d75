"""Shows a user the questions that tasks have put to them, and takes their answers."""

from collections.abc import Callable
from typing import Any

from moot.protocol import types as t
from moot.protocol.codec import dumps, invalid, loads
from moot.protocol.errors import Forbidden, TaskNotFound, TooLarge, UnsupportedOperation
from moot.protocol.extensions import QUESTION
from moot.protocol.files import has_urls
from moot.protocol.lifecycle import question_named
from moot.protocol.questions import is_question_id
from moot.runtime.operations.approval import answer_in, question_in, question_task
from moot.runtime.operations.ask import as_answer, fitting_value
from moot.runtime.output import frozen_parts
from moot.runtime.worker import Worker
from moot.store.database import Statement
from moot.store.paging import page_arguments, page_size
from moot.store.waits import Terms, WaitRow, read_terms
from moot.trust.callers import SCOPE, Caller


class Questions:
    """The questions that one agent's tasks have put to users other than their callers.

    Each is named by its own id. Its task's id serves too, where that leaves no doubt. Whoever was
    not asked is told that there is no such task.
    """

    def __init__(self, worker: Worker) -> None:
        self._worker, self._runtime, self._waits = worker, worker.runtime, worker.runtime.waits

    async def page(self, caller: Caller, request: t.ListTasksRequest) -> t.TaskPage:
        """Return the caller's open questions after the page token, latest first.

        Where there are more than a page of them, it returns one more than a page.
        """
        authorizer, cursor = self._runtime.authorizer, page_arguments(request)
        audiences = [
            each for each in await self._waits.audiences() if authorizer.asks(loads(each), caller)
        ]
        found = await self._waits.open_questions(audiences, cursor["since"], self._runtime.now())
        own = [
            (opened_at, wait_id)
            for opened_at, wait_id, terms in found
            if request.context_id in ("", wait_id) and self._may_answer(caller, terms)
        ]
        rest = sorted((k for k in own if k < (cursor["before"], cursor["before_id"])), reverse=True)
        rows = [await self._waits.get(wait_id) for _, wait_id in rest[: cursor["limit"]]]
        tasks = [self._shown(caller, row, row.id) for row in rows if row and self._is_open(row)]
        return t.TaskPage(tasks, "", page_size(request), len(own))

    async def get(self, caller: Caller, name: str) -> t.Task:
        rows = await self._asked(caller, name)
        if not rows:
            raise TaskNotFound
        return self._shown(caller, next(filter(self._is_open, rows), rows[-1]), name)

    async def answer(
        self,
        caller: Caller,
        message: t.Message,
        audit: Callable[[WaitRow], Statement] | None = None,
    ) -> t.Task:
        """Store an answer to the question that `message.task_id` names, and wake its task.

        `audit` gives a statement to commit with it. The same message may be sent again.

        Raises:
            TaskNotFound: The caller was asked no such question.
            Forbidden: The task is the caller's own, and someone else must answer.
            UnsupportedOperation: The answer is late.
            InvalidParams: The answer does not fit the schema.
        """
        runtime, row = self._runtime, await self._choose(caller, message)
        if has_urls(message):
            message = await runtime.files.adopted(message, _user_of(row), row.task_id)
        if self._is_open(row):
            answer = await self._checked(caller, row, message)
            also = [audit(row)] if audit else []
            if await self._waits.resolve(row, answer, runtime.now(), *also):
                self._worker.woken(row.task_id)
            row = await self._waits.get(row.id) or row._replace(has_ended=True)
        first = answer_in(row)
        if first is None:
            reason = row.why_closed(runtime.now()) or "it is closed"
            raise UnsupportedOperation(f"The answer is too late for this question: {reason}")
        sent = caller.user, message.message_id, dumps(message.parts)
        if (first.sender, first.message_id, dumps(first.parts)) != sent:
            raise UnsupportedOperation(
                f"The answer is too late: {first.sender} has already answered this question"
            )
        return self._shown(caller, row, message.task_id)

    async def _choose(self, caller: Caller, message: t.Message) -> WaitRow:
        wanted = question_named(message)
        rows = await self._asked(caller, message.task_id)
        rows = [row for row in rows if wanted in (None, row.id)]
        if len(rows) == 1:
            return rows[0]
        if waiting := [row.id for row in rows if self._is_open(row)]:
            problem = "this task has asked you several questions; send the answer to the id of one"
            raise invalid("message.taskId", f"{problem} ({', '.join(waiting[:5])})")
        if rows:
            return rows[-1]
        for wait_id, terms in await self._named(message.task_id):
            row = await self._waits.get(wait_id) if caller.user == terms.user else None
            if row is not None and self._is_open(row):
                raise Forbidden(
                    f"This task waits for an answer from {' or '.join(terms.to)}. Its own user "
                    "may not give that answer, unless the question names them outright"
                )
        raise TaskNotFound

    async def _checked(self, caller: Caller, row: WaitRow, message: t.Message) -> bytes:
        """Return the answer as it is stored, or refuse it."""
        schema = question_in(row).metadata[QUESTION].get("schema")
        if schema and (problem := fitting_value(message, schema)[1]):
            raise invalid("message.parts", f"the answer does not fit its schema: {problem}")
        tasks, limit = self._runtime.tasks, self._runtime.settings.max_task_size
        answer, task = as_answer(message, caller.user, None), await tasks.get(row.task_id)
        answer.task_id, answer.context_id = row.task_id, task.context_id if task else ""
        stored = dumps(answer)
        if await self._runtime.size_of(row.task_id) + len(stored) > limit:
            raise TooLarge(
                f"With this answer, the task would be over max_task_size ({limit} bytes)"
            )
        return stored

    async def _named(self, name: str) -> list[tuple[str, Terms]]:
        if not is_question_id(name):
            return await self._waits.questions_of(name)
        row = await self._waits.get(name)
        return [(row.id, read_terms(row.terms))] if row and row.terms else []

    async def _asked(self, caller: Caller, name: str) -> list[WaitRow]:
        """Return the questions under a name that the caller may answer, oldest first."""
        named = [each for each, terms in await self._named(name) if self._may_answer(caller, terms)]
        return [row for wait_id in named if (row := await self._waits.get(wait_id))]

    def _may_answer(self, caller: Caller, terms: Terms) -> bool:
        authorizer = self._runtime.authorizer
        is_own = caller.user in (terms.user, terms.caller)
        return authorizer.in_scope(caller, terms.skill) and authorizer.asks(
            terms.to, caller, outright=is_own
        )

    def _is_open(self, row: WaitRow) -> bool:
        return not row.why_closed(self._runtime.now())

    def _shown(self, caller: Caller, row: WaitRow, name: str) -> t.Task:
        task = question_task(row, self._runtime.now(), name)
        if has_urls(task):
            task = self._runtime.files.linked(task, _user_of(row))
        if self._runtime.authorizer.may_see(caller, self._runtime.name):
            task.metadata["agent"] = self._runtime.name
        return task


def _user_of(row: WaitRow) -> str:
    assert row.terms is not None
    return read_terms(row.terms).user


async def answer_as(worker: Worker, task_id: str, user: str, content: Any) -> None:
    """Answer, as a user, the oldest open question that a task has put to them.

    The rules are those of any answer, but no credential is needed and nothing is audited.

    Raises:
        A2AError: The answer was refused, as `Questions.answer` describes.
    """
    questions, caller = Questions(worker), Caller("moot", user, scopes=(SCOPE,))
    message = t.Message(t.new_id(), t.Role.USER, frozen_parts(content), task_id=task_id)
    try:
        shown = await questions.get(caller, task_id)
    except TaskNotFound:
        pass  # The answer's own refusal says more.
    else:
        message.metadata[QUESTION] = {"id": shown.context_id}
    await questions.answer(caller, message)
