"""Prints the progress and the result of `moot eval`."""

from collections import Counter
from collections.abc import Collection
from decimal import Decimal

from moot._utils.money import money_text
from moot.testing.evals.answers import Answer
from moot.testing.evals.cases import Case
from moot.testing.evals.results import Attempt, CaseResult, Report, total
from moot_cli.output import note, one_line, say, table

_STYLES = {"pass": "dim", "fail": "red", "error": "yellow"}
_MOST_PROBLEMS = 10  # for each case; a saved run has all


def show_attempt(case: Case, attempt: Attempt, number: int, planned: int) -> None:
    counter = f"[{number:{len(str(planned))}}/{planned}]"
    note(
        f"{counter} {attempt.outcome:5} {one_line(case.name, 100)}", style=_STYLES[attempt.outcome]
    )


def show(report: Report, baseline: Report | None, listed: Collection[str]) -> None:
    """`listed` has the names of all cases in the file, including those that were not run."""
    earlier = {each.name: each for each in baseline.cases} if baseline else {}
    header = ("RESULT", "PASSES", *(["BEFORE"] if baseline else []), "TIME", "TOKENS", "COST")
    rows = []
    for case in report.cases:
        result = f"{case.outcome} ({case.change})" if case.change else case.outcome
        before = [_passes(earlier[case.name]) if case.name in earlier else "-"] if baseline else []
        tokens = "-" if case.tokens is None else case.tokens
        figures = f"{case.seconds:.2f}s", tokens, _money(case.cost)
        rows.append((result, _passes(case), *before, *figures, case.name))
    table((*header, "CASE"), rows)
    for case in report.cases:
        if problems := case.problems():
            say(f"\n{case.file}, line {case.line}: {case.name}", style=_STYLES[case.outcome])
            for problem in problems[:_MOST_PROBLEMS]:
                say(f"  {one_line(problem)}")
            if more := problems[_MOST_PROBLEMS:]:
                say(f"  and {len(more)} more")
    say(f"\n{_totals(report)}", style="bold")
    if baseline:
        _show_changes(report, earlier, listed)


def _totals(report: Report) -> str:
    outcomes = Counter(case.outcome for case in report.cases)
    attempts = [attempt for case in report.cases for attempt in case.attempts]
    text = f"{outcomes['pass']} of {len(report.cases)} cases passed in {report.seconds:.1f}s"
    text += f"; {outcomes['error']} could not be decided." if outcomes["error"] else "."
    text += f" The agents used {_spent([a for each in attempts for a in each.answers])}."
    if verdicts := [verdict for each in attempts for verdict in each.verdicts]:
        text += f" The judge used {_spent(verdicts)}."
    return text


def _show_changes(report: Report, earlier: dict[str, CaseResult], listed: Collection[str]) -> None:
    changes = Counter(case.change for case in report.cases)
    counts = [f"{changes[each]} {each}" for each in ("regressed", "fixed", "new")]
    say(f"Since the saved run: {', '.join(counts)}, {changes['known']} failing as before.")
    if now := [case for case in report.cases if case.name in earlier]:
        then = [earlier[case.name] for case in now]
        say(f"One run of the cases in both: {_one_run(then)} before, {_one_run(now)} now.")
    if gone := [name for name in earlier if name not in listed]:
        say(f"Missing from the file: {one_line(', '.join(gone))}", style="yellow")


def _one_run(cases: list[CaseResult]) -> str:
    seconds = sum(case.seconds for case in cases)
    return f"{seconds:.2f}s and cost {_money(total(case.cost for case in cases))}"


def _spent(answers: list[Answer]) -> str:
    tokens = sum(each.tokens or 0 for each in answers)
    cost = sum((each.cost or 0 for each in answers), Decimal(0))
    least = "at least " if any(each.cost is None for each in answers) else ""
    return f"{least}{tokens} tokens and cost {least}{_money(cost)}"


def _passes(case: CaseResult) -> str:
    return f"{case.passes}/{len(case.attempts)}"


def _money(amount: Decimal | int | None) -> str:
    return "-" if amount is None else money_text(round(amount * 10**9))
