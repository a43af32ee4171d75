"""Defines what the routes under /admin/tasks take and give."""

from datetime import datetime
from typing import Any, Literal
from urllib.parse import urlencode

from msgspec import Struct, to_builtins

from moot._utils.urls import path_segment
from moot.protocol.types import Task, TaskState, TaskStatus
from moot.runtime.replay.records import Decision
from moot.store.listing import Moment, Position, TaskQuery, Text

PATH = "/admin/tasks"
_LONGEST_REASON = 500
Pause = Literal["", "held", "suspended"]


class TaskSummary(Struct, rename="camel", kw_only=True):
    """One row of a list of tasks."""

    id: str
    agent: str
    context_id: str
    owner: str
    user: str
    title: str  # how its request begins
    state: TaskState
    updated: datetime
    order: int  # With the id, this is its position in the list.
    version: str = ""
    pause: Pause = ""
    waits_for: str = ""  # its question, or why it is suspended or held
    waiting: dict[str, Any] = {}  # its `metadata.waiting`
    advice: str = ""  # what an operator can do about its hold, or which task has its key
    problem: str = ""  # why it failed or was rejected, or why a message of its was given up
    store: str = ""
    stale: bool = False  # Its agent did not answer, so the state is the one last seen.

    @property
    def position(self) -> Position:
        return self.order, self.id

    @property
    def status(self) -> str:
        """The state as a filter names it. A task whose undo keeps failing is held."""
        return self.pause or self.state.label


class Paged(Struct, rename="camel", kw_only=True):
    next: str = ""  # the cursor of the next page, if there is one
    unreachable: list[str] = []  # agents whose tasks may be missing or stale
    indexing: list[str] = []  # agents at which a search for words may still miss tasks


class SummaryPage(Paged):
    tasks: list[TaskSummary]
    total: int = 0  # if the query asked for a count


class TaskDetail(Struct):
    summary: TaskSummary
    task: Task


class Resumption(TaskQuery):
    decision: Decision | None = None


class Outcome(Struct, rename="camel"):
    """What an operator's act did to one task."""

    task: TaskSummary  # as it stands afterwards
    refusal: str = ""  # why nothing was done


class OutcomePage(Paged):
    outcomes: list[Outcome]


class VersionRow(Struct):
    """How many unfinished tasks one version of an agent has in one phase."""

    agent: str
    version: str
    phase: str
    tasks: int


class Versions(Struct):
    counts: list[VersionRow]
    unreachable: list[str] = []


class TallyQuery(Struct, forbid_unknown_fields=True):
    since: Moment
    owner: Text = ""


def reason_of(status: TaskStatus) -> str:
    """Return as much of a status message as a list shows."""
    return status.message.text[:_LONGEST_REASON] if status.message else ""


def task_path(task_id: str, verb: str) -> str:
    return f"{PATH}/{path_segment(task_id)}/{verb}"


def with_query(path: str, query: Struct) -> str:
    return f"{path}?{urlencode(to_builtins(query))}"
