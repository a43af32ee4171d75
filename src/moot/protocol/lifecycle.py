"""Gives the task lifecycle as a table, and folds a task's events into the task."""

from collections.abc import Iterable, Mapping
from enum import Enum, auto
from typing import Any

from msgspec.structs import replace

from moot.protocol.extensions import QUESTION, WITHDRAWN
from moot.protocol.types import ArtifactUpdate, Event, Message, StatusUpdate, Task
from moot.protocol.types import TaskState as S

ENDED = frozenset({S.COMPLETED, S.FAILED, S.CANCELED, S.REJECTED})
FAILURES = frozenset({S.FAILED, S.REJECTED})
WAITING = frozenset({S.INPUT_REQUIRED, S.AUTH_REQUIRED})
# Nothing more happens to a settled task unless its caller acts.
SETTLED = ENDED | WAITING
# A2A has no state for a task that is suspended or held. It is WORKING, with one of these keys in
# its metadata, until a status update gives that key the value null.
PAUSES = ("waiting", "held")


class Move(Enum):
    START = auto()
    PROGRESS = auto()
    ASK = auto()
    ASK_AUTH = auto()
    ANSWER = auto()
    COMPLETE = auto()
    FAIL = auto()
    REJECT = auto()
    CANCEL = auto()


_WHILE_WAITING = {Move.ANSWER: S.WORKING, Move.CANCEL: S.CANCELED}

TABLE: dict[S, dict[Move, S]] = {
    S.SUBMITTED: {Move.START: S.WORKING, Move.FAIL: S.FAILED, Move.CANCEL: S.CANCELED},
    S.WORKING: {
        Move.PROGRESS: S.WORKING,
        Move.ASK: S.INPUT_REQUIRED,
        Move.ASK_AUTH: S.AUTH_REQUIRED,
        Move.COMPLETE: S.COMPLETED,
        Move.FAIL: S.FAILED,
        Move.REJECT: S.REJECTED,
        Move.CANCEL: S.CANCELED,
    },
    S.INPUT_REQUIRED: _WHILE_WAITING,
    S.AUTH_REQUIRED: _WHILE_WAITING,
}


def after(state: S, move: Move) -> S | None:
    """The state that `move` leads to, or None where it is not allowed."""
    moves = TABLE.get(state)
    return moves.get(move) if moves else None


def settles(event: Event) -> bool:
    status = event.status
    return status is not None and status.state in SETTLED


def pause_of(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Return what a task's or a status update's metadata says of a suspension or a hold."""
    return {key: metadata[key] for key in PAUSES if isinstance(metadata.get(key), dict)}


def question_of(task: Task | StatusUpdate) -> dict[str, Any]:
    """Return the `id`, `schema` and `until` of the question that a task asks, where it has them."""
    message = task.status.message if task.status.state in WAITING else None
    terms = message.metadata.get(QUESTION) if message else None
    return terms if isinstance(terms, dict) and isinstance(terms.get("id"), str) else {}


def question_named(message: Message) -> Any:
    """Return the id of the question that a message says it answers, if it says so."""
    terms = message.metadata.get(QUESTION)
    return terms.get("id") if isinstance(terms, dict) else None


def is_held(task: Task) -> bool:
    """Return whether one of Moot's tasks can go on only after a deploy or an operator's word."""
    return task.status.state is S.WORKING and "held" in pause_of(task.metadata)


def apply(task: Task | None, event: Event) -> Task:
    """Advance `task` by one event, in place. Events are shared, so none is ever changed."""
    if event.task is not None:
        whole = event.task
        return replace(
            whole,
            artifacts=[replace(each, parts=list(each.parts)) for each in whole.artifacts],
            history=list(whole.history),
            metadata=dict(whole.metadata),
        )
    if task is None:
        raise ValueError("a task's events must begin with the task")
    if event.artifact_update is not None:
        _apply_artifact(task, event.artifact_update)
    elif event.status_update is not None:
        task.status = status = event.status_update.status
        if metadata := event.status_update.metadata:
            task.metadata.update(metadata)
            for key in PAUSES:
                if key in metadata and metadata[key] is None:
                    del task.metadata[key]
        # Questions and closing words belong to the conversation; progress notes do not.
        if status.message is not None and status.state in SETTLED:
            task.history.append(status.message)
    elif event.message is not None:
        task.history.append(event.message)
    return task


def _apply_artifact(task: Task, update: ArtifactUpdate) -> None:
    new = update.artifact
    for index in reversed(range(len(task.artifacts))):
        known = task.artifacts[index]
        if known.artifact_id == new.artifact_id:
            if WITHDRAWN in new.metadata:
                del task.artifacts[index]
            elif update.append:
                known.parts.extend(new.parts)
            else:
                task.artifacts[index] = replace(new, parts=list(new.parts))
            return
    task.artifacts.append(replace(new, parts=list(new.parts)))


def fold(events: Iterable[Event]) -> Task:
    task = None
    for event in events:
        task = apply(task, event)
    if task is None:
        raise ValueError("a task has at least one event")
    return task


def with_history(task: Task, length: int | None) -> Task:
    """The task with at most its `length` latest messages (specification 3.2.4)."""
    if length is None:
        return task
    return replace(task, history=task.history[-length:] if length else [])
