"""Serves a user's questions over A2A and as an inbox, alike at an agent and at a gateway."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Annotated, Any, Protocol

from msgspec import Meta, Struct
from msgspec.structs import replace
from starlette.requests import Request
from starlette.routing import BaseRoute, Route

from moot._utils.clock import micros
from moot.protocol import operations as op
from moot.protocol import types as t
from moot.protocol.cards.model import Card
from moot.protocol.codec import invalid
from moot.protocol.errors import Retryable, TaskNotFound, UnsupportedOperation
from moot.protocol.extensions import QUESTION
from moot.protocol.lifecycle import WAITING, with_history
from moot.protocol.questions import Inbox, InboxEntry, is_question_id
from moot.server.checks import check_request
from moot.server.endpoints import admitted, endpoint, read_json, read_query
from moot.server.pipeline import RequestPipeline
from moot.server.service import CallContext, Service
from moot.settings import GATEWAY
from moot.store.paging import page_size, page_token

_LARGEST_PAGE = 100
_BLOCKING = t.SendConfiguration()


class QuestionSource(Protocol):
    """Has the questions that were put to a caller by other users' tasks."""

    async def page(self, call: CallContext, request: t.ListTasksRequest) -> tuple[t.TaskPage, bool]:
        """Return more than a page if there is more, and whether every agent answered."""

    async def get(self, call: CallContext, name: str) -> t.Task: ...

    async def answer(self, call: CallContext, message: t.Message) -> t.Task: ...


class WithQuestions:
    """A service that also shows each question to those who are asked, as a task of its own.

    A gateway does this for the calls that it forwards, so their agent leaves those alone.
    """

    def __init__(self, service: Service, questions: QuestionSource) -> None:
        self._service, self._questions = service, questions

    def __getattr__(self, name: str) -> Any:
        return getattr(self._service, name)

    @property
    def card(self) -> Card:
        return self._service.card

    def send(self, call: CallContext, request: t.SendRequest) -> Any:
        if not request.message.task_id:
            return self._service.send(call, request)
        return self._either(
            call,
            request.message.task_id,
            lambda: self._service.send(call, request),
            lambda: self._answer(call, request),
        )

    async def stream(self, call: CallContext, request: t.SendRequest) -> t.Stream:
        async def answer() -> t.Stream:
            return t.stream_of(await self._answer(call, request))

        name = request.message.task_id
        stream: t.Stream = await self._either(
            call, name, lambda: self._service.stream(call, request), answer
        )
        return stream

    async def get_task(self, call: CallContext, request: t.GetTaskRequest) -> t.Task:
        async def question() -> t.Task:
            return with_history(await self._questions.get(call, request.id), request.history_length)

        task: t.Task = await self._either(
            call, request.id, lambda: self._service.get_task(call, request), question
        )
        return task

    async def list_tasks(self, call: CallContext, request: t.ListTasksRequest) -> t.TaskPage:
        own = await self._service.list_tasks(call, request)
        if request.status is not t.TaskState.INPUT_REQUIRED or _is_spared(call):
            return own
        asked, _ = await self._questions.page(call, request)
        if not asked.tasks:
            return replace(own, total_size=own.total_size + asked.total_size)
        shown = (with_history(task, request.history_length) for task in asked.tasks)
        tasks = sorted([*own.tasks, *shown], key=position, reverse=True)
        page = tasks[: page_size(request)]
        has_more = own.next_page_token or len(tasks) > len(page)
        token = page_token(*position(page[-1])) if has_more else ""
        return t.TaskPage(page, token, page_size(request), own.total_size + asked.total_size)

    async def _answer(self, call: CallContext, request: t.SendRequest) -> t.Event:
        task = await self._questions.answer(call, request.message)
        return t.Event(with_history(task, (request.configuration or _BLOCKING).history_length))

    async def _either(
        self,
        call: CallContext,
        name: str,
        as_task: Callable[[], Awaitable[Any]],
        as_question: Callable[[], Awaitable[Any]],
    ) -> Any:
        if not name or _is_spared(call):
            return await as_task()
        if is_question_id(name):
            with suppress(TaskNotFound):  # Another vendor's task may have an id of any form.
                return await as_question()
            return await as_task()
        try:
            return await as_task()
        except (TaskNotFound, UnsupportedOperation):
            # An outage must not show a stranger that the task exists.
            with suppress(TaskNotFound, Retryable):
                return await as_question()
            raise


def _is_spared(call: CallContext) -> bool:
    """An agent whose proof has ended is shown no question that is put to its user."""
    return call.proof.forwarded or bool(call.proof.lapse)


def position(task: t.Task) -> tuple[int, str]:
    """Return a task's place in a list, which has the greatest first."""
    return micros(task.status.timestamp) if task.status.timestamp else 0, task.id


class _Limit(Struct):
    limit: Annotated[int, Meta(ge=1, le=1000)] = 100


class _Given(Struct, rename="camel", forbid_unknown_fields=True):
    text: str | None = None
    data: Any = None
    message_id: str = ""
    question_id: str = ""


class InboxRoutes:
    """Serves `/inbox`. Being asked is enough here: the policy need not let a user call the agent.

    `own` is the service that lists the caller's own tasks, without the questions of others.
    """

    def __init__(self, pipeline: RequestPipeline, own: Service, questions: QuestionSource) -> None:
        self._pipeline, self._own, self._questions = pipeline, own, questions

    def routes(self) -> list[BaseRoute]:
        return [
            Route("/inbox", endpoint(self._list)),
            Route("/inbox/{id}", endpoint(self._answer), methods=["POST"]),
        ]

    async def _list(self, request: Request) -> Inbox:
        call, limit = await admitted(self._pipeline, request), read_query(request, _Limit).limit
        asked, is_whole = await self._questions.page(call, t.ListTasksRequest(page_size=limit))
        tasks, total = list(asked.tasks), asked.total_size
        for state in WAITING if self._may_call(call) else ():
            query = t.ListTasksRequest(status=state, page_size=min(limit, _LARGEST_PAGE))
            for _ in range(0, limit, _LARGEST_PAGE):
                page = await self._own.list_tasks(call, query)
                tasks += [task for task in page.tasks if task.status.state is state]
                if not page.next_page_token:
                    break
                query = replace(query, page_token=page.next_page_token)
            total += page.total_size
        tasks.sort(key=position, reverse=True)
        return Inbox([InboxEntry.of(task) for task in tasks[:limit]], total, not is_whole)

    async def _answer(self, request: Request) -> t.Task:
        call, settings = await admitted(self._pipeline, request), self._pipeline.settings
        given = await read_json(request, _Given, settings.max_body)
        parts = [] if given.text is None else [t.Part(text=given.text)]
        parts += [] if given.data is None else [t.Part(data=given.data)]
        if not parts:
            raise invalid("text", "an answer needs text or data")
        name = request.path_params["id"]
        message = t.Message(given.message_id or t.new_id(), t.Role.USER, parts, task_id=name)
        if given.question_id:
            message.metadata[QUESTION] = {"id": given.question_id}
        sent = t.SendRequest(message, configuration=t.SendConfiguration(return_immediately=True))
        check_request(call, sent, settings.max_id_length)
        if is_question_id(name) or not self._may_call(call):
            return await self._questions.answer(call, message)
        task: t.Task = (await self._pipeline.invoke(call, op.SEND, sent)).task
        return task

    def _may_call(self, call: CallContext) -> bool:
        guard = self._pipeline.guard
        return guard.audience == GATEWAY or guard.allows(call.caller, guard.audience)
