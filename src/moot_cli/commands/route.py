"""`moot route` tries queries against cards, or reviews a mesh's skills."""

import asyncio
import io
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, cast

import typer

from moot.match.index import Index, Match
from moot.match.review import SkillProblem, review
from moot.match.vector_cache import user_folder
from moot.protocol.cards.model import Card
from moot.protocol.errors import UsageError
from moot.settings import GATEWAY
from moot_cli import config
from moot_cli.card_files import read_cards
from moot_cli.options import DEFAULT_STATE, Format, Gateway, Output, State, Token
from moot_cli.output import emit, emit_each, note, one_line, say

Cards = Annotated[
    list[Path] | None,
    typer.Option(metavar="FILE", help="A card, a list of cards, or a folder of them. Repeatable."),
]
Check = Annotated[
    bool, typer.Option("--check", help="Report overlapping skills and those without examples.")
]
Model = Annotated[
    str | None,
    typer.Option(metavar="MODEL", help="The model that matches by meaning; `none` for words."),
]
_NO_MATCH = {"agent": None, "skill": None, "score": 0.0, "confident": False}


def route(
    cards: Cards = None,
    check: Check = False,
    search_model: Model = None,
    gateway: Gateway = None,
    token: Token = None,
    output: Output = Format.TEXT,
    state: State = DEFAULT_STATE,
) -> None:
    """Read a query per line on stdin, and print each one's best match among --cards.

    With --check, review the skills instead: those of --cards, or else of the running mesh.
    """
    file = Path("moot.toml")
    from_file = config.read(file).settings_of(GATEWAY) if file.is_file() else {}
    limits = config.load_settings(from_file, search_model=search_model)
    if cards:
        agents = read_cards(cards, verbose=check)
    elif check:
        from moot_cli.access import Access

        found = asyncio.run(Access(state, gateway, token).find(limit=limits.max_agents))
        agents = {each.name: each.card for each in found.agents}
    else:
        raise UsageError("give --cards FILE; to ask the running mesh, use `moot search TEXT`")
    index = _index(agents, limits.search_model, state)
    if check:
        _report(review(index, agents), output)
        return
    results = _matches(index, agents, limits.max_query)
    if output is Format.JSON:
        emit(list(results), output)
        return
    for result in results:
        if output is Format.JSONL:
            emit(result, output)
        elif result["score"]:
            doubt = "" if result["confident"] else "  (not confident)"
            say(one_line("{agent}/{skill}".format(**result)) + f"  {result['score']:.2f}{doubt}")
        else:
            say("(no match)")


def _index(agents: dict[str, Card], model: str, state: Path) -> Index:
    from moot.match.embedder import load

    def warn(error: Exception) -> None:
        note(f"Using lexical ranking: {error}", style="yellow")

    try:
        index = Index(load(model, _vector_cache(state)), warn)
    except UsageError as error:
        warn(error)
        index = Index()
    index.put_all(agents)
    return index


def _vector_cache(state: Path) -> Path:
    """Trying cards out is no reason to make a state folder."""
    if state.is_dir():
        return state / "data" / "vectors"
    return user_folder()


def _matches(index: Index, agents: dict[str, Card], longest: int) -> Iterator[dict[str, Any]]:
    """One result for each line, so that input and output stay in step."""
    # When nothing scores, all skills tie for best.
    first = next(Match(name, s.id, 0.0, False) for name, c in agents.items() for s in c.skills)
    if sys.stdin.isatty():
        note("Type a query per line; end with Ctrl-D.", style="dim")
    for number, query in enumerate(_lines(longest), 1):
        if 0 < len(query) <= longest:
            yield next(iter(index.search(query, limit=1)), first)._asdict()
        else:
            problem = f"over {longest} characters (MOOT_MAX_QUERY)" if query else "empty"
            note(f"warning: line {number} is {problem}", style="yellow")
            yield _NO_MATCH


def _lines(longest: int) -> Iterator[str]:
    raw = cast("io.BufferedReader", sys.stdin.buffer)
    text = io.TextIOWrapper(raw, json.detect_encoding(raw.peek()), errors="replace")
    room = 4 * longest + 8  # Enough to tell that a line is too long.
    while line := text.readline(room):
        rest = line
        while len(rest) == room and not rest.endswith("\n"):
            rest = text.readline(room)
        yield line.strip()


def _report(findings: list[SkillProblem], output: Format) -> None:
    if output is not Format.TEXT:
        emit_each(findings, output)
        return
    for each in findings:
        problem = "has no examples"
        if each.problem == "overlap":
            problem = f"overlaps {each.other_agent}/{each.other_skill} ({each.score:.2f})"
        say(one_line(f"{each.agent}/{each.skill} {problem}"))
    if findings:
        note("Give each skill three to five examples that suit it and no other.", style="dim")
    else:
        say("No skills overlap, and all have examples.")
