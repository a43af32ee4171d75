"""Reads the audit trail in filtered pages, each of which is full or is the last."""

from collections.abc import AsyncIterator
from typing import Annotated

from msgspec import Meta, Struct

from moot.server.audit import BATCH, OK, AuditEntry
from moot.store.documents import Trail

LARGEST_PAGE = 1000
_END = 2**63 - 1
_ROWS = 50  # The trail is read this many batches at a time.

# An entry's position is its batch's number times BATCH, plus its index in that batch.
Position = Annotated[int, Meta(ge=0, le=_END)]


class AuditQuery(Struct, forbid_unknown_fields=True):
    """The filters and the cursor that the audit trail is read with."""

    caller: str = ""  # or the user that the caller acted for
    agent: str = ""
    event: str = ""
    outcome: str = ""  # "refused" is any but "ok"
    task: str = ""
    trace: str = ""
    since: Annotated[float, Meta(ge=-1e18)] = 0
    until: Annotated[float, Meta(ge=-1e18)] | None = None
    limit: Annotated[int, Meta(ge=1, le=LARGEST_PAGE)] = LARGEST_PAGE
    # With `after`, pages run forwards from that cursor; otherwise backwards from `before`.
    after: Position | None = None
    before: Position = _END

    def takes(self, entry: AuditEntry) -> bool:
        """Return whether an entry passes every filter."""
        refused = "refused" if entry.outcome != OK else ""
        return (
            entry.time >= self.since
            and (self.until is None or entry.time < self.until)
            and self.caller in ("", entry.caller, entry.user)
            and self.agent in ("", entry.agent)
            and self.event.lower() in ("", entry.event.lower())
            and self.outcome.lower() in ("", entry.outcome.lower(), refused)
            and self.task in ("", entry.task)
            and self.trace in ("", entry.trace)
        )


class AuditPage(Struct):
    """One page of the audit trail."""

    entries: list[AuditEntry]  # in the order that they were stored
    next: int | None  # the cursor of the next page, if any further entry matches


async def read_page(trail: Trail[list[AuditEntry]], query: AuditQuery) -> AuditPage:
    """Return the page that a query asks for, however far apart its entries lie."""
    found: list[tuple[int, AuditEntry]] = []
    async for matches in _matches(trail, query):
        found += matches
        if len(found) > query.limit:
            break
    page = found[: query.limit]
    cursor = page[-1][0] if len(found) > query.limit else None
    return AuditPage([entry for _, entry in sorted(page)], cursor)


async def _matches(
    trail: Trail[list[AuditEntry]], query: AuditQuery
) -> AsyncIterator[list[tuple[int, AuditEntry]]]:
    """Yield each batch's matching entries with their positions, going away from the cursor."""
    if query.after is None:
        read, number, wanted = trail.before, query.before // BATCH + 1, range(query.before)
    else:
        read, number, wanted = trail.after, query.after // BATCH - 1, range(query.after + 1, _END)
    while rows := await read(number, _ROWS):
        for number, batch in rows:
            placed = enumerate(batch, number * BATCH)
            matches = [(at, entry) for at, entry in placed if at in wanted and query.takes(entry)]
            yield matches[::-1] if query.after is None else matches
