"""Finds out whether the gateway can reach the instances that can reach it.

A renewal shows only that an instance is alive. So at a renewal, one that has never answered, or has
failed since, is probed. It is not healthy while its probe is slow or has failed. If it renews again
after that, the cause is the network and not a crash, and it is unreachable until a probe succeeds.
"""

import asyncio
import math

import httpx

from moot._utils.periodic import cancel_all
from moot.client.transports.pool import HTTP_ERRORS, failure
from moot.settings import Settings
from moot.telemetry import log
from moot_gateway.registry.models import AgentInstance

_PROMPT = 1.0  # seconds
_MOST_PROBES = 256
_FROM_PROXY = (502, 503, 504)


class Reachability:
    """Probes instances, and notes the results on them."""

    def __init__(self, http: httpx.AsyncClient, settings: Settings) -> None:
        self._http, self._settings = http, settings
        self._probes: dict[AgentInstance, asyncio.Task[None]] = {}

    def renewed(self, name: str, instance: AgentInstance) -> None:
        """Note that an instance has renewed its lease, at this gateway or at another."""
        if instance.is_reached or not instance.presence.store:
            return
        if instance.probe_error:
            self._declare_unreachable(name, instance)
        # Those that find no room are probed at a later renewal.
        if instance not in self._probes and len(self._probes) < _MOST_PROBES:
            self._probes[instance] = asyncio.create_task(self._probe(name, instance))

    async def aclose(self) -> None:
        await cancel_all(self._probes.values())

    async def _probe(self, name: str, instance: AgentInstance) -> None:
        version, loop = instance.version, asyncio.get_running_loop()
        slow = loop.call_later(_PROMPT, _eject_unless_reached, instance)
        try:
            error = await self._ask(instance.presence.url)
        finally:
            slow.cancel()
            del self._probes[instance]
        if not error:
            instance.answered()
        elif not instance.is_reached:
            instance.probe_error, instance.ejected_until = error, math.inf
            if instance.version != version:
                self._declare_unreachable(name, instance)

    async def _ask(self, url: str) -> str:
        """Return why nothing answers at `url`, or nothing if something does."""
        try:
            async with (
                asyncio.timeout(2 * self._settings.connect_timeout),
                self._http.stream("GET", f"{url}/healthz") as response,
            ):
                status = response.status_code
        except HTTP_ERRORS as error:
            return str(failure(error, url))
        return f"a proxy on the way to {url} answers {status}" if status in _FROM_PROXY else ""

    def _declare_unreachable(self, name: str, instance: AgentInstance) -> None:
        if not instance.is_unreachable:
            log.warning("%s is running, but cannot be reached: %s", name, instance.probe_error)
        instance.is_unreachable = True


def _eject_unless_reached(instance: AgentInstance) -> None:
    if not instance.is_reached:
        instance.ejected_until = math.inf
