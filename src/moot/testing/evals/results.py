"""Defines how cases went, and compares that with a saved run. As JSON, `Report` is that file."""

from collections.abc import Iterable
from decimal import Decimal
from pathlib import Path
from typing import Literal, TypeVar

import msgspec
from msgspec import Struct

from moot._utils.money import money_text
from moot.protocol.errors import UsageError
from moot.settings import read_text
from moot.testing.evals.answers import Answer
from moot.testing.evals.cases import Case

N = TypeVar("N", int, Decimal)
Outcome = Literal["pass", "fail", "error"]
Change = Literal["", "new", "fixed", "regressed", "known"]


class Attempt(Struct):
    """One run of one case. After an error, nothing is known of the agent's quality."""

    answers: list[Answer] = []
    verdicts: list[Answer] = []  # the judge's replies
    failures: list[str] = []
    error: str = ""

    @property
    def outcome(self) -> Outcome:
        return "error" if self.error else "fail" if self.failures else "pass"

    @property
    def seconds(self) -> float:
        return sum(answer.seconds for answer in self.answers)


class CaseResult(Struct):
    """`seconds`, `tokens` and `cost` are the means of one attempt, without the judge."""

    name: str
    file: str
    line: int
    outcome: Outcome
    passes: int
    seconds: float
    tokens: int | None
    cost: Decimal | None
    attempts: list[Attempt]
    change: Change = ""  # since the saved run

    @classmethod
    def of(cls, case: Case, attempts: list[Attempt]) -> "CaseResult":
        outcomes, count = [each.outcome for each in attempts], len(attempts)
        passes = outcomes.count("pass")
        outcome: Outcome = "pass" if passes / count >= case.pass_rate else "fail"
        answers = [answer for each in attempts for answer in each.answers]
        tokens, cost = total(a.tokens for a in answers), total(a.cost for a in answers)
        return cls(
            case.name,
            case.file,
            case.line,
            "error" if "error" in outcomes else outcome,
            passes,
            sum(each.seconds for each in attempts) / count,
            None if tokens is None else round(tokens / count),
            None if cost is None else Decimal(money_text(round(cost * 10**9 / count))),
            attempts,
        )

    @property
    def share(self) -> float:
        return self.passes / max(len(self.attempts), 1)

    @property
    def is_acceptable(self) -> bool:
        return self.outcome == "pass" or self.change == "known"

    def problems(self) -> list[str]:
        """Return each different problem once, with a task in which it can be seen."""
        found: dict[str, str] = {}
        for attempt in self.attempts:
            task_id = attempt.answers[-1].task_id if attempt.answers else ""
            for problem in filter(None, (attempt.error, *attempt.failures)):
                found.setdefault(problem, f"{problem} (task {task_id})" if task_id else problem)
        return list(found.values())


class Report(Struct, kw_only=True):
    format: Literal[1]
    seconds: float
    cases: list[CaseResult]

    def compare(self, baseline: "Report") -> None:
        """Set each case's `change`. Only a failure that was there, and is no worse, is known."""
        earlier = {each.name: each for each in baseline.cases if each.outcome != "error"}
        for case in self.cases:
            if case.outcome == "error":
                continue
            if (before := earlier.get(case.name)) is None:
                case.change = "new"
            elif case.outcome == "pass":
                case.change = "" if before.outcome == "pass" else "fixed"
            elif before.outcome == "pass" or case.share < before.share:
                case.change = "regressed"
            else:
                case.change = "known"


def total(amounts: Iterable[N | None]) -> N | int | None:
    """Return the sum, or None if a part of it is not known."""
    given = list(amounts)
    return None if None in given else sum(each for each in given if each)


def read_report(path: Path) -> Report:
    try:
        return msgspec.json.decode(read_text(path), type=Report)
    except msgspec.DecodeError as error:
        raise UsageError(f"{path} is not a run that `moot eval --save` wrote: {error}") from None
