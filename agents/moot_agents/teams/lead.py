"""A lead splits a request, has workers do the parts at once, and merges what they find."""

import re
from dataclasses import dataclass
from typing import Any

from moot import Exhausted, Failed, Part, Reply
from moot_agents.teams import options
from moot_agents.teams.team_run import (
    ResolvedMember,
    TeamRun,
    as_text,
    attachments,
    hear_all,
    quoted,
    shape,
    spelt_out,
)

SUMMARY = "Shares a request among its members, and merges their answers with the sources."

_PLAN = (
    "You lead a team. Split the request into subtasks that do not overlap, each for the member "
    "best suited to it. A member sees only its subtask, so make each complete in itself. "
    "Size the effort to the request: one subtask for a simple one, and never more than {most}."
)
_GO_ON = " Findings are in: give subtasks only for what they leave open, and none if they suffice."
_MERGE = (
    "Answer the request from the numbered findings alone, as a list of claims in reading order. "
    "With each claim give the numbers of the findings that support it. Say where they disagree."
)
_UNFINISHED = "Whatever was still to come when the work was stopped"


class LeadOptions(options.TeamOptions):
    max_subtasks: options.Some = 5  # in each round
    rounds: options.Some = 2


@dataclass
class SubtaskResult:
    member: ResolvedMember
    subtask: str
    reply: Reply


async def run(team: TeamRun, rules: LeadOptions) -> str:
    findings = await _research(team, rules)
    claims = await _merge_by_model(team, findings) or _merge(findings)
    sources = [
        {
            "agent": team.shown(each.member.agent),
            "taskId": each.reply.task_id,
            "subtask": each.subtask,
        }
        for each in findings
    ]
    await team.close(f"Merged {len(findings)} answer(s).", claims=claims, sources=sources)
    for finding in findings:
        if files := attachments(finding.reply.parts):
            await team.ctx.artifact(files, name=finding.member.name)
    return _report(claims, findings, team.missing)


async def _research(team: TeamRun, rules: LeadOptions) -> list[SubtaskResult]:
    """Gather findings, round by round. Fails if there are none."""
    members = await team.resolve(rules.members)
    findings: list[SubtaskResult] = []
    tried: set[tuple[str, str]] = set()
    for number in range(1, rules.rounds + 1):
        plan = await _plan(team, members, findings, tried, rules.max_subtasks)
        plan, beyond = plan[: rules.max_subtasks], plan[rules.max_subtasks :]
        if beyond and number == rules.rounds:  # Before that, the model can ask for them again.
            team.note_missing(
                "Left undone (max_subtasks): " + "; ".join(task for _, task in beyond)
            )
        if not plan and not tried:  # With no plan, each member gets the whole request.
            findings += await _work(team, [(member, "") for member in members], findings)
        if not plan:
            break
        tried |= {(member.name, _plain(subtask)) for member, subtask in plan}
        findings += await _work(team, plan, findings)
        if team.in_doubt:  # Another round could hand the same work out again.
            break
    if not findings:
        raise team.failure("No worker gave an answer")
    return findings


async def _plan(
    team: TeamRun,
    members: list[ResolvedMember],
    findings: list[SubtaskResult],
    tried: set[Any],
    most: int,
) -> list[tuple[ResolvedMember, str]]:
    by_name = {member.name: member for member in members}
    subtask = shape(member={"enum": list(by_name)}, task={"type": "string"})
    answer = await team.ask_model(
        _PLAN.format(most=most) + (_GO_ON if tried else ""),
        [
            quoted("Members", "\n".join(member.about for member in members)),
            *_material(team, findings),
            *(quoted("Failed", reason) for reason in team.missing),
        ],
        subtasks={"type": "array", "items": subtask},
    )
    # Distinctness is held here, whatever the model says.
    done = {_plain(finding.subtask) for finding in findings}
    plan: dict[str, tuple[ResolvedMember, str]] = {}
    for each in answer["subtasks"] if answer else ():
        key = _plain(each["task"])
        if key and key not in done and (each["member"], key) not in tried:
            plan.setdefault(key, (by_name[each["member"]], each["task"]))
    return list(plan.values())


async def _work(
    team: TeamRun, plan: list[tuple[ResolvedMember, str]], earlier: list[SubtaskResult]
) -> list[SubtaskResult]:
    request = team.ctx.message.parts
    found: list[SubtaskResult | None] = [None] * len(
        plan
    )  # in the plan's order, whoever ends first

    async def work(place: int, member: ResolvedMember, subtask: str) -> None:
        parts = [Part(text=subtask), *attachments(request)] if subtask else request
        reply = await team.try_ask(member, "work", parts)
        if reply is not None and team.words(member, reply):
            found[place] = SubtaskResult(member, subtask, reply)
            await team.ctx.draft(_so_far(team, [*earlier, *filter(None, found)]), name="result")
        elif subtask:
            did = "may or may not have done" if member in team.in_doubt else "left undone"
            team.note_missing(f"{member.name} {did}: {subtask}")

    await team.ctx.status(f"Asking {', '.join(member.name for member, _ in plan)}")
    try:
        await hear_all(work(place, *job) for place, job in enumerate(plan))
    except Failed as failure:  # Only a limit turns the draft into an artifact.
        if not isinstance(failure, Exhausted) and (heard := [*earlier, *filter(None, found)]):
            await team.ctx.artifact(_so_far(team, heard), name="result")
        raise
    return list(filter(None, found))


def _so_far(team: TeamRun, findings: list[SubtaskResult]) -> list[Part]:
    report = _report(_merge(findings), findings, [*team.missing, _UNFINISHED])
    files = [part for finding in findings for part in attachments(finding.reply.parts)]
    return [Part(text=report), *files]


def _material(team: TeamRun, findings: list[SubtaskResult]) -> list[str]:
    earlier = [quoted(f"Earlier, the {m.role.name.lower()}", m.text) for m in team.ctx.history[-4:]]
    found = [
        quoted(
            f"Finding {number} ({each.member.name}, {each.subtask})", spelt_out(each.reply.parts)
        )
        for number, each in enumerate(findings, 1)
    ]
    return [*earlier, quoted("Request", spelt_out(team.ctx.message.parts)), *found]


async def _merge_by_model(team: TeamRun, findings: list[SubtaskResult]) -> list[dict[str, Any]]:
    number = {"type": "integer", "enum": list(range(1, len(findings) + 1))}
    claim = shape(
        text={"type": "string"}, sources={"type": "array", "items": number, "minItems": 1}
    )
    answer = await team.ask_model(
        _MERGE, _material(team, findings), claims={"type": "array", "items": claim}
    )
    if answer is None:
        return []
    claims: dict[str, dict[str, Any]] = {}
    for each in answer["claims"]:
        if text := each["text"].strip():
            same = claims.setdefault(_plain(text), {"text": text, "sources": []})
            # The schema lets 1.0 pass for 1.
            same["sources"] = sorted({*same["sources"], *map(int, each["sources"])})
    if not claims:
        team.note_missing("The model wrote no claims, so the answers were merged without it")
    return list(claims.values())


def _merge(findings: list[SubtaskResult]) -> list[dict[str, Any]]:
    """Each paragraph is a claim. One that several workers give is kept once, with them all."""
    claims: list[dict[str, Any]] = []
    known: dict[str, dict[str, Any]] = {}
    for number, finding in enumerate(findings, 1):
        text = as_text(finding.reply.parts)
        for paragraph in [text] if "```" in text else re.split(r"\n\s*\n", text):
            same = known.get(_plain(paragraph))
            if same and number not in same["sources"]:
                same["sources"].append(number)
            elif paragraph:
                claims.append({"text": paragraph, "sources": [number]})
                known[_plain(paragraph)] = claims[-1]
    return claims


def _report(claims: list[dict[str, Any]], findings: list[SubtaskResult], missing: list[str]) -> str:
    blocks = []
    for claim in claims:
        gap = "\n" if claim["text"].endswith("```") else " "
        blocks.append(claim["text"] + gap + "".join(f"[{n}]" for n in claim["sources"]))
    sources = [
        f"[{number}] {each.member.name}" + (f": {each.subtask}" if each.subtask else "")
        for number, each in enumerate(findings, 1)
    ]
    blocks.append("\n".join(["Sources:", *sources]))
    if missing:
        blocks.append("\n- ".join(["Missing:", *missing]))
    return "\n\n".join(blocks)


def _plain(text: str) -> str:
    return " ".join(text.casefold().split())
