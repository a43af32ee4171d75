"""Posts each new question to the operator's `question_webhook`."""

import asyncio

import httpx

from moot.client.transports.pool import HTTP_ERRORS
from moot.protocol.codec import dumps
from moot.protocol.errors import Unavailable
from moot.protocol.questions import InboxEntry
from moot.runtime.operations.approval import question_task
from moot.runtime.state import Runtime
from moot.store.outbox import Delivery
from moot.store.waits import read_terms


async def deliver(runtime: Runtime, http: httpx.AsyncClient, delivery: Delivery) -> None:
    """Announce a question, unless it has been closed meanwhile.

    The URL may hold a secret, and the task's caller can read a failure, so no error names it.
    """
    url, row = runtime.settings.question_webhook, await runtime.waits.get(delivery.id)
    if url and row and not row.why_closed(now := runtime.now()):
        user = read_terms(row.terms).user if row.terms else ""
        entry = InboxEntry.of(runtime.files.linked(question_task(row, now, row.id), user))
        entry.agent, headers = runtime.name, {"content-type": "application/json"}
        try:
            async with (
                asyncio.timeout(runtime.settings.delivery_timeout),
                http.stream("POST", url, content=dumps(entry), headers=headers) as response,
            ):
                if not response.is_success:
                    raise Unavailable(f"question_webhook answered {response.status_code}")
        except (*HTTP_ERRORS, TimeoutError):
            raise Unavailable("question_webhook did not answer") from None
    await runtime.outbox.finish(delivery)
