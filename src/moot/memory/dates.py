"""Finds the dates that a query names, in English or as YYYY-MM-DD."""

import re
from typing import NamedTuple

_NAMES = "january february march april may june july august september october november december"
_MONTHS = _NAMES.split()
_DAY = r"(\d\d?)(?:st|nd|rd|th)?\b"
_WRITTEN = re.compile(
    rf"\b(?:{_DAY} (?:of )?|(in|of|during|last|early|late|mid)[ -])?"
    rf"({'|'.join(_MONTHS)})\b(?: {_DAY})?(?:,? (\d{{4}})\b)?"
)
_NUMERIC = re.compile(r"\b(\d{4})-(\d\d)(?:-(\d\d))?\b")
_MOST = 4


class NamedDate(NamedTuple):
    """A year or a day that was not named is 0."""

    year: int
    month: int
    day: int


def named_dates(text: str) -> list[NamedDate]:
    found = [NamedDate(*(int(part or 0) for part in each)) for each in _NUMERIC.findall(text)]
    for before, lead, month, after, year in _WRITTEN.findall(text.lower()):
        if month not in ("march", "may") or before or lead or after or year:  # They are verbs too.
            day = int(before or after or 0)
            found.append(NamedDate(int(year or 0), _MONTHS.index(month) + 1, day))
    return found[:_MOST]
