"""A task's records, and which of them belongs to each operation of a rerun.

An operation gets the record with its kind, name and arguments. If there is none while a record of
the same name is still unused, nobody can tell whether the work was done, and that is a *conflict*.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple, TypeVar

import msgspec

from moot.protocol.codec import dumps
from moot.protocol.types import Artifact, Message, Part
from moot.runtime import keys
from moot.runtime.budget import Usage
from moot.runtime.keys import Mark
from moot.runtime.replay.recorded_errors import RecordedError
from moot.runtime.replay.signatures import NUMPY, Signature

T = TypeVar("T")
Decision = Literal["use-record", "run-again"]

# Doing these again harms nobody, so they never conflict.
_HARMLESS = ("find", "now", "uuid", "sleep")


class Chunk(msgspec.Struct, omit_defaults=True):
    """An artifact or a piece of one, under an id that its author chose."""

    artifact: Artifact
    append: bool = False
    last: bool = False


class Effect(msgspec.Struct, omit_defaults=True):
    """Something that an operation did besides giving its result."""

    kind: Literal[
        "write", "artifact", "chunk", "progress", "draft", "closing", "charge", "exhausted"
    ]
    texts: list[str] = []
    parts: list[Part] = []
    name: str = ""
    usage: Usage | None = None
    turn: int = 0
    chunk: Chunk | None = None


class Record(msgspec.Struct, omit_defaults=True):
    """How an operation ended, or that it began. Times are in microseconds.

    A question's record is stored when the question is put, with no value: its answer is the
    task's follow-up message with the index `turn`. A retry's copy of it holds the answer itself.
    """

    value: msgspec.Raw = msgspec.Raw(b"null")
    typed: bool = False  # The value has the tags of values.py.
    failure: RecordedError | None = None
    effects: list[Effect] = []
    turn: int = 0
    began: int = 0
    ended: int = 0  # It rises strictly within a task, and so gives the order of completion.
    rerun_at: int = 0  # when the run that made it began, unless that was the first
    abandoned: float = 0  # The handler cancelled it, this many seconds into its run.
    unfinished: bool = False  # It has neither value nor failure.
    waited: bool = False  # It waited for time, a person or a callback.
    reached: int = 0  # If it ended before an overdue time-out did, how far those had been fired.
    arguments: dict[str, str] = {}  # These three are its Signature's.
    branch: str = ""
    captures: list[str] | None = None
    shown_aside: dict[str, int] = {}  # for a question of format 1: its task's SHOWN counts

    @property
    def is_open(self) -> bool:
        """Whether it only began, because a crash cut it off or because it still waits."""
        return self.unfinished and not self.abandoned

    @property
    def order(self) -> tuple[int, int]:
        return self.turn, self.ended


_decode = msgspec.json.Decoder(Record).decode


class Claim(NamedTuple):
    """The key that an operation runs under, and what an earlier run stored there."""

    key: str
    record: Record | None
    signature: Signature


class Conflict(NamedTuple):
    key: str  # of the unused record
    difference: str


class ReceivedAnswer(NamedTuple):
    message: Message
    at: int


class Records:
    def __init__(self, stored: dict[str, bytes], answers: Sequence[ReceivedAnswer]) -> None:
        self._stored = stored
        self._all: dict[str, Record] = {}
        self._occurrences: dict[str, int] = {}
        self._unused: defaultdict[str, OrderedDict[str, Record]] = defaultdict(OrderedDict)
        self._families: defaultdict[str, dict[str, Record]] = defaultdict(dict)
        self._with_work: set[str] = set()  # the operations that have marks or records inside
        self.pending: OrderedDict[str, Record] = OrderedDict()
        """The ended operations that the rerun has yet to pass, in their order of completion."""
        self._to_use: list[str] = []  # the records that an operator gave out despite a difference
        self._open: list[str] = []  # the operations that only began, the earliest last
        self._abandoned: list[str] = []  # the operations that were given up, the earliest last
        self.open_question = ""  # the key of the question that was put and is not answered
        self.latest = max((answer.at for answer in answers), default=0)
        if stored:
            self._index(answers)

    def _index(self, answers: Sequence[ReceivedAnswer]) -> None:
        for stored, body in self._stored.items():
            key, mark = keys.split(stored)
            if not mark:
                self._all[key] = self._read(key, body, answers)
            elif key and mark != Mark.DECIDED:
                self._with_work.add(key)
            while key := keys.parent_of(key):
                self._with_work.add(key)
        for key in self._with_work:  # Format 1 did not store that an operation had begun.
            self._all.setdefault(key, Record(unfinished=True))
        ended: list[str] = []
        for key in sorted(self._all, key=keys.occurrence_of):
            record, base = self._all[key], keys.base_of(key)
            self._occurrences[base] = keys.occurrence_of(key)
            self.latest = max(self.latest, record.ended)
            if (decision := self._decision(key)) == "run-again":
                continue
            if decision == "use-record":
                self._to_use.append(key)
            self._unused[base][key] = record
            if not record.is_open or key in self._with_work or key == self.open_question:
                self._families[keys.family_of(base)][key] = record
            if self._is_reachable(key):
                (self._open if record.is_open else ended).append(key)
        self._open.sort(key=lambda key: -self._all[key].began)
        self._abandoned = [key for key in ended if self._all[key].abandoned]
        self._abandoned.sort(key=lambda key: -self._all[key].began)
        ended.sort(key=lambda key: self._all[key].order)
        self.pending.update((key, self._all[key]) for key in ended)

    def _read(self, key: str, body: bytes, answers: Sequence[ReceivedAnswer]) -> Record:
        record = _decode(body)
        if keys.kind_of(key) == "ask" and not (record.unfinished or record.failure or record.ended):
            record.waited = True
            if record.turn < len(answers):
                message, record.ended = answers[record.turn]
                record.value, record.turn = msgspec.Raw(dumps(message)), record.turn + 1
            else:
                record.unfinished, self.open_question = True, key
        return record

    def _is_reachable(self, key: str) -> bool:
        """A rerun does not enter an operation that has ended."""
        while key := keys.parent_of(key):
            if not self._all[key].is_open or self._decision(key) == "run-again":
                return False
        return True

    def _decision(self, key: str) -> str | None:
        return self.noted(keys.mark(key, Mark.DECIDED), str)

    def noted(self, key: str, kind: type[T]) -> T | None:
        """Return what an earlier run stored under the key of a mark."""
        body = self._stored.get(key)
        return None if body is None else msgspec.json.decode(body, type=kind)

    def marks(self, mark: Mark, kind: type[T]) -> Iterator[T]:
        """Yield the values of the task's own marks of one kind, whatever their details."""
        prefix = keys.mark("", mark, "")
        for key, body in self._stored.items():
            if key.startswith(prefix):
                yield msgspec.json.decode(body, type=kind)

    def items(self) -> Iterator[tuple[str, Record]]:
        return iter(self._all.items())

    def of_kind(self, kind: str) -> Iterator[tuple[str, Record]]:
        return (each for each in self._all.items() if keys.kind_of(each[0]) == kind)

    def reopened(self, key: str) -> Record:
        """Return the record of an open question as it was before the question was put."""
        return self._all.get(key) or Record(unfinished=True)

    def upcoming(self) -> Record | None:
        """Return the next record to end or, after the last, the next open one to be reached."""
        if self.pending:
            return next(iter(self.pending.values()))
        while self._open and self._open[-1] not in self._unused[keys.base_of(self._open[-1])]:
            self._open.pop()
        return self._all[self._open[-1]] if self._open else None

    def has_unreached_loser(self, winner: Record) -> bool:
        """Return whether an abandoned operation that began before `winner` ended is unclaimed."""
        losers = self._abandoned
        while losers and losers[-1] not in self._unused[keys.base_of(losers[-1])]:
            losers.pop()
        return bool(losers) and self._all[losers[-1]].began < winner.ended

    def has_work(self, key: str) -> bool:
        """Return whether an operation that is still open has stored anything."""
        return key in self._with_work or key == self.open_question

    def exact(self, signature: Signature) -> Claim | None:
        """Claim the record that is certainly this operation's own, if there is one."""
        for key, record in self._unused.get(signature.base, {}).items():
            if _has_other_arrays(signature, record):
                continue
            if signature.captures is None or record.captures is None:
                return self._take(key, signature)
            if record.branch == signature.branch:
                return self._take(key, signature) if record.captures == signature.captures else None
        return None

    def by_key(self, key: str) -> Claim:
        """Claim a key that an operation has worked out for itself."""
        signature = Signature(keys.base_of(key), {})
        is_unused = key in self._unused.get(signature.base, ())
        return self._take(key, signature) if is_unused else Claim(key, None, signature)

    def closest(self, signatures: Sequence[Signature]) -> dict[Signature, Claim]:
        """Share out the records that nobody claimed exactly, once every branch has had its chance.

        Captured values may vary between runs, and `as_completed` starts its branches in any
        order. So either one is enough to settle whose a record is, and the best pairs go first.
        """
        pairs = []
        for signature in signatures:
            candidates = self._unused[signature.base].items()
            unused = {
                key: each for key, each in candidates if not _has_other_arrays(signature, each)
            }
            scores = {key: _likeness(signature, record) for key, record in unused.items()}
            best, second, *_ = [*sorted(scores.values(), reverse=True), -1, -1]
            for key, score in scores.items():
                record, stands_out = unused[key], score == best > second >= 0
                same_branch = record.branch == signature.branch
                stands_out |= len(unused) == 1 and _has_same_arguments(signature, record)
                if same_branch or stands_out or record.captures == signature.captures:
                    pairs.append((score, same_branch, signature, key))
            for key in self._to_use:
                if key in self._families.get(keys.family_of(signature.base), ()):
                    pairs.append((-1, self._all[key].branch == signature.branch, signature, key))
        claims: dict[Signature, Claim] = {}
        for _, _, signature, key in sorted(pairs, key=lambda pair: pair[:2], reverse=True):
            if signature not in claims and key in self._unused[keys.base_of(key)]:
                claims[signature] = self._take(key, signature)
        return claims

    def has_candidate(self, signature: Signature) -> bool:
        """Return whether a record that is still unused may turn out to be this operation's."""
        return bool(self._unused.get(signature.base) or self.conflict(signature))

    def is_only_candidate(self, record: Record, signature: Signature) -> bool:
        unused = self._unused.get(signature.base)
        return unused is not None and len(unused) == 1 and next(iter(unused.values())) is record

    def conflict(self, signature: Signature) -> Conflict | None:
        family = self._families.get(keys.family_of(signature.base))
        if not family or keys.kind_of(signature.base) in _HARMLESS:
            return None
        # The likeliest is the first in the same branch. One that is still open comes last.
        key, record = min(
            family.items(),
            key=lambda each: (each[1].branch != signature.branch, each[1].is_open, each[1].order),
        )
        return Conflict(key, _difference(key, record, signature))

    def new(self, signature: Signature) -> Claim:
        base = signature.base
        self._occurrences[base] = occurrence = self._occurrences.get(base, 0) + 1
        return Claim(f"{base}:{occurrence}", None, signature)

    def _take(self, key: str, signature: Signature) -> Claim:
        base = keys.base_of(key)
        self._families[keys.family_of(base)].pop(key, None)
        return Claim(key, self._unused[base].pop(key), signature)

    def retire(self, key: str) -> list[Record]:
        """Pass an operation that has ended. Return the records inside it that went unused."""
        self.pending.pop(key, None)
        if key not in self._with_work:
            return []
        return [self.pending.pop(each) for each in [*self.pending] if each.startswith(f"{key}/")]


def _has_same_arguments(signature: Signature, record: Record) -> bool:
    """Captures begin with the arguments, and so also cover those that are not JSON."""
    ours, theirs, given = signature.captures or [], record.captures or [], len(signature.arguments)
    return given > 0 and ours[:given] == theirs[:given]


def _has_other_arrays(signature: Signature, record: Record) -> bool:
    ours = signature.arguments.get(NUMPY)
    return record.arguments.get(NUMPY, ours) != ours


def _likeness(signature: Signature, record: Record) -> int:
    pairs = zip(signature.captures or (), record.captures or (), strict=False)
    return sum(ours == theirs for ours, theirs in pairs)


def _difference(key: str, record: Record, signature: Signature) -> str:
    if keys.base_of(key) == signature.base and not _has_other_arrays(signature, record):
        return "its branch and the values that its function captures differ"
    then, now = record.arguments, signature.arguments
    names = [name for name in {**then, **now} if then.get(name) != now.get(name)]
    if keys.kind_of(key) == "ask":
        return "its options differ" if then and "prompt" not in names else "its prompt differs"
    if not then or not names:
        return "its arguments differ"
    return f"arguments {', '.join(names)} differ" if names[1:] else f"argument {names[0]} differs"
