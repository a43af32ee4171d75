"""Delivers the outbox: webhooks, cancels of delegated work, and messages sent without waiting.

Each is delivered at least once. A webhook is a position in its task's log, so its events go in
order and the task never waits for it.
"""

import asyncio
import contextvars
import time
from contextlib import aclosing, suppress

import msgspec

from moot._utils import backoff
from moot._utils.periodic import PeriodicTask, background
from moot.client.transports.pool import open_http
from moot.protocol.codec import dumps
from moot.protocol.errors import A2AError, Forbidden, Retryable, TimedOut, Unavailable
from moot.protocol.lifecycle import ENDED, apply, fold
from moot.protocol.types import Event, Task
from moot.protocol.wire.dialects import webhook_body
from moot.runtime.operations.call import aim
from moot.runtime.operations.child import Child, NotRunning, Target
from moot.runtime.operations.send import Posted
from moot.runtime.outbox.webhook_client import Crowded, Lanes, Poster, Targets
from moot.runtime.run import read_spec
from moot.runtime.state import Runtime
from moot.store.database import Statement
from moot.store.outbox import CANCEL, MESSAGE, WEBHOOK, WITHDRAWAL, Delivery, Webhook
from moot.store.tasks import Tasks
from moot.telemetry import current_task, log, log_failure
from moot.trust.callers import Caller

_POLL = 0.5
_REST = 5.0
_LINGER = 1.0  # How long a webhook that has caught up keeps its place, waiting for more.
_LONGEST_WAIT = 3600
_SEARCHES = 4  # for a child whose opening message may still have been on its way


class _Superseded(Exception):
    """The delivery was deleted, changed or taken over."""


class Dispatcher:
    def __init__(self, runtime: Runtime, worker: str) -> None:
        self._runtime, self._worker = runtime, worker
        self._outbox, self._settings = runtime.outbox, runtime.settings
        self.targets = Targets(runtime.settings.webhook_allow)
        self._hold = 2 * runtime.settings.delivery_timeout + _LINGER
        # Webhooks have places of their own, so that no receiver can hold up a cancel.
        self._webhooks: set[asyncio.Task[None]] = set()
        self._others: set[asyncio.Task[None]] = set()
        self._lanes = Lanes(max(runtime.settings.max_deliveries // 4, 1))
        self._chore = PeriodicTask(self._claim, _POLL)
        self._stopped = False
        self.wake = self._chore.wake

    @property
    def _active(self) -> set[asyncio.Task[None]]:
        return self._webhooks | self._others

    async def run(self) -> None:
        async with (
            open_http(self._settings) as http,
            background(PeriodicTask(self._outbox.suspend, _REST)()),
        ):
            self._poster = Poster(http, self.targets)
            try:
                await self._chore()
            finally:
                for task in self._active:
                    task.cancel()
                await asyncio.gather(*self._active, return_exceptions=True)

    async def drain(self) -> None:
        """Give deliveries under way a moment, so that fewer are repeated by the next worker."""
        self._stopped = True
        if self._active:
            await asyncio.wait(self._active, timeout=min(self._settings.grace, _LINGER))

    async def _claim(self) -> None:
        most = self._settings.max_deliveries
        webhooks, others = most - len(self._webhooks), most - len(self._others)
        free = min(webhooks or others, others or webhooks)
        if not free or self._stopped:
            return
        claimed = await self._outbox.claim(
            self._worker, free, self._hold, webhooks=webhooks > 0, others=others > 0
        )
        for delivery in claimed:
            task = asyncio.create_task(self._deliver(delivery), context=contextvars.Context())
            (self._webhooks if delivery.kind == WEBHOOK else self._others).add(task)
            task.add_done_callback(self._done)
        if len(claimed) == free:  # The other kind may still have places.
            self.wake()

    def _done(self, task: asyncio.Task[None]) -> None:
        places = self._webhooks if task in self._webhooks else self._others
        if len(places) >= self._settings.max_deliveries:
            self.wake()
        places.discard(task)

    async def _deliver(self, delivery: Delivery) -> None:
        current_task.set(delivery.task_id)
        # If the store fails, the claim runs out and the delivery comes round again.
        with suppress(_Superseded, Unavailable):
            try:
                if delivery.kind == WEBHOOK:
                    await self._follow(delivery)
                else:
                    await self._outbox.finish(delivery, *await self._reach_agent(delivery))
            except _Superseded:
                raise
            except Crowded:  # It was not tried, so no attempt is counted.
                await self._outbox.update(delivery, backoff.delay(0, _REST, _REST))
            except A2AError as error:
                await self._retry(delivery, str(error), isinstance(error, Retryable))
            except Exception as error:
                log_id = log_failure(f"a {delivery.kind} could not be delivered", error)
                await self._retry(delivery, f"internal error (log id {log_id})", True)

    async def _retry(self, delivery: Delivery, reason: str, worth_it: bool) -> None:
        delivery.attempts += 1
        delivery.error = ascii(reason[:500])[1:-1]
        if worth_it and delivery.attempts < self._settings.delivery_attempts:
            wait = backoff.delay(delivery.attempts - 1, 0.25, _LONGEST_WAIT)
            await self._outbox.update(delivery, wait)
        else:
            what = f"a {delivery.kind}"
            if delivery.kind == MESSAGE:
                what += f" to {msgspec.json.decode(delivery.body, type=Posted).request.agent}"
            log.warning("gave up %s after %d attempt(s): %s", what, delivery.attempts, reason)
            await self._outbox.update(delivery, None)

    async def _follow(self, delivery: Delivery) -> None:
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
            while not self._stopped and time.monotonic() < until:
                try:
                    batch = await asyncio.wait_for(anext(events), _LINGER)
                except TimeoutError:
                    break
                for event in batch:
                    task = apply(task, event) if webhook.version != "1.0" else None
                    if self._runtime.is_revoked(webhook.credential):
                        raise Forbidden("the credential that set this webhook up was revoked")
                    cleared = await self._check_caller(caller, delivery.task_id, cleared)
                    await self._post(delivery, webhook, event, task)
                    if event.status is not None and event.status.state in ENDED:
                        return await self._outbox.finish(delivery)
                    if not await self._outbox.update(delivery, self._hold, self._worker):
                        raise _Superseded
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
        if not self._runtime.permits(caller, ""):
            raise Forbidden(f"{caller} may no longer call this agent")
        # A name can be let in again, so only the tasks that it had by then are cut off.
        revoked = self._runtime.revoked_at(caller)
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

    async def _reach_agent(self, delivery: Delivery) -> list[Statement]:
        """Gives what to store along with its success."""
        peers = self._runtime.peers
        if peers is None:
            raise Unavailable("this agent is in no mesh")
        try:
            async with asyncio.timeout(self._settings.delivery_timeout):
                if delivery.kind in (CANCEL, WITHDRAWAL):
                    target = msgspec.json.decode(delivery.body, type=Target)
                    gone = await Child(peers, target, 0).cancel() is None
                    if gone and not target.task_id and delivery.attempts < _SEARCHES:
                        raise Unavailable("the task to cancel has not appeared yet")
                    return []
                posted = msgspec.json.decode(delivery.body, type=Posted)
                request = posted.request
                if (listing := await peers.named(request.agent)) is None:
                    raise NotRunning(f"{request.agent} is not running")
                child = Child(peers, aim(listing, request, posted.message_id, posted.user), 0)
                with self._runtime.telemetry.sending(request.agent, posted.trace):
                    await child.post(child.request(request.parts, request.metadata, posted.budget))
        except TimeoutError:
            raise TimedOut from None
        key = f"{posted.key}#sent:{posted.message_id}"
        return [Tasks.record(delivery.task_id, key, dumps(child.target))]
