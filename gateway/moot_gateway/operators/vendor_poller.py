"""Polls the unfinished tasks of other vendors' agents in turn, so that their record stays true."""

import asyncio
import time

from moot.protocol.errors import A2AError, Retryable
from moot.protocol.lifecycle import WAITING
from moot.protocol.types import GetTaskRequest
from moot.server.service import CallContext
from moot.store.forwarded import Forwarded, ForwardedTasks
from moot.trust.callers import owner_as_caller
from moot_gateway.proxy.factory import ForwarderFactory
from moot_gateway.registry.models import RegisteredAgent
from moot_gateway.registry.registry import Registry

PERIOD = 1.0
_EACH_ROUND = 10  # requests to one agent
_TIMEOUT = 3
_LONGEST_PAUSE = 300


class VendorPoller:
    """A task is polled less often the longer it has gone without a change."""

    def __init__(
        self, registry: Registry, forwarded: ForwardedTasks, forwarders: ForwarderFactory
    ) -> None:
        self._registry, self._forwarded, self._forwarders = registry, forwarded, forwarders
        self._polled: dict[tuple[str, str], float] = {}
        self._after: dict[str, str] = {}  # by agent, the last task that had its turn

    async def poll(self) -> None:
        now, agents = time.time(), self._registry.agents
        self._polled = {key: at for key, at in self._polled.items() if now - at < _LONGEST_PAUSE}
        recorded = [agents[name] for name in await self._forwarded.agents() if name in agents]
        await asyncio.gather(
            *(self._round(e, now) for e in recorded if e.is_external and e.is_live)
        )

    async def _round(self, agent: RegisteredAgent, now: float) -> None:
        waiting = await self._forwarded.unfinished(agent.name, self._after.pop(agent.name, ""))
        due = [known for known in waiting if self._is_due(known, now)][:_EACH_ROUND]
        if len(due) == _EACH_ROUND:
            self._after[agent.name] = due[-1].id
        elif len(waiting) == ForwardedTasks.BATCH:
            self._after[agent.name] = waiting[-1].id
        failing = self._forwarders.directory.failing
        answered = await asyncio.gather(*(self._look(agent, known, now) for known in due))
        if any(answered) or not waiting:
            failing.discard(agent.name)
        elif due:
            failing.add(agent.name)

    def _is_due(self, known: Forwarded, now: float) -> bool:
        quiet = now - known.updated_at / 1e6
        # A task that waits for its caller mostly changes through this gateway, which sees that.
        pause = max(quiet, 30) if known.state in WAITING else quiet / 20
        last = self._polled.get((known.agent, known.id), known.updated_at / 1e6)
        return last > now or now - last >= min(pause, _LONGEST_PAUSE)

    async def _look(self, agent: RegisteredAgent, known: Forwarded, now: float) -> bool:
        """The forwarder stores what it sees."""
        self._polled[known.agent, known.id] = now
        call = CallContext("", {}, agent=agent.name, caller=owner_as_caller(known.owner))
        try:
            async with asyncio.timeout(_TIMEOUT):
                await self._forwarders.for_agent(agent).get_task(call, GetTaskRequest(known.id, 0))
        except (A2AError, TimeoutError) as error:
            return not isinstance(error, Retryable | TimeoutError)
        return True
