"""Takes every request from its binding to its service.

A binding calls `admit`, which authenticates and rate-limits the caller before the body is read. It
then calls `invoke`, which runs the checks in order, finds the service, calls it and adds the
outcome to the audit trail.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing
from copy import copy
from functools import partial
from typing import Any, TypeVar

from moot.client.transports.in_flight import InFlight, current_transfer
from moot.protocol.cards.model import JSONRPC
from moot.protocol.errors import A2AError, Busy, Forbidden, Revoked
from moot.protocol.files import has_urls, with_urls
from moot.protocol.operations import GET_TASK, LIST_TASKS, Operation
from moot.protocol.types import Event, Part, Stream
from moot.server.audit import OK, Audit, AuditEntry, clip
from moot.server.checks import check_capabilities, check_request
from moot.server.errors import presentable
from moot.server.service import CallContext, Service
from moot.settings import GATEWAY, Settings
from moot.telemetry import Telemetry, prolonged
from moot.trust.callers import Caller
from moot.trust.guard import Guard, authorization, forbidden
from moot.trust.token_verification import LapsedProof, RevokedCaller

T = TypeVar("T")
Resolver = Callable[[CallContext], Awaitable[Service]]
Check = Callable[[CallContext, Any], None]
Wrapper = Callable[[Operation, Awaitable[Any]], Awaitable[Any]]
Opener = Callable[[CallContext, Any], Awaitable[Stream]]

_MOST_CALLERS = 100_000
# An agent has stored a message within this many seconds. From then on it is its task's, and a
# blocking send that kept its room could hold up the calls that the task makes.
_INTAKE = 0.5


class RateLimiter:
    """Keeps a token bucket for each caller, which holds one second's worth of requests."""

    def __init__(self, per_second: float, setting: str = "rate") -> None:
        self._rate, self._setting = per_second, setting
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
                f"More than {self._rate:g} requests a second ({self._setting}); slow down",
                retry_after=(1 - level) / self._rate,
            )
        if len(self._buckets) >= _MOST_CALLERS:
            self._buckets.clear()
        self._buckets[who] = level - 1, now


class RequestPipeline:
    """Authenticates, limits, checks and audits requests, and hides unexpected errors.

    Args:
        settings: The service's settings, which hold its limits.
        guard: Verifies credentials and applies the policy.
        resolve: Returns the service that a request is for.
        telemetry: Takes the requests' spans and metrics.
        audit: Takes an entry for each request. Without it, nothing is audited.
        checks: Run in order before the pipeline's own checks. Each raises A2AError to refuse.
        wrap: Is given each call of the service to await. A gateway's drain uses this.
    """

    def __init__(
        self,
        settings: Settings,
        guard: Guard,
        resolve: Resolver,
        *,
        telemetry: Telemetry | None = None,
        audit: Audit | None = None,
        checks: Sequence[Check] = (),
        wrap: Wrapper | None = None,
    ) -> None:
        self.settings, self.guard = settings, guard
        self.telemetry, self.audit = telemetry or Telemetry(), audit
        self.in_flight = InFlight(settings, is_gateway=guard.audience == GATEWAY)
        self.streams = 0
        # This gives a response's `url` part as its caller is to see it.
        self.link: Callable[[CallContext, Part], Part] = lambda call, part: part
        self._invoked = 0
        self._resolve, self._wrap = resolve, wrap
        self._checks: tuple[Check, ...] = (*checks, self._check_policy, self._check_fields)
        self._rates = RateLimiter(settings.rate)

    async def admit(self, call: CallContext, *, token_only: bool = False) -> None:
        """Authenticate and rate-limit the caller, and note on `call` who it is.

        Args:
            call: The request's headers and certificate.
            token_only: Accept a token alone, as when an agent asks for its first certificate.

        Raises:
            A2AError: The credentials are refused, or the caller is over its rate.
        """
        try:
            try:
                if token_only:
                    call.proof = await self.guard.prove_token(authorization(call.headers))
                else:
                    call.proof = await self.guard.prove(call.headers, call.certificate)
            except LapsedProof as lapsed:
                if call.binding != JSONRPC:  # There, `check_request` lets it wind its tasks up.
                    raise
                call.proof = lapsed.proof
            call.caller = caller = call.proof.caller
            self._rates.take((caller.issuer, caller.subject))
            if transfer := current_transfer.get():
                transfer.holder = _holder(caller, call.peer)
        except A2AError as error:
            self.telemetry.refused(error)
            self.refused(call, error, "admit")
            raise

    async def identify(self, call: CallContext) -> str:
        """Return whose share of the bytes in flight a request takes, before it is admitted."""
        try:
            return _holder(
                (await self.guard.prove(call.headers, call.certificate)).caller, call.peer
            )
        except A2AError:
            return ""

    async def invoke(self, call: CallContext, operation: Operation, request: Any) -> Any:
        """Check an admitted request and pass it to its service.

        Returns:
            The operation's response, or a stream if the operation streams.

        Raises:
            A2AError: A check or the service refused the request, or something failed.
        """
        with self.telemetry.request(operation.name, call.binding, call.headers) as current:
            # This outcome stands if the caller goes away before the service answers.
            entry = self._entry(call, operation.name, "CANCELLED")
            entry.trace, entry.task = current.trace_id, clip(_task(request))
            self._invoked += 1
            try:
                for check in self._checks:
                    check(call, request)
                service = await self._resolve(call)
                check_capabilities(call, operation, request, service.card)
                work = self._call_service(service, call, operation, request, entry)
                response = await (self._wrap(operation, work) if self._wrap else work)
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
                self._invoked -= 1
                if self.audit and not call.proof.forwarded:  # The gateway records those.
                    entry.agent = entry.agent or clip(self._agent(call))
                    self.audit.add(entry, is_read=operation is GET_TASK or operation is LIST_TASKS)

    async def wait_until_idle(self, timeout: float) -> None:
        """Wait until every request has ended, and so has its audit entry, or `timeout` is up."""
        give_up = time.monotonic() + timeout
        while self._invoked and time.monotonic() < give_up:
            await asyncio.sleep(0.01)

    def accepted(self, call: CallContext, event: str, detail: str = "") -> None:
        """Add a request that is not an A2A operation to the audit trail, under the name `event`."""
        if self.audit:
            entry = self._entry(call, event, OK)
            entry.detail = detail
            self.audit.add(entry)

    def refused(self, call: CallContext, error: A2AError, event: str) -> None:
        """Add a refusal to the audit trail, under the name `event`."""
        if self.audit:
            if isinstance(error, RevokedCaller):
                call = copy(call)  # The request itself stays unauthenticated.
                call.proof, call.caller = error.proof, error.proof.caller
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
            clip(caller.name) if caller.issuer else "",
            clip(caller.on_behalf_of),
            clip(self._agent(call)),
            credential=clip(call.proof.credential),
            peer=call.peer,
        )

    def _agent(self, call: CallContext) -> str:
        """Return the name of the agent that is called, which is empty for the router.

        An agent ignores the tenant that a request names.
        """
        if self.guard.audience != GATEWAY:
            return self.guard.audience
        return call.reached or call.agent.partition("@")[0]

    def _check_policy(self, call: CallContext, request: Any = None) -> None:
        if (agent := self._agent(call)) and not self.guard.allows(call.caller, agent):
            raise forbidden(call.caller, f"call {agent[:100]!r}")

    def _check_fields(self, call: CallContext, request: Any) -> None:
        check_request(call, request, self.settings.max_id_length)

    def _check_again(self, call: CallContext) -> None:
        """A request outlives the check at its start, but not a revocation or a new policy."""
        if self.guard.keyring.revokes(call.proof):
            raise Revoked
        self._check_policy(call)

    def _check_stream(self, call: CallContext, opening: AuditEntry) -> None:
        try:
            self._check_again(call)
        except A2AError as error:
            self.refused(call, error, opening.event)
            raise

    async def _call_service(
        self,
        service: Service,
        call: CallContext,
        operation: Operation,
        request: Any,
        entry: AuditEntry,
    ) -> Any:
        method, keyring = getattr(service, operation.method), self.guard.keyring
        transfer = current_transfer.get()
        if transfer and transfer.is_large and self.guard.audience != GATEWAY:
            asyncio.get_running_loop().call_later(_INTAKE, transfer.passed_on)
        if operation.streams:
            return await self._open(method, call, request, entry)
        response = await method(call, request)
        if self.guard.keyring is not keyring:  # A blocking send can last as long as its task.
            self._check_again(call)
        return self.shown(call, response) if has_urls(response) else response

    def shown(self, call: CallContext, value: T) -> T:
        """Return a wire value with its links made the caller's."""
        return with_urls(value, partial(self.link, call))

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
                        if has_urls(frames):
                            frames = self.shown(call, frames)
                        yield frames
            except Exception as error:
                raise presentable(error) from None
            finally:
                self.streams -= 1


def _holder(caller: Caller, peer: str) -> str:
    """Callers that have no name are told apart by their address, without gRPC's port."""
    if caller.issuer:
        return f"{caller.name} {caller.on_behalf_of}"
    return peer.rpartition(":")[0].partition(":")[2] if peer.startswith("ipv") else peer


def _task(request: Any) -> str:
    """The task that a request is about, if it names one."""
    about = getattr(request, "message", request)
    return str(getattr(about, "task_id", "") or getattr(about, "id", ""))
