"""Finds a team's members for one task, asks them, and reports who was missing.

There is no code here for crashes. `ctx.find`, `ctx.call` and the model's steps are recorded, so
a rerun retraces them. A kind need only compute the same requests from the same answers.
"""

import asyncio
import hashlib
import json
import re
from collections.abc import Awaitable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from moot import CallFailed, Context, Exhausted, Failed, Part, Reply
from moot.kit import OutcomeUnknown
from moot_agents.model import Model
from moot_agents.parts import in_words
from moot_agents.teams.options import MOST_MEMBERS, Member, TeamOptions, wanted

_LONGEST_QUOTE = 200_000

T = TypeVar("T")


@dataclass(eq=False)
class ResolvedMember:
    """A member that was found."""

    name: str  # It is unique within the team, and gives away no agent that the user may not see.
    speaker: str  # It is unique too, but the same for every user, so it is not for showing.
    agent: str
    skill: str
    role: str
    description: str
    extensions: list[str]  # the URIs on its card
    is_moot: bool
    is_hidden: bool

    def masked(self, text: str) -> str:
        """Return an error or a description of this member without its agent's hidden name."""
        name = rf"(?<![\w-]){re.escape(self.agent)}(?![\w-])"
        return re.sub(name, self.name, text, flags=re.IGNORECASE) if self.is_hidden else text

    @property
    def about(self) -> str:
        return f"{self.name}: {self.role or self.masked(self.description)[:500]}"


class TeamRun:
    def __init__(self, ctx: Context, name: str, options: TeamOptions, model: Model | None) -> None:
        self.ctx, self.name, self.timeout, self.model = ctx, name, options.timeout, model
        self._listed = [each for each in (*options.members, *options.others()) if each is not None]
        self._missing: set[str] = set()
        self._ran_out = False
        # These may have acted unseen. They are asked no more, and nobody stands in for them.
        self.in_doubt: set[ResolvedMember] = set()

    @property
    def missing(self) -> list[str]:
        """What went wrong so far; sorted, since the order of failures differs on a rerun."""
        return sorted(self._missing)

    def note_missing(self, reason: str) -> None:
        self._missing.add(" ".join(reason.split())[:1000])

    async def find(self, member: str | Member) -> list[ResolvedMember]:
        """The agent with this name, or all that have this skill. A bare word may be either."""
        if isinstance(member, str):
            named = await self._find(Member(agent=member), member)
            return named or await self._find(Member(skill=member), member)
        return await self._find(member, member)

    async def _find(self, member: Member, entry: str | Member) -> list[ResolvedMember]:
        found = await self.ctx.find(name=member.agent, skill=member.skill, limit=MOST_MEMBERS)
        members = []
        for listing in found:
            if listing.name == self.name:
                continue
            is_hidden = not self.ctx.may_see(listing.name)
            members.append(
                ResolvedMember(
                    self._label(entry) if is_hidden else member.name or listing.name,
                    member.name or listing.name,
                    listing.name,
                    member.skill,
                    member.role,
                    listing.card.description,
                    [extension.uri for extension in listing.card.capabilities.extensions],
                    is_moot=bool(listing.instances),
                    is_hidden=is_hidden,
                )
            )
        return members

    def shown(self, agent: str) -> str:
        """Return an agent's name or, if the user may not see it, its place in the team."""
        if self.ctx.may_see(agent):
            return agent
        entry = next((each for each in self._listed if wanted(each) == agent), None)
        return "member" if entry is None else self._label(entry)

    def not_found(self, member: str | Member) -> str:
        """Return the reason for a member's absence."""
        if not self.ctx.may_see(wanted(member)):
            return f"{self._label(member)} is not available"
        if isinstance(member, str):
            return f"No running agent has the name or skill {wanted(member)!r}"
        named = [f"is named {member.agent!r}"] if member.agent else []
        skilled = [f"has the skill {member.skill!r}"] if member.skill else []
        return f"No running agent {' and '.join(named + skilled)}"

    def _label(self, entry: str | Member) -> str:
        given = entry.name if isinstance(entry, Member) else ""
        return given or f"member-{self._listed.index(entry) + 1}"

    async def resolve(self, listed: Sequence[str | Member]) -> list[ResolvedMember]:
        """Those who are present. Fails if nobody is."""
        if members := await self.present(listed):
            return members
        raise self.failure("The team has no member to ask")

    async def present(self, listed: Sequence[str | Member]) -> list[ResolvedMember]:
        """Everyone who can be found, in the order listed. The others are noted as missing."""
        members: list[ResolvedMember] = []
        found = await asyncio.gather(*map(self.find, listed))
        for entry, holders in zip(listed, found, strict=True):
            if not holders:
                self.note_missing(self.not_found(entry))
            for member in holders:
                member.name = _unique(member.name, {each.name for each in members})
                member.speaker = _unique(member.speaker, {each.speaker for each in members})
                members.append(member)
        return members[:MOST_MEMBERS]

    async def ask(
        self,
        member: ResolvedMember,
        step: str,
        material: Sequence[Part],
        brief: str = "",
        *,
        context_id: str = "",
        metadata: dict[str, Any] | None = None,
        **facts: Any,
    ) -> Reply:
        """Call a member, or raise CallFailed.

        The team's own words are one text part at the front, so any agent can read them, and the
        material follows untouched. For code, `metadata["team"]` says what is wanted.
        """
        # They end in a blank line, since some agents run a message's text parts together.
        role = member.role and f"Your role: {member.role}"
        words = "".join(f"{each}\n\n" for each in (role, brief) if each)
        about = {
            "name": self.name,
            "step": step,
            "member": member.name,
            "role": member.role,
            **facts,
        }
        return await self.ctx.call(
            [Part(text=words), *material] if words else list(material) or "",
            agent=member.agent,
            skill=member.skill,
            context_id=context_id,
            metadata={"team": about, **(metadata or {})},
            timeout=self.timeout,
        )

    async def try_ask(
        self,
        member: ResolvedMember,
        step: str,
        material: Sequence[Part],
        brief: str = "",
        **facts: Any,
    ) -> Reply | None:
        """Like `ask`, for a member that the team can do without.

        An unknown outcome still fails the team. Otherwise a stand-in, or whoever called the team,
        might do the work a second time. A member that was only cut off is left in doubt.
        """
        if member in self.in_doubt:
            return None
        try:
            reply = await self.ask(member, step, material, brief, **facts)
        except CallFailed as failure:
            # The reason names the agent, which may be playing several members.
            prefix = "" if member.name == member.agent else f"{member.name}: "
            reason = prefix + member.masked(failure.reason)
            if failure.outcome_unknown:
                if not (failure.timed_out or failure.exhausted):
                    raise OutcomeUnknown(reason) from failure
                self.in_doubt.add(member)
            self.note_missing(reason)
            self._ran_out |= failure.exhausted
            return None
        if reply.outcome_unknown:
            self.in_doubt.add(member)
            self.note_missing(f"Part of {member.name}'s work has an unknown outcome")
        return reply

    def words(self, member: ResolvedMember, reply: Reply) -> str:
        """What a member said. If that is nothing at all, it is noted as missing."""
        if not (said := as_text(reply.parts)):
            self.note_missing(f"{member.name} gave an empty answer")
        return said

    def thread(self, member: ResolvedMember, purpose: object = "") -> str:
        """A context in which one member follows this caller's conversation, and no other."""
        if not member.is_moot:  # Other vendors' agents may refuse ids that are not theirs.
            return ""
        key = json.dumps([self.ctx.caller.owner, self.ctx.context_id, purpose])
        return hashlib.sha256(key.encode()).hexdigest()[:32]

    async def fits(self, members: Sequence[ResolvedMember], text: str) -> list[float]:
        """How well each member suits a text, from 0 to 1, as the gateway's search ranks it."""

        async def fit(member: ResolvedMember) -> float:
            found = text.strip() and await self.ctx.find(
                text, name=member.agent, skill=member.skill
            )
            return found[0].score if found else 0.0

        return await asyncio.gather(*map(fit, members))

    async def ask_model(self, task: str, sections: Sequence[str], **fields: Any) -> Any:
        """The model's answer, an object with these fields; None if it has none or that failed."""
        if self.model is None:
            return None
        room = 2 * self.model.options.context_tokens // len(sections)  # in characters
        text = "\n\n".join(clipped(section, room) for section in sections)
        messages = [{"role": "system", "content": task}, {"role": "user", "content": text}]
        try:
            answer = await self.model.complete(self.ctx, messages, schema=shape(**fields))
        except Exhausted:
            raise
        except Failed as failure:
            self.note_missing(failure.reason)
            return None
        if answer.calls:
            self.note_missing(
                f"The model {self.model.options.name} failed: it called a tool, but has none"
            )
        return answer.data

    def failure(self, reason: str) -> Failed:
        """If a member reached a limit, so has the team: its caller should not just try again."""
        kind = Exhausted if self._ran_out else Failed
        if self.in_doubt:
            reason += ", and the outcome is unknown"
        return kind(f"{reason}: {'; '.join(self.missing)}" if self.missing else reason)

    async def close(self, summary: str, **record: Any) -> None:
        """End with a line for people and a record for programs, both apart from the result."""
        if self.missing:
            summary += f" Missing: {'; '.join(self.missing)}"
        data = {**record, "missing": self.missing}
        await self.ctx.status([Part(text=summary), Part(data=data)], final=True)


async def hear_all(calls: Iterable[Awaitable[T]]) -> list[T]:
    """Like `gather`, but a failure waits for the other members, who may be in mid-work."""

    async def outcome(call: Awaitable[T]) -> T | Failed:
        try:
            return await call
        except Failed as failure:
            return failure

    outcomes = await asyncio.gather(*map(outcome, calls))
    failures = [each for each in outcomes if isinstance(each, Failed)]
    if unknown := [each.reason for each in failures if each.outcome_unknown]:
        raise OutcomeUnknown("; ".join(unknown))
    if failures:
        raise failures[0]
    return [each for each in outcomes if not isinstance(each, Failed)]


def _unique(name: str, taken: set[str]) -> str:
    unique, copies = name, 1
    while unique in taken:
        copies += 1
        unique = f"{name}-{copies}"
    return unique


def as_text(parts: Sequence[Part]) -> str:
    """What was said; where there are no words, the data or the files' names."""
    if text := "\n".join(part.text for part in parts if part.text is not None).strip():
        return text
    return "\n".join(
        f"[file {part.filename or (part.size is None and part.url) or part.media_type}]"
        if part.data is None
        else json.dumps(part.data, ensure_ascii=False, sort_keys=True)
        for part in parts
        if part.text is None
    )


def spelt_out(parts: Sequence[Part]) -> str:
    """Text, data and text files alike, for whoever has to judge them."""
    return clipped(in_words(parts).strip(), _LONGEST_QUOTE)


def attachments(parts: Sequence[Part]) -> list[Part]:
    return [part for part in parts if part.text is None]


def quoted(heading: str, text: str) -> str:
    """Indented, so that no text can pass for the heading of another."""
    return f"{heading}: " + "\n    ".join(text.splitlines())


def clipped(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[:most]} [cut]"


def shape(**fields: Any) -> dict[str, Any]:
    """The JSON Schema of an object with exactly these fields."""
    rules = {"required": list(fields), "additionalProperties": False}
    return {"type": "object", "properties": fields, **rules}
