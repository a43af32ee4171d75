"""An agent's side of answers and callbacks. A gateway calls the routes here, and so may a user."""

import time

from starlette.requests import Request
from starlette.routing import BaseRoute, Route

from moot.protocol import types as t
from moot.protocol.callbacks import callback_id
from moot.protocol.codec import convert, dumps, loads
from moot.protocol.errors import NotFound
from moot.runtime.questions import Questions
from moot.runtime.worker import Worker
from moot.server.audit import OK, AuditEntry, clip
from moot.server.bindings import http
from moot.server.checks import check_request
from moot.server.endpoints import admitted, endpoint, operator_of, read_json
from moot.server.inspection import task_id_of
from moot.server.pipeline import RequestPipeline
from moot.server.service import CallContext, Service
from moot.server.waits.callbacks import NO_CALLBACK, Posted, Receipt, callback_route
from moot.server.waits.inbox import InboxRoutes
from moot.store.database import Statement
from moot.store.waits import WaitRow

_EXCERPT = 200  # characters of an answer in the audit trail
_AROUND_DATA = 3  # levels of JSON around a part's data
_GROWTH = 8  # JSON may spell one byte of a callback's body as six.


class AgentWaits:
    """Implements `QuestionSource` for one agent's store, and resolves its callbacks."""

    def __init__(self, worker: Worker, pipeline: RequestPipeline) -> None:
        self._worker, self._pipeline, self._settings = worker, pipeline, pipeline.settings
        self._questions = Questions(worker)

    def routes(self, own: Service) -> list[BaseRoute]:
        return [
            *InboxRoutes(self._pipeline, own, self).routes(),
            Route("/questions/list", endpoint(self._serve_page), methods=["POST"]),
            Route("/questions/answer", endpoint(self._serve_answer), methods=["POST"]),
            Route("/questions/{task}", endpoint(self._serve_get)),
            callback_route(self._settings, self._resolve_token),
            Route("/admin/callbacks", endpoint(self._serve_callback), methods=["POST"]),
        ]

    async def page(self, call: CallContext, request: t.ListTasksRequest) -> tuple[t.TaskPage, bool]:
        return self._pipeline.shown(call, await self._questions.page(call.caller, request)), True

    async def get(self, call: CallContext, name: str) -> t.Task:
        return self._pipeline.shown(call, await self._questions.get(call.caller, name))

    async def answer(self, call: CallContext, message: t.Message) -> t.Task:
        """Store an answer and its audit entry in one commit, so that neither is ever alone."""
        audit, caller, agent = self._pipeline.audit, call.caller, self._worker.runtime.name
        assert audit is not None

        def entry(row: WaitRow) -> Statement:
            said = message.text if message.data is None else dumps(message.data).decode()
            made = AuditEntry(time.time(), agent, "answer", OK, agent=agent, task=row.task_id)
            made.caller, made.user = clip(caller.name), clip(caller.on_behalf_of)
            made.credential, made.peer = clip(call.proof.credential), call.peer
            made.detail = clip(f"{row.id}: {said[:_EXCERPT]}")
            return audit.statement(made)

        task = await self._questions.answer(caller, message, entry)
        await audit.committed()
        return self._pipeline.shown(call, task)

    async def _serve_page(self, request: Request) -> t.TaskPage:
        call = await admitted(self._pipeline, request)
        query = await read_json(request, t.ListTasksRequest, self._settings.max_query)
        return (await self.page(call, query))[0]

    async def _serve_get(self, request: Request) -> t.Task:
        call = await admitted(self._pipeline, request)
        return await self.get(call, task_id_of(request, self._settings.max_id_length))

    async def _serve_answer(self, request: Request) -> t.Task:
        call = await admitted(self._pipeline, request)
        message = await read_json(request, t.Message, self._settings.max_body)
        check_request(call, t.SendRequest(message), self._settings.max_id_length)
        return await self.answer(call, message)

    async def _serve_callback(self, request: Request) -> Receipt:
        """A gateway passes on only the hash, which is no credential, so it must prove itself."""
        await operator_of(self._pipeline, request, named=True)
        body = await http.read_body(request, _GROWTH * self._settings.max_callback)
        asked = convert(loads(body, self._settings.max_nesting + _AROUND_DATA), Posted)
        return await self._resolve(asked.id, asked.parts)

    async def _resolve_token(self, agent: str, token: str, parts: list[t.Part]) -> Receipt:
        return await self._resolve(callback_id(token), parts)

    async def _resolve(self, wait_id: str, parts: list[t.Part]) -> Receipt:
        runtime, message = self._worker.runtime, dumps(t.Message(t.new_id(), t.Role.USER, parts))
        while (row := await runtime.waits.get(wait_id)) and row.terms is None:
            if row.resolution is not None:
                return Receipt("repeated", "This callback has come before, and nothing changed")
            if reason := row.why_closed(now := runtime.now()):
                return Receipt("late", f"This callback is too late: {reason}")
            if await runtime.waits.resolve(row, message, now):
                self._worker.woken(row.task_id)
                return Receipt("accepted", "This callback is stored")
        raise NotFound(NO_CALLBACK)
