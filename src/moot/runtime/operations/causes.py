"""Finds the operations whose errors ended a task, as opposed to those that its handler caught."""

from traceback import walk_tb

from moot.runtime import keys
from moot.runtime.failures import Exhausted, Failed, Rejected
from moot.runtime.journal import Journal
from moot.runtime.operations.recorded import recorded

KEY = keys.mark("", keys.Mark.CAUSES)


def note_causes(journal: Journal, error: BaseException) -> None:
    """Store the keys of the operations that an error came from, if that can be told."""
    found = _causes(error, set())
    # A handler that gives up on purpose may do so because of failures that it has collected.
    if found or isinstance(error, Exhausted) or not isinstance(error, Failed | Rejected):
        journal.record(KEY, found, counted=False)


def note_causes_inside(journal: Journal, key: str, error: BaseException) -> None:
    """Do the same for a step, whose caller gets only a copy of the error."""
    if found := [each for each in _causes(error, set()) if keys.parent_of(each) == key]:
        journal.record(keys.mark(key, keys.Mark.CAUSES), found, counted=False)


def _causes(error: BaseException | None, seen: set[int]) -> list[str]:
    """The traceback has the answer, so an operation that succeeds pays nothing for this."""
    if error is None or id(error) in seen:
        return []
    seen.add(id(error))
    for frame, _ in walk_tb(error.__traceback__):
        if frame.f_code is recorded.__code__ and (claim := frame.f_locals.get("claim")):
            return [claim.key]
    if isinstance(error, BaseExceptionGroup):
        return [key for each in error.exceptions for key in _causes(each, seen)]
    return _causes(error.__cause__ or error.__context__, seen)
