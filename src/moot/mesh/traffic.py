"""Counts an agent's calls to others, which the gateway does not see, and reports them to it."""

from contextlib import suppress
from typing import Annotated

from msgspec import Meta, Struct

from moot.mesh.registry_client import RegistryClient
from moot.protocol.errors import A2AError, Unreachable

PATH = "/registry/traffic"
PERIOD = 2.0
MOST_CALLEES = 500
MOST_CALLS = 10**9

Count = Annotated[int, Meta(ge=0, le=MOST_CALLS)]


class Tally(Struct, array_like=True):
    calls: Count = 0
    failed: Count = 0


class Traffic:
    """What has not been reported yet. A report may be lost, but is never counted twice."""

    def __init__(self, registry: RegistryClient) -> None:
        self._registry = registry
        self._unsent: dict[str, Tally] = {}

    def add(self, callee: str, *, calls: int = 0, failed: int = 0) -> None:
        if callee in self._unsent or len(self._unsent) < MOST_CALLEES:
            tally = self._unsent.setdefault(callee, Tally())
            tally.calls += calls
            tally.failed += failed

    async def report(self) -> None:
        tallies, self._unsent = self._unsent, {}
        if not tallies:
            return
        with suppress(A2AError):
            try:
                await self._registry.request("POST", PATH, object, tallies)
            except Unreachable:
                for callee, tally in tallies.items():
                    self.add(callee, calls=tally.calls, failed=tally.failed)
