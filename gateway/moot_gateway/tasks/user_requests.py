"""Finds out whether the request that a proof descends from is over, and since when."""

import time

from moot.protocol.errors import Unavailable
from moot.protocol.lifecycle import ENDED
from moot.settings import Settings
from moot.store.forwarded import ForwardedTasks
from moot.store.listing import TaskQuery
from moot.trust.callers import owner_as_caller
from moot.trust.delegation import Chain
from moot_gateway.tasks.directory import TaskDirectory

_CLOCK_SKEW = 300


class UserRequests:
    """Its methods raise Unavailable if the agent that has the task does not answer."""

    def __init__(self, forwarded: ForwardedTasks, tasks: TaskDirectory, settings: Settings) -> None:
        self._forwarded, self._tasks, self._settings = forwarded, tasks, settings

    async def ended(self, chain: Chain, agent: str, task: str) -> float:
        """Return when the user's request ended, which is now if its task is unfinished.

        An agent could make up a task, or hide its end, so the gateway's record must agree.
        """
        for known in await self._forwarded.get(task) if self._is_id(task) else ():
            owner = owner_as_caller(known.owner)
            if (known.agent, owner.name, owner.on_behalf_of) == (agent, chain.first.user, ""):
                if known.state in ENDED:
                    return max(chain.ended, _past(known.updated_at / 1e6))
                return max(chain.ended, await self.last_unfinished(agent, task, owner.name))
        return chain.ended

    async def last_unfinished(self, agent: str, task: str, user: str) -> float:
        """Return until when an agent says that a user's task was unfinished, or else 0."""
        if not self._is_id(task):
            return 0
        page, now = await self._tasks.page(TaskQuery(id=task, agent=agent)), time.time()
        if page.unreachable and all(each.stale for each in page.tasks):
            raise Unavailable("The agent that has the user's task does not answer")
        times = (
            _past(each.updated.timestamp()) if each.state in ENDED else now
            for each in page.tasks
            if each.user == user and not each.stale
        )
        return max(times, default=0)

    async def is_recent(self, chain: Chain) -> bool:
        """Return whether the user's request goes on, or ended less than `grant_grace` ago."""
        now, first = time.time(), chain.first
        since = now - self._settings.grant_grace
        if chain.ended > since:
            return True
        if chain.origin is None:
            return False
        if not first.is_direct:
            return await self.ended(chain, *chain.origin) > since
        # The gateway saw nothing of this request, so it has only the word of the user's own callee.
        is_in_time = chain.ended + self._settings.proof_lifetime > now
        return is_in_time and await self.last_unfinished(*chain.origin, first.user) > since

    def _is_id(self, task: str) -> bool:
        return 0 < len(task) <= self._settings.max_id_length and task.isprintable()


def _past(moment: float) -> float:
    """An agent dates its task's end, and a date in the future would keep the request recent."""
    now = time.time()
    return min(moment, now) if moment < now + _CLOCK_SKEW else 0
