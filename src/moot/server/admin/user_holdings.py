"""A user's tasks and answers at an agent, and the credentials that were made for a user."""

from contextlib import suppress
from functools import partial
from typing import Any

import msgspec

from moot.protocol.codec import dumps
from moot.protocol.errors import TaskNotFound
from moot.protocol.lifecycle import fold
from moot.runtime import keys
from moot.runtime.intake.cancel import cancel_row
from moot.runtime.replay.records import Record
from moot.runtime.state import Runtime
from moot.runtime.worker import Worker
from moot.server.admin.keyring_manager import KeyringManager, TrustRecord
from moot.server.admin.user_data import PAGE, Holding, Items, UserReply
from moot.store.files.objects import ContentMissing
from moot.store.user_data import UserData


class UserTasks(Holding):
    """The tasks that an agent ran for a user, at any depth of calls."""

    def __init__(self, worker: Worker) -> None:
        self._runtime, self._worker = worker.runtime, worker

    async def survey(self, user: str) -> UserReply:
        tasks, unfinished, busy = await self._of(user).task_counts()
        return UserReply({"tasks": tasks - unfinished, "unfinished tasks": unfinished}, busy > 0)

    async def export(self, user: str, after: str) -> Items:
        while task_ids := await self._of(user).task_ids(after, PAGE):
            for task_id in task_ids:
                try:
                    item = await self._item(user, task_id, content=True)
                except ContentMissing as error:  # It must not cost the user all the rest.
                    item = await self._item(user, task_id, content=False)
                    item = item and {**item, "problem": str(error)}
                if item:
                    yield task_id, item
            after = task_ids[-1]

    async def _item(self, user: str, task_id: str, *, content: bool) -> dict[str, Any]:
        tasks = self._runtime.tasks
        if not (log := await tasks.log(task_id, content=content)):
            return {}
        records = await tasks.records(task_id) if content else {}
        return {
            "kind": "task",
            "value": self._runtime.files.linked(fold(log), user),
            "records": {key: msgspec.Raw(body) for key, body in records.items()},
            "webhooks": [config.url for config in await self._runtime.outbox.configs(task_id)],
        }

    async def cancel(self, user: str) -> None:
        for row in await self._of(user).unfinished_tasks():
            with suppress(TaskNotFound):  # Another replica has just erased it.
                await cancel_row(self._worker, row)

    async def erase(self, user: str) -> int:
        data = self._of(user)
        await data.delete_tasks()
        await self.cancel(user)  # These began since the first cancel, and go with the next try.
        await data.delete_task_counts()
        return (await data.task_counts()).tasks

    def _of(self, user: str) -> UserData:
        return UserData(self._runtime.database, self._runtime.name, user)


class OutsideAnswers(Holding):
    """What a user answered to the questions of other users' tasks.

    A mark takes an answer's place. It cannot be read as an answer, so a task that would replay it
    is held, and does not go on as if something else had been said.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._of = partial(UserData, runtime.database, runtime.name)

    async def survey(self, user: str) -> UserReply:
        return UserReply({"answers": len(await self._find(user))})

    async def export(self, user: str, after: str) -> Items:
        for task_id, key, record in await self._find(user):
            if (position := f"{task_id} {key}") > after:
                yield position, {"kind": "answer", "value": record.value}

    async def erase(self, user: str) -> int:
        await self._of(user).delete_answered_questions()
        for task_id, key, record in await self._find(user):
            record.value = msgspec.Raw(b'"erased"')
            await self._of(user).rewrite_record(task_id, key, dumps(record))
        return 0

    async def _find(self, user: str) -> list[tuple[str, str, Record]]:
        found = []
        async for task_id, key, body in self._of(user).outside_answers():
            if not keys.split(key)[1] and keys.kind_of(key) == "approval":
                record = msgspec.json.decode(body, type=Record)
                answer = msgspec.json.decode(record.value)
                if isinstance(answer, dict) and answer.get("sender") == user:
                    found.append((task_id, key, record))
        return sorted(found, key=lambda each: each[:2])


class Credentials(Holding):
    """API keys and certificates. They are revoked by id, so that no backup revives them."""

    def __init__(self, manager: KeyringManager) -> None:
        self._manager = manager

    async def survey(self, user: str) -> UserReply:
        return UserReply({"credentials": len(await self._of(user))})

    async def export(self, user: str, after: str) -> Items:
        for each in await self._of(user):
            if each.short_id > after:
                shown = msgspec.structs.replace(each, id=each.short_id)
                yield each.short_id, {"kind": "credential", "value": shown}

    async def cancel(self, user: str) -> None:
        valid = filter(self._manager.is_valid, await self._of(user))
        if revocations := [TrustRecord("revoked", each.short_id) for each in valid]:
            await self._manager.add(*revocations)

    async def erase(self, user: str) -> int:
        await self.cancel(user)
        await self._manager.remove(*await self._of(user))
        return 0

    async def _of(self, user: str) -> list[TrustRecord]:
        await self._manager.reload()
        records = [each for each in self._manager.records if each.name == user]
        own = [each for each in records if each.kind in ("api-key", "certificate")]
        return sorted(own, key=lambda each: each.short_id)
