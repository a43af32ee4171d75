"""Puts other people's text into a Markdown report without letting it break the report."""

import re
from collections.abc import Mapping
from typing import Any

from moot_agents.sample.passages import FENCE

_MARKUP = re.compile(r"[\\`*\[\]<~]|&(?=#?\w+;)|(?<![^\W_])_|_(?![^\W_])")
_CODE_OR_TAG = re.compile(
    r"(`[^`]*`)|</?[a-zA-Z][a-zA-Z0-9]*(?:\s[^<>]*)?/?>|!\[[^\[\]]*\]\([^()]*\)"
)


def plain(text: str) -> str:
    """One line that reads as it was written."""
    printable = "".join(each if each.isprintable() else " " for each in text)
    return _MARKUP.sub(r"\\\g<0>", " ".join(printable.split()))


def code(text: str) -> str:
    ticks = "`" * (max(map(len, re.findall(r"`+", text)), default=0) + 1)
    return f"`{text}`" if len(ticks) == 1 else f"{ticks} {text} {ticks}"


def cite(passage: Mapping[str, Any]) -> str:
    """A passage as a block quotation, with its file and lines."""
    first, last = passage["first_line"], passage["last_line"]
    source = code(f"{passage['file']}:{first}" + (f"-{last}" if last > first else ""))
    section = "".join(f", {plain(title.replace('`', ''))}" for title in passage["headings"][-1:])
    lines = [*_contained(passage["text"]).split("\n"), "", f"— {source}{section}"]
    return "".join(f"> {line}".rstrip() + "\n" for line in lines)


def _contained(text: str) -> str:
    """The text without images and HTML, and with any code fence that it opens closed."""
    lines, fence = [], ""
    for line in text.split("\n"):
        if fence:
            fence = "" if line.strip().startswith(fence) else fence
        elif opening := FENCE.match(line):
            fence = opening[1]
        elif line.lstrip().startswith("<") or not line.startswith("    "):
            line = line.lstrip() if line.lstrip().startswith("<") else line
            line = _CODE_OR_TAG.sub(lambda found: found[1] or "", line)
        lines.append(line)
    return "\n".join([*lines, fence]).strip("\n")
