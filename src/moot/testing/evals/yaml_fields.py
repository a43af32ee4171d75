"""Reads and writes the YAML of a case file, with each mistake placed at its line and field.

YAML guesses a value's type from its looks, so `no` becomes false and `1.10` becomes 1.1. Here the
field decides instead: text is taken as it was written. Only in free data do the looks count, and
there a value that could be meant in two ways is refused.
"""

import json
import math
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import yaml

from moot.protocol.codec import well_formed
from moot.protocol.errors import UsageError
from moot.settings import unknown_name

_DEEPEST = 50
_MOST_VALUES = 1_000_000  # with aliases written out, which can multiply a short file
_PLAIN_TAGS = {f"tag:yaml.org,2002:{kind}" for kind in ("str", "seq", "map")}
_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None}
_UNSURE_WORDS = {"yes": "true", "on": "true", "no": "false", "off": "false"}
_NUMERAL = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
# A JSON number that loses no digit by being read as one.
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,99})(\.(0|[0-9]*[1-9]))?([eE][-+][0-9]+)?")
_INVISIBLE = re.compile("(?:^ *-? *|:)[\xa0\u200b\u3000]", re.MULTILINE)
_CURLY = re.compile("[“‘„][^“”]*[”’“]")
_CUT_OFF = re.compile(r" +#\w")


@dataclass
class _Document:
    name: str
    text: str
    values_read: int = 0


@dataclass(frozen=True)
class Field:
    """One value of the file. Each method reads it as one type, or raises UsageError."""

    node: yaml.Node
    document: _Document
    path: str = ""
    depth: int = 0

    @property
    def line(self) -> int:
        return self.document.text.count("\n", 0, self.node.start_mark.index) + 1

    @property
    def is_blank(self) -> bool:
        return self._is_plain and not self.node.value

    @property
    def _is_plain(self) -> bool:
        return isinstance(self.node, yaml.ScalarNode) and not self.node.style

    def mistake(self, problem: str) -> UsageError:
        place = f"{self.document.name}, line {self.line}"
        return UsageError(": ".join(filter(None, (place, self.path, problem))))

    def table(self, known: Collection[str] | None = None) -> dict[str, "Field"]:
        if not isinstance(self.node, yaml.MappingNode):
            keys = f", such as `{next(iter(known))}: …`" if known else ""
            raise self.mistake(f"expected keys with values{keys}")
        found: dict[str, Field] = {}
        for key_node, node in self.node.value:
            label = self._child(key_node, self.path)
            key = label.text()
            if key in found:
                raise label.mistake(f"the key {key!r} is written twice; keep one")
            if key == "<<" and label._is_plain:
                found[key] = self._child(node, self.path)
            elif known is None or key in known:
                found[key] = self._child(node, f"{self.path}.{key}".removeprefix("."))
            else:
                raise label.mistake(unknown_name("key", key, known))
        if "<<" in found and found["<<"].path == self.path:  # YAML's merge key
            for other in found.pop("<<").one_or_more():
                found = other.table(known) | found
        return found

    def items(self) -> list["Field"]:
        if not isinstance(self.node, yaml.SequenceNode):
            raise self.mistake("expected a list, each item of which begins with `- `")
        return [self._child(each, f"{self.path}[{n}]") for n, each in enumerate(self.node.value)]

    def one_or_more(self) -> list["Field"]:
        found = self.items() if isinstance(self.node, yaml.SequenceNode) else [self]
        if not found:
            raise self.mistake("the list is empty")
        return found

    def text(self) -> str:
        if not isinstance(self.node, yaml.ScalarNode):
            raise self.mistake("expected text; put it in quotes if it has `: `, `[` or `{`")
        if self.is_blank:
            raise self.mistake("it has no value; text that begins with `#` needs quotes")
        if self._is_plain and _CUT_OFF.match(self.document.text, self.node.end_mark.index):
            raise self.mistake(
                "` #` begins a comment; put the text in quotes, or a space after the `#`"
            )
        if self._is_plain and _CURLY.fullmatch(self.node.value):
            raise self.mistake('curly quotes would be part of the text; use straight ones (")')
        text: str = well_formed(self.node.value)
        return text

    def words(self) -> str:
        """Return text that is not empty, without the space around it."""
        if not (text := self.text().strip()):
            raise self.mistake("the text is empty")
        return text

    def number(self, least: float, most: float, *, whole: bool = False) -> float:
        text = self.words()
        number = float(text) if _NUMERAL.fullmatch(text) else math.nan
        if not least <= number <= most or (whole and not number.is_integer()):
            kind = "a whole number" if whole else "a number"
            raise self.mistake(f"expected {kind} from {least:g} to {most:g}, not {text[:40]!r}")
        return number

    def data(self) -> Any:
        """Return a JSON value."""
        if isinstance(self.node, yaml.MappingNode):
            return {key: each.data() for key, each in self.table().items()}
        if isinstance(self.node, yaml.SequenceNode):
            return [each.data() for each in self.items()]
        text = "" if self.is_blank else self.text()
        if not self._is_plain or _stays_text(text):
            return text
        if text.lower() in _WORDS:
            return _WORDS[text.lower()]
        if meant := _UNSURE_WORDS.get(text.lower()):
            raise self.mistake(f'{text} is ambiguous; write {meant}, or "{text}" for the text')
        if _NUMBER.fullmatch(text) and math.isfinite(float(text)):
            return json.loads(text)
        number = f"{float(text):.15g} for the number, or " if math.isfinite(float(text)) else ""
        raise self.mistake(f'{text} is ambiguous; write {number}"{text}" for the text')

    def _child(self, node: yaml.Node, path: str) -> "Field":
        child = replace(self, node=node, path=path, depth=self.depth + 1)
        self.document.values_read += 1
        if child.depth > _DEEPEST:
            raise replace(child, path=path[:80]).mistake(f"nested more than {_DEEPEST} levels deep")
        if self.document.values_read > _MOST_VALUES:
            raise child.mistake(f"the file has more than {_MOST_VALUES:,} values")
        if node.tag not in _PLAIN_TAGS:
            raise child.mistake("text that begins with `!` needs quotes")
        return child


def parse(text: str, name: str) -> Field | None:
    """Return the file's top value, or None if it has only comments. `name` is for messages."""
    try:
        loader = yaml.BaseLoader(text)
        node = loader.get_single_node()
    except yaml.MarkedYAMLError as error:
        assert error.problem_mark is not None
        line = text.count("\n", 0, error.problem_mark.index) + 1
        problem = ", ".join(filter(None, (error.context, error.problem)))
        if error.context_mark and error.context_mark.line < error.problem_mark.line:
            problem += f" (it begins on line {error.context_mark.line + 1})"
        advice = "indent with spaces, and put text that has `: ` or begins with a sign in quotes"
        if odd := _INVISIBLE.search(text, 0, error.problem_mark.index + 1):
            odd_line = text.count("\n", 0, odd.start()) + 1
            advice = f"line {odd_line} has an invisible character; type it again"
        raise UsageError(f"{name}, line {line}: not valid YAML: {problem}; {advice}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise UsageError(f"{name}, line {line}: it has a control character; remove it") from None
    except (ValueError, OverflowError):
        line = loader.get_mark().line + 1
        raise UsageError(f"{name}, line {line}: not valid YAML: no such character") from None
    except RecursionError:
        raise UsageError(f"{name}: it is nested more than {_DEEPEST} levels deep") from None
    return Field(node, _Document(name, text)) if node else None


def _stays_text(plain: str) -> bool:
    return not (plain.lower() in _WORDS.keys() | _UNSURE_WORDS or _NUMERAL.fullmatch(plain))


class _Dumper(yaml.SafeDumper):
    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, False)

    def ignore_aliases(self, data: Any) -> bool:
        return True


def _represent_text(dumper: _Dumper, text: str) -> yaml.Node:
    style = None
    is_legible = text.replace("\n", "").isprintable() and not text.endswith("\n")
    if not (is_legible and _stays_text(text)) or _CURLY.fullmatch(text):
        style = '"'
    elif "\n" in text:
        style = "|"
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _represent_text)


def dump(value: Any, *, flow: bool = False) -> str:
    """Write a JSON value so that `Field` reads it back unchanged."""
    return yaml.dump(
        value,
        Dumper=_Dumper,
        allow_unicode=True,
        sort_keys=False,
        default_flow_style=flow,
        width=math.inf,
    )
