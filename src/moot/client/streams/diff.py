"""Works out the events that lead from the task that a caller has seen to the current one.

This is how an agent that gives no positions, or no stream at all, is followed exactly.
"""

from msgspec.structs import replace

from moot.client.reply import joined, last_words
from moot.protocol.lifecycle import ENDED, SETTLED
from moot.protocol.types import (
    Artifact,
    ArtifactUpdate,
    Event,
    Part,
    StatusUpdate,
    Task,
    TaskStatus,
)


def difference(seen: Task, now: Task) -> list[Event]:
    settled = now.status.state in SETTLED
    known = {artifact.artifact_id: artifact for artifact in seen.artifacts}
    events = [
        Event(artifact_update=update)
        for artifact in now.artifacts
        if (update := _artifact_update(now, artifact, known.get(artifact.artifact_id)))
    ]
    if is_news(seen.status, now.status):
        status = now.status
        if settled and status.message is None and not now.artifacts:
            status = replace(status, message=last_words(now))  # No update carries the history.
        changed = {
            key: value for key, value in now.metadata.items() if seen.metadata.get(key) != value
        }
        event = Event(status_update=StatusUpdate(now.id, now.context_id, status, changed))
        events.insert(len(events) if settled else 0, event)
    return events


def is_news(seen: TaskStatus, now: TaskStatus) -> bool:
    """Whether `now` is another status, and not an older one from a store that lags."""
    if seen.timestamp and now.timestamp and now.state not in ENDED:
        later = now.timestamp.timestamp() - seen.timestamp.timestamp()
        if later < 0:
            return False
    return (seen.state, seen.message) != (now.state, now.message)


def may_repeat(seen: Task, update: ArtifactUpdate) -> bool:
    """Whether what `update` brings could be in `seen` already."""
    for known in seen.artifacts:
        if known.artifact_id == update.artifact.artifact_id:
            text = known.text
            return not update.append or all(
                part in known.parts if part.text is None else part.text in text
                for part in update.artifact.parts
            )
    return False


def _artifact_update(task: Task, now: Artifact, seen: Artifact | None) -> ArtifactUpdate | None:
    last = task.status.state in ENDED
    if seen is not None:
        more = _beyond(seen.parts, now.parts)
        if more:
            return ArtifactUpdate(task.id, task.context_id, replace(now, parts=more), True, last)
        lagging = task.status.state not in SETTLED and _beyond(now.parts, seen.parts)
        if more is not None or lagging:
            return None
    return ArtifactUpdate(task.id, task.context_id, now, False, last)


def _beyond(start: list[Part], whole: list[Part]) -> list[Part] | None:
    """What follows `start` in `whole`, or None if `whole` does not begin with it."""
    if whole[: len(start)] == start:
        return whole[len(start) :]
    # Some agents store streamed text as one growing part.
    (*before, edge), whole = joined(start), joined(whole)
    if len(whole) <= len(before) or whole[: len(before)] != before:
        return None
    grown, *after = whole[len(before) :]
    if edge.text is None or grown.text is None:
        return after if edge == grown else None
    if not grown.text.startswith(edge.text):
        return None
    text = grown.text[len(edge.text) :]
    return [replace(grown, text=text), *after] if text else after
