"""A pipeline hands each member's result to the next, and stops work that fails its check."""

import asyncio
import json
import re
from pathlib import Path
from typing import Any

from moot import CallFailed, Exhausted, Failed, MootError, Part
from moot.kit import check_schema
from moot_agents.model.schemas import SchemaMismatch, read_json
from moot_agents.parts import relay
from moot_agents.teams import options
from moot_agents.teams.team_run import (
    ResolvedMember,
    TeamRun,
    as_text,
    quoted,
    spelt_out,
)

SUMMARY = "Passes work through its members, one after another."

_CHECK = "Check the work that follows. Reply APPROVED alone if it is good; else say what to change."
_REVISE = "Your work was sent back. Do it again, from the input that follows."
# The word must stand alone: "OK, but the total is wrong" approves nothing.
_APPROVAL = re.compile(r"\W*(approved|ok|pass|passed|lgtm|yes)[*_.! \t\r]*(\n|$)", re.IGNORECASE)


class Stage(options.Member):
    schema: str | dict[str, Any] | None = None  # A JSON Schema, or its file.
    check: str | options.Member | None = None
    criteria: str = ""
    retries: options.Few = 2


class PipelineOptions(options.TeamOptions):
    members: list[str | Stage] = []  # type: ignore[assignment]

    def others(self) -> list[str | options.Member | None]:
        return [stage.check for stage in self.members if isinstance(stage, Stage)]

    def prepare(self, name: str, folder: Path) -> None:
        super().prepare(name, folder)
        for index, stage in enumerate(self.members):
            if isinstance(stage, Stage):
                where = f"members[{index}]"
                if stage.criteria and stage.check is None and self.model is None:
                    raise MootError(f"{where}: `criteria` needs a `check` or the team's `model`")
                if stage.schema is not None:
                    stage.schema = _load(stage.schema, folder, f"{where}.schema")


async def run(team: TeamRun, rules: PipelineOptions) -> None:
    stages = [Stage(agent=each) if isinstance(each, str) else each for each in rules.members]
    # Everyone is found first, so that no work is spent on a pipeline that cannot end.
    makers, checkers = await asyncio.gather(
        asyncio.gather(*(_resolve(team, member) for member in rules.members)),
        asyncio.gather(*(_resolve(team, stage.check) for stage in stages)),
    )
    if team.missing:
        raise team.failure("The pipeline cannot start")
    parts, record = team.ctx.message.parts, []
    for number, (stage, maker, checker) in enumerate(zip(stages, makers, checkers, strict=True), 1):
        assert maker is not None
        await team.ctx.status(f"Stage {number} of {len(stages)}: {maker.name}")
        try:
            parts, returns = await _stage(team, number, stage, maker, checker, parts)
        except (Failed, MootError) as error:
            ran_out = isinstance(error, Exhausted) or getattr(error, "exhausted", False)
            kind = Exhausted if ran_out else Failed
            reason = maker.masked(checker.masked(str(error)) if checker else str(error))
            raise kind(f"Stage {number} of {len(stages)} stopped: {reason}") from error
        if parts:
            await team.ctx.draft(parts, name=f"stage {number}")
        record.append({"agent": team.shown(maker.agent), "sentBack": returns})
    await team.close(f"Passed {len(stages)} stage(s).", stages=record)
    await relay(team.ctx, parts)


async def _resolve(team: TeamRun, member: str | options.Member | None) -> ResolvedMember | None:
    if member is None:
        return None
    if found := await team.find(member):
        return found[0]
    team.note_missing(team.not_found(member))
    return None


async def _stage(
    team: TeamRun,
    number: int,
    stage: Stage,
    maker: ResolvedMember,
    checker: ResolvedMember | None,
    given: list[Part],
) -> tuple[list[Part], list[str]]:
    """The work that passed, and why each earlier try did not."""
    returns: list[str] = []
    reply = await team.ask(maker, "work", given, context_id=team.thread(maker, number))
    while True:
        work, problem = _fit_schema(stage, reply.parts)
        problem = problem or await _check(team, stage, checker, given, work)
        if not problem:
            return work, returns
        returns.append(problem)
        if len(returns) > stage.retries:
            raise Failed(
                f"{maker.name}'s work did not pass in {len(returns)} attempt(s): {problem}"
            )
        await team.ctx.status(f"Sent back to {maker.name}: {problem[:200]}")
        brief = [_REVISE, quoted("Your work", spelt_out(reply.parts)), quoted("To change", problem)]
        reply = await team.ask(
            maker,
            "revise",
            given,
            "\n\n".join(brief),
            context_id=team.thread(maker, number),
            feedback=problem,
        )


def _fit_schema(stage: Stage, work: list[Part]) -> tuple[list[Part], str]:
    """The work, with JSON that came as text made into data; and what is wrong with it."""
    if not isinstance(stage.schema, dict):
        return work, ""
    data = next((part.data for part in work if part.data is not None), None)
    try:
        value = read_json(as_text(work) if data is None else json.dumps(data), stage.schema)
    except SchemaMismatch as mismatch:
        return work, f"{mismatch}. It must fit this JSON Schema: {json.dumps(stage.schema)}"
    if data is None and value is not None:
        return [Part(data=value), *(part for part in work if part.text is None)], ""
    return work, ""


async def _check(
    team: TeamRun, stage: Stage, checker: ResolvedMember | None, given: list[Part], work: list[Part]
) -> str:
    """What to change, or nothing. Only a clear approval lets work through."""
    asked = [quoted("The input was", spelt_out(given))]
    asked += [quoted("The criteria", stage.criteria)] if stage.criteria else []
    if checker is not None:
        try:
            reply = await team.ask(checker, "check", work, "\n\n".join([_CHECK, *asked]))
        except CallFailed as failure:
            if failure.rejected and not failure.outcome_unknown:
                return checker.masked(failure.reason)
            raise
        if not (isinstance(verdict := reply.data, dict) and "approved" in verdict):
            approved = bool(_APPROVAL.match(reply.text))
            verdict = {"approved": approved, "feedback": spelt_out(reply.parts)}
        elif not verdict.get("feedback"):  # The reason may be beside it, or under another key.
            said = spelt_out(reply.parts) if reply.text or len(verdict) > 1 else ""
            verdict = {**verdict, "feedback": said}
    elif stage.criteria:
        verdict = await team.ask_model(
            "Say whether the work meets the criteria and, if not, what to change.",
            [*asked, quoted("The work", spelt_out(work))],
            approved={"type": "boolean"},
            feedback={"type": "string"},
        )
        if verdict is None:
            raise team.failure("the work could not be checked")
    else:
        return ""
    if verdict["approved"] is True:
        return ""
    return str(verdict.get("feedback") or "").strip() or "it was not approved"


def _load(schema: str | dict[str, Any], folder: Path, where: str) -> dict[str, Any]:
    try:
        loaded = json.loads((folder / schema).read_bytes()) if isinstance(schema, str) else schema
    except (OSError, ValueError, RecursionError) as error:
        problem = getattr(error, "strerror", error)
        raise MootError(f"{where}: cannot read {schema}: {problem}") from None
    if not isinstance(loaded, dict):
        raise MootError(f"{where}: a schema must be a JSON object")
    check_schema(loaded, where)
    return loaded
