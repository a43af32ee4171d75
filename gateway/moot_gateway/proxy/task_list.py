"""ListTasks at the gateway: its own record says which tasks, and their agents how they stand."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from typing import TYPE_CHECKING

from moot._utils.clock import moment_of
from moot.protocol import types as t
from moot.protocol.errors import A2AError, TaskNotFound
from moot.server.service import CallContext
from moot.store.forwarded import Forwarded
from moot.store.paging import page_size
from moot_gateway.registry.registry import RegisteredAgent
from moot_gateway.state import Gateway

if TYPE_CHECKING:
    from moot_gateway.proxy.forwarder import Forwarder

Forwarding = Callable[[Gateway, RegisteredAgent], "Forwarder"]

MOST_REFRESHED = 100
_LOOK = 3  # seconds that a list waits for any one agent


async def list_tasks(
    gateway: Gateway,
    forwarder: Forwarding,
    call: CallContext,
    agent: str,
    request: t.ListTasksRequest,
) -> t.TaskPage:
    """The caller's tasks at one agent or, with an empty name, at all of them."""
    owner = call.caller.owner
    call = copy(call)  # A list reaches no one agent.

    async def fetch(known: Forwarded, history: int | None) -> t.Task | None:
        if not gateway.keys.guard.allows(call.caller, known.agent):
            return None
        try:
            async with asyncio.timeout(_LOOK):
                service = forwarder(gateway, gateway.registry.entries[known.agent])
                task = await service.get_task(call, t.GetTaskRequest(known.id, history))
        except TaskNotFound:
            return None
        except (A2AError, TimeoutError, KeyError):  # The agent is down: say what was last seen.
            status = t.TaskStatus(known.state, None, moment_of(known.updated_at))
            task = t.Task(id=known.id, context_id=known.context_id, status=status)
        if not request.include_artifacts:
            task.artifacts = []
        if not agent:
            task.metadata["agent"] = known.agent
        return task

    # A task goes on when its caller stops watching, so what was last seen of it may be old.
    if not request.page_token:
        await _note_unanswered(gateway, forwarder, call, agent)
        unfinished = await gateway.ledger.unfinished(owner, agent, MOST_REFRESHED)
        await asyncio.gather(*(fetch(known, 0) for known in unfinished))
    page, token, total = await gateway.ledger.page(owner, agent, request)
    fetched = await asyncio.gather(*(fetch(known, request.history_length) for known in page))
    tasks = [task for task in fetched if task is not None]
    return t.TaskPage(tasks, token, page_size(request), total - len(page) + len(tasks))


async def _note_unanswered(
    gateway: Gateway, forwarder: Forwarding, call: CallContext, agent: str
) -> None:
    owner, waiting = call.caller.owner, defaultdict(set)
    for sender, name, message_id in gateway.sending.values():
        if sender == owner and agent in ("", name):
            waiting[name].add(message_id)

    async def note(entry: RegisteredAgent) -> None:
        with suppress(A2AError, TimeoutError):
            async with asyncio.timeout(_LOOK):
                await forwarder(gateway, entry).note_unanswered(call, waiting[entry.name])

    entries = filter(None, map(gateway.registry.entries.get, waiting))
    await asyncio.gather(*(note(entry) for entry in entries if not entry.is_foreign))
