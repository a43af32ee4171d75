"""Chooses the texts that a skill is matched by, and cuts a text into words."""

import re
import unicodedata
from typing import NamedTuple

from moot.protocol.cards.model import Skill

MAX_TEXT = 2000  # Characters of each text that count.
MAX_EXAMPLES = 32

_CAMEL = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
# Thai, kana and Han are written without spaces.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"([{_UNSPACED}]+)|([^\W_{_UNSPACED}]+)")
_ASCII_WORD = re.compile(r"([a-z0-9]{1,40})[a-z0-9]*")
_NOT_ASCII = re.compile(r"[^\x00-\x7f]+")
_SUFFIX = re.compile(r"(?<=\w{3})(?:ations?|ings?|ions?|ers?|ies|ied|ed|es|ly|(?<!s)s|e|y)$")
# A small mesh has too few texts to show which words are common, so English's are listed.
_COMMON = """
    a about after all also am an and any are as at be because been before being but by can could d
    did do does doing don for from get give had has have having he help her here him his how i if
    in into is it its just know let like ll m may me might more most much must my need no not now
    of on one or other our out please re s shall she should so some such t tell than thank thanks
    that the their them then there these they this those to too up us ve very want was we were
    what whats when where which while who why will with would you your
"""
COMMON = frozenset(_COMMON.split())


class Texts(NamedTuple):
    """The texts of one skill."""

    title: str
    description: str
    tags: str
    examples: tuple[str, ...]
    about: str  # What the card says of the whole agent.

    @classmethod
    def of(cls, skill: Skill, about: str = "") -> "Texts":
        examples = [text[:MAX_TEXT] for text in dict.fromkeys(skill.examples) if text.strip()]
        return cls(
            spaced(skill.name or skill.id),
            skill.description[:MAX_TEXT],
            spaced(", ".join(skill.tags)),
            tuple(examples[:MAX_EXAMPLES]),
            about[:MAX_TEXT],
        )


class Corrected(NamedTuple):
    """A request, and the skill that an operator says should get it. Without one, none should."""

    text: str
    agent: str = ""
    skill: str = ""


def spaced(name: str) -> str:
    """An identifier, such as `git_log` or `WeatherTool`, as words."""
    return re.sub(r"[_-]+", " ", _CAMEL.sub(" ", name[:MAX_TEXT]))


def words(text: str) -> list[str]:
    """Words without case or accents. Unspaced scripts give each pair of characters."""
    if text.isascii():  # This gives the same words several times as fast.
        return _ASCII_WORD.findall(text.lower())
    text = _NOT_ASCII.sub(_without_marks, unicodedata.normalize("NFKD", text))
    found = []
    for run, word in _WORD.findall(text.casefold()):
        found += [word[:40]] if word else [run[n : n + 2] for n in range(max(len(run) - 1, 1))]
    return found


def _without_marks(letters: re.Match[str]) -> str:
    return "".join(each for each in letters[0] if unicodedata.category(each)[0] != "M")


def stem(word: str) -> str:
    return _SUFFIX.sub("", word)
