"""Builds and parses the keys of a task's records. They are part of the stored format.

An operation's key is `PARENT/KIND:LABEL:DIGEST:OCCURRENCE`, where PARENT is the key of the
operation that contains it, or nothing. A *mark* is a further record that belongs to an operation
or to the task itself. Its key is `OPERATION#MARK`, perhaps followed by `:DETAIL`.
"""

from enum import StrEnum

from moot.protocol.codec import digest as digest_of

_LONGEST_LABEL = 60


class Mark(StrEnum):
    BEGAN = "began"  # In a test that has skipped time, it holds when the first run began.
    RERUN = "rerun"  # An attempt began after a crash or a handover.
    SPENT = "spent"  # It holds the tokens that no operation's record accounts for.
    OVERSPENT = "overspent"  # It holds how far the task had got when a branch passed its budget.
    SUSPENDED = "suspended"  # It holds the time at which a task with branches last came to rest.
    SHOWN = "shown"  # It counts the output of a turn that has asked a question.
    HELD = "held"  # It says why the task is held.
    ENDING = "ending"  # The task has failed, and ends so once its undos have run.
    CAUSES = "causes"  # It lists the operations whose errors made the task or a step fail.
    UNKNOWN = "unknown"  # Some of the task's work has an unknown outcome.
    DONE = "done"  # In a retry, it holds the results of operations that must not happen again.
    REQUEST = "request"  # It holds what a request said beside its message.
    INPUTS = "inputs"  # It holds the handler's arguments, if their defaults may vary.
    DECIDED = "decided"  # An operator said what to do with a record whose arguments differ.
    UNTIL = "until"  # It holds the time at which a wait ends.
    OPENED = "opened"  # The outside world can resolve this operation's wait.
    CALL = "call"  # It holds the target of a call, and is stored before anything is sent.
    SENT = "sent"  # It holds the task that a delivered message opened.
    ANSWERED = "answered"  # An answer was passed on to an external agent.
    STARTED = "started"  # A tool that must not run twice was called.
    LEG = "leg"  # A tool's server stopped to ask a question.
    CONSENT = "consent"  # It holds the id of the consent that a tool waits for.


def base(parent: str, kind: str, name: str, digest: str) -> str:
    """Return an operation's key without its occurrence."""
    label = name[:_LONGEST_LABEL]
    if not label.isprintable() or "/" in label or "#" in label:
        label = "".join(c if c.isprintable() and c not in "/#" else "_" for c in label)
    return f"{parent}/{kind}:{label}:{digest}"


def mark(key: str, kind: Mark, detail: object = None) -> str:
    return f"{key}#{kind}" if detail is None else f"{key}#{kind}:{detail}"


def leg_mark(key: str, kind: Mark, leg: int) -> str:
    """Return the mark of one leg of a tool call. The first leg's start has no number."""
    return f"{key}#{kind}{leg or ''}" if kind is Mark.STARTED else f"{key}#{kind}{leg}"


def question(parent: str, identity: str, occurrence: int = 1) -> str:
    """Return the key of a question that an operation passes on for a callee or a tool."""
    return f"{base(parent, 'ask', '', identity)}:{occurrence}"


def split(stored: str) -> tuple[str, str]:
    """Return the operation's key and the kind of mark, which is empty for its own record."""
    key, _, marked = stored.partition("#")
    return key, marked.partition(":")[0]


def parent_of(key: str) -> str:
    return key.rpartition("/")[0]


def kind_of(key: str) -> str:
    return key.rpartition("/")[2].partition(":")[0]


def label_of(key: str) -> str:
    return key.rpartition("/")[2].partition(":")[2].rsplit(":", 2)[0]


def base_of(key: str) -> str:
    return key.rpartition(":")[0]


def occurrence_of(key: str) -> int:
    return int(key.rpartition(":")[2])


def in_first_attempt(key: str) -> str:
    """Return the key that an operation has in the first attempt of each step or undo around it."""
    parts = key.split("/")
    return "/".join(
        f"{base_of(each)}:1" if kind_of(each) in ("attempt", "compensate") else each
        for each in parts
    )


def family_of(base: str) -> str:
    """Return what the operations with one kind and name share, whatever their arguments."""
    return base.rpartition(":")[0]


def short(key: str) -> str:
    """Return what stands for an operation in a call tree."""
    return digest_of(key)[:12]


def describe(key: str) -> str:
    """Name an operation for a person, with none of its values."""
    kind, label = kind_of(key), label_of(key)
    kind = "question" if kind == "ask" else kind
    return f"{kind} {label!r}" if label else kind
