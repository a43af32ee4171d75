"""In a debate, members answer alone, then criticise each other; a judge or a vote decides."""

import re
from collections import Counter
from hashlib import sha256
from typing import NamedTuple

from moot import Reply
from moot_agents.teams import options
from moot_agents.teams.team_run import (
    ResolvedMember,
    TeamRun,
    as_text,
    attachments,
    hear_all,
    quoted,
    spelt_out,
)

SUMMARY = "Has its members debate a question, and gives the decision with the dissent."

_CRITICISE = (
    "You are {name}, in a debate on the question that follows. Say where the other answers are "
    "wrong, then give your own in full. Change it only if you are persuaded. "
    "End with the line `ANSWER: <your answer in a few words>`."
)
_CHOOSE = (
    "These answers were given to the question that follows. Say briefly which is best and why. "
    "End with the line `VOTE: <its number>`."
)
_ANSWER = re.compile(r"^[^\w\n]{0,8}answer[*_ ]{0,3}:(.+)$", re.IGNORECASE | re.MULTILINE)
_VOTE = re.compile(
    r"\bvote\W{0,3}:\W{0,4}(?:answer )?(\d{1,3})\b|\A\W*(\d{1,3})\W*\Z", re.IGNORECASE
)
_WHOLE = re.compile(r'("(?:[^"\\]|\\.)*")|\.0(?![\de])')  # a JSON string, or a `.0` outside one
# A member or judge may itself be a debate. From this line on, it quotes what it did not choose.
_VERDICT = re.compile(r"\n\nThe answer of .+ was chosen by ")

Positions = dict[ResolvedMember, Reply]


class DebateOptions(options.TeamOptions):
    rounds: options.Few = 1  # of criticism, after the first answers
    judge: str | options.Member | None = None

    def others(self) -> list[str | options.Member | None]:
        return [self.judge]


class Verdict(NamedTuple):
    winner: ResolvedMember
    how: str
    reason: str = ""


async def run(team: TeamRun, rules: DebateOptions) -> str:
    positions, speakers = await _argue(team, rules)
    decision = await _judge(team, rules, positions) or await _vote(team, speakers, positions)
    chosen = positions[decision.winner]
    dissent = {
        member.name: spelt_out(reply.parts)
        for member, reply in positions.items()
        if _gist(reply) != _gist(chosen)
    }
    verdict = f"The answer of {decision.winner.name} was chosen {decision.how}."
    await team.close(verdict, winner=decision.winner.name, reason=decision.reason, dissent=dissent)
    if files := attachments(chosen.parts):
        await team.ctx.artifact(files, name=decision.winner.name)
    blocks = [as_text(chosen.parts), f"{verdict} {decision.reason}".strip()]
    blocks += [quoted(f"Dissent from {name}", text) for name, text in dissent.items()]
    blocks += [quoted("Missing", reason) for reason in team.missing]
    return "\n\n".join(blocks)


async def _argue(team: TeamRun, rules: DebateOptions) -> tuple[Positions, list[ResolvedMember]]:
    """Each member's last answer, and those who stayed to the end."""
    positions = await _round(team, await team.resolve(rules.members), {}, 0)
    if not positions:
        raise team.failure("No member gave an answer")
    speakers = list(positions)
    for number in range(1, rules.rounds + 1):
        if len(speakers) < 2 or (number > 1 and len(set(map(_gist, positions.values()))) == 1):
            break
        answers = await _round(team, speakers, positions, number)
        positions |= answers  # One who drops out keeps its last position, and is asked no more.
        speakers = list(answers)
    return positions, speakers


async def _round(
    team: TeamRun, members: list[ResolvedMember], before: Positions, number: int
) -> Positions:
    async def speak(member: ResolvedMember) -> Reply | None:
        if before:
            reply = await _show(
                team, member, "criticise", _CRITICISE.format(name=member.name), before
            )
        else:
            reply = await team.try_ask(member, "answer", team.ctx.message.parts)
        if reply is None or not team.words(member, reply):
            return None
        await team.ctx.draft(reply.parts, name=member.name)
        return reply

    await team.ctx.status(f"Round {number} of criticism" if number else "First answers")
    replies = await hear_all(map(speak, members))
    return {
        member: reply for member, reply in zip(members, replies, strict=True) if reply is not None
    }


async def _show(
    team: TeamRun, member: ResolvedMember, step: str, task: str, shown: Positions
) -> Reply | None:
    answers = [{"member": who.name, "text": spelt_out(said.parts)} for who, said in shown.items()]
    brief = "\n\n".join([task, *_numbered(shown)])
    return await team.try_ask(member, step, team.ctx.message.parts, brief, answers=answers)


async def _judge(team: TeamRun, rules: DebateOptions, positions: Positions) -> Verdict | None:
    """The judging agent's choice, else the model's. None leaves it to a vote."""
    members = list(positions)
    if rules.judge is None:
        answer = await team.ask_model(
            "You judge a debate. Choose the answer that is best supported, and say why.",
            [quoted("Question", spelt_out(team.ctx.message.parts)), *_numbered(positions)],
            reason={"type": "string"},
            best={"type": "integer", "enum": list(range(1, len(members) + 1))},
        )
        if answer is None:
            return None
        return Verdict(members[int(answer["best"]) - 1], "by the model", answer["reason"])
    judges = await team.find(rules.judge)
    if not judges:
        team.note_missing(team.not_found(rules.judge))
    elif reply := await _show(team, judges[0], "vote", _CHOOSE, positions):
        if winner := _ballot(reply, members):
            return Verdict(winner, f"by the judge, {judges[0].name}", reply.text.strip())
        team.note_missing(f"{judges[0].name} chose no answer, and said: {as_text(reply.parts)}")
    return None


async def _vote(team: TeamRun, voters: list[ResolvedMember], positions: Positions) -> Verdict:
    """Answers that say the same share their votes. No ballot counts as one for one's own."""
    members, gists = list(positions), {member: _gist(reply) for member, reply in positions.items()}
    votes = Counter(gists.values())
    if 2 * max(votes.values()) <= len(members):  # No majority agrees already.
        cast = await hear_all(_show(team, v, "vote", _CHOOSE, positions) for v in voters)
        ballots = {
            v: _ballot(reply, members) for v, reply in zip(voters, cast, strict=True) if reply
        }
        votes = Counter(gists[ballots.get(member) or member] for member in members)
    winner = max(members, key=lambda member: votes[gists[member]])
    most = votes[gists[winner]]
    tie = ", as the first listed in a tie" if list(votes.values()).count(most) > 1 else ""
    return Verdict(winner, f"by {most} of {len(members)} vote(s){tie}")


def _ballot(reply: Reply, members: list[ResolvedMember]) -> ResolvedMember | None:
    if isinstance(reply.data, dict) and "vote" in reply.data:
        choice = str(reply.data["vote"]).removesuffix(".0")  # as protobuf gives numbers
    else:
        found = _VOTE.findall(_own(as_text(reply.parts)))
        choice = "".join(found[-1]) if found else ""
    return next((s for n, s in enumerate(members, 1) if choice in (str(n), s.name)), None)


def _numbered(positions: Positions) -> list[str]:
    return [
        quoted(f"Answer {number}, from {member.name}", spelt_out(reply.parts))
        for number, (member, reply) in enumerate(positions.items(), 1)
    ]


def _gist(reply: Reply) -> str:
    """What an answer comes to: its last `ANSWER:` line, or else all of it, files included."""
    said = _own(reply.text)
    stated = _ANSWER.findall(said)
    text: str = stated[-1] if stated else said
    gist = " ".join(text.casefold().split()).lstrip("*_` ").rstrip("*_`.! ")
    for part in [] if stated else attachments(reply.parts):
        # Agents built on protobuf write 3 as 3.0.
        text = as_text([part]) if part.data is None else _WHOLE.sub(r"\1", as_text([part]))
        gist += f" {sha256(part.bytes or (part.url or text).encode()).hexdigest()}"
    return gist


def _own(text: str) -> str:
    return _VERDICT.split(text, maxsplit=1)[0]
