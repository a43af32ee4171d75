"""Applies what a handler writes and spends, and keeps it with the operation that did it.

A *turn* is the stretch between two answers. Output is muted while a rerun retraces earlier turns,
which is until it meets a record of this turn, unless repeats.py knows better. A rerun makes this
turn's output again, from the records where it can, and output.py works out what of it is news.
"""

from moot.protocol.lifecycle import WAITING
from moot.runtime import keys
from moot.runtime.budget import Account, Usage
from moot.runtime.failures import Exhausted
from moot.runtime.journal import Journal
from moot.runtime.keys import Mark
from moot.runtime.output import Output
from moot.runtime.replay.records import Effect, Record, Records
from moot.runtime.replay.repeats import Repeats
from moot.runtime.replay.scopes import Scope, ScopeTree

_EARLIER = -1
_SHOWN = ("write", "artifact", "chunk", "progress")
_SPENT = keys.mark("", Mark.SPENT)


class Effects:
    def __init__(
        self,
        journal: Journal,
        account: Account,
        records: Records,
        tree: ScopeTree,
        output: Output,
    ) -> None:
        self._journal, self._account, self._tree = journal, account, tree
        self.output, self._turn = output, output.turn
        self.is_muted = self._turn > 0
        self._withheld: list[Effect] = []  # since the last record of an earlier turn
        self.exhausted: Exhausted | None = None  # It fails the task even if it was caught.
        self.repeats = Repeats(journal, records, self._turn)
        # Tokens that steps spent, and that no record holds. Those of a step that is cut off stay.
        self._unrecorded = records.noted(_SPENT, int) or 0
        account.tokens += self._unrecorded

    def emit(self, effect: Effect) -> None:
        """Do something now, and remember it as part of the current operation."""
        scope = self._tree.current
        # An operation that is new cannot have been shown before.
        repeated = self.is_muted and not any(each.is_new for each in scope.chain())
        if effect.kind in _SHOWN:
            if (was_shown := self.repeats.meet(scope, effect)) is not None:
                repeated = was_shown
            elif repeated:
                self._withheld.append(effect)
            if self._journal.state in WAITING:
                self.repeats.store(if_changed=True)
        effect.turn = _EARLIER if repeated else self._turn
        self._apply(effect)

    def spend(self, tokens: int) -> bool:
        """Charge tokens. Return whether that needs a commit to outlast a crash."""
        self.emit(Effect("charge", usage=Usage(tokens=tokens)))
        if (scope := self._tree.current).parent is None or not tokens:
            return False
        scope.spent += tokens
        self._note_unrecorded(tokens)
        return True

    def account_for(self, scope: Scope) -> None:
        """The operation's record now holds what it spent, or it will be run again on purpose."""
        if scope.spent:
            spent, scope.spent = scope.spent, 0
            self._note_unrecorded(-spent)

    def _note_unrecorded(self, tokens: int) -> None:
        self._unrecorded += tokens
        self._journal.record(_SPENT, self._unrecorded, counted=False)

    def retrace(self, record: Record) -> None:
        """Do again what a recorded operation did."""
        self.passed(record)
        for effect in record.effects:
            self._apply(effect)

    def passed(self, record: Record) -> None:
        self.is_muted &= record.turn != self._turn
        self._withheld.clear()
        self.repeats.passed(record)

    def unmute(self) -> None:
        """Show what was withheld. The rerun never met its latest question, so that is all new."""
        withheld, self._withheld, self.is_muted = self._withheld, [], False
        for effect in withheld:
            self._show(effect)

    def _apply(self, effect: Effect) -> None:
        if effect.usage is not None:
            self._account.charge(effect.usage)
        elif effect.kind == "exhausted":
            self.exhausted = Exhausted(effect.name)
        elif effect.kind == "closing":
            self.output.closing = effect.parts
        elif effect.kind == "draft":
            self.output.drafts[effect.name] = effect.parts
        elif effect.turn == self._turn:
            self._show(effect)
        scope = self._tree.current
        if scope.parent is None or effect.kind == "progress":
            return
        last = scope.effects[-1] if scope.effects else None
        if last and last.kind == effect.kind == "write" and last.turn == effect.turn:
            last.texts += effect.texts
        else:
            if effect.kind == "draft":  # A step that drafts often must not record them all.
                same = ("draft", effect.name)
                scope.effects = [each for each in scope.effects if (each.kind, each.name) != same]
            scope.effects.append(effect)

    def _show(self, effect: Effect) -> None:
        if effect.kind == "write":
            for text in effect.texts:
                self.output.write(text)
        elif effect.kind == "artifact":
            self.output.artifact(effect.parts, effect.name)
        elif chunk := effect.chunk:
            self.output.chunk(chunk.artifact, chunk.append, chunk.last)
        else:
            self.output.progress(effect.parts)
