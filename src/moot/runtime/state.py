"""What the parts of the runtime share: a task's spec, the process's services and a run's state."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import msgspec

from moot._utils.clock import micros_now
from moot.files.service import Files
from moot.memory.cache import MemoryCache
from moot.mesh.peers import Peers
from moot.mesh.registry_client import RegistryClient
from moot.protocol.types import Message
from moot.runtime.budget import Account, Budget
from moot.runtime.definition import AgentDefinition
from moot.runtime.feeds import Feeds
from moot.runtime.journal import Journal
from moot.runtime.lineage import DONE, Lineage
from moot.runtime.metrics import TaskMetrics
from moot.runtime.replay.engine import Replay
from moot.runtime.usage.meter import Meter
from moot.runtime.usage.quotas import Quotas
from moot.settings import Settings
from moot.store.database import Database
from moot.store.documents import Documents
from moot.store.outbox import Outbox
from moot.store.parking import Parking
from moot.store.tasks import TaskRow, Tasks
from moot.store.thread import StoreThread
from moot.store.waits import Waits
from moot.telemetry import Telemetry
from moot.tools.toolbox import Toolbox
from moot.trust.callers import Caller
from moot.trust.quotas import Quota


class TaskSpec(msgspec.Struct, omit_defaults=True, kw_only=True):
    """Holds all that a rerun needs besides the log. It is stored in the task's `origin` column."""

    caller: Caller
    skill: str
    version: str  # when the task was opened; its row has the one that holds now
    budget: Budget
    digest: str = ""  # of the opening message's content
    trace: dict[str, str] = {}  # the headers that put its spans under the opening request's
    earlier: list[str] = []  # the tasks that make up `ctx.history`
    transcript: list[Message] = []  # or that history itself, where the request carried it
    has_transcript_record: bool = False  # One that has files is a record instead.
    parent: str = ""  # where the caller is an agent: its task
    is_sent: bool = False  # That agent does not wait for it, so its questions are for the user.
    retry: Lineage | None = None
    proof: str = ""  # that this agent works for the caller's user; `TaskProofs` reads the latest


read_spec = msgspec.json.Decoder(TaskSpec).decode


class Authorizer(Protocol):
    """Answers for the keyring and the policy as they are at this moment."""

    def permits(self, caller: Caller, skill: str) -> bool:
        """Return whether a caller may use a skill. An empty id stands for any skill."""

    def may_see(self, caller: Caller, agent: str) -> bool:
        """Return whether the user at the top of a caller's chain may know of an agent."""

    def in_scope(self, caller: Caller, skill: str) -> bool:
        """Return whether a caller's credential reaches a skill, whatever the policy says."""

    def asks(self, to: Sequence[str], caller: Caller, *, outright: bool = False) -> bool:
        """Return whether a question to these patterns is put to a caller."""

    def check_patterns(self, to: Sequence[str]) -> None:
        """Raise UsageError if a pattern is malformed, or names an unknown group or issuer."""

    def has_policy(self) -> bool:
        """Return False while this agent has never heard its mesh's policy."""

    def is_local(self) -> bool:
        """Return whether only this machine can reach the agent, and its gateway if it has one."""

    def requires_proofs(self) -> bool:
        """Return whether an agent must prove whom it works for, as in a closed mesh."""

    def quotas(self) -> Sequence[Quota]:
        """Return all the quotas that are set."""

    def revoked_at(self, caller: Caller) -> float:
        """Return when a caller's name was last revoked, or 0 if it never was."""

    def is_revoked(self, credential: str) -> bool:
        """Return whether the credential with this id is revoked."""


class Runtime:
    """Holds the services that one agent's process shares among its tasks."""

    def __init__(
        self,
        name: str,
        agent: AgentDefinition,
        *,
        settings: Settings,
        database: Database,
        toolbox: Toolbox,
        peers: Peers | None,
        registry: RegistryClient | None = None,
        authorizer: Authorizer,
        telemetry: Telemetry,
        store_thread: StoreThread | None,
    ) -> None:
        self.name, self.agent, self.settings = name, agent, settings
        self.database, self.toolbox, self.peers = database, toolbox, peers
        self.authorizer, self.telemetry = authorizer, telemetry
        self.files = Files(database, name, settings)
        self.tasks = Tasks(database, name, self.files.store)
        self.store_thread = store_thread
        self.parking = Parking(database, name)
        self.waits = Waits(database, name)
        self.store_id = ""  # as the gateway knows it
        # This gives where the outside world reaches the agent, or "" while that is not known.
        self.public_url: Callable[[], str] = str
        self.outbox = Outbox(database, name)
        self.notes: Documents[Any] = Documents(database, f"notes/{name}", object)
        self.memories = MemoryCache(database, name, settings)
        self.quotas = Quotas(database, name, authorizer.quotas, registry, self.now)
        self.feeds = Feeds(self.tasks)
        self.metrics = TaskMetrics(telemetry.metrics)
        self.skills_with_undos: set[str] = set()  # as far as this process has seen
        self.time_skipped = 0  # by a test, in microseconds
        # A test may wrap each operation's work. This is given the task's id, the key and the work.
        self.intercept: Callable[[str, str, Callable[[], Awaitable[Any]]], Any] | None = None

    def meter(self, journal: Journal, spec: TaskSpec) -> Meter:
        return Meter(self.tasks.usage, self.quotas, journal, spec.caller.user, self.now)

    async def size_of(self, task_id: str) -> int:
        """Return the bytes that count towards max_task_size.

        A result that a retry was given counts once it has been used, by its operation's record.
        """
        spared = await self.tasks.get_record(task_id, DONE)
        return await self.tasks.size(task_id) - len(spared or b"")

    def now(self) -> int:
        """Return the time that records and waits go by, in microseconds."""
        return micros_now() + self.time_skipped


class Undo(NamedTuple):
    """A compensating step that the handler has registered."""

    key: str
    function: Callable[[], Awaitable[Any]]


class RunState(Protocol):
    """What an operation may use of the run that it belongs to."""

    runtime: Runtime
    row: TaskRow
    spec: TaskSpec
    account: Account
    journal: Journal
    meter: Meter
    replay: Replay
    recovered: bool  # An earlier attempt at this turn was cut off.
    compensating: bool  # The handler is over, and its undos are running.

    @property
    def seconds_left(self) -> float: ...

    def enqueue(self, kind: str, key: str, body: Any) -> None:
        """Put a delivery in the outbox, in the journal's next commit."""

    def note_unknown_outcome(self) -> None:
        """Have the task say, however it ends, that some of its work may have been done unseen."""

    def register_undo(self, undo: Undo) -> None: ...

    def calling(self) -> AbstractContextManager[None]:
        """Give up this task's place among those that run, while it waits for another agent."""

    async def count_step(self) -> None:
        """Count an operation against `max_steps`. It does not return once the run is over."""

    async def before_new_work(self) -> None:
        """Return only if the task is still this run's own."""
