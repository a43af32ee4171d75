"""Defines `Client`, with which programs call an agent."""

import asyncio
import os
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from pathlib import Path
from typing import Any, Self

from msgspec.structs import replace

from moot import settings
from moot.client.attachments import Attachments
from moot.client.cards import check_url, fetch_card
from moot.client.credentials import Token, bearer, static
from moot.client.files import Content, described, save
from moot.client.narrowing import Narrowed
from moot.client.remote import Remote
from moot.client.reply import Reply
from moot.client.retry import RetryState
from moot.client.transports.base import binding_named, version_named
from moot.client.transports.pool import open_http
from moot.protocol import codec, operations
from moot.protocol import types as t
from moot.protocol.cards.fields import load_document
from moot.protocol.cards.model import GRPC, Card
from moot.protocol.cards.reader import read_card
from moot.protocol.errors import (
    InvalidAgentResponse,
    InvalidParams,
    Retryable,
    TimedOut,
    UnsupportedOperation,
    UsageError,
)
from moot.protocol.extensions import BUDGET, QUESTION
from moot.protocol.lifecycle import ENDED, question_of

Keys = Mapping[str, Any] | Sequence[Mapping[str, Any]]
_MOST_QUESTIONS = 10_000
_BUDGET_KEYS = ("seconds", "depth", "calls", "tokens")


class Client:
    """A client for any A2A agent, over JSON-RPC, REST or gRPC.

        async with Client("https://agent.example") as agent:
            print((await agent.send("hello")).text)

    It connects on first use. Use it with `async with`, or call `aclose` when you are done.

    Args:
        url: The agent's base URL, or the URL of its card.
        token: A bearer token, or an async function that gives one for each request. It is sent
            only to the origin of `url`. One from `moot token` is first narrowed to that service.
        headers: Further request headers. They too are sent only to the origin of `url`.
        binding: One of "jsonrpc", "rest" and "grpc". By default it is chosen from the card.
        version: The A2A version, "1.0" or "0.3". By default it is chosen from the card.
        keys: A JWKS, a JWK or a list of JWKs. A card that none of them signed is refused.
        timeout: The most seconds that one call or one stream may take.
        ca: A PEM file of further certificate authorities to trust.
        cert: A PEM file with a client certificate and its key.

    Raises:
        UsageError: An argument, or a `MOOT_*` variable, is not valid.
    """

    def __init__(
        self,
        url: str,
        *,
        token: Token | None = None,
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
        self._given = static(headers) if headers else None
        if token:
            self._given = bearer(token, headers or {})
        self._binding, self._version = binding, version
        self._keys = None if keys is None else _jwks(keys)
        self._settings = settings.load(
            total_timeout=timeout, tls_ca=ca and str(ca), tls_cert=cert and str(cert)
        )
        self._http = open_http(self._settings)
        self._credentials = Narrowed(self._given, self._http, self.url) if self._given else None
        is_binary = binding_named(binding or "") == GRPC and version_named(version or "1") == "1.0"
        self._files = Attachments(
            self._http, self.url, self._credentials, self._settings, is_binary=is_binary
        )
        self._discovering = asyncio.Lock()
        self._card: Card | None = None
        self._remote: Remote | None = None
        self._questions: dict[str, str] = {}  # by task, the id of the latest that it has seen

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Close the client's connections. Tasks that it opened keep running."""
        if self._remote is not None:
            await self._remote.aclose()
        await self._http.aclose()

    async def card(self) -> Card:
        """Fetch the agent's card. Later calls return the same card without a request.

        Returns:
            The card in its A2A 1.0 form, whichever version the agent serves.

        Raises:
            BadCard: The card cannot be read, or none of the client's `keys` signed it.
            A2AError: The card could not be fetched.
        """
        async with self._discovering:
            if self._card is None:
                self._card = await self._discover()
            return self._card

    async def upload(self, content: Content, name: str = "", *, media_type: str = "") -> t.Part:
        """Send a file to a Moot agent or gateway as a stream.

        Args:
            content: A `pathlib.Path`, bytes, an open file, or a plain or async iterable of bytes.
            name: The file's name. By default it is that of the path.
            media_type: The media type. By default the name suggests it.

        Returns:
            A part that links to the file. Any number of messages may hold it until it expires.

        Raises:
            UsageError: The content is of another kind, or its path cannot be read.
            TooLarge: The file is over the service's `max_file`.
            A2AError: The agent takes no uploads, refused this one or could not be reached.
        """
        return await self._files.upload(content, described(content, name, media_type))

    async def download(self, file: t.Part, path: str | os.PathLike[str]) -> Path:
        """Save a file of a reply or a task, as a stream. A cut connection is taken up again.

        Args:
            file: A part with `bytes`, or with a link of this client's agent or mesh.
            path: The path to write. A file that is there is replaced once the new one is whole.

        Returns:
            The path.

        Raises:
            UsageError: The part is no such file, or the path cannot be written.
            Forbidden: The link has expired. Reading the task again gives a new one.
            A2AError: The file is not there, or could not be fetched.
        """
        await save(self._files.fetch(file), Path(path))
        return Path(path)

    async def send(
        self,
        content: Any,
        *,
        skill: str | None = None,
        task_id: str | None = None,
        question_id: str | None = None,
        context_id: str | None = None,
        message_id: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        budget: Mapping[str, float] | None = None,
        wait: bool = True,
    ) -> Reply:
        """Send a message, and wait until its task ends, asks a question or is held.

        Args:
            content: What to send: text, bytes, a JSON value, a Part, a `pathlib.Path`, a list of
                those with a Part or a Path in it, or a Message. Large files are uploaded first.
            skill: The id of the skill to use. Without it, the agent chooses one.
            task_id: The id of a waiting task, when this message answers its question.
            question_id: The id of the question that this answers. By default it is the latest that
                this client has seen of the task. An answer to an earlier question is refused.
            context_id: The id of an earlier conversation to continue.
            message_id: The message's id, which is new by default. A Moot agent answers a repeated
                id with the same task.
            metadata: Further values for the message's metadata.
            budget: Limits for the task's whole tree of calls, under the keys `seconds`, `depth`,
                `calls` and `tokens`.
            wait: If False, return as soon as the agent has accepted the task.

        Returns:
            The agent's reply. A task that failed raises nothing, so check the reply's `state`.

        Raises:
            UsageError: The content cannot be sent as JSON, or the budget has an unknown key.
            BadCard: The agent's card cannot be used.
            A2AError: The agent refused the request, could not be reached or did not answer in time.
        """
        content = await self._files.attached(content)
        message = _message(content, skill, task_id, context_id, message_id, metadata)
        self._name_question(message, question_id)
        configuration = t.SendConfiguration(return_immediately=not wait)
        request = t.SendRequest(message, configuration, _budget(budget))
        remote = await self._connect()
        event = await remote.call(operations.SEND, request)
        self._note_question(event)
        return Reply.of(event.task or event.message, remote.card.name)

    async def stream(
        self,
        content: Any,
        *,
        skill: str | None = None,
        task_id: str | None = None,
        question_id: str | None = None,
        context_id: str | None = None,
        message_id: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        budget: Mapping[str, float] | None = None,
    ) -> AsyncGenerator[t.Event, None]:
        """Send a message, and follow its task until it ends or asks a question.

        Args:
            content: What to send: text, bytes, a JSON value, a Part, a `pathlib.Path`, a list of
                those with a Part or a Path in it, or a Message. Large files are uploaded first.
            skill: The id of the skill to use. Without it, the agent chooses one.
            task_id: The id of a waiting task, when this message answers its question.
            question_id: The id of the question that this answers. By default it is the latest that
                this client has seen of the task. An answer to an earlier question is refused.
            context_id: The id of an earlier conversation to continue.
            message_id: The message's id, which is new by default. A Moot agent answers a repeated
                id with the same task.
            metadata: Further values for the message's metadata.
            budget: Limits for the task's whole tree of calls, under the keys `seconds`, `depth`,
                `calls` and `tokens`.

        Yields:
            The task, and then each of its events once, in order. An agent that answers without
            opening a task gives one event, which holds its message.

        Raises:
            UsageError: The content cannot be sent as JSON, or the budget has an unknown key.
            BadCard: The agent's card cannot be used.
            A2AError: The agent refused the request, could not be reached or did not answer in time.
        """
        content = await self._files.attached(content)
        message = _message(content, skill, task_id, context_id, message_id, metadata)
        self._name_question(message, question_id)
        request = t.SendRequest(message, metadata=_budget(budget))
        remote = await self._connect()
        async with aclosing(remote.stream(operations.STREAM, request)) as stream:
            async for batch in stream:
                for frame in batch:
                    yield self._note_question(frame.event)

    async def subscribe(self, task_id: str) -> AsyncGenerator[t.Event, None]:
        """Follow an existing task until it ends or next asks a question.

        Args:
            task_id: The id of the task.

        Yields:
            The task as it stands, and then each later event. A task that has already ended gives
            only the first.

        Raises:
            TaskNotFound: The agent has no such task for this caller.
            BadCard: The agent's card cannot be used.
            A2AError: The agent refused the request, could not be reached or did not answer in time.
        """
        remote = await self._connect()
        request, batch = t.SubscribeRequest(task_id), None
        try:
            async with aclosing(remote.stream(operations.SUBSCRIBE, request)) as stream:
                async for batch in stream:
                    for frame in batch:
                        yield self._note_question(frame.event)
        except (UnsupportedOperation, InvalidParams):
            # A2A refuses a task that has ended, which any task may just have done.
            if batch or (task := await self.get(task_id)).status.state not in ENDED:
                raise
            yield t.Event(task=task)

    async def get(self, task_id: str) -> t.Task:
        """Fetch a task as it stands.

        Args:
            task_id: The id of the task.

        Returns:
            The task, with its status, artifacts and history.

        Raises:
            TaskNotFound: The agent has no such task for this caller.
            BadCard: The agent's card cannot be used.
            A2AError: The agent refused the request, could not be reached or did not answer in time.
        """
        remote = await self._connect()
        task: t.Task = await remote.call(operations.GET_TASK, t.GetTaskRequest(task_id))
        self._note_question(t.Event(task))
        return task

    async def cancel(self, task_id: str) -> t.Task:
        """Ask the agent to cancel a task.

        Args:
            task_id: The id of the task.

        Returns:
            The task as it stands after the request.

        Raises:
            TaskNotFound: The agent has no such task for this caller.
            TaskNotCancelable: The task can no longer be canceled, because it has ended.
            BadCard: The agent's card cannot be used.
            A2AError: The agent refused the request, could not be reached or did not answer in time.
        """
        remote = await self._connect()
        task: t.Task = await remote.call(operations.CANCEL, t.CancelRequest(task_id))
        return task

    async def tasks(
        self, *, context_id: str | None = None, state: t.TaskState | str | None = None
    ) -> AsyncGenerator[t.Task, None]:
        """List the caller's tasks, fetching further pages as they are needed.

        Args:
            context_id: If given, only the tasks of this conversation are listed.
            state: If given, only the tasks in this state are listed. It is a TaskState, or a label
                such as "input-required".

        Yields:
            Each task without its artifacts, newest first.

        Raises:
            UsageError: `state` is not a known state.
            BadCard: The agent's card cannot be used.
            A2AError: The agent refused the request, could not be reached or did not answer in time.
        """
        request = t.ListTasksRequest(context_id or "", _state(state))
        remote = await self._connect()
        tokens = set()
        while True:
            page = await remote.call(operations.LIST_TASKS, request)
            if page.next_page_token in tokens:
                raise InvalidAgentResponse("the agent's pages of tasks go round in a circle")
            for task in page.tasks:
                self._note_question(t.Event(task))
                yield task
            if not page.next_page_token:
                return
            tokens.add(page.next_page_token)
            request = replace(request, page_token=page.next_page_token)

    def _note_question(self, event: t.Event) -> t.Event:
        if (about := event.task or event.status_update) and (terms := question_of(about)):
            if len(self._questions) >= _MOST_QUESTIONS:
                del self._questions[next(iter(self._questions))]
            self._questions[about.id if isinstance(about, t.Task) else about.task_id] = terms["id"]
        return event

    def _name_question(self, message: t.Message, question_id: str | None) -> None:
        if question_id:
            message.metadata[QUESTION] = {"id": question_id}
        elif seen := self._questions.get(message.task_id):
            message.metadata.setdefault(QUESTION, {"id": seen})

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
