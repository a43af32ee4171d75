"""Surveys, exports and erases what one service holds of a user."""

import asyncio
import re
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing
from typing import Annotated, Any, Literal

from msgspec import Meta, Raw, Struct

from moot.protocol.codec import dumps
from moot.protocol.errors import Unavailable
from moot.server.admin.audit_forwarder import AuditBatch, unsent_space
from moot.server.audit import Audit, AuditEntry
from moot.store.database import Database
from moot.store.documents import Documents
from moot.store.user_data import UserData

PATH = "/admin/user-data"
PAGE = 200
_PAGE_BYTES = 4 * 1024 * 1024

UserName = Annotated[str, Meta(min_length=1, max_length=1000, pattern=r"^[^\x00-\x1f]+\Z")]
Items = AsyncIterator[tuple[str, dict[str, Any]]]  # each with its position, in rising order


class UserRequest(Struct, omit_defaults=True, forbid_unknown_fields=True):
    """One thing that a service is to do with a user's data."""

    action: Literal["survey", "export", "cancel", "erase", "rename"]
    user: UserName
    pseudonym: str = ""  # for "rename", and for "erase", which includes that
    after: str = ""  # for "export": the cursor of a page


class UserReply(Struct, omit_defaults=True):
    """What a service holds of a user, or a page of it."""

    counts: dict[str, int] = {}  # by kind
    busy: bool = False  # Undos or cancels are under way.
    left: int = 0  # the tasks that an erasure could not remove yet
    problem: str = ""  # why it could not remove something else
    items: list[Raw] = []
    next: str = ""


class Holding:
    """One kind of a user's data. Each method does nothing unless a subclass overrides it."""

    async def survey(self, user: str) -> UserReply:
        return UserReply()

    async def export(self, user: str, after: str) -> Items:
        """Yield the items whose positions come after `after`."""
        return
        yield

    async def cancel(self, user: str) -> None:
        """Stop the work that would make more of this data."""

    async def erase(self, user: str) -> int:
        """Remove the data, and return how many tasks have to stay for now."""
        return 0

    async def rename(self, user: str, pseudonym: str) -> None:
        """Put the pseudonym in the place of the user's name, in what outlasts an erasure."""


class LocalUserData:
    """Does each request for all of a service's holdings, in their order."""

    def __init__(self, database: Database, holdings: Sequence[Holding]) -> None:
        self._database, self._holdings = database, holdings

    async def __call__(self, asked: UserRequest) -> UserReply:
        if asked.action == "export":
            return await self._export(asked.user, asked.after)
        if asked.action in ("erase", "rename"):
            erased = self._holdings if asked.action == "erase" else ()
            left, problem = 0, ""
            for each in erased:
                try:
                    left += await each.erase(asked.user)
                except Unavailable as error:  # Files that have to stay must not keep the rest.
                    problem = problem or str(error)
            for each in self._holdings:
                await each.rename(asked.user, asked.pseudonym)
            if not (left or problem):
                await self._database.purge()
            return UserReply(left=left, problem=problem)
        for each in self._holdings if asked.action == "cancel" else ():
            await each.cancel(asked.user)
        found = [await each.survey(asked.user) for each in self._holdings]
        counts = sum((Counter(each.counts) for each in found), Counter[str]())
        return UserReply(dict(counts), any(each.busy for each in found))

    async def _export(self, user: str, cursor: str) -> UserReply:
        first, _, after = cursor.partition(":")
        page, size = UserReply(), 0
        for index, holding in enumerate(self._holdings):
            if f"{index:02}" < first:
                continue
            items: Any = holding.export(user, after if f"{index:02}" == first else "")
            async with aclosing(items):
                async for position, item in items:
                    page.items.append(Raw(body := dumps(item)))
                    size += len(body)
                    if size > _PAGE_BYTES or len(page.items) == PAGE:
                        page.next = f"{index:02}:{position}"
                        return page
        return page


class TiedDocuments(Holding):
    """The documents that were put with `user=`. A service with no gateway has the `shared` ones."""

    def __init__(self, database: Database, service: str, *, shared: bool) -> None:
        self._database, self._service, self._shared = database, service, shared

    async def survey(self, user: str) -> UserReply:
        counts = Counter[str]()
        for space, count in (await self._of(user).document_counts(shared=self._shared)).items():
            counts[space.partition("/")[0]] += count
        return UserReply(dict(counts))

    async def export(self, user: str, after: str) -> Items:
        data, (first, _, last_key) = self._of(user), after.partition(" ")
        for space in sorted(await data.document_counts(shared=self._shared)):
            key = last_key if space == first else ""
            while space >= first and (found := await data.documents(space, key, 20)):
                for key, name, value in found:
                    kind = space.partition("/")[0]
                    yield f"{space} {key}", {"kind": kind, "key": name or key, "value": value}

    async def erase(self, user: str) -> int:
        await self._of(user).delete_documents()
        return 0

    def _of(self, user: str) -> UserData:
        return UserData(self._database, self._service, user)


class AuditEntries(Holding):
    """The entries that name a user. They stay, under the pseudonym."""

    def __init__(self, database: Database, audit: Audit) -> None:
        self._audit = audit
        self._unsent = Documents(database, unsent_space(audit.service), AuditBatch)

    async def export(self, user: str, after: str) -> Items:
        await self._audit.settle()
        async for number, batch in self._batches(
            int(after[:20]) - 1 if after[:20].isdigit() else 0
        ):
            for index, entry in enumerate(batch):
                position = f"{number:020}{index:06}"
                if position > after and user in (entry.caller, entry.user):
                    yield position, {"kind": "audit", "value": entry}

    async def rename(self, user: str, pseudonym: str) -> None:
        await self._audit.settle()
        async for number, batch in self._batches(0):
            if _rename(batch, user, pseudonym):
                await self._audit.trail.rewrite(number, batch)
        async for unsent in self._unsent.scan():
            if _rename(unsent.value.entries, user, pseudonym):
                await self._unsent.put(unsent.key, unsent.value, version=unsent.version)

    async def _batches(self, after: int) -> AsyncIterator[tuple[int, list[AuditEntry]]]:
        while rows := await self._audit.trail.after(after, 20):
            for row in rows:
                yield row
            after = rows[-1][0]
            await asyncio.sleep(0)  # A read of SQLite does not let other work run.


def _rename(entries: list[AuditEntry], user: str, pseudonym: str) -> bool:
    """Return whether any of the entries named the user."""
    named = re.compile(rf"(?<![\w.@:-]){re.escape(user)}(?![\w@-]|[.:]\w)")
    changed = False
    for entry in entries:
        before = entry.caller, entry.user, entry.detail
        if entry.event == "answer" and user in (entry.caller, entry.user):
            entry.detail = entry.detail.partition(": ")[0]  # The question's id, without the answer.
        if entry.caller == user:
            entry.caller, entry.peer = pseudonym, ""
        entry.user = pseudonym if entry.user == user else entry.user
        entry.detail = named.sub(lambda _: pseudonym, entry.detail)
        changed |= before != (entry.caller, entry.user, entry.detail)
    return changed
