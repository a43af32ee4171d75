"""Defines a case, and reads a file of them."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from moot.client.files import described
from moot.protocol.errors import UsageError
from moot.protocol.types import Part
from moot.settings import read_text, unknown_name
from moot.testing.evals.yaml_fields import Field, parse

REFUSED = "refused"  # The request was turned away, so no task has a state.
QUESTIONS = ("input-required", "auth-required")
STATES = ("completed", *QUESTIONS, "failed", "rejected", "canceled", "suspended", "held", REFUSED)
MOST_REPEATS = 1000

_SHARED = ("to", "judge", "repeat", "pass_rate", "timeout")
_TURN = ("send", "data", "files", "skill", "expect")
_EXPECT = ("text", "contains", "excludes", "matches", "data", "agent", "skill", "state", "rubric")


@dataclass(frozen=True)
class Expectation:
    """What one answer must be. A field that is empty, or None, asks for nothing."""

    agent: str = ""
    skill: str = ""
    states: tuple[str, ...] = ()
    text: str | None = None
    contains: tuple[str, ...] = ()
    excludes: tuple[str, ...] = ()
    matches: tuple[re.Pattern[str], ...] = ()
    data: Any = None
    rubrics: tuple[str, ...] = ()


@dataclass(frozen=True)
class Turn:
    parts: list[Part]
    skill: str
    expect: Expectation


@dataclass(frozen=True)
class Case:
    """One conversation with an agent, and what its answers must be. As text, it is its name."""

    name: str
    turns: list[Turn]
    file: str = field(compare=False)
    line: int = field(compare=False)
    to: str = ""
    judge: str = ""
    repeat: int = 1
    pass_rate: float = 1.0
    timeout: float = 120.0

    def __str__(self) -> str:
        return self.name

    @property
    def needs_judge(self) -> bool:
        return any(turn.expect.rubrics for turn in self.turns)


def read_cases(path: str | Path) -> list[Case]:
    """Read a file of cases, as `moot eval` does.

    Args:
        path: The YAML file.

    Returns:
        The cases, in the file's order. There is at least one.

    Raises:
        UsageError: The file cannot be read, has no case, or has a mistake. The message names the
            line and the field.
    """
    path = Path(path)
    if not (cases := cases_in(read_text(path), path)):
        raise UsageError(f"{path}, line 1: cases: there is none; `moot eval add TASK_ID` makes one")
    return cases


def cases_in(text: str, path: Path) -> list[Case]:
    root = parse(text, str(path))
    if root is None or root.is_blank:
        return []
    top = root.table(("cases", *_SHARED))
    shared, cases = _options(top), dict[str, Case]()
    for entry in top["cases"].items() if "cases" in top and not top["cases"].is_blank else ():
        case = _case(entry, shared, path)
        # A saved run knows a case by its name.
        if first := cases.get(case.name):
            problem = f"the case on line {first.line} is also named {case.name!r}; rename one"
            raise entry.table().get("name", entry).mistake(problem)
        cases[case.name] = case
    return list(cases.values())


def _options(given: dict[str, Field]) -> dict[str, Any]:
    options: dict[str, Any] = {key: given[key].words() for key in ("to", "judge") if key in given}
    if "repeat" in given:
        options["repeat"] = int(given["repeat"].number(1, MOST_REPEATS, whole=True))
    if "pass_rate" in given:
        options["pass_rate"] = given["pass_rate"].number(0.01, 1)
    if "timeout" in given:
        options["timeout"] = given["timeout"].number(0.01, 86_400)
    return options


def _case(entry: Field, shared: dict[str, Any], path: Path) -> Case:
    given = entry.table(("name", *_TURN, "turns", *_SHARED))
    if "name" not in given:
        raise entry.mistake("a case needs a `name`")
    if "turns" not in given:
        turns = [_turn(entry, given, path.parent)]
    elif stray := [key for key in _TURN if key in given]:
        raise given[stray[0]].mistake("in a case with `turns`, this belongs in one of them")
    else:
        turns = [_turn(each, each.table(_TURN), path.parent) for each in given["turns"].items()]
    if all(turn.expect == Expectation() for turn in turns):
        raise entry.mistake(f"the case expects nothing; give `expect` one of {', '.join(_EXPECT)}")
    name = " ".join(given["name"].words().split())
    return Case(name, turns, str(path), entry.line, **shared | _options(given))


def _turn(entry: Field, given: dict[str, Field], folder: Path) -> Turn:
    parts = [Part(text=given["send"].text())] if "send" in given else []
    if "data" in given:
        parts.append(Part(data=_data(given["data"])))
    if "files" in given:
        parts += [_file(each, folder) for each in given["files"].one_or_more()]
    if not parts:
        raise entry.mistake("there is nothing to send; give `send`, `data` or `files`")
    skill = given["skill"].words() if "skill" in given else ""
    return Turn(parts, skill, _expectation(given["expect"]) if "expect" in given else Expectation())


def _file(name: Field, folder: Path) -> Part:
    path = folder / name.words()
    try:
        content = path.read_bytes()
    except (OSError, ValueError) as error:
        raise name.mistake(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    return msgspec.structs.replace(described(path, "", ""), bytes=content)


def _data(given: Field) -> Any:
    if (value := given.data()) is None:
        raise given.mistake("it has no value")
    return value


def _expectation(entry: Field) -> Expectation:
    given = entry.table(_EXPECT)

    def each(key: str) -> list[Field]:
        return given[key].one_or_more() if key in given else []

    return Expectation(
        agent=given["agent"].words() if "agent" in given else "",
        skill=given["skill"].words() if "skill" in given else "",
        states=tuple(map(_state, each("state"))),
        text=given["text"].text() if "text" in given else None,
        contains=tuple(map(_phrase, each("contains"))),
        excludes=tuple(map(_phrase, each("excludes"))),
        matches=tuple(map(_pattern, each("matches"))),
        data=_data(given["data"]) if "data" in given else None,
        rubrics=tuple(map(Field.words, each("rubric"))),
    )


def _phrase(given: Field) -> str:
    # The line break that ends a block of text is not meant, but a quoted space is.
    return given.words() and given.text().strip("\n")


def _state(given: Field) -> str:
    if (state := given.words()) not in STATES:
        raise given.mistake(unknown_name("state", state, STATES))
    return state


def _pattern(given: Field) -> re.Pattern[str]:
    try:
        return re.compile(_phrase(given))
    except (re.error, OverflowError) as error:
        raise given.mistake(f"not a regular expression: {error}") from None
