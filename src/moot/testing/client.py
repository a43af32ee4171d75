"""The client that a test is given."""

from datetime import timedelta
from typing import Any

import httpx

from moot.client.client import Client
from moot.client.reply import Reply
from moot.protocol.errors import TaskNotFound, UsageError
from moot.runtime.failures import Failed
from moot.runtime.operations.sleep import seconds_of
from moot.runtime.questions import answer_as
from moot.testing.mesh import Mesh


class ServedClient(Client):
    """A Client that also controls the agents that `serve` runs.

    The mesh is *quiet* when every task has ended or waits in the store. The methods here wait for
    that before and after they act, and raise TimeoutError if it takes more than 30 s.
    """

    def __init__(self, url: str, mesh: Mesh, token: str | None) -> None:
        super().__init__(url, token=token)
        self._mesh = mesh

    def as_user(self, user: str) -> "ServedClient":
        """Make a client that calls the same agent as someone else.

        Args:
            user: The caller's name.

        Returns:
            The client. It is closed when the block of `serve` is left.

        Raises:
            UsageError: No caller may have that name.
        """
        client = ServedClient(self.url, self._mesh, self._mesh.token(user))
        self._mesh.stack.push_async_callback(client.aclose)
        return client

    async def result(self, task_id: str) -> Reply:
        """Wait until the mesh is quiet, and see how a task then stands.

        Args:
            task_id: The id of one of this caller's tasks.

        Returns:
            The task's result, its reason, its question or what it waits for.

        Raises:
            TaskNotFound: This caller has no such task.
        """
        await self._mesh.until_quiet()
        return Reply.of(await self.get(task_id), (await self.card()).name)

    async def skip(self, time: float | timedelta) -> None:
        """Move all the agents' clocks on. What falls due on the way runs at its own time.

        Args:
            time: How far to move them, in seconds or as a timedelta.

        Raises:
            UsageError: The time is negative, or is no length of time.
        """
        try:
            seconds = seconds_of(time, "The time to skip")
        except Failed as error:
            raise UsageError(error.reason) from None
        await self._mesh.skip(round(seconds * 1e6))

    async def answer(self, task_id: str, content: Any, *, user: str) -> None:
        """Answer a question that was put to someone with `ctx.ask(to=…)`.

        Args:
            task_id: The id of the task that asks, or of any task above it in the tree of calls.
            content: The answer: text, bytes, a JSON value or Parts.
            user: The name of the user who answers.

        Raises:
            A2AError: The answer was refused, because this user was not asked or may not answer, or
                because it is late or does not fit the schema.
        """
        await self._mesh.until_quiet()
        for worker, member in reversed(await self._mesh.call_tree(task_id)):
            try:
                await answer_as(worker, member, user, content)
            except TaskNotFound:
                continue
            return await self._mesh.until_quiet()
        raise TaskNotFound(f"The task {task_id} has put no question to {user}")

    async def post(self, url: str, body: Any) -> httpx.Response:
        """Post to a callback, as an outside system would.

        Args:
            url: The callback's URL, as the handler gave it out.
            body: Text, or a value to send as JSON.

        Returns:
            The agent's response. A refusal raises nothing, so check its `status_code`.

        Raises:
            UsageError: The URL is not at one of this test's agents.
        """
        listings = self._mesh.registry.listings.values()
        if not any(url.startswith(f"{each.url}/") for each in listings):
            raise UsageError(f"{url!r} is not the URL of a callback at one of this test's agents")
        await self._mesh.until_quiet()
        if isinstance(body, str):
            text = {"content-type": "text/plain; charset=utf-8"}
            response = await self._http.post(url, content=body, headers=text)
        else:
            response = await self._http.post(url, json=body)
        await self._mesh.until_quiet()
        return response

    def crash(self, step: str, *, after: bool = False) -> None:
        """Cut off the next task that reaches a step, once. It is then run again from its records.

        Args:
            step: The name of a step, an undo or a tool, at any of the agents.
            after: If False, the crash comes before the step runs. If True, it comes once the step
                has had its effect, but before its record is stored.
        """
        self._mesh.plan_crash(step, after)
