"""Tracks what a caller has been shown of one task, across connections. It does no I/O.

With an agent that gives positions, only the last position is kept. With any other, the events are
folded into a task, so that a later snapshot can be turned into just what is new.
"""

from moot.client.streams.diff import difference, is_news, may_repeat
from moot.protocol import codec
from moot.protocol.errors import InvalidAgentResponse
from moot.protocol.lifecycle import WAITING, apply, settles
from moot.protocol.types import Event, Frame, Role, Task, TaskState, TaskStatus


class Tracker:
    """`replaying` is for a subscription from an earlier position. That may pass questions which
    have been answered since, so only the agent can say which one ends it.
    """

    def __init__(
        self, *, resumable: bool, subscribing: bool, replaying: bool, task_id: str, limit: int
    ) -> None:
        self.task_id = task_id  # Known from the start for a subscription or a follow-up.
        self.position = ""
        self.started = False
        self.done = False
        # The opening snapshot shows a question that is old news, so it does not end the stream.
        self.parked = False
        # This connection's events cannot be lined up with what was shown. Poll instead.
        self.astray = False
        self._resumable, self._subscribing, self._limit = resumable, subscribing, limit
        self._replaying = replaying
        self._task: Task | None = None
        self._size = 0
        self._expect_snapshot = subscribing
        self._catching_up = False
        self._signed_off = False

    def reconnect(self) -> None:
        self._expect_snapshot = self.started or self._subscribing
        self.astray = self._signed_off = False

    def take(self, frames: list[Frame]) -> list[Frame]:
        """The frames to pass on for those that arrived."""
        shown: list[Frame] = []
        for frame in frames:
            if self.done or self.astray:
                break
            if not self.started:
                shown += self._open(frame)
            elif self._task is None:
                shown += self._by_position(frame)
            else:
                shown += self._by_content(self._task, frame.event)
        return shown

    def ends_on_close(self) -> bool:
        """Whether the agent has finished, if it now closes the stream in good order."""
        kept_open = self._subscribing and bool(self.position)
        return self._signed_off or (self.parked and not kept_open)

    def _open(self, frame: Frame) -> list[Frame]:
        event = frame.event
        update = event.status_update or event.artifact_update
        if event.task is None and self._subscribing:
            self.astray = True  # A 0.3 agent gives only what is still to come.
            return []
        self.started = True
        if update is not None:
            state = TaskState.WORKING if self.task_id else TaskState.SUBMITTED
            task = Task(id=update.task_id, context_id=update.context_id, status=TaskStatus(state))
            self.task_id = task.id
            return [self._fold(Event(task=task)), self._fold(event)]
        if event.task is None:
            self.done = True
            return [frame]
        self.parked = bool(self.task_id) and event.task.status.state in WAITING
        self.task_id = event.task.id
        self._catching_up, self._expect_snapshot = self._subscribing, False
        if self._resumable and frame.position:
            self.position = frame.position
        else:
            frame = self._fold(event)
        self.done = settles(event) and not self.parked
        return [frame]

    def _by_position(self, frame: Frame) -> list[Frame]:
        repeated = frame.event.task is not None and frame.position == self.position
        if repeated:
            return []
        self.position = frame.position or self.position
        self._note(frame.event)
        if self._replaying and (status := frame.event.status) is not None:
            self._signed_off = status.state in WAITING
            self.done &= not self._signed_off
        return [frame]

    def _by_content(self, task: Task, event: Event) -> list[Frame]:
        if event.task is not None:
            self._catching_up, self._expect_snapshot = self._expect_snapshot, False
            return [self._fold(each) for each in difference(task, event.task)]
        if self._expect_snapshot:
            self.astray = True
            return []
        # Some agents repeat, after a snapshot, the last events that went into it.
        if self._catching_up and event.status_update is not None:
            if not is_news(task.status, event.status_update.status):
                return []
        elif self._catching_up and event.artifact_update is not None:
            if may_repeat(task, event.artifact_update):
                self.astray = True
                return []
            self._catching_up = False
        return [self._fold(event)]

    def _fold(self, event: Event) -> Frame:
        self._task = apply(self._task, event)
        self._size += len(codec.dumps(event))
        if self._size > self._limit:
            self._size = len(codec.dumps(self._task))  # Much of it may have been replaced since.
        if self._size > self._limit:
            raise InvalidAgentResponse(f"the task is over max_task_size ({self._limit} bytes)")
        if event.task is None:
            self._note(event)
        # Some agents close a task's stream with a Message, and never settle the task.
        self._signed_off = event.message is not None and event.message.role is Role.AGENT
        return Frame("", event)

    def _note(self, event: Event) -> None:
        if event.status is not None:
            self.parked, self.done = False, settles(event)
