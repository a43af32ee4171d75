"""Cuts a document into passages that can be read alone, each knowing its lines and headings."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

_TARGET, _LONGEST = 700, 1400  # Characters.
FENCE = re.compile(r"\s*(`{3,}(?=[^`]*$)|~{3,})")
_HEADING = re.compile(r"(#{1,6}|={1,6})[ \t]+(\S.*)")
_UNDERLINE = re.compile(r"([=\-~^*#+])\1{2,}\s*")
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
# Link targets, reStructuredText's directives and fields, and rules.
_APPARATUS = re.compile(r"\s*(\[[^\]]+\]:\s|\.\. |:[\w-]+:( |$)|[-=*_#]{3,}\s*$)")
# Images and badges, HTML's links and tags, and a tag that runs on to the next line.
_ORNAMENT = re.compile(
    r"\[?!\[[^\[\]]*\](\]?(\([^()]*\)|\[[^\[\]]*\]))*|<(a|summary|h1)\b[^<>]*>[^<]*|<[^<>]*(>|$)"
    r"|&\w+;|\|[\w-]+\|_?"
)


@dataclass(frozen=True)
class Passage:
    file: str
    first_line: int
    last_line: int
    headings: list[str]
    text: str


@dataclass
class _Block:
    """A paragraph or a piece of code: lines[start:end]."""

    start: int
    end: int
    headings: list[str]


def split(file: str, text: str) -> list[Passage]:
    lines = [line[:_LONGEST] for line in _CONTROLS.sub("", text).split("\n")]

    def size(start: int, end: int) -> int:
        return sum(len(line) + 1 for line in lines[start:end])

    merged: list[_Block] = []
    for block in _blocks(lines):
        if merged and (last := merged[-1]).headings is block.headings:
            introduces = lines[last.end - 1].rstrip().endswith(":") or FENCE.match(
                lines[block.start]
            )
            touches = not "".join(lines[last.end : block.start]).strip()
            if touches and size(last.start, block.end) <= (_LONGEST if introduces else _TARGET):
                last.end = block.end
                continue
        merged.append(block)
    return [
        Passage(
            file, each.start + 1, each.end, each.headings, "\n".join(lines[each.start : each.end])
        )
        for each in merged
    ]


def _blocks(lines: list[str]) -> Iterator[_Block]:
    trail: dict[int, str] = {}
    headings: list[str] = []
    at = _after_front_matter(lines)
    while at < len(lines):
        line = lines[at]
        if heading := _heading(lines, at):
            level, title, at = heading
            trail = {depth: text for depth, text in trail.items() if depth < level} | {level: title}
            headings = list(trail.values())
        elif line.lstrip().startswith("<!--"):
            at = next((n for n in range(at, len(lines)) if "-->" in lines[n]), len(lines)) + 1
        elif _says_nothing(line):
            at += 1
        else:
            end = _end_of_block(lines, at)
            yield from _pieces(lines, at, end, headings)
            at = end


def _says_nothing(line: str) -> bool:
    if FENCE.match(line):
        return False
    return bool(_APPARATUS.match(line)) or not any(map(str.isalnum, _ORNAMENT.sub("", line)))


def _after_front_matter(lines: list[str]) -> int:
    return lines.index("---", 1) + 1 if lines[0] == "---" and "---" in lines[1:50] else 0


def _heading(lines: list[str], at: int) -> tuple[int, str, int] | None:
    """The level and title of a heading at this line, and the line after it."""
    if marked := _HEADING.match(lines[at]):
        return len(marked[1]), marked[2].rstrip("#= \t"), at + 1
    below = lines[at + 1] if at + 1 < len(lines) else ""
    title = lines[at].strip()
    if _UNDERLINE.fullmatch(below) and not (FENCE.match(title) or _says_nothing(title)):
        return {"=": 1, "-": 2}.get(below[0], 3), title, at + 2
    return None


def _end_of_block(lines: list[str], start: int) -> int:
    rest = range(start + 1, len(lines))
    if fence := FENCE.match(lines[start]):
        return next((n + 1 for n in rest if lines[n].strip().startswith(fence[1])), len(lines))
    breaks = (n for n in rest if not lines[n].strip() or _starts_anew(lines[n]))
    return next(breaks, len(lines))


def _starts_anew(line: str) -> bool:
    return bool(FENCE.match(line) or _HEADING.match(line))


def _pieces(lines: list[str], start: int, end: int, headings: list[str]) -> Iterator[_Block]:
    """A block, cut between lines if it is too long to quote."""
    size = 0
    for at in range(start, end):
        size += len(lines[at]) + 1
        if size > _LONGEST and at > start:
            yield _Block(start, at, headings)
            start, size = at, len(lines[at]) + 1
    yield _Block(start, end, headings)
