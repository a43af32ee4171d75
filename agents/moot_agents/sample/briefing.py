"""Writes a briefing from what other agents know. It names their skills, never the agents."""

import asyncio
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from moot import Agent, CallFailed, Context, Part, Reply
from moot_agents.card_files import ready_made
from moot_agents.sample.markdown import cite, code, plain

CALL_TIMEOUT = 10  # Seconds. A report with a part missing is better than a late one.

_COMMIT = re.compile(r"^Commit: (\w{7})\w{33,}\nAuthor: (.*)\nDate: (\S+).*\nMessage: (.*)", re.M)
_TOPIC = re.compile(r"\b(?:focus(?:ing)? on|especially)\s+(.{1,200})", re.IGNORECASE)
# A search always has a best match. These tell one that is on the subject: by its heading (§), or
# by a command in it.
_STARTING = r"^§ .*(install|start|usage|set ?up)|\b(install|git clone|docker run)\b"
_TESTING = (
    r"^§ \W*(run\w* )?(the )?test(s|ing)?\b|\b(pytest|tox|nox|rspec|ctest)\b"
    r"|\brun\w* (\w+ ){0,2}tests\b(?!\?)"
    r"|\b(make|just|npm|pnpm|yarn|run|cargo|go|mvn|gradlew?|dotnet|mix) (test|check)\b"
)
# mcp-server-git passes on GitPython's terse errors: for a folder that is no repository, its path.
_REASONS = {
    r"git_log: (/|[A-Z]:\\).*$": "this folder is not a git repository",
    r"Reference at .* does not exist": "this git repository has no commits yet",
    r"has no documents": "this folder has no documents to read",
}

agent = Agent("briefing", card=ready_made("briefing"), output_modes=["text/markdown"])


class Section(NamedTuple):
    title: str
    purpose: str
    skill: str
    request: Any
    render: Callable[[Reply, set[str]], str]


@agent.skill()
async def brief(ctx: Context) -> None:
    sections = _plan(ctx.text)
    names = [await _find(ctx, section) for section in sections]
    await ctx.write(f"# Briefing: {plain(Path.cwd().name or '/')}\n")
    quoted: set[str] = set()
    # Every call starts now; each section is written once it and those above it are in.
    async with asyncio.TaskGroup() as group:
        answers = [
            group.create_task(_consult(ctx, *pair)) for pair in zip(sections, names, strict=True)
        ]
        for section, pending in zip(sections, answers, strict=True):
            if isinstance(answer := await pending, Reply):
                body = section.render(answer, quoted)
            else:
                body = f"**Missing:** {plain(answer).rstrip('.')}.\n"
            await ctx.write(f"\n## {section.title}\n\n{body}")


def _plan(request: str) -> list[Section]:
    def look_up(title: str, purpose: str, question: str, cue: str = "") -> Section:
        content = [Part(text=question), Part(data={"limit": 10})]
        return Section(title, purpose, "search_documents", content, partial(_passage, cue=cue))

    sections = [
        Section("What it is", "an overview", "describe_project", "What is this?", _passage),
        look_up(
            "Getting started", "how to get started", "install, quickstart, start, usage", _STARTING
        ),
        look_up("Tests", "how to run the tests", "How do I run the tests?", _TESTING),
        Section("Recent commits", "the recent commits", "git_log", {"max_count": 8}, _commits),
    ]
    if topic := _TOPIC.search(request):
        subject = topic[1].strip(" .?!")
        sections.insert(1, look_up(f"On {plain(subject)}", "your topic", subject))
    return sections


async def _find(ctx: Context, section: Section) -> str:
    """The name of an agent that has the section's skill; empty if none is running."""
    if found := await ctx.find(skill=section.skill, limit=1):
        name = found[0].name
        shown = name if ctx.may_see(name) else "an agent"
        await ctx.status(
            f"Found {shown} by its skill {section.skill}; calling it for {section.purpose}"
        )
        return name
    await ctx.status(f"Found no agent with the skill {section.skill}, for {section.purpose}")
    return ""


async def _consult(ctx: Context, section: Section, name: str) -> Reply | str:
    """The agent's reply, or the reason why there is none."""
    if not name:
        return f"no running agent has the skill {section.skill}"
    try:
        return await ctx.call(
            section.request, agent=name, skill=section.skill, timeout=CALL_TIMEOUT
        )
    except CallFailed as error:
        return _in_plain_words(error.reason)


def _in_plain_words(reason: str) -> str:
    return next((words for error, words in _REASONS.items() if re.search(error, reason)), reason)


def _passage(reply: Reply, quoted: set[str], cue: str = "") -> str:
    """The best passage that the report has not quoted yet. With a cue, it must show the cue."""
    passages = reply.parts[0].metadata.get("passages") if reply.parts else None
    if passages is None:
        return f"{reply.text.strip()}\n"
    if cue:
        passages = [
            each for each in passages if re.search(cue, _heading(each) + each["text"], re.I)
        ]
        passages.sort(key=partial(_prominence, cue))
    for passage in passages:
        if (quotation := cite(passage)) not in quoted:
            quoted.add(quotation)
            return quotation
    if passages:
        return f"See the passage from {code(passages[0]['file'])} above.\n"
    return "The documents do not say.\n"


def _heading(passage: dict[str, Any]) -> str:
    return "".join(f"§ {title}\n" for title in passage["headings"][-1:])


def _prominence(cue: str, passage: dict[str, Any]) -> tuple[int, bool, bool, int]:
    """Where a newcomer would look first: the top README, under the right heading, early on."""
    file = passage["file"].lower()
    is_headed = re.search(cue, _heading(passage), re.I)
    return file.count("/"), not is_headed, "readme" not in file, passage["first_line"]


def _commits(reply: Reply, _: set[str]) -> str:
    lines = [
        f"- `{commit}` {plain(subject[:200])} — {plain(author)}, {day}\n"
        for commit, author, day, subject in _COMMIT.findall(reply.text)
    ]
    return "".join(lines) or f"{plain(reply.text[:2000])}\n"
