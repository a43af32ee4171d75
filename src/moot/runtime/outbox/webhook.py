"""Delivers a task's events to a webhook.

A webhook is a position in its task's log, so its events go in order and the task never waits for
it. The dispatcher retries a delivery that fails here.
"""

import asyncio
import time
from contextlib import aclosing

import httpx
import msgspec

from moot._utils import backoff
from moot.protocol.codec import dumps
from moot.protocol.errors import A2AError, Forbidden, TimedOut, Unavailable
from moot.protocol.lifecycle import ENDED, apply, fold
from moot.protocol.types import Event, Task
from moot.protocol.wire.dialects import webhook_body
from moot.runtime.outbox.webhook_client import (
    AllowedTargets,
    ReceiverBusy,
    ReceiverLimits,
    WebhookClient,
)
from moot.runtime.state import Runtime, read_spec
from moot.store.outbox import Delivery, Webhook
from moot.trust.callers import Caller

LINGER = 1.0  # How long a webhook that has caught up keeps its place, waiting for more.
_CROWDED_WAIT = 5.0


class WebhookHandler:
    def __init__(self, runtime: Runtime, worker: str, http: httpx.AsyncClient, hold: float) -> None:
        self._runtime, self._worker, self._hold = runtime, worker, hold
        self._outbox, self._settings = runtime.outbox, runtime.settings
        self._poster = WebhookClient(http, AllowedTargets(runtime.settings.webhook_allow))
        self._lanes = ReceiverLimits(max(runtime.settings.max_deliveries // 4, 1))

    async def deliver(self, delivery: Delivery, stopping: asyncio.Event) -> None:
        try:
            await self._follow(delivery, stopping)
        except ReceiverBusy:  # It was not tried, so no attempt is counted.
            await self._outbox.update(delivery, backoff.delay(0, _CROWDED_WAIT, _CROWDED_WAIT))

    async def _follow(self, delivery: Delivery, stopping: asyncio.Event) -> None:
        webhook = msgspec.json.decode(delivery.body, type=Webhook)
        task = await self._as_delivered(delivery, webhook)
        row = await self._runtime.tasks.get(delivery.task_id)
        if row is None or (row.state in ENDED and row.seq <= delivery.position):
            return await self._outbox.finish(delivery)
        caller, cleared = read_spec(row.origin).caller, 0.0
        events = self._runtime.feeds.follow(delivery.task_id, delivery.position)
        until = time.monotonic() + self._hold
        async with aclosing(events):
            # A busy task gives up its place now and then, so that no other waits for ever.
            while not stopping.is_set() and time.monotonic() < until:
                try:
                    batch = await asyncio.wait_for(anext(events), LINGER)
                except TimeoutError:
                    break
                for event in batch:
                    task = apply(task, event) if webhook.version != "1.0" else None
                    if self._runtime.authorizer.is_revoked(webhook.credential):
                        raise Forbidden("the credential that set this webhook up was revoked")
                    cleared = await self._check_caller(caller, delivery.task_id, cleared)
                    await self._post(delivery, webhook, event, task)
                    if event.status is not None and event.status.state in ENDED:
                        return await self._outbox.finish(delivery)
                    if not await self._outbox.update(delivery, self._hold, self._worker):
                        return None  # It was deleted, changed or taken over.
        await self._outbox.update(delivery, 0)
        return None

    async def _as_delivered(self, delivery: Delivery, webhook: Webhook) -> Task | None:
        """A 0.3 webhook is sent the whole task each time."""
        if webhook.version == "1.0" or not delivery.position:
            return None
        return fold((await self._runtime.tasks.log(delivery.task_id))[: delivery.position])

    async def _check_caller(self, caller: Caller, task_id: str, cleared: float) -> float:
        """Like a stream, a webhook does not outlive a revocation or a new policy.

        Gives the time of a revocation that came before the task, to be passed back as `cleared`.
        """
        if not self._runtime.authorizer.permits(caller, ""):
            raise Forbidden(f"{caller} may no longer call this agent")
        # A name can be let in again, so only the tasks that it had by then are cut off.
        revoked = self._runtime.authorizer.revoked_at(caller)
        if revoked > cleared and revoked >= await self._opened(task_id):
            raise Forbidden(f"{caller.name} was revoked after it opened this task")
        return revoked

    async def _opened(self, task_id: str) -> float:
        events = await self._runtime.tasks.events(task_id, 0)
        moment = fold(events[:1]).status.timestamp if events else None
        return moment.timestamp() if moment else 0

    async def _post(
        self, delivery: Delivery, webhook: Webhook, event: Event, task: Task | None
    ) -> None:
        if event.message is None:  # The caller's own answers are not sent back to it.
            headers = {
                "content-type": f"application/{'a2a+json' if task is None else 'json'}",
                "moot-position": str(delivery.position + 1),
            }
            body = dumps(event) if task is None else webhook_body(webhook.version, event, task)
            try:
                lane = self._lanes.enter(webhook.config.url)
                async with lane, asyncio.timeout(self._settings.delivery_timeout):
                    await self._poster.post(webhook.config, body, headers)
            except TimeoutError:
                raise TimedOut("the webhook did not answer in time") from None
            except A2AError as error:
                raise (error if isinstance(error, Forbidden) else Unavailable(str(error))) from None
        delivery.position += 1
        delivery.attempts, delivery.error = 0, ""
