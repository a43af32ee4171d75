"""What happens to every request between its binding and its service."""

import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from typing import Any

from moot.protocol.errors import A2AError, Busy, Forbidden, Unauthenticated
from moot.protocol.operations import GET_TASK, LIST_TASKS, Operation
from moot.protocol.types import Event, Stream
from moot.server.audit import OK, Audit, AuditEntry, clip
from moot.server.binding import presentable
from moot.server.checks import check_capabilities, check_request
from moot.server.service import CallContext, Service
from moot.settings import GATEWAY, Settings
from moot.telemetry import Telemetry, prolonged
from moot.trust.guard import Guard, authorization, forbidden

Resolver = Callable[[CallContext], Awaitable[Service]]
Opener = Callable[[CallContext, Any], Awaitable[Stream]]

_MOST_CALLERS = 100_000


class Rates:
    """A token bucket for each caller, holding one second's worth."""

    def __init__(self, per_second: float) -> None:
        self._rate = per_second
        self._size = max(per_second, 1)
        self._buckets: dict[tuple[str, str], tuple[float, float]] = {}

    def take(self, who: tuple[str, str]) -> None:
        if not self._rate:
            return
        now = time.monotonic()
        level, then = self._buckets.get(who, (self._size, now))
        level = min(level + (now - then) * self._rate, self._size)
        if level < 1:
            raise Busy(
                f"More than {self._rate:g} requests a second (rate); slow down",
                retry_after=(1 - level) / self._rate,
            )
        if len(self._buckets) >= _MOST_CALLERS:
            self._buckets.clear()
        self._buckets[who] = level - 1, now


class RequestPipeline:
    """The bindings' Front: authenticates, limits, checks, audits, and hides unexpected errors."""

    def __init__(
        self,
        settings: Settings,
        guard: Guard,
        resolve: Resolver,
        telemetry: Telemetry | None = None,
    ) -> None:
        self.telemetry = telemetry or Telemetry()
        self.settings, self.guard = settings, guard
        self.streams = 0
        self.audit: Audit | None = None
        self._resolve = resolve
        self._rates = Rates(settings.rate)

    async def admit(self, call: CallContext, *, token_only: bool = False) -> None:
        """`token_only` is for the request by which an agent gets its certificate."""
        try:
            if token_only:
                call.proof = await self.guard.prove_token(authorization(call.headers))
            else:
                call.proof = await self.guard.prove(call.headers, call.certificate)
            call.caller = caller = call.proof.caller
            self._rates.take((caller.issuer, caller.subject))
        except A2AError as error:
            self.telemetry.refused(error)
            self.refused(call, error, "admit")
            raise

    async def invoke(self, call: CallContext, operation: Operation, request: Any) -> Any:
        with self.telemetry.request(operation.name, call.binding, call.headers) as current:
            entry = self._entry(call, operation.name, "CANCELLED")  # unless the caller stays
            entry.trace, entry.task = current.trace_id, clip(_task(request))
            try:
                response = await self._run(call, operation, request, entry)
                entry.outcome = OK
                if type(response) is Event and response.task is not None:
                    entry.task = clip(response.task.id)
                return response
            except Exception as caught:
                error = presentable(caught)
                entry.outcome = error.reason
                if isinstance(error, Forbidden):  # Other errors may quote the message.
                    entry.detail = clip(str(error))
                raise error from None
            finally:
                if self.audit and not call.proof.forwarded:  # The gateway records those.
                    entry.agent = entry.agent or clip(self._agent(call))
                    self.audit.add(entry, is_read=operation is GET_TASK or operation is LIST_TASKS)

    def refused(self, call: CallContext, error: A2AError, event: str) -> None:
        if self.audit:
            entry = self._entry(call, clip(event), error.reason)
            entry.detail = clip(str(error))
            entry.trace = clip(call.headers.get("traceparent", "")[3:35])
            self.audit.add(entry)

    def _entry(self, call: CallContext, event: str, outcome: str) -> AuditEntry:
        caller = call.caller
        return AuditEntry(
            time.time(),
            self.guard.audience,
            event,
            outcome,
            caller.name if caller.issuer else "",
            caller.on_behalf_of,
            clip(self._agent(call)),
            credential=clip(call.proof.credential),
            peer=call.peer,
        )

    def _agent(self, call: CallContext) -> str:
        """Whom the call is for; empty for the router. An agent ignores the tenant that is named."""
        if self.guard.audience != GATEWAY:
            return self.guard.audience
        return call.reached or call.agent.partition("@")[0]

    def _authorise(self, call: CallContext) -> None:
        if (agent := self._agent(call)) and not self.guard.allows(call.caller, agent):
            raise forbidden(call.caller, f"call {agent[:100]!r}")

    def _check_again(self, call: CallContext) -> None:
        """A request outlives the check at its start, but not a revocation or a new policy."""
        if self.guard.keyring.revokes(call.proof):
            raise Unauthenticated("The credentials have been revoked")
        self._authorise(call)

    def _check_stream(self, call: CallContext, opening: AuditEntry) -> None:
        try:
            self._check_again(call)
        except A2AError as error:
            self.refused(call, error, opening.event)
            raise

    async def _run(
        self, call: CallContext, operation: Operation, request: Any, entry: AuditEntry
    ) -> Any:
        self._authorise(call)
        check_request(call, request, self.settings.max_id_length)
        service = await self._resolve(call)
        check_capabilities(call, operation, request, service.card)
        method, keyring = getattr(service, operation.method), self.guard.keyring
        if operation.streams:
            return await self._open(method, call, request, entry)
        response = await method(call, request)
        if self.guard.keyring is not keyring:  # A blocking send can last as long as its task.
            self._check_again(call)
        return response

    async def _open(
        self, method: Opener, call: CallContext, request: Any, entry: AuditEntry
    ) -> Stream:
        if self.streams >= self.settings.max_streams:
            raise Busy("Too many streams are open (max_streams); try again later")
        stream = self._counted(method, call, request, entry)
        await anext(stream)
        return stream

    async def _counted(
        self, method: Opener, call: CallContext, request: Any, entry: AuditEntry
    ) -> Stream:
        self.streams += 1
        keyring = self.guard.keyring
        with prolonged():
            try:
                async with aclosing(await method(call, request)) as stream:
                    # Taken by `_open`: only a generator that has begun cleans up when it is closed.
                    yield []
                    async for frames in stream:
                        if self.guard.keyring is not keyring:
                            keyring = self.guard.keyring
                            self._check_stream(call, entry)
                        if not entry.task and frames and (task := frames[0].event.task):
                            entry.task = clip(task.id)  # Entries wait a moment to be stored.
                        yield frames
            except Exception as error:
                raise presentable(error) from None
            finally:
                self.streams -= 1


def _task(request: Any) -> str:
    """The task that a request is about, if it names one."""
    about = getattr(request, "message", request)
    return str(getattr(about, "task_id", "") or getattr(about, "id", ""))
