"""The public client."""

import asyncio
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from pathlib import Path
from typing import Any, Self

from msgspec.structs import replace

from moot import settings
from moot.client.cards import check_url, fetch_card
from moot.client.credentials import static
from moot.client.remote import Remote
from moot.client.reply import Reply
from moot.client.retry import RetryState
from moot.client.transports.base import binding_named, version_named
from moot.client.transports.pool import open_http
from moot.protocol import codec, operations
from moot.protocol import types as t
from moot.protocol.cards.fields import load_document
from moot.protocol.cards.model import Card
from moot.protocol.cards.reader import read_card
from moot.protocol.errors import (
    InvalidAgentResponse,
    InvalidParams,
    Retryable,
    TimedOut,
    UnsupportedOperation,
    UsageError,
)
from moot.protocol.extensions import BUDGET
from moot.protocol.lifecycle import ENDED

Keys = Mapping[str, Any] | Sequence[Mapping[str, Any]]
_BUDGET_KEYS = ("seconds", "depth", "calls", "tokens")


class Client:
    """Calls any A2A agent, given its base URL or its card's.

        async with Client("https://agent.example") as agent:
            print((await agent.send("hello")).text)

    `token` and `headers` go only to the origin of `url`. With `keys` (a JWKS, or JWKs), a card
    that none of them signed is refused. `timeout` bounds each call or stream, in seconds.
    `ca` is a PEM file of further authorities to trust; `cert` one with a certificate and its key.
    """

    def __init__(
        self,
        url: str,
        *,
        token: str | None = None,
        headers: Mapping[str, str] | None = None,
        binding: str | None = None,
        version: str | None = None,
        keys: Keys | None = None,
        timeout: float | None = None,
        ca: str | Path | None = None,
        cert: str | Path | None = None,
    ) -> None:
        if binding and not binding_named(binding):
            raise UsageError(settings.unknown_name("binding", binding, ("jsonrpc", "rest", "grpc")))
        if version and not version_named(version):
            raise UsageError(settings.unknown_name("A2A version", version, ("1.0", "0.3")))
        if timeout is not None and not timeout > 0:
            raise UsageError("timeout must be a number of seconds above 0")
        self.url = str(check_url(url))
        secrets = dict(headers or {})
        if token:
            secrets["authorization"] = f"Bearer {token.strip()}"
        self._credentials = static(secrets) if secrets else None
        self._binding, self._version = binding, version
        self._keys = None if keys is None else _jwks(keys)
        self._settings = settings.load(
            total_timeout=timeout, tls_ca=ca and str(ca), tls_cert=cert and str(cert)
        )
        self._http = open_http(self._settings)
        self._discovering = asyncio.Lock()
        self._card: Card | None = None
        self._remote: Remote | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        if self._remote is not None:
            await self._remote.aclose()
        await self._http.aclose()

    async def card(self) -> Card:
        """The agent's card, in A2A 1.0 form. It is fetched once."""
        async with self._discovering:
            if self._card is None:
                self._card = await self._discover()
            return self._card

    async def send(
        self,
        content: Any,
        *,
        skill: str | None = None,
        task_id: str | None = None,
        context_id: str | None = None,
        message_id: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        budget: Mapping[str, float] | None = None,
        wait: bool = True,
    ) -> Reply:
        """Send text, JSON, bytes or Parts, and wait until the task ends or asks a question.

        A task that failed is a Reply like any other: look at its `state`. `budget` limits the
        task's whole tree of calls, by `seconds`, `depth`, `calls` and `tokens`.
        """
        message = _message(content, skill, task_id, context_id, message_id, metadata)
        configuration = t.SendConfiguration(return_immediately=not wait)
        request = t.SendRequest(message, configuration, _budget(budget))
        remote = await self._connect()
        event = await remote.call(operations.SEND, request)
        return Reply.of(event.task or event.message, remote.card.name)

    async def stream(
        self,
        content: Any,
        *,
        skill: str | None = None,
        task_id: str | None = None,
        context_id: str | None = None,
        message_id: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        budget: Mapping[str, float] | None = None,
    ) -> AsyncGenerator[t.Event, None]:
        """Like `send`, but gives the task and then each event once, in order."""
        message = _message(content, skill, task_id, context_id, message_id, metadata)
        request = t.SendRequest(message, metadata=_budget(budget))
        remote = await self._connect()
        async with aclosing(remote.stream(operations.STREAM, request)) as stream:
            async for batch in stream:
                for frame in batch:
                    yield frame.event

    async def subscribe(self, task_id: str) -> AsyncGenerator[t.Event, None]:
        """The task as it stands, then each event until it ends or next asks a question."""
        remote = await self._connect()
        request, batch = t.SubscribeRequest(task_id), None
        try:
            async with aclosing(remote.stream(operations.SUBSCRIBE, request)) as stream:
                async for batch in stream:
                    for frame in batch:
                        yield frame.event
        except (UnsupportedOperation, InvalidParams):
            # A2A refuses a task that has ended, which any task may just have done.
            if batch or (task := await self.get(task_id)).status.state not in ENDED:
                raise
            yield t.Event(task=task)

    async def get(self, task_id: str) -> t.Task:
        remote = await self._connect()
        task: t.Task = await remote.call(operations.GET_TASK, t.GetTaskRequest(task_id))
        return task

    async def cancel(self, task_id: str) -> t.Task:
        remote = await self._connect()
        task: t.Task = await remote.call(operations.CANCEL, t.CancelRequest(task_id))
        return task

    async def tasks(
        self, *, context_id: str | None = None, state: t.TaskState | str | None = None
    ) -> AsyncGenerator[t.Task, None]:
        """The caller's tasks, newest first and without their artifacts."""
        request = t.ListTasksRequest(context_id or "", _state(state))
        remote = await self._connect()
        tokens = set()
        while True:
            page = await remote.call(operations.LIST_TASKS, request)
            if page.next_page_token in tokens:
                raise InvalidAgentResponse("the agent's pages of tasks go round in a circle")
            for task in page.tasks:
                yield task
            if not page.next_page_token:
                return
            tokens.add(page.next_page_token)
            request = replace(request, page_token=page.next_page_token)

    async def _connect(self) -> Remote:
        card = await self.card()
        if self._remote is None:
            self._remote = Remote(
                card,
                self._http,
                self._settings,
                credentials=self._credentials,
                origin=self.url,
                binding=self._binding,
                version=self._version,
            )
        return self._remote

    async def _discover(self) -> Card:
        limits = self._settings
        brief = min(limits.reconnect_timeout, limits.total_timeout)
        retries = RetryState(replace(limits, reconnect_timeout=brief))
        fetched = None
        while fetched is None:
            try:
                fetched = await fetch_card(
                    self._http, self.url, settings=limits, credentials=self._credentials
                )
            except TimedOut:
                raise
            except Retryable as error:
                await retries.wait(error)
        document: bytes | dict[str, Any] = fetched.raw
        if self._keys is not None:
            from moot.trust.signing import verify_card  # Slow to import, and often not needed.

            document = verify_card(load_document(fetched.raw), self._keys).document
        return read_card(document, fetched.url)[0]


def _budget(limits: Mapping[str, float] | None) -> dict[str, Any]:
    for key in limits or ():
        if key not in _BUDGET_KEYS:
            raise UsageError(settings.unknown_name("budget key", key, _BUDGET_KEYS))
    return {BUDGET: dict(limits)} if limits else {}


def _jwks(keys: Any) -> list[dict[str, Any]]:
    listed = keys.get("keys", [keys]) if isinstance(keys, Mapping) else keys
    if not isinstance(listed, Sequence) or not all(isinstance(key, Mapping) for key in listed):
        raise UsageError("keys must be a JWKS, a JWK or a list of JWKs, as decoded JSON")
    return [dict(key) for key in listed]


def _state(state: t.TaskState | str | None) -> t.TaskState:
    if not state:
        return t.TaskState.UNSPECIFIED
    for known in t.TaskState:
        if state in (known, known.label):
            return known
    raise UsageError(settings.unknown_name("state", state, (each.label for each in t.TaskState)))


def _message(
    content: Any,
    skill: str | None,
    task_id: str | None,
    context_id: str | None,
    message_id: str | None,
    metadata: Mapping[str, Any] | None,
) -> t.Message:
    try:
        base = content if isinstance(content, t.Message) else None
        base = base or t.Message(t.new_id(), t.Role.USER, t.to_parts(content))
        message = replace(
            base,
            role=t.Role.USER,
            message_id=message_id or base.message_id,
            task_id=task_id or base.task_id,
            context_id=context_id or base.context_id,
            metadata={**base.metadata, **(metadata or {}), **({"skill": skill} if skill else {})},
        )
        codec.dumps(message)
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"a message must be text, bytes, JSON or Parts: {error}") from None
    return message
