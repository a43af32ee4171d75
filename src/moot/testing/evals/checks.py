"""Compares an answer with what a case expects of it, apart from rubrics."""

import json
import unicodedata
from collections.abc import Iterator
from typing import Any

from moot.testing.evals.answers import Answer
from moot.testing.evals.cases import QUESTIONS, Expectation

_LONGEST_SHOWN = 300


def failures(expect: Expectation, answer: Answer, *, is_last: bool) -> Iterator[str]:
    """Yield a line for each expectation that the answer does not meet."""
    # Unless it is expected, a failure must not pass just because it lacks an excluded word.
    states = expect.states or ("completed", *(() if is_last else QUESTIONS))
    if answer.state not in states:
        yield f"state: expected {' or '.join(states)}, got {answer.state}: {shown(answer.text)}"
    if expect.agent and expect.agent != answer.agent:
        yield f"agent: expected {expect.agent}, got {answer.agent or 'none'}"
    if expect.skill and expect.skill != answer.skill:
        yield f"skill: expected {expect.skill}, got {answer.skill or 'none'}"
    if answer.state not in states:
        return
    text, folded = _normal(answer.text), _normal(answer.text).casefold()
    if expect.text is not None and (wanted := _normal(expect.text).strip()) != text.strip():
        yield f"text: {_text_difference(wanted, text.strip())}"
    for phrase in expect.contains:
        if _normal(phrase).casefold() not in folded:
            yield f"contains: {shown(phrase)} is not in {shown(text)}"
    for phrase in expect.excludes:
        if _normal(phrase).casefold() in folded:
            yield f"excludes: {shown(phrase)} is in {shown(text)}"
    for pattern in expect.matches:
        if not pattern.search(text):
            yield f"matches: {pattern.pattern} is not found in {shown(text)}"
    if expect.data is not None:
        yield from _data_differences(expect.data, answer.data, "data")


def shown(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _LONGEST_SHOWN else text[:_LONGEST_SHOWN] + "…"


def _normal(text: str) -> str:
    return unicodedata.normalize("NFC", text).replace("\r\n", "\n")


def _text_difference(wanted: str, got: str) -> str:
    """Long texts are shown from just before where they part, or both would be cut alike."""
    pairs = enumerate(zip(wanted, got, strict=False))
    same = next((n for n, (a, b) in pairs if a != b), min(len(wanted), len(got)))
    if same > _LONGEST_SHOWN // 2:
        wanted, got = "…" + wanted[same - 40 :], "…" + got[same - 40 :]
    return f"expected {shown(wanted)}, got {shown(got)}"


def _data_differences(wanted: Any, got: Any, path: str) -> Iterator[str]:
    """An object may have further keys. An empty one must be empty, or it would ask for nothing."""
    if wanted and isinstance(wanted, dict) and isinstance(got, dict):
        for key, value in wanted.items():
            if key in got:
                yield from _data_differences(value, got[key], f"{path}.{key}")
            else:
                yield f"{path}.{key}: expected {shown(value)}, but the key is missing"
    elif isinstance(wanted, list) and isinstance(got, list) and len(wanted) == len(got):
        for number, (value, item) in enumerate(zip(wanted, got, strict=True)):
            yield from _data_differences(value, item, f"{path}[{number}]")
    elif wanted != got or isinstance(wanted, bool) != isinstance(got, bool):
        yield f"{path}: expected {shown(wanted)}, got {shown(got)}"
