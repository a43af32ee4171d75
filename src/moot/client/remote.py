"""Calls and streams from the agent that a card describes, with retries."""

import asyncio
import copy
from collections.abc import Mapping
from contextlib import aclosing
from functools import partial
from typing import Any

import httpx
from msgspec.structs import replace

from moot._utils.backoff import delays
from moot.client.blanking import ChunkBlanker
from moot.client.credentials import Credentials, UrlOrigin, withheld
from moot.client.retry import RetryState, never_ran
from moot.client.secrets import blanked, unquoted
from moot.client.streams.follower import FIRST_POLL, SLOWEST_POLL, Follower
from moot.client.transports.base import Transport, choose, reaches
from moot.client.transports.http import JsonRpcTransport, RestTransport
from moot.protocol import types as t
from moot.protocol.cards.model import GRPC, REST, Card
from moot.protocol.errors import (
    A2AError,
    Forbidden,
    InvalidRequest,
    Retryable,
    TimedOut,
    Unauthenticated,
)
from moot.protocol.extensions import DEDUPE
from moot.protocol.lifecycle import SETTLED, is_held, pause_of
from moot.protocol.operations import CREATE_PUSH, GET_TASK, SEND, STREAM, Operation
from moot.settings import Limits
from moot.telemetry import trace_headers

Headers = Mapping[str, str]


class Remote:
    """Makes typed calls to the agent that a card describes, over any binding.

    It raises only A2AError, and Unreachable only when it is certain that nothing was sent.

    `credentials` go only to `origin`, or to the chosen interface if none is given. With
    `retry=False`, a failure before the agent has accepted the request is raised at once. `exact` is
    for one of Moot's own services on A2A 1.0, whose card and answers need no checks. Its blocking
    send is cut short only by a stop, and is left for the caller to follow elsewhere. A
    `transport` takes the place of the usual one for the interface.
    """

    def __init__(
        self,
        card: Card,
        http: httpx.AsyncClient,
        settings: Limits,
        *,
        credentials: Credentials | None = None,
        origin: str = "",
        binding: str | None = None,
        version: str | None = None,
        retry: bool = True,
        exact: bool = False,
        transport: Transport | None = None,
    ) -> None:
        try:
            home = UrlOrigin.of(origin) if origin and credentials else None
        except ValueError as error:
            raise InvalidRequest(f"the credentials' origin is not valid: {error}") from None
        self.card = card
        self.interface = (
            card.supported_interfaces[0] if exact else choose(card, binding, version, home)
        )
        self._settings, self._retry, self._credentials = settings, retry, credentials
        self._exact, self._withheld, self._has_streamed = exact, "", False
        if home and not reaches(home, self.interface):
            self._credentials = None
            self._withheld = withheld(home, UrlOrigin.of(self.interface.url))
        self._transport = transport or self._connect(http, exact)

    def with_credentials(self, credentials: Credentials) -> "Remote":
        """Return a Remote that shares this one's connection, and has others in place of its own."""
        other = copy.copy(self)
        other._credentials = None if self._withheld else credentials
        return other

    def _connect(self, http: httpx.AsyncClient, exact: bool) -> Transport:
        if self.interface.protocol_binding == GRPC:
            from moot.client.transports.grpc import (
                GrpcTransport,  # Slow to import, and seldom needed.
            )

            return GrpcTransport(self.interface, self._settings)
        transport = RestTransport if self.interface.protocol_binding == REST else JsonRpcTransport
        return transport(self.interface, http, self._settings, exact)

    async def call(
        self, operation: Operation, request: Any, *, headers: Headers | None = None
    ) -> Any:
        """The operation's response. A blocking send gives a Message or a settled Task."""
        request = self._addressed(request)
        try:
            async with asyncio.timeout(self._settings.total_timeout):
                with unquoted(self._credentials):
                    response = await self._insist(operation, request, headers)
                    if operation is SEND and response.task is not None and not self._exact:
                        response = await self._settled(response, request, headers)
                    return blanked(self._credentials, response, ChunkBlanker())
        except TimeoutError:
            raise self._out_of_time() from None
        except (Unauthenticated, Forbidden) as error:
            raise self._explained(error) from None

    async def stream(
        self, operation: Operation, request: Any, *, headers: Headers | None = None
    ) -> t.Stream:
        """A Message; or a Task, then each later event once, in order, until the task settles."""
        request = self._addressed(request)
        follower = Follower(
            self._transport,
            self.card,
            self._settings,
            operation,
            request,
            partial(self._headers, headers),
            partial(self._may_retry, operation, request),
            replaying="last-event-id" in (headers or ()),
        )
        chunks = ChunkBlanker()
        deadline = asyncio.get_running_loop().time() + self._settings.total_timeout
        async with aclosing(follower.frames()) as frames:
            while True:
                try:
                    # A time-out held across the yield would cancel the caller's own code.
                    async with asyncio.timeout_at(deadline):
                        with unquoted(self._credentials):
                            batch = await anext(frames, None)
                except TimeoutError:
                    raise self._out_of_time() from None
                except (Unauthenticated, Forbidden) as error:
                    raise self._explained(error) from None
                if batch is None:
                    return
                self._has_streamed = True
                yield [
                    t.Frame(at, blanked(self._credentials, event, chunks)) for at, event in batch
                ]

    async def aclose(self) -> None:
        """Close what this Remote opened. The HTTP pool stays with its owner."""
        await self._transport.aclose()

    async def _insist(
        self, operation: Operation, request: Any, headers: Headers | None, *, accepted: bool = False
    ) -> Any:
        # An address that has streamed is not wrong, so its tasks can be polled across a restart.
        is_known = accepted or (operation is GET_TASK and self._has_streamed)
        retries = RetryState(self._settings, accepted=is_known)
        while True:
            try:
                return await self._transport.call(operation, request, await self._headers(headers))
            except Retryable as error:
                if not (accepted or self._may_retry(operation, request, error)):
                    raise
                await retries.wait(error)

    async def _settled(self, reply: Any, sent: t.SendRequest, headers: Headers | None) -> Any:
        configuration = sent.configuration or t.SendConfiguration()
        task = reply.task
        if configuration.return_immediately or task.status.state in SETTLED:
            return reply
        if not task.id or (task.status.state is t.TaskState.UNSPECIFIED and task.artifacts):
            return reply  # Asking again could tell no more.
        request = t.GetTaskRequest(task.id, configuration.history_length, sent.tenant)
        pauses = delays(FIRST_POLL, SLOWEST_POLL)
        while not (task.status.state in SETTLED or is_held(task)):
            if not self._retry and pause_of(task.metadata):
                break  # A gateway leaves it to its caller to follow a suspended task.
            await asyncio.sleep(next(pauses))
            task = await self._insist(GET_TASK, request, headers, accepted=True)
        return t.Event(task=task)

    def _may_retry(self, operation: Operation, request: Any, error: Retryable) -> bool:
        if not self._retry or isinstance(error, TimedOut):
            return False
        if never_ran(error):
            return True
        if operation in (SEND, STREAM):
            return self.card.extension(DEDUPE) is not None
        return operation is not CREATE_PUSH or bool(request.id)

    async def _headers(self, given: Headers | None) -> Headers:
        headers = {**trace_headers(), **(await self._credentials() if self._credentials else {})}
        if given:
            headers.update(given)
        headers["a2a-version"] = self.interface.protocol_version
        if "a2a-extensions" in headers and self.interface.protocol_version == "0.3":
            headers["x-a2a-extensions"] = headers["a2a-extensions"]
        return headers

    def _addressed(self, request: Any) -> Any:
        tenant = self.interface.tenant
        configuration = getattr(request, "configuration", None)
        if configuration and (push := configuration.task_push_notification_config):
            push = replace(push, tenant=tenant)
            configuration = replace(configuration, task_push_notification_config=push)
            request = replace(request, configuration=configuration)
        return request if request.tenant == tenant else replace(request, tenant=tenant)

    def _out_of_time(self) -> TimedOut:
        seconds = self._settings.total_timeout
        return TimedOut(f"{self.card.name[:80]!r} did not finish within {seconds:g} s")

    def _explained(self, error: A2AError) -> A2AError:
        return type(error)(f"{error} ({self._withheld})") if self._withheld else error
