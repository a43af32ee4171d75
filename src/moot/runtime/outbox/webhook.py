"""Delivers a task's events to a webhook.

A webhook is a position in its task's log, so its events go in order and the task never waits for
it. The dispatcher retries a delivery that fails here.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from functools import partial

import httpx
import msgspec

from moot._utils import backoff
from moot.protocol.codec import dumps
from moot.protocol.errors import A2AError, Forbidden, TimedOut, Unavailable
from moot.protocol.lifecycle import ENDED, apply, fold
from moot.protocol.types import Event, Task
from moot.protocol.wire.dialects import webhook_body
from moot.runtime.outbox.webhook_client import AllowedTargets, WebhookClient
from moot.runtime.outbox.webhook_limits import PROMPT, Postponed, Receiver, ReceiverLimits
from moot.runtime.state import Runtime, read_spec
from moot.store.outbox import Delivery, Webhook
from moot.trust.callers import Caller

LINGER = 1.0  # How long a webhook that has caught up keeps its place, waiting for more.
_UNSYNCED_WAIT = 2.0


class WebhookHandler:
    """Posts the events that one process's webhooks are owed.

    Args:
        runtime: The agent's services.
        worker: The id that this process claims deliveries under.
        http: The pool that the posts go through.
        hold: How long a claim lasts, in seconds.
        sync_revocations: Returns once the authorizer knows of every confirmed revocation.
    """

    def __init__(
        self,
        runtime: Runtime,
        worker: str,
        http: httpx.AsyncClient,
        hold: float,
        sync_revocations: Callable[[], Awaitable[None]] | None,
    ) -> None:
        self._runtime, self._worker, self._hold = runtime, worker, hold
        self._outbox, self._settings = runtime.outbox, runtime.settings
        self._poster = WebhookClient(http, AllowedTargets(runtime.settings.webhook_allow))
        self._limits = ReceiverLimits(runtime.settings)
        self._sync_revocations = sync_revocations

    async def deliver(
        self, delivery: Delivery, stopping: asyncio.Event, free_place: Callable[[], None]
    ) -> None:
        """Post what is owed. `free_place` is called if the receiver keeps a post waiting.

        Raises:
            Postponed: The next post was not tried.
            A2AError: A post failed.
        """
        webhook = msgspec.json.decode(delivery.body, type=Webhook)
        receiver = self._limits.receiver(webhook.config.url)
        self._limits.check(receiver)
        row = await self._runtime.tasks.get(delivery.task_id)
        if row is None or (row.state in ENDED and row.seq <= delivery.position):
            return await self._outbox.finish(delivery)
        task = await self._as_delivered(delivery, webhook)
        caller = read_spec(row.origin).caller
        authorize = partial(self._authorize, caller, webhook, row.id)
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
                    if event.message is None:  # The caller's own answers are not sent back to it.
                        linked = partial(self._runtime.files.linked, user=caller.user)
                        post = _written(webhook, linked(event), linked(task), delivery.position + 1)
                        await self._post(receiver, webhook, *post, authorize, free_place)
                    delivery.position += 1
                    delivery.attempts, delivery.error = 0, ""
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

    async def _authorize(self, caller: Caller, webhook: Webhook, task_id: str) -> None:
        """Like a stream, a webhook does not outlive a revocation or a new policy."""
        authorizer, cleared = self._runtime.authorizer, 0.0
        while True:
            if self._sync_revocations and (caller.issuer or webhook.credential):
                try:
                    await self._sync_revocations()
                except Unavailable:
                    raise Postponed(backoff.delay(0, _UNSYNCED_WAIT, _UNSYNCED_WAIT)) from None
            if authorizer.is_revoked(webhook.credential):
                raise Forbidden("the credential that set this webhook up was revoked")
            if not authorizer.permits(caller, ""):
                raise Forbidden(f"{caller} may no longer call this agent")
            if (revoked := authorizer.revoked_at(caller)) <= cleared:
                return
            # A name can be let in again, so only the tasks that it had by then are cut off.
            if revoked >= await self._opened(task_id):
                raise Forbidden(f"{caller.name} was revoked after it opened this task")
            cleared = revoked  # Reading the task took time, so everything is checked again.

    async def _opened(self, task_id: str) -> float:
        events = await self._runtime.tasks.events(task_id, 0)
        moment = fold(events[:1]).status.timestamp if events else None
        return moment.timestamp() if moment else 0

    async def _post(
        self,
        receiver: Receiver,
        webhook: Webhook,
        body: bytes,
        headers: dict[str, str],
        authorize: Callable[[], Awaitable[None]],
        free_place: Callable[[], None],
    ) -> None:
        try:
            async with (
                self._limits.posting(receiver, len(body)),
                asyncio.timeout(self._settings.delivery_timeout),
            ):
                slow = asyncio.get_running_loop().call_later(PROMPT, free_place)
                try:
                    await self._poster.post(webhook.config, body, headers, authorize)
                finally:
                    slow.cancel()
        except TimeoutError:
            raise TimedOut("the webhook did not answer in time") from None
        except A2AError as error:
            raise (error if isinstance(error, Forbidden) else Unavailable(str(error))) from None


def _written(
    webhook: Webhook, event: Event, task: Task | None, position: int
) -> tuple[bytes, dict[str, str]]:
    """Return a post's body and headers."""
    headers = {
        "content-type": f"application/{'a2a+json' if task is None else 'json'}",
        "moot-position": str(position),
    }
    return dumps(event) if task is None else webhook_body(webhook.version, event, task), headers
