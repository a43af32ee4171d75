"""Claims the deliveries that are due, hands each to the handler of its kind, and retries it.

Every delivery is made at least once. A kind that this process does not know is left for one that
does.
"""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from moot._utils import backoff
from moot._utils.periodic import PeriodicTask, background, cancel_all
from moot.client.transports.pool import open_http
from moot.mesh.peers import Peers
from moot.protocol.errors import A2AError, Retryable, TimedOut, Unavailable
from moot.runtime.outbox import announcement, cancel, message, wake
from moot.runtime.outbox.webhook import LINGER, WebhookHandler
from moot.runtime.outbox.webhook_limits import Postponed
from moot.runtime.state import Runtime
from moot.store.database import Statement
from moot.store.outbox import ANNOUNCEMENT, CANCEL, MESSAGE, WAKE, WEBHOOK, WITHDRAWAL, Delivery
from moot.telemetry import current_task, log, log_failure

# A handler for a delivery to another agent. It returns what to store along with its success.
AgentHandler = Callable[[Runtime, Peers, Delivery], Awaitable[list[Statement]]]

_TO_AGENTS: dict[str, AgentHandler] = {
    CANCEL: cancel.deliver,
    WITHDRAWAL: cancel.deliver,
    MESSAGE: message.deliver,
    WAKE: wake.deliver,
}
_POLL = 0.5
_SUSPEND_PERIOD = 5.0
_LONGEST_WAIT = 3600


class Dispatcher:
    def __init__(self, runtime: Runtime, worker: str) -> None:
        self._runtime, self._worker = runtime, worker
        self._outbox, self._settings = runtime.outbox, runtime.settings
        self._hold = 2 * runtime.settings.delivery_timeout + LINGER
        self._handlers: dict[str, Callable[[Delivery], Awaitable[None]]] = {
            kind: partial(self._reach_agent, handler) for kind, handler in _TO_AGENTS.items()
        }
        # Webhooks have places of their own, so that no receiver can hold up a cancel.
        self._webhooks: set[asyncio.Task[None]] = set()
        self._others: set[asyncio.Task[None]] = set()
        self._active: set[asyncio.Task[None]] = set()  # A slow post is here, but has no place.
        # This returns once the authorizer knows of every confirmed revocation.
        self.sync_revocations: Callable[[], Awaitable[None]] | None = None
        self._claimer = PeriodicTask(self._claim, _POLL)
        self._stopping = asyncio.Event()
        self.wake = self._claimer.wake

    async def run(self) -> None:
        suspender = PeriodicTask(self._outbox.suspend, _SUSPEND_PERIOD)
        async with open_http(self._settings) as http, background(suspender()):
            webhooks = WebhookHandler(
                self._runtime, self._worker, http, self._hold, self.sync_revocations
            )
            self._handlers[WEBHOOK] = partial(self._reach_receiver, webhooks)
            self._handlers[ANNOUNCEMENT] = partial(announcement.deliver, self._runtime, http)
            try:
                await self._claimer()
            finally:
                await cancel_all(self._active)

    async def drain(self) -> None:
        """Give deliveries under way a moment, so that fewer are repeated by the next worker."""
        self._stopping.set()
        if self._active:
            await asyncio.wait(self._active, timeout=min(self._settings.grace, LINGER))

    async def is_delivering(self) -> bool:
        """Start the deliveries that are due, and return whether any to an agent is under way."""
        await self._claim()
        return bool(self._others)

    def _places(self, kind: str) -> set[asyncio.Task[None]]:
        return self._webhooks if kind in (WEBHOOK, ANNOUNCEMENT) else self._others

    async def _claim(self) -> None:
        most = self._settings.max_deliveries
        room = {kind: free for kind in self._handlers if (free := most - len(self._places(kind)))}
        if not room or self._stopping.is_set():
            return
        limit = min(room.values())
        claimed = await self._outbox.claim(self._worker, limit, self._hold, room)
        for delivery in claimed:
            task = asyncio.create_task(self._deliver(delivery), context=contextvars.Context())
            self._places(delivery.kind).add(task)
            self._active.add(task)
            task.add_done_callback(partial(self._free_place, delivery.kind))
            task.add_done_callback(self._active.discard)
        if len(claimed) == limit:  # Another kind may still have places.
            self.wake()

    def _free_place(self, kind: str, task: asyncio.Task[None]) -> None:
        places = self._places(kind)
        if task in places and len(places) >= self._settings.max_deliveries:
            self.wake()
        places.discard(task)

    async def _deliver(self, delivery: Delivery) -> None:
        current_task.set(delivery.task_id)
        # If the store fails, the claim runs out and the delivery comes round again.
        with suppress(Unavailable):
            try:
                await self._handlers[delivery.kind](delivery)
            except A2AError as error:
                await self._retry(delivery, str(error), isinstance(error, Retryable))
            except Exception as error:
                log_id = log_failure(f"a {delivery.kind} could not be delivered", error)
                await self._retry(delivery, f"internal error (log id {log_id})", True)

    async def _reach_receiver(self, webhooks: WebhookHandler, delivery: Delivery) -> None:
        task = asyncio.current_task()
        assert task is not None
        try:
            await webhooks.deliver(
                delivery, self._stopping, partial(self._free_place, WEBHOOK, task)
            )
        except Postponed as postponed:  # It was not tried, so no attempt is counted.
            await self._outbox.update(delivery, postponed.wait)
            if postponed.wait < _POLL:
                asyncio.get_running_loop().call_later(postponed.wait, self.wake)

    async def _reach_agent(self, handler: AgentHandler, delivery: Delivery) -> None:
        if (peers := self._runtime.peers) is None:
            raise Unavailable("this agent is in no mesh")
        try:
            async with asyncio.timeout(self._settings.delivery_timeout):
                statements = await handler(self._runtime, peers, delivery)
        except TimeoutError:
            raise TimedOut from None
        await self._outbox.finish(delivery, *statements)

    async def _retry(self, delivery: Delivery, reason: str, is_retryable: bool) -> None:
        delivery.attempts += 1
        delivery.error = ascii(reason[:500])[1:-1]
        if is_retryable and delivery.attempts < self._settings.delivery_attempts:
            wait = backoff.delay(delivery.attempts - 1, 0.25, _LONGEST_WAIT)
            await self._outbox.update(delivery, wait)
        else:
            what = f"a {delivery.kind}"
            if delivery.kind == MESSAGE:
                what += f" to {message.receiver(delivery.body)}"
            log.warning("gave up %s after %d attempt(s): %s", what, delivery.attempts, reason)
            await self._outbox.update(delivery, None)
