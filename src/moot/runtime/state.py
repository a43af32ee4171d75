"""The parts that one agent's process shares among its tasks."""

from collections.abc import Callable, Mapping
from typing import Any

from moot.mesh.peers import Peers
from moot.runtime.feeds import Feeds
from moot.runtime.metrics import TaskMetrics
from moot.runtime.skills import Handler
from moot.settings import Settings
from moot.store.database import Database
from moot.store.documents import Documents
from moot.store.outbox import Outbox
from moot.store.tasks import Tasks
from moot.telemetry import Telemetry
from moot.tools.toolbox import Toolbox
from moot.trust.callers import Caller


class Runtime:
    def __init__(
        self,
        name: str,
        version: str,
        handlers: Mapping[str, Handler],
        settings: Settings,
        database: Database,
        toolbox: Toolbox,
        peers: Peers | None,
    ) -> None:
        self.name, self.version, self.handlers = name, version, handlers
        self.settings, self.database, self.toolbox, self.peers = settings, database, toolbox, peers
        self.tasks = Tasks(database, name)
        self.outbox = Outbox(database, name)
        self.notes: Documents[Any] = Documents(database, f"notes/{name}", object)
        self.feeds = Feeds(self.tasks)
        self.telemetry = Telemetry()
        self.meters = TaskMetrics(self.telemetry.metrics)
        # Whether a caller may use a skill, given its id.
        self.permits: Callable[[Caller, str], bool] = lambda caller, skill: True
        # When a caller's name was last revoked; 0 if it never was.
        self.revoked_at: Callable[[Caller], float] = lambda caller: 0
        # Whether a credential is revoked, given its id.
        self.is_revoked: Callable[[str], bool] = lambda credential: False
