"""Turns a task into a case, and adds that to a file without rewriting any of its other text."""

import re
from collections.abc import Callable, Collection
from itertools import count, pairwise
from pathlib import Path
from typing import Any

import yaml

from moot.client.reply import Reply
from moot.protocol.errors import UsageError
from moot.protocol.extensions import ROUTE
from moot.protocol.types import Message, Part, Role, Task
from moot.testing.evals.answers import state_of
from moot.testing.evals.cases import QUESTIONS, cases_in
from moot.testing.evals.yaml_fields import dump, parse

_LONGEST_NAME = 60
_FINISHED = ("completed", "failed", "rejected")
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)")


def case_of(
    task: Task, earlier: list[Task], agent: str, skill: str, keep: Callable[[Part], str]
) -> dict[str, Any]:
    """Return a case that expects what the task did, after the `earlier` tasks of its conversation.

    `keep` saves a file and gives its path.
    """
    if (state := state_of(task)) not in (*_FINISHED, *QUESTIONS, "suspended"):
        raise UsageError(f"the task is {state}, so it has no answer for a case to expect")
    is_routed, turns = ROUTE in task.metadata, list[dict[str, Any]]()
    for each in earlier:
        # Only the router carries a conversation from one agent to another.
        is_heard = is_routed or each.metadata.get("agent", agent) == agent
        if is_heard and state_of(each) in _FINISHED:
            turns += _turns(each, is_routed, keep)
            if state_of(each) != "completed":
                turns[-1]["expect"] = {"state": state_of(each)}
    turns += _turns(task, is_routed, keep)
    reply = Reply.of(task, agent)
    text = "" if state == "suspended" else reply.text  # It may say until when.
    expect = {"agent": agent, "skill": skill, "state": state, "text": text}
    turns[-1]["expect"] = {key: value for key, value in expect.items() if value}
    if reply.data is not None:
        turns[-1]["expect"]["data"] = reply.data
    return ({} if is_routed else {"to": agent}) | ({"turns": turns} if turns[1:] else turns[0])


def _turns(task: Task, is_routed: bool, keep: Callable[[Part], str]) -> list[dict[str, Any]]:
    asked = [message for message in task.history if message.role is Role.USER]
    if not asked:
        raise UsageError("the task's agent does not give the messages that it was sent")
    turns = [_turn(message, keep) for message in asked]
    # The router writes its own choice into the message, and a case must let it choose again.
    route = task.metadata.get(ROUTE)
    was_chosen = is_routed and isinstance(route, dict) and route.get("reason") != "named-skill"
    if (named := asked[0].metadata.get("skill")) and not was_chosen:
        turns[0]["skill"] = named
    return turns


def _turn(message: Message, keep: Callable[[Part], str]) -> dict[str, Any]:
    parts, turn = message.parts, dict[str, Any]()
    if any(part.url for part in parts) or sum(part.data is not None for part in parts) > 1:
        raise UsageError("the task was sent a file's URL or several data parts, as no case can be")
    if any(part.text is not None for part in parts):
        turn["send"] = message.text
    if message.data is not None:
        turn["data"] = message.data
    if files := [keep(part) for part in parts if part.bytes is not None]:
        turn["files"] = files
    return turn


def name_for(task: Task, taken: Collection[str]) -> str:
    """Return the start of the request, with a number if that name is taken."""
    text = next((each.text for each in task.history if each.role is Role.USER), "")
    name = " ".join(text.split())[:_LONGEST_NAME].strip() or f"task {task.id}"
    names = (name if number == 1 else f"{name} ({number})" for number in count(1))
    return next(each for each in names if each not in taken)


def with_case(text: str, path: Path, case: dict[str, Any]) -> str:
    """Return the file's text with a case after its last, indented and spaced like that one."""
    newline = found[0] if (found := re.search("\r\n?|\n", text)) else "\n"
    if text and not text.endswith(("\n", "\r")):
        text += newline
    before = cases_in(text, path)
    start, end, added = _insertion(text, path, case)
    changed = text[:start] + added.replace("\n", newline) + text[end:]
    [new] = cases_in(dump({"cases": [case]}), path)
    try:
        *kept, last = cases_in(changed, path)
    except (UsageError, ValueError):
        pass
    else:
        if kept == before and (last.name, last.turns) == (new.name, new.turns):
            return changed
    raise UsageError(
        f"{path}: a case cannot be added to this layout; write `cases:` as an indented list"
    )


def _insertion(text: str, path: Path, case: dict[str, Any]) -> tuple[int, int, str]:
    """Return the span of the text to replace, and what takes its place."""
    root = parse(text, str(path))
    listed = None if root is None or root.is_blank else root.table().get("cases")
    if listed is None:
        return len(text), len(text), dump({"cases": [case]})
    node = listed.node
    if node.value and isinstance(node, yaml.SequenceNode) and node.flow_style:
        end = node.value[-1].end_mark.index
        return end, end, f", {dump(case, flow=True).strip()}"
    if not node.value:  # `cases:` or `cases: []`, perhaps with a comment after it
        assert root is not None
        start, after = len(text[: node.start_mark.index].rstrip(" ")), node.end_mark.index
        if isinstance(root.node, yaml.MappingNode) and root.node.flow_style:
            return start, after, f" [{dump(case, flow=True).strip()}]"
        rest = _LINE.match(text, after)
        assert rest is not None
        dash = " " * root.node.start_mark.column + "  - "
        return start, rest.end(), f"{rest[0].rstrip()}\n{_item(case, dash)}"
    # The node ends where the next key begins, and the comments just above that key belong to it.
    lines = _LINE.findall(text, 0, node.end_mark.index)
    while not lines[-1].strip() or lines[-1].startswith("#"):
        lines.pop()
    end = sum(map(len, lines))
    own = lines[len(_LINE.findall(text, 0, node.start_mark.index)) :]
    dash = next(filter(None, (re.match(r" *-( +|$)", line.rstrip("\r\n")) for line in own)))[0]
    is_spaced = any(not a.strip() and b.lstrip().startswith(("-", "#")) for a, b in pairwise(own))
    return end, end, "\n" * is_spaced + _item(case, dash if dash.endswith(" ") else f"{dash} ")


def _item(case: dict[str, Any], dash: str) -> str:
    first, *rest = dump(case).removesuffix("\n").split("\n")
    lines = [dash + first, *(line and " " * len(dash) + line for line in rest)]
    return "\n".join(lines) + "\n"
