"""What tasks owe the outside world, stored with the events that cause it; and push configs."""

from collections.abc import Collection
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import asdict

from moot.protocol.codec import dumps
from moot.protocol.types import PushConfig
from moot.store.database import Database, Statement

WEBHOOK = "webhook"
CANCEL = "cancel"  # once the task has ended
WITHDRAWAL = "withdrawal"  # a cancel that is due at once
MESSAGE = "message"
ANNOUNCEMENT = "announcement"  # of a question, to the operator's webhook
WAKE = "wake"  # tells a suspended parent that this task has ended or asks


class Delivery(msgspec.Struct):
    task_id: str
    kind: str
    id: str
    body: bytes
    position: int
    attempts: int
    error: str
    fence: int

    def summary(self) -> dict[str, Any]:
        """What a caller may know of it. A webhook has had every event up to `after`."""
        shown = {"kind": self.kind, "id": self.id, "after": str(self.position)}
        return {**shown, "attempts": self.attempts, "error": self.error}


class PendingMessage(NamedTuple):
    body: bytes
    error: str
    given_up: bool


class Webhook(msgspec.Struct):
    config: PushConfig
    version: str  # of A2A, which decides the form of the body
    credential: str = ""  # the id of the one that it was set up with


class Outbox:
    def __init__(self, database: Database, agent: str) -> None:
        self._database = database
        self._agent = agent

    def enqueue(self, task_id: str, kind: str, key: str, body: Any, position: int = 0) -> Statement:
        where = {"task_id": task_id, "kind": kind, "id": key, "agent": self._agent}
        return "enqueue_delivery", {**where, "body": dumps(body), "position": position}

    @staticmethod
    def delete(task_id: str, kind: str, key: str) -> Statement:
        return "delete_delivery", {"task_id": task_id, "kind": kind, "id": key}

    @staticmethod
    def resume(task_id: str) -> Statement:
        """Bring back what `suspend` set aside while a task was parked."""
        return "resume_deliveries", {"id": task_id}

    def subscribe(self, webhook: Webhook, position: int) -> list[Statement]:
        """Store a push config, which is owed every event after `position`."""
        config = webhook.config
        return [
            (
                "put_push_config",
                {"task_id": config.task_id, "id": config.id, "body": dumps(config)},
            ),
            self.enqueue(config.task_id, WEBHOOK, config.id, webhook, position),
        ]

    async def add_config(self, webhook: Webhook, position: int) -> bool:
        """False if the task is gone."""
        lock: Statement = ("lock_task", {"task_id": webhook.config.task_id})
        return bool(await self._database.write(lock, *self.subscribe(webhook, position)))

    async def configs(self, task_id: str) -> list[PushConfig]:
        rows = await self._database.read("get_push_configs", task_id=task_id)
        return [msgspec.json.decode(body, type=PushConfig) for (body,) in rows]

    async def delete_config(self, task_id: str, config_id: str) -> None:
        await self._database.write(
            ("delete_push_config", {"task_id": task_id, "id": config_id}),
            self.delete(task_id, WEBHOOK, config_id),
        )

    async def claim(
        self, worker: str, limit: int, hold: float, kinds: Collection[str]
    ) -> list[Delivery]:
        values = {"agent": self._agent, "worker": worker, "limit": limit, "hold": int(hold * 1000)}
        values["ids"] = dumps(list(kinds)).decode()
        return [Delivery(*row) for row in await self._database.write(("claim_deliveries", values))]

    async def suspend(self) -> None:
        """Set aside what waiting tasks do not yet owe, until they are answered or canceled."""
        while await self._database.write(("suspend_deliveries", {"agent": self._agent})):
            pass

    async def update(
        self, delivery: Delivery, wait: float | None, worker: str | None = None
    ) -> bool:
        """Note progress; it is next due after `wait`, or never. False if it is no longer ours."""
        milliseconds = None if wait is None else int(wait * 1000)
        values = {**asdict(delivery), "wait": milliseconds, "worker": worker}
        return bool(await self._database.write(("update_delivery", values)))

    async def finish(self, delivery: Delivery, *also: Statement) -> None:
        await self._database.write(("finish_delivery", asdict(delivery)), *also)

    async def given_up(self, task_id: str) -> list[Delivery]:
        return [
            Delivery(*row) for row in await self._database.read("get_given_up", task_id=task_id)
        ]

    async def messages(self, task_id: str) -> list[PendingMessage]:
        """Return the messages that a task has sent, and that have not been delivered."""
        rows = await self._database.read("get_pending_messages", task_id=task_id)
        return [PendingMessage(body, error, bool(given_up)) for body, error, given_up in rows]

    async def undelivered(self, task_ids: list[str]) -> dict[str, PendingMessage]:
        """Return one message that was given up for each of these tasks that has any."""
        rows = await self._database.read("list_undelivered", ids=dumps(task_ids).decode())
        return {task_id: PendingMessage(body, error, True) for task_id, body, error in rows}

    async def count_undelivered(self) -> int:
        ((count,),) = await self._database.read("count_undelivered", agent=self._agent)
        return int(count)

    async def revive(self, task_id: str) -> bool:
        """Try again the messages of a task that were given up. False if it has none."""
        return bool(await self._database.write(("revive_messages", {"task_id": task_id})))

    async def backlog(self) -> int:
        """How many deliveries are under way or waiting for a retry."""
        ((count,),) = await self._database.read("count_deliveries", agent=self._agent)
        return int(count)
