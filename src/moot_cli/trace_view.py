"""Prints a task's tree of calls as a table."""

from collections.abc import Iterator
from datetime import UTC, datetime

from rich.cells import cell_len, set_cell_size

from moot.runtime.inspection.models import Node
from moot_cli.output import one_line, safe, say

_HEADER = ["CALLS", "STATE", "AT", "TOOK", "ATTEMPTS", "TOKENS", "TASK"]
_STYLES = {"failed": "red", "rejected": "red", "canceled": "dim", "working": "cyan"}


def show_tree(root: Node) -> None:
    """Print a row for each node, and then the reasons for what went wrong."""
    now = datetime.now(UTC)
    rows = [_row(node, branch, root, now) for branch, node in _branches(root)]
    header, *lines = _aligned([_HEADER, *rows])
    say(header, style="bold")
    for line, (_, node) in zip(lines, _branches(root), strict=True):
        say(line, style="yellow" if node.gap else _STYLES.get(node.state, ""))
    say()
    for line in _remarks(root):
        say(line)


def _branches(node: Node, branch: str = "", under: str = "") -> Iterator[tuple[str, Node]]:
    """Each node, with the lines that join it to the tree."""
    yield branch, node
    for number, child in enumerate(map(_folded, node.children), 1):
        fork, rest = ("└─ ", "   ") if number == len(node.children) else ("├─ ", "│  ")
        yield from _branches(child, under + fork, under + rest)


def _folded(node: Node) -> Node:
    """A call that went well says nothing that its task does not."""
    went_well = node.kind == "call" and node.state in ("completed", "working")
    return node.children[0] if went_well and len(node.children) == 1 else node


def _label(node: Node) -> str:
    if node.kind != "task":
        return one_line(f"{node.kind} {node.name}", 60)
    return one_line("/".join(filter(None, [node.agent, node.name])), 60) or "…"


def _row(node: Node, branch: str, root: Node, now: datetime) -> list[str]:
    start = node.start
    is_timed = node.end is not None or not (node.gap or node.state == "canceled")
    return [
        branch + _label(node),
        f"{node.state} [{node.gap}]" if node.gap else node.state,
        f"+{_span(root.start, start)}" if start and root.start and node is not root else "",
        _span(start, node.end or now) if start and is_timed else "",
        str(node.attempts or ""),
        f"{node.tokens:,}" if node.tokens else "",
        node.task_id if node.kind == "task" else "",
    ]


def _aligned(rows: list[list[str]]) -> list[str]:
    """Unlike `output.table`, this keeps the spaces that draw the tree."""
    cells = [[safe(cell).replace("\n", " ") for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(set_cell_size, row, widths)).rstrip() for row in cells]


def _span(start: datetime, end: datetime) -> str:
    seconds = max((end - start).total_seconds(), 0)  # Two agents' clocks may differ.
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def _remarks(root: Node) -> Iterator[str]:
    """Each reason once, at the deepest place that gave it: the others only passed it on."""
    said = set()
    for node in root.walk():
        beneath = [each.reason for each in node.walk() if each is not node and each.reason]
        if node.reason and not any(node.reason.endswith(each) for each in beneath):
            line = f"{_label(node)}: {one_line(node.reason, 500)}"
            if line not in said:
                said.add(line)
                yield line
    if root.parent:
        yield one_line(f"Opened by {root.parent.agent}: moot trace {root.parent.task_id}")
    if root.trace_id:
        yield one_line(f"Trace id {root.trace_id}")
