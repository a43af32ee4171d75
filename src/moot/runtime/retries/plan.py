"""Decides which of an ended task's records a retry starts with.

The operations directly inside the handler, or inside one operation, are judged together. Those
that failed or were cut off are *resumed*: they keep their idempotency keys and the work inside
them. Those that an operator named or that were undone are *renewed*: they start from nothing.
Whatever may have depended on either kind runs again too, and all the rest are reused. An
operation with no idempotency key is *spared* instead: if the retry comes to it, it has its result.

Only an undo's name, or the operator, says what it took back. Its place and its arguments do not,
since it may be registered before its step, and be given an earlier step's result. Nor does a name
that several steps share, since some of them may have no undo.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from moot.client.reply import Reply
from moot.protocol.callbacks import callback_id
from moot.protocol.codec import digest, dumps, invalid
from moot.protocol.errors import UnsupportedOperation
from moot.runtime import keys
from moot.runtime.execution import compensation
from moot.runtime.execution.reporting import UNKNOWN_KEY
from moot.runtime.failures import is_outcome_unknown
from moot.runtime.keys import Mark
from moot.runtime.lineage import DONE, CalledTask
from moot.runtime.operations import causes
from moot.runtime.operations.call import Intent
from moot.runtime.replay.records import ReceivedAnswer, Record, Records
from moot.runtime.replay.signatures import Signature

T = TypeVar("T")
_UNDOABLE = ("step", "call", "tool", "send", "publish")
_CONTAINERS = ("step", "attempt")  # Only these are entered again with the records inside them.
_MOST_NAMED = 50


class PlannedOperation(msgspec.Struct, omit_defaults=True):
    """What a retry does with one operation of the old task."""

    name: str  # as `--from` takes it
    kind: str
    reused: bool
    reason: str = ""  # why it runs again
    depth: int = 0


class Plan:
    """`step` is what `--from` named, if anything, and `undone` is what `--undone` said.

    Raises:
        InvalidParams: The task has no operation of that name.
        UnsupportedOperation: The retry could repeat an effect, or rely on one that was undone.
            Its `field` names the option that would allow it.
    """

    def __init__(
        self,
        stored: dict[str, bytes],
        answers: Sequence[ReceivedAnswer],
        step: str,
        undone: Mapping[str, Sequence[str]],
        *,
        has_failed: bool,
    ) -> None:
        self._records = Records(stored, answers)
        self._all = {
            key: record
            for key, record in self._records.items()
            if not key.startswith(compensation.PREFIX) and not self._is_replaced(key)
        }
        self._stored = stored
        self._done = self._records.noted(DONE, dict[str, msgspec.Raw]) or {}
        self._inside: defaultdict[str, list[str]] = defaultdict(list)
        for key in sorted(self._all, key=lambda key: (self._began(key), self._all[key].order)):
            self._inside[keys.parent_of(key)].append(key)
        self._names = self._name_all()
        self._chosen = self._choose(step)
        # A task that was cancelled during its undos has causes too.
        last = self._last_failures(self._inside[""])
        if (failed := self._records.noted(causes.KEY, list[str])) is None:
            failed = last if has_failed else []
        self._lost = {key for key in last if self._all[key].abandoned and has_failed}
        self._to_renew: dict[str, str] = {}
        self._decide(failed)
        expected = set(self.renewed)
        self._to_renew = self._undone(undone)
        while True:
            self._decide(failed)
            dead = self._dead_callbacks() - self._to_renew.keys()
            if not (lost := self._lost_beside() - self._lost) and not dead:
                break
            self._lost |= lost
            self._to_renew.update(dict.fromkeys(dead, "has a URL that ended with the old task"))
        if not self._chosen:
            self._refuse_unknown_outcomes()
        if self._chosen not in self._to_renew:
            self._refuse_repeats(set(self.renewed) - expected - self._to_renew.keys())
        self.records, self.copied_until = self._copies()

    def children_after(self, earlier: Mapping[str, CalledTask]) -> dict[str, CalledTask]:
        """A call that the old task learnt nothing of still has the child of the task before it."""
        children = self._not_renewed(earlier)
        for key, child in self._children.items():
            if not child.task_id and (before := children.get(key)):
                children[key] = replace(before, sent=[*before.sent, *child.sent])
            else:
                children[key] = child
        return children

    def _not_renewed(self, by_key: Mapping[str, T]) -> dict[str, T]:
        renewed = tuple(f"{key}/" for key in self.renewed)
        return {key: each for key, each in by_key.items() if not f"{key}/".startswith(renewed)}

    def _decide(self, failed: Sequence[str]) -> None:
        self.operations: list[PlannedOperation] = []
        self.renewed: list[str] = []
        self._children: dict[str, CalledTask] = {}
        self._kept: dict[str, Record] = {}
        self._spared: list[str] = []
        self._followers: set[str] = set()
        # After a mere failure, a finished step keeps its key, so that its effect happens once.
        self._starts_anew = any(keys.kind_of(key) != "undo" for key in self._to_renew)
        self._starts_anew |= bool(self._chosen)
        self._judge("", failed)

    def _has_no_key(self, key: str) -> bool:
        """Return whether an operation was begun whose receiver could not tell a repeat."""
        if keys.kind_of(key) == "call":
            intent = self._records.noted(keys.mark(key, Mark.CALL), Intent)
            return intent is not None and not intent.target.store
        is_started = self._records.noted(keys.leg_mark(key, Mark.STARTED, 0), bool)
        return bool(is_started) or keys.kind_of(key) in ("send", "publish")

    def _is_spared(self, key: str) -> bool:
        return _has_result(self._all[key]) and (key in self._done or self._has_no_key(key))

    def _is_in_doubt(self, key: str) -> bool:
        """Return whether an operation may have acted unseen."""
        record, is_call = self._all[key], keys.kind_of(key) == "call"
        if record.failure:
            return is_outcome_unknown(record.failure.rebuild())
        if record.unfinished:
            return is_call or self._has_no_key(key)
        return is_call and msgspec.json.decode(record.value, type=Reply).outcome_unknown

    def _refuse_unknown_outcomes(self) -> None:
        reused = tuple(f"{key}/" for key in self._kept if self._is_reused(key))
        for key in self._not_renewed(self._all):
            is_due = keys.kind_of(key) in ("tool", "call") and not f"{key}/".startswith(reused)
            is_due &= not _has_result(self._all[key])
            if is_due and self._has_no_key(key) and self._is_in_doubt(key):
                raise UnsupportedOperation(
                    f"{self._names[key]!r} may have acted, and a retry would repeat it. To allow "
                    f"that, and a repeat of the work after it, give --from {self._names[key]!r}",
                    field="from",
                )

    def _refuse_repeats(self, renewed: set[str]) -> None:
        """Whether an effect that still stands may happen again is for the operator to say."""
        repeated = [key for key in self._names if key in renewed and keys.kind_of(key) in _UNDOABLE]
        if repeated:
            causes = (key for key in self._names if key in self._to_renew)
            cause = next(key for key in causes if keys.kind_of(key) != "undo")
            raise UnsupportedOperation(
                f"{self._names[cause]!r} {self._to_renew[cause]}, so a retry would repeat finished "
                f"work that was not undone: {self._listed(repeated)}. "
                f"To allow that, give --from {self._names[cause]!r}",
                field="from",
            )

    def _copies(self) -> tuple[dict[str, bytes], int]:
        """Return the new task's records, and their last ending. It has had no turns or charges."""
        copies, latest = {}, 0
        for key, record in sorted(self._kept.items(), key=lambda each: each[1].order):
            effects = [
                replace(effect, turn=0)
                for effect in record.effects
                if effect.kind not in ("charge", "exhausted")
            ]
            ended = 0 if record.is_open else (latest := max(record.ended, latest + 1))
            copies[key] = dumps(replace(record, effects=effects, turn=0, ended=ended))
        for stored, body in self._stored.items():
            key, mark = keys.split(stored)
            if mark in (Mark.REQUEST, Mark.INPUTS):
                copies[stored] = body
            # The tasks that were opened stay in the old task's trace, whose children they are.
            if mark in ("", Mark.SENT) or key not in self._kept:
                continue
            if mark == Mark.CALL and not self._has_no_key(key):
                continue
            if not self._kept[key].is_open or keys.kind_of(key) == "sleep":
                copies[stored] = body
        reused = filter(self._is_reused, self._kept)
        if UNKNOWN_KEY in self._stored and any(map(self._is_in_doubt, reused)):
            copies[UNKNOWN_KEY] = self._stored[UNKNOWN_KEY]
        done = self._done | {key: self._all[key].value for key in self._spared}
        if done := self._not_renewed(done):
            copies[DONE] = dumps(done)
        return copies, latest

    def _is_replaced(self, key: str) -> bool:
        decision = self._records.noted(keys.mark(key, Mark.DECIDED), str)
        return decision == "run-again" or bool(key and self._is_replaced(keys.parent_of(key)))

    def _began(self, key: str) -> float:
        return self._all[key].began or self._all[key].ended or float("inf")

    def _walk(self, parent: str) -> Iterable[str]:
        for key in self._inside[parent]:
            yield key
            yield from self._walk(key)

    def _name_all(self) -> dict[str, str]:
        """The second operation with a name is NAME#2, and so on."""
        names, counts = {}, defaultdict[str, int](int)
        for key in self._walk(""):
            kind = keys.kind_of(key)
            label = kind if kind == "attempt" else keys.label_of(key) or kind
            label = f"undo {label}" if kind == "undo" else label
            counts[label] += 1
            names[key] = label if counts[label] == 1 else f"{label}#{counts[label]}"
        return names

    def _choose(self, step: str) -> str:
        if not step:
            return ""
        as_stored = _as_stored(step)
        for wanted in (step.removesuffix("#1"), as_stored, f"model {as_stored}"):
            for key, name in self._names.items():
                if wanted in (name, keys.short(key)):
                    return key
        raise self._no_step("from", step, [*self._names])

    def _no_step(self, field: str, step: str, among: Sequence[str]) -> Exception:
        known = f"its steps are: {self._listed(among)}" if among else "it has no recorded steps"
        return invalid(field, f"the task has no step {step[:100]!r}; {known}")

    def _listed(self, operations: Sequence[str]) -> str:
        names = [self._names[key] for key in operations[:_MOST_NAMED]]
        return ", ".join(names) + (", …" if operations[_MOST_NAMED:] else "")

    def _last_failures(self, inside: Sequence[str]) -> list[str]:
        """Return the failures that no later one of these, in their line of work, went past."""
        latest = {self._all[key].branch: self._began(key) for key in inside}
        return [
            key
            for key in inside
            if ((record := self._all[key]).failure or record.abandoned)
            and not any(
                began >= record.ended and began > self._began(key)
                for branch, began in latest.items()
                if _in_line(branch, record.branch)
            )
        ]

    def _lost_beside(self) -> set[str]:
        """Return what failed beside a failure, or was given up after work that runs again.

        Only operations that run again anyway went past these.
        """
        found = set[str]()
        for inside in self._inside.values():
            leading = [key for key in inside if key not in self._followers]
            due = [key for key in leading if not self._is_reused(key)]
            again = [self._all[key] for key in due if keys.kind_of(key) != "undo"]
            since = min((each.ended for each in again if each.ended), default=float("inf"))
            has_failure = any(each.failure for each in again)
            for key in filter(self._is_reused, self._last_failures(leading) if again else ()):
                record = self._all[key]
                if record.ended > since if record.abandoned else has_failure:
                    found.add(key)
        return found

    def _undone(self, said: Mapping[str, Sequence[str]]) -> dict[str, str]:
        """Return the undos that were tried, and the operations that they took back."""
        tried = {keys.base_of(key) for key, _ in self._records.of_kind("compensate")}
        undos = defaultdict[str, list[str]](list)
        for key in self._inside[""]:
            base = keys.base("", "compensate", keys.label_of(key), digest(key))
            if keys.kind_of(key) == "undo" and base in tried:
                undos[keys.label_of(key)].append(key)
        steps = [key for key in self._inside[""] if keys.kind_of(key) in _UNDOABLE]
        said = {_as_stored(label): names for label, names in said.items()}
        found, unknown = [], []
        for label, own in undos.items():
            found += own
            for name in said.get(label, [label] if steps else []):
                named = [key for key in steps if keys.label_of(key) == _as_stored(name)]
                one = [key for key in steps if name in (self._names[key], f"{self._names[key]}#1")]
                if label in said and not (named or one):
                    raise self._no_step("undone", name, steps)
                if 0 < len(named or one) <= (len(own) if label in said else 1):
                    found += named or one
                elif label not in unknown:
                    unknown.append(label)
        if unknown:
            raise UnsupportedOperation(
                f"It is not known what these undos took back: {', '.join(unknown[:_MOST_NAMED])}. "
                f"Give --undone UNDO=STEP for each, or UNDO= if it took nothing back. "
                f"Of steps that share a name, STEP means all and STEP#1 the first. "
                f"The steps are: {self._listed(steps)}",
                field="undone",
            )
        return dict.fromkeys(found, "was undone")

    def _is_reused(self, key: str) -> bool:
        return key in self._kept and not self._kept[key].is_open

    def _dead_callbacks(self) -> set[str]:
        """Return the reused callbacks that the retry would still have to wait for."""
        waits = defaultdict[str, list[str]](list)  # by the digest of their arguments
        for key in self._all:
            if keys.kind_of(key) == "wait":
                waits[keys.base_of(key).rpartition(":")[2]].append(key)
        dead = set()
        for key, record in self._kept.items():
            is_met = not self._is_reused(keys.parent_of(key))
            if keys.kind_of(key) == "callback" and _has_result(record) and is_met:
                wait_id = callback_id(msgspec.json.decode(record.value).rpartition("/")[2])
                own = waits[Signature.of("", "wait", "callback", wait_id).base.rpartition(":")[2]]
                if not (own and all(map(self._is_reused, own))):
                    dead.add(key)
        return dead

    def _judge(self, parent: str, failed: Sequence[str]) -> None:
        changed: dict[str, int] = {}  # by branch: when its first operation that runs again ended
        new_result = float("inf")  # when the first one ended whose result will be replaced
        started: dict[str, float] = {}
        for key in self._inside[parent]:
            record, began = self._all[key], self._began(key)
            started.setdefault(record.branch, began)
            # A branch that started after a result was there may have been given that result.
            follows = started[record.branch] >= new_result or any(
                began >= ended and _in_line(branch, record.branch)
                for branch, ended in changed.items()
            )
            if follows:
                self._followers.add(key)
            holds_choice = self._chosen.startswith(f"{key}/")
            is_due = record.is_open or key in failed or key in self._lost
            if key == self._chosen or (holds_choice and keys.kind_of(key) not in _CONTAINERS):
                self._drop(key, "was named", renew=True)
            elif key in self._to_renew:
                self._drop(key, self._to_renew[key], renew=True)
            elif follows and not self._starts_anew:
                self._note(key, "" if self._is_spared(key) else "came after one that runs again")
                self._spared += filter(self._is_spared, [key, *self._walk(key)])
                self._keep_children([key, *self._walk(key)])
            elif follows:
                self._drop(key, "came after one that runs again", renew=_has_result(record))
            elif (is_due and not _has_result(record)) or holds_choice or _ran_out(record):
                self._resume(key)
            else:
                self._reuse(key)
                if is_due:  # It was cut off only after it had finished.
                    self._kept[key].abandoned = 0
                continue
            if record.ended and keys.kind_of(key) != "undo":  # Nothing depends on an undo.
                changed[record.branch] = min(changed.get(record.branch, 2**63), record.ended)
                if _has_result(record) or key == self._chosen:
                    new_result = min(new_result, record.ended)

    def _note(self, key: str, reason: str = "") -> None:
        name, kind, depth = self._names[key], keys.kind_of(key), key.count("/") - 1
        self.operations.append(PlannedOperation(name, kind, not reason, reason, depth))

    def _reuse(self, key: str) -> None:
        self._note(key)
        for each in (key, *self._walk(key)):
            self._kept[each] = replace(self._all[each], shown_aside={})
        # A call may yet run again: if it is no longer given up, or in a retry of this retry.
        self._keep_children([key, *self._walk(key)])

    def _drop(self, key: str, reason: str, *, renew: bool) -> None:
        self._note(key, reason)
        done = [each for each in self._walk(key) if _has_result(self._all[each])]
        self.renewed += [key] if renew else done
        if not renew:
            self._keep_children(each for each in (key, *self._walk(key)) if each not in done)

    def _keep_children(self, operations: Iterable[str]) -> None:
        """Have the calls among these go on from the tasks that they opened."""
        for key in (each for each in operations if keys.kind_of(each) == "call"):
            intent = self._records.noted(keys.mark(key, Mark.CALL), Intent)
            if intent and (to := intent.target).store:
                where, sent = (to.agent, to.store, to.skill), [] if to.task_id else [to.message_id]
                self._children[key] = CalledTask(*where, to.context_id, to.task_id, sent)

    def _resume(self, key: str) -> None:
        record, kind = self._all[key], keys.kind_of(key)
        is_renewed = _has_result(record) and self._chosen.startswith(f"{key}/")
        reason = "was cut off" if record.unfinished else "failed"
        self._note(key, "holds the one that was named" if is_renewed else reason)
        # It stays on record as begun, so that a parallel branch finds the same key again.
        self._kept[key] = Record(
            unfinished=True,
            arguments=record.arguments,
            branch=record.branch,
            captures=record.captures,
        )
        if is_renewed:
            self.renewed.append(key)
        self._keep_children([key])
        if kind not in _CONTAINERS:
            return
        attempts = [each for each in self._inside[key] if keys.kind_of(each) == "attempt"]
        # One that has used its attempts up gets them all again.
        if not (record.failure and attempts):
            noted = self._records.noted(keys.mark(key, Mark.CAUSES), list[str]) or []
            failed = [*noted, *self._last_failures(self._inside[key])]
            self._judge(key, failed if record.failure else ())
        elif self._chosen.startswith(f"{key}/"):
            self.renewed.append(self._chosen)


def _in_line(one: str, other: str) -> bool:
    """Return whether two branches are the same, or one started the other."""
    return f"{one}.".startswith(f"{other}.") or f"{other}.".startswith(f"{one}.")


def _has_result(record: Record) -> bool:
    return not (record.unfinished or record.failure)


def _ran_out(record: Record) -> bool:
    """A limit fails a task even if its handler catches the error."""
    names = record.failure.types if record.failure else ()
    is_caught_inside = any(effect.kind == "exhausted" for effect in record.effects)
    return is_caught_inside or any(name.endswith(":Exhausted") for name in names)


def _as_stored(name: str) -> str:
    return keys.label_of(keys.base("", "step", name, "") + ":1")
