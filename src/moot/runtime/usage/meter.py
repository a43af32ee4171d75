"""Charges what one run spends to its user.

A charge's key is made of the operation that it is in, its amount, and how many equal ones came
before it there. So code that runs again after a wait makes the same keys, and is charged nothing.
Inside an operation, the key also has the number of crashes so far: a step that was cut off does its
work again, and that is paid for again.

A charge does not go through the journal. A cancel closes that, and what was used is still owed.
"""

import asyncio
import time
from collections.abc import Callable, Container, Iterable
from contextvars import Context
from functools import partial

from moot.protocol.codec import digest
from moot.protocol.lifecycle import ENDED
from moot.runtime import keys
from moot.runtime.failures import Exhausted
from moot.runtime.journal import Journal
from moot.runtime.keys import Mark
from moot.runtime.usage.quotas import Quotas
from moot.store.database import retry_unavailable
from moot.store.usage import Charge, Totals, UsageStore, day_of

_FRESH_FOR = 1.0  # seconds for which steps go by the last look at the quotas


class Meter:
    def __init__(
        self, usage: UsageStore, quotas: Quotas, journal: Journal, user: str, now: Callable[[], int]
    ) -> None:
        self._usage, self._quotas, self._journal = usage, quotas, journal
        self._user, self._now = user, now
        self._crashes = 0
        self._occurrences: dict[str, int] = {}
        is_rerun = journal.row.fence > 1 and not journal.is_dry
        self._earlier: set[str] | None = None if is_rerun else set()
        self._fresh_until = 0.0

    def count_crashes(self, stored: Iterable[str], *, recovered: bool) -> None:
        """Take the keys of the task's records, as they were before this run."""
        self._crashes = recovered + sum(keys.split(key) == ("", Mark.RERUN) for key in stored)

    async def load(self) -> None:
        """Find out what earlier runs have charged. Call it before `charge`."""
        if self._earlier is None:
            task_id = self._journal.row.id
            self._earlier = await retry_unavailable(lambda: self._usage.charge_keys(task_id))

    def charge(
        self, operation: str, amount: Totals, model: str, paid: Container[str] = ()
    ) -> asyncio.Task[None] | None:
        """Start to store a charge. Return None if there is nothing new to charge.

        `paid` has the keys of charges that another task has made for the same work.
        """
        assert self._earlier is not None
        if self._journal.is_dry or amount == Totals():
            return None
        base = digest([operation, self._crashes if operation else 0, amount, model])
        self._occurrences[base] = occurrence = self._occurrences.get(base, 0) + 1
        if (key := f"{base}:{occurrence}") in self._earlier:
            return None
        task_id, day = self._journal.row.id, day_of(self._now())
        if key in paid:
            self._journal.also(self._usage.waive(task_id, key))
            return None
        # If a run that has stopped is followed by another, that one charges the same work.
        if_ended = self._journal.closed and self._journal.state not in ENDED
        charge = Charge(self._user, day, model, amount.tokens, amount.cost)
        store = partial(self._usage.charge, task_id, key, charge, if_ended=if_ended)
        return asyncio.create_task(retry_unavailable(store), context=Context())

    async def check(self, *, is_urgent: bool = False) -> None:
        """Raise Exhausted if the user is over a quota of tokens or money."""
        if not is_urgent and time.monotonic() < self._fresh_until:
            return
        if counters := self._quotas.on_spending(self._user):
            if reason := await retry_unavailable(lambda: self._quotas.overspent(counters)):
                self._fresh_until = 0
                raise Exhausted(reason)
            self._fresh_until = time.monotonic() + _FRESH_FOR
