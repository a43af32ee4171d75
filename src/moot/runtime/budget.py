"""One budget for a whole tree of calls. docs/reference/extensions.md gives its form on the wire."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from moot.protocol.codec import explain, invalid
from moot.protocol.extensions import BUDGET
from moot.runtime.failures import Exhausted
from moot.settings import Allowance, Limits

# How much of a callee's share its caller keeps back, for calls of its own that start later.
_KEPT = 1 / 3
_MOST_EXPECTED = 16  # so that a call beside hundreds of steps still gets a useful share


class Budget(Struct, frozen=True):
    seconds: float
    depth: int
    calls: int
    tokens: int


class Usage(Struct, frozen=True):
    calls: Allowance = 0
    tokens: Allowance = 0

    @classmethod
    def reported(cls, metadata: Mapping[str, Any]) -> "Usage":
        """What a task says that its tree used. Another vendor's says nothing."""
        try:
            return msgspec.convert(metadata.get(BUDGET, {}), cls, strict=False)
        except msgspec.ValidationError:
            return cls()


def ran_out(metadata: Mapping[str, Any]) -> bool:
    """Whether a task says that a limit is what ended it."""
    report = metadata.get(BUDGET)
    return isinstance(report, dict) and report.get("exhausted") is True


class _Offer(Struct):
    seconds: Annotated[float, Meta(ge=0)] = float("inf")
    depth: Allowance = 2**62
    calls: Allowance = 2**62
    tokens: Allowance = 2**62


def grant(metadata: Mapping[str, Any], limits: Limits) -> Budget:
    """The agent's own limits, lowered to any that the request carries."""
    if BUDGET not in metadata:
        return Budget(limits.deadline, limits.max_depth, limits.max_calls, limits.max_tokens)
    try:
        offer = msgspec.convert(metadata[BUDGET], _Offer, strict=False)
    except msgspec.ValidationError as error:
        path, problem = explain(error)
        raise invalid(f"metadata.{BUDGET}.{path}".rstrip("."), problem) from None
    return Budget(
        min(limits.deadline, offer.seconds),
        min(limits.max_depth, offer.depth),
        min(limits.max_calls, offer.calls),
        min(limits.max_tokens, offer.tokens),
    )


class Account:
    """What one run has used of its budget, and what it has lent to calls under way."""

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.calls = self.tokens = 0
        self._lent: list[Usage] = []
        self._asking = 0
        self._returned: asyncio.Event | None = None

    @property
    def usage(self) -> Usage:
        return Usage(self.calls, self.tokens)

    @property
    def free(self) -> Usage:
        """What is neither used nor lent."""
        calls = self.budget.calls - self.calls - sum(each.calls for each in self._lent)
        tokens = self.budget.tokens - self.tokens - sum(each.tokens for each in self._lent)
        return Usage(max(calls, 0), max(tokens, 0))

    def charge(self, usage: Usage) -> None:
        self.calls += usage.calls
        self.tokens += usage.tokens

    def check_tokens(self) -> None:
        if self.tokens > self.budget.tokens:
            raise Exhausted.of("tokens", self.budget.tokens)

    async def reserve(
        self, idle: Callable[[], AbstractContextManager[None]], beside: Callable[[], int] = int
    ) -> Usage:
        """Set aside one call and a share of what is left. Calls made together get equal shares.

        `beside` counts the other branches that are at work, each of which may call next.
        """
        if self.budget.depth < 1:
            raise Exhausted("The depth limit was reached: this task may call no further agent")
        self.check_tokens()
        self._asking += 1
        try:
            await asyncio.sleep(0)  # Lets the other calls of a `gather` be counted.
            while not (free := self.free).calls:
                if not self._lent:
                    raise Exhausted.of("calls", self.budget.calls)
                self._returned = self._returned or asyncio.Event()
                with idle():
                    await self._returned.wait()
            calling = self._asking + min(beside(), _MOST_EXPECTED)
            ways, spare = calling + _KEPT, max(free.calls - calling, 0)
            share = Usage(1 + round(spare / ways), int(free.tokens / ways))
        finally:
            self._asking -= 1
        self.lend(share)
        return share

    def lend(self, share: Usage) -> None:
        self._lent.append(share)

    def take_back(self, share: Usage) -> None:
        self._lent.remove(share)
        if self._returned is not None:
            self._returned.set()
            self._returned = None

    def offer(self, share: Usage, seconds: float) -> Budget:
        """The budget of a callee that was lent `share`."""
        return Budget(
            round(max(seconds, 0), 3), self.budget.depth - 1, share.calls - 1, share.tokens
        )
