"""`ctx.callback`: a URL that the outside world posts to. Only its own record holds the URL."""

import msgspec

from moot.protocol.callbacks import callback_id, new_callback_token
from moot.protocol.types import Message
from moot.runtime.failures import Failed
from moot.runtime.operations import outside
from moot.runtime.operations.recorded import recorded
from moot.runtime.operations.sleep import Duration, end_after, seconds_of
from moot.runtime.replay.tickets import Wait
from moot.runtime.state import RunState


class Callback:
    """An address that an outside system posts to once, to let a task go on.

    Attributes:
        url: The address. Whoever has it can resolve the callback, so treat it as a secret.
    """

    def __init__(self, run: RunState, url: str) -> None:
        self._run, self.url = run, url

    async def wait(self, timeout: Duration | None = None) -> Message:
        """Wait in the store for the first POST to the URL. One that came earlier counts.

        Args:
            timeout: How long to wait, in seconds or as a timedelta. By default there is no end.

        Returns:
            The body as a message. JSON or a form is its `data`, and text is its `text`.

        Raises:
            TimeoutError: Nothing came in time. The URL refuses posts until the next `wait`.
            Failed: The time-out is not valid.
        """
        run, wait_id = self._run, callback_id(self.url.rpartition("/")[2])
        seconds = None if timeout is None else seconds_of(timeout, "The timeout of callback.wait")

        async def perform(key: str) -> Message:
            _check_not_undoing(run)
            until = end_after(run, key, seconds)
            wait = Wait(kind="callback", text="Waiting for a callback", until=until)
            if (found := await outside.resolution(run, key, wait_id, wait)) is None:
                raise TimeoutError("The callback did not come in time")
            message = msgspec.json.decode(found, type=Message)
            message.task_id, message.context_id = run.row.id, run.row.context_id
            return message

        return await recorded(run, "wait", "callback", wait_id, perform, Message)


async def callback(run: RunState) -> Callback:
    runtime = run.runtime

    async def perform(key: str) -> str:
        _check_not_undoing(run)
        await outside.hear_from_gateway(run, runtime.public_url)
        token = new_callback_token(runtime.store_id)
        run.journal.also(runtime.waits.open(callback_id(token), run.row.id, "", runtime.now()))
        return f"{runtime.public_url()}/callbacks/{token}"

    return Callback(run, await recorded(run, "callback", "", None, perform, str))


def _check_not_undoing(run: RunState) -> None:
    if run.compensating:
        raise Failed("An undo cannot use a callback, since the task has ended")
