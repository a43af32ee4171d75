"""Sends one message, and gathers all that a case can expect of the answer."""

import asyncio
import time
from collections.abc import Collection
from contextlib import aclosing, suppress
from decimal import Decimal
from typing import Any
from urllib.parse import quote

from msgspec import Struct

from moot.client.client import Client
from moot.client.reply import Reply
from moot.mesh.registry_client import RegistryClient
from moot.protocol import errors
from moot.protocol.extensions import BUDGET, ROUTE
from moot.protocol.lifecycle import ENDED, apply, is_held, pause_of
from moot.protocol.types import Message, Part, Task, TaskState
from moot.runtime.inspection.models import Node
from moot.testing.client import ServedClient
from moot.testing.evals.cases import QUESTIONS, REFUSED

# These are an agent's verdict on the message. Any other error says nothing of its quality.
_REFUSALS = (
    errors.InvalidParams,
    errors.UnsupportedOperation,
    errors.ContentTypeNotSupported,
    errors.Forbidden,
)
_CANCEL_TIMEOUT = 5
UNANSWERED = "unanswered"  # No case can expect this state. The text says what went wrong.


class Answer(Struct):
    """`skill`, `tokens` and `cost` are None where the agent does not tell."""

    state: str
    text: str
    data: Any = None
    agent: str = ""
    skill: str | None = ""
    task_id: str = ""
    seconds: float = 0.0
    tokens: int | None = 0
    cost: Decimal | None = Decimal(0)


class Conversation:
    """One context at one agent. Closing it cancels the task that it leaves unfinished."""

    def __init__(self, client: Client, timeout: float) -> None:
        self._client, self._timeout = client, timeout
        self._context_id = ""
        self._task: Task | None = None
        self._counted: dict[str, tuple[int, Decimal]] = {}  # by task, what earlier turns used

    async def say(self, parts: list[Part], skill: str = "", until: Collection[str] = ()) -> Answer:
        """Answer the open question, or else begin a task.

        A suspended task is followed to its end, unless `until` has that state.
        """
        began = time.monotonic()
        try:
            async with asyncio.timeout(self._timeout):
                result = await self._send(parts, skill, "suspended" in until)
        except TimeoutError:
            return self._unanswered(f"no answer came within {self._timeout:g} s", began)
        except _REFUSALS as error:
            return Answer(REFUSED, str(error), seconds=time.monotonic() - began)
        except errors.MootError as error:
            return self._unanswered(str(error), began)
        seconds, card = time.monotonic() - began, await self._client.card()
        reply = Reply.of(result, card.name)
        self._context_id = reply.context_id or self._context_id
        answer = Answer(state_of(result), reply.text, reply.data, card.name, None, reply.task_id)
        answer.seconds = seconds
        if isinstance(route := reply.metadata.get(ROUTE), dict):
            answer.agent, answer.skill = (
                str(reply.metadata.get("agent")),
                route.get("skill") or None,
            )
        if not reply.task_id:
            answer.skill = answer.skill or ""
        elif route or card.extension(BUDGET):
            await self._add_trace(answer)
        else:
            answer.tokens = answer.cost = None
        return answer

    async def aclose(self) -> None:
        if self._task and self._task.status.state not in ENDED:
            with suppress(errors.MootError, TimeoutError):
                async with asyncio.timeout(_CANCEL_TIMEOUT):
                    await self._client.cancel(self._task.id)

    def _unanswered(self, reason: str, began: float) -> Answer:
        task_id, seconds = self._task.id if self._task else "", time.monotonic() - began
        return Answer(UNANSWERED, reason, task_id=task_id, seconds=seconds, tokens=None, cost=None)

    async def _send(self, parts: list[Part], skill: str, until_suspended: bool) -> Task | Message:
        asking = self._task.id if self._task and state_of(self._task) in QUESTIONS else ""
        if not asking:
            await self.aclose()
            self._task = None
        events = self._client.stream(
            parts, skill=skill, task_id=asking, context_id=self._context_id
        )
        async with aclosing(events):
            async for event in events:
                if event.message and self._task is None:
                    return event.message
                if event.task or self._task:
                    self._task = apply(self._task, event)
                    if is_held(self._task) or (until_suspended and _is_suspended(self._task)):
                        break
        if self._task is None:
            raise errors.InvalidAgentResponse("the agent gave neither a task nor a message")
        return self._task

    async def _add_trace(self, answer: Answer) -> None:
        answer.tokens = answer.cost = None
        try:
            root = await _trace(self._client, answer.task_id)
        except errors.A2AError:
            return
        if root.gap:
            return
        tasks = [node for node in root.walk() if node.kind == "task"]
        cost = sum((Decimal(node.cost or 0) for node in tasks), Decimal(0))
        earlier_tokens, earlier_cost = self._counted.get(answer.task_id, (0, Decimal(0)))
        self._counted[answer.task_id] = root.tokens, cost
        answer.skill, answer.tokens = root.name, root.tokens - earlier_tokens
        if all(node.gap in ("", "foreign", "pending") for node in tasks):
            answer.cost = cost - earlier_cost


def state_of(result: Task | Message) -> str:
    if isinstance(result, Task):
        label = "suspended" if _is_suspended(result) else result.status.state.label
        return "held" if is_held(result) else label
    # The router has no task of its own, so it asks which agent, or for inputs, in a bare message.
    route = result.metadata.get(ROUTE)
    asks = isinstance(route, dict) and route.get("reason") in ("unmatched", "incomplete")
    return "input-required" if asks else "completed"


def _is_suspended(task: Task) -> bool:
    return task.status.state is TaskState.WORKING and "waiting" in pause_of(task.metadata)


async def _trace(client: Client, task_id: str) -> Node:
    if isinstance(client, ServedClient):
        return await client._mesh.trace(task_id)
    url, _, agent = client.url.rstrip("/").partition("/agents/")
    service = RegistryClient(client._http, url, client._credentials)
    return await service.request("GET", f"/traces/{quote(task_id, safe='')}?agent={agent}", Node)
