"""Finds and reads the documents in a folder. Symbolic links are never followed."""

import json
import os
import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from pathspec import GitIgnoreSpec

MAX_ENTRIES = 50_000
MAX_DOCUMENTS = 2000
MAX_FILE = 512 * 1024
MAX_TOTAL = 8 * 1024 * 1024

_DOCUMENT = re.compile(
    r".*\.(md|markdown|mdx|rst|txt|adoc|asciidoc|org)"
    r"|readme|install|contributing|changelog|changes|news|licen[cs]e|copying",
    re.IGNORECASE,
)
_NOT_PROSE = re.compile(r"(.*requirements.*|constraints.*|cmakelists|robots)\.txt", re.IGNORECASE)
_VENDORED = re.compile(
    r"node_modules|bower_components|_?vendor(ed)?|third[-_]?party|(site|dist)-packages|pods"
    r"|_?build|dist|target|__pycache__|.*\.(egg|dist)-info",
    re.IGNORECASE,
)

# Each set of patterns, with the path of the folder that it applies from; innermost first.
_Rules = tuple[tuple[str, GitIgnoreSpec], ...]


class DocumentFile(NamedTuple):
    path: str
    size: int
    modified: int


def find_documents(root: Path) -> list[DocumentFile]:
    """Shallowest first, so that the bounds cut off what matters least."""
    found: list[DocumentFile] = []
    total = 0
    for document in _walk(root):
        total += min(document.size, MAX_FILE)
        if len(found) == MAX_DOCUMENTS or total > MAX_TOTAL:
            break
        found.append(document)
    return found


def read_document(path: Path) -> str:
    """The start of a file as text; empty if it is binary or cannot be read."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_FILE)
    except OSError:
        return ""
    text = raw.decode(json.detect_encoding(raw), errors="replace")
    return "" if "\0" in text else text.replace("\r\n", "\n")


def _walk(root: Path) -> Iterator[DocumentFile]:
    folders = deque([("", _rules(root / ".git/info/exclude", ""))])
    allowance = MAX_ENTRIES
    while folders and allowance:
        prefix, outer = folders.popleft()
        entries = _entries(root / prefix, min(allowance, MAX_ENTRIES // 5))
        allowance -= len(entries)
        if prefix and any(entry.name in ("pyvenv.cfg", "conda-meta") for entry in entries):
            continue
        rules = _rules(root / prefix / ".gitignore", prefix) + outer
        for entry in entries:
            path = prefix + entry.name
            with suppress(OSError):
                if entry.is_dir(follow_symlinks=False):
                    if not _VENDORED.fullmatch(entry.name) and not _ignored(f"{path}/", rules):
                        folders.append((f"{path}/", rules))
                elif _is_document(entry) and not _ignored(path, rules):
                    stat = entry.stat()
                    yield DocumentFile(path, stat.st_size, stat.st_mtime_ns)


def _entries(folder: Path, most: int) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as scan:
            entries = sorted(islice(scan, most), key=lambda entry: entry.name)
    except OSError:
        return []
    return [each for each in entries if each.name.isprintable() and not each.name.startswith(".")]


def _is_document(entry: os.DirEntry[str]) -> bool:
    is_prose = _DOCUMENT.fullmatch(entry.name) and not _NOT_PROSE.fullmatch(entry.name)
    return bool(is_prose) and entry.is_file(follow_symlinks=False)


def _rules(file: Path, prefix: str) -> _Rules:
    if not os.path.isfile(file):  # noqa: PTH113 (Path.is_file raises in a closed folder.)
        return ()
    spec = GitIgnoreSpec.from_lines(filter(_is_pattern, read_document(file).split("\n")))
    return ((prefix, spec),)


def _is_pattern(line: str) -> bool:
    """Git passes over a malformed pattern, where the library would refuse the whole file."""
    try:
        GitIgnoreSpec.from_lines([line])
    except (ValueError, re.error):
        return False
    return True


def _ignored(path: str, rules: _Rules) -> bool:
    verdicts = (spec.check_file(path.removeprefix(prefix)).include for prefix, spec in rules)
    return next((verdict for verdict in verdicts if verdict is not None), False)
