"""What a retry keeps of the tasks before it, besides copies of their records."""

import msgspec

from moot.protocol.codec import digest
from moot.runtime import keys

RETRY_OF = "retryOf"  # In a task's metadata, and in that of a call that asks for a retry.
DONE = keys.mark("", keys.Mark.DONE)


class CalledTask(msgspec.Struct):
    """The task that a call had opened at one of Moot's agents."""

    agent: str
    store: str
    skill: str
    context_id: str
    task_id: str
    sent: list[str] = []  # If its id never came back, any of these messages may have opened it.


class Lineage(msgspec.Struct, omit_defaults=True, kw_only=True):
    """It is part of a retry's spec. A task has one retry at most, so retries form a chain."""

    of: str
    first: str  # the task at the start of the chain
    request: str = ""  # the id of the request that opened this one
    step: str = ""  # what `--from` named
    copied_until: int = 0  # the `ended` of the last record that was copied
    renewed: list[str] = []  # the operations that get new idempotency keys in this task
    renewed_in: dict[str, str] = {}  # those that got new ones in an earlier retry, with its id
    children: dict[str, CalledTask] = {}  # for each call that goes on from an earlier one

    def key_source(self, task_id: str, key: str) -> str:
        """Return the id of the task that an operation's idempotency key is made from.

        That is the first task unless the operation was renewed, since an operation that was cut
        off may have left no record. A task is retried only once its undos have succeeded, so what
        an undo does is always new.
        """
        sources, key = [], keys.in_first_attempt(key)
        while key:
            if key in self.renewed or keys.kind_of(key) == "compensate":
                return task_id
            sources += [self.renewed_in[key]] if key in self.renewed_in else []
            key = keys.parent_of(key)
        return max(sources, default=self.first)


def retry_key(task_id: str) -> str:
    """Return the `message_key` of a task's retry. Its unique index allows only one."""
    return digest(["retry", task_id])
