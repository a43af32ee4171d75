"""Stays with a task while its user consents in a browser."""

import asyncio
from contextlib import aclosing

from moot.client.client import Client
from moot.client.streams.follower import SLOWEST_POLL
from moot.protocol.consent import awaits_consent
from moot.protocol.lifecycle import settles
from moot_cli.output import note
from moot_cli.view import View


async def wait_for_consent(client: Client, view: View) -> None:
    """Show each link that the task asks the user to open, and follow the task beyond it."""
    while view.task is not None and awaits_consent(view.task):
        task_id, asked = view.task.id, view.task.status.message
        view.end_line()
        note(asked.text if asked else "", style="yellow")
        # A stream would be cut by a restart, and a person may take hours.
        while (await client.get(task_id)).status.message == asked:
            await asyncio.sleep(SLOWEST_POLL)
        async with aclosing(client.subscribe(task_id)) as events:
            async for event in events:
                view.add(event)
                if settles(event) or view.is_held:
                    break
