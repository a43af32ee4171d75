"""Writes to the terminal. Results go to stdout, and everything else goes to stderr.

Text from agents and cards is never trusted. Whatever passes through here has its control
characters made visible, and nothing here reads markup.
"""

import json
import os
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any, TextIO

from moot_cli.options import Format

# C0 and C1 controls other than tab and newline, and the marks that reorder the text around them.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_STYLES = {
    "bold": 1,
    "dim": 2,
    "red": 31,
    "green": 32,
    "yellow": 33,
    "blue": 34,
    "magenta": 35,
    "cyan": 36,
}


def safe(text: str) -> str:
    """`text` with each character that a terminal would act on spelled out."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def one_line(text: str, limit: int = 2000) -> str:
    line = " ".join(text.split())
    return line if len(line) <= limit else line[: limit - 1] + "…"


def paint(text: str, style: str, stream: TextIO) -> str:
    """`text` made safe, and in `style` if `stream` shows colour."""
    if style and stream.isatty() and not os.getenv("NO_COLOR") and os.getenv("TERM") != "dumb":
        return f"\x1b[{_STYLES[style]}m{safe(text)}\x1b[0m"
    return safe(text)


def say(text: str = "", *, style: str = "", end: str = "\n") -> None:
    """Print a result."""
    print(paint(text, style, sys.stdout), end=end, flush=True)


def note(text: str = "", *, style: str = "", end: str = "\n") -> None:
    """Print progress, a warning or advice."""
    print(paint(text, style, sys.stderr), end=end, file=sys.stderr, flush=True)


def emit(value: Any, form: Format) -> None:
    """Print JSON data or a wire type: indented, or on one line for `jsonl`."""
    import msgspec

    indent = None if form is Format.JSONL else 2
    text = json.dumps(msgspec.to_builtins(value), indent=indent, ensure_ascii=False)
    # JSON lets these stand bare, but terminals act on some and line readers split on others.
    text = re.sub("[\x7f-\x9f\u2028-\u202e\u2066-\u2069]", lambda c: f"\\u{ord(c[0]):04x}", text)
    sys.stdout.flush()
    sys.stdout.buffer.write(text.encode(errors="backslashreplace") + b"\n")
    sys.stdout.buffer.flush()


def emit_each(values: Sequence[Any], form: Format) -> None:
    """Print a list: as one JSON array, or an item to a line for `jsonl`."""
    for value in values if form is Format.JSONL else [values]:
        emit(value, form)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print aligned columns, one row to a line. A terminal gets the last column cut to fit."""
    from shutil import get_terminal_size

    from rich.cells import cell_len, set_cell_size

    cells = [[safe(one_line(str(cell))) for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    room = max(get_terminal_size().columns - sum(widths[:-1]) - 2 * len(widths[:-1]), 30)
    for number, (*first, last) in enumerate(cells):
        if sys.stdout.isatty() and cell_len(last) > room:
            last = set_cell_size(last, room - 1) + "…"
        line = "  ".join([*map(set_cell_size, first, widths), last]).rstrip()
        say(line, style="" if number else "bold")


def show_list(
    values: Sequence[Any],
    form: Format,
    header: Sequence[str],
    rows: Iterable[Sequence[object]],
    empty: str = "",
) -> None:
    """Print a list as JSON, or as a table of `rows`. With no values, text output notes `empty`."""
    if form is not Format.TEXT:
        emit_each(values, form)
    elif empty and not values:
        note(empty)
    else:
        table(header, rows)


def confirm(question: str) -> bool:
    """Ask a question on stderr, and return whether the next line of stdin says yes."""
    note(f"{question} [y/N] ", end="")
    return sys.stdin.readline().strip().lower() in ("y", "yes")
