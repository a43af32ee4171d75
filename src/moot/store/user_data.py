"""Finds and deletes what a store holds of one user.

Data belongs to a user in two ways: its row refers to one of the user's tasks, or it is a document
that was put with `user=`. Whatever a feature stores in either way is erased with no further code.
"""

from collections.abc import AsyncIterator
from typing import Any, NamedTuple

import msgspec

from moot.store.database import Database
from moot.store.tasks import TaskRow


class TaskCounts(NamedTuple):
    tasks: int
    unfinished: int
    busy: int  # They have ended, but run undos or are about to deliver something.


class UserDocument(NamedTuple):
    key: str
    name: str
    value: msgspec.Raw


class UserData:
    """One user's data at one service. Several services may share the database."""

    def __init__(self, database: Database, service: str, user: str) -> None:
        self._database, self._service = database, service
        self._values: dict[str, Any] = {"agent": service, "user": user}

    async def task_counts(self) -> TaskCounts:
        (row,) = await self._database.read("count_user_tasks", **self._values)
        return TaskCounts(*row)

    async def task_ids(self, after: str, limit: int) -> list[str]:
        values = {**self._values, "after": after, "limit": limit}
        return [row[0] for row in await self._database.read("list_user_tasks", **values)]

    async def unfinished_tasks(self) -> list[TaskRow]:
        rows = await self._database.read("list_unfinished_user_tasks", **self._values)
        return [TaskRow.read(row) for row in rows]

    async def delete_tasks(self) -> bool:
        """Delete those that have ended and owe no undo. Return whether there were any."""
        return await delete_all(self._database, "delete_user_tasks", self._values)

    async def delete_task_counts(self) -> None:
        """A count of ended tasks names its owner even when it has fallen to 0."""
        for (owner,) in await self._database.read("list_counted_owners", **self._values):
            await self._database.write(("delete_counted_owner", {**self._values, "owner": owner}))

    async def outside_answers(self) -> AsyncIterator[tuple[str, str, bytes]]:
        """Yield the task, key and record of what other users' tasks asked with `to=`."""
        values = {**self._values, "pattern": "%/approval:%", "task_id": "", "key": ""}
        while rows := await self._database.read("list_outside_answers", **values):
            for task_id, key, body in rows:
                yield task_id, key, body
            values.update(task_id=task_id, key=key)

    async def rewrite_record(self, task_id: str, key: str, body: bytes) -> None:
        values = {"task_id": task_id, "key": key, "body": body}
        await self._database.write(("rewrite_record", values))

    async def delete_answered_questions(self) -> None:
        """Delete the waits that the user resolved."""
        after = ""
        while rows := await self._database.read(
            "list_resolved_questions", **self._values, after=after
        ):
            for wait_id, resolution in rows:
                if msgspec.json.decode(resolution).get("sender") == self._values["user"]:
                    await self._database.write(("delete_question", {"id": wait_id}))
            after = rows[-1][0]

    async def document_counts(self, *, shared: bool) -> dict[str, int]:
        """Count the documents in each space KIND/SERVICE and, if `shared`, in each plain KIND."""
        rows = await self._database.read("count_user_documents", **self._values)
        own = ([self._service], []) if shared else ([self._service],)
        return {space: count for space, count in rows if space.split("/")[1:2] in own}

    async def documents(self, space: str, after: str, limit: int) -> list[UserDocument]:
        values = {**self._values, "space": space, "after": after, "limit": limit}
        return [
            UserDocument(key, (name or b"").decode(errors="replace"), msgspec.Raw(body))
            for key, name, body in await self._database.read("list_user_documents", **values)
        ]

    async def delete_documents(self) -> bool:
        """Delete them in every space. Return whether there were any."""
        return await delete_all(self._database, "delete_user_documents", self._values)


async def delete_all(database: Database, statement: str, values: dict[str, Any]) -> bool:
    """Repeat a statement that deletes a few rows. Return whether it deleted any."""
    found = False
    while await database.write((statement, values)):
        found = True
    return found
