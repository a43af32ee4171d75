"""In a room, people and agents share one transcript, and a gate decides who speaks next."""

import re
from typing import Literal

from moot import Part, Rejected
from moot_agents.teams import options
from moot_agents.teams.room_access import RoomAccess
from moot_agents.teams.room_commands import run_command
from moot_agents.teams.team_run import (
    ResolvedMember,
    TeamRun,
    as_text,
    attachments,
    clipped,
    quoted,
)
from moot_agents.teams.transcript import Post, Transcript

SUMMARY = "A room where people talk with agents."

_SPEAK = (
    "You are {name}, in a room with people and with these members: {members}. Write only your own "
    "next message. To hand over to a member, mention it as @name."
)
_MENTION = re.compile(r"(?<![\w@.])@([\w.-]*\w)")
_LONGEST_POST = 100_000
_LONGEST_SHOWN = 4000  # of each earlier post


class RoomOptions(options.TeamOptions):
    people: list[str] = []
    gate: Literal["match", "mention", "turns"] = "match"
    max_turns: options.Some = 4  # by agents, with no person speaking
    window: options.Few = 20  # how many earlier posts a member is shown


async def run(team: TeamRun, rules: RoomOptions) -> Part | None:
    ctx, transcript = team.ctx, Transcript(team, rules.members)
    ctx.is_public = True  # No member may tell the room what it remembers about the speaker.
    access = RoomAccess(ctx, rules.people, rules.timeout * rules.max_turns)
    known = await team.present(rules.members) if ctx.caller.is_agent else []
    await access.admit([member.agent for member in known])
    if (result := await run_command(ctx, access, transcript)) is not None:
        return result

    text, by_agent = as_text(ctx.message.parts), ctx.caller.is_agent
    if not 0 < len(text) <= _LONGEST_POST:
        raise Rejected(f"A post has from 1 to {_LONGEST_POST} characters")
    if by_agent and (await transcript.last()).streak >= rules.max_turns:
        raise Rejected(f"Agents have had {rules.max_turns} turns (max_turns); a person is next")
    post = await transcript.append(Post(ctx.task_id, ctx.caller.name, text, by_agent))
    members = known or await team.present(rules.members)
    absent = team.missing
    async with access.staying():
        answers = await _discuss(team, rules, transcript, members, post)
    if not answers and (team.missing != absent or _needs_absent(team, rules, members, text)):
        raise team.failure(f"Post {post.number} is in the transcript, but nobody could answer")
    numbers = [answer.number for answer in answers]
    await team.close(f"Posted as number {post.number}.", number=post.number, answers=numbers)
    return None


async def _discuss(
    team: TeamRun,
    rules: RoomOptions,
    transcript: Transcript,
    members: list[ResolvedMember],
    opening: Post,
) -> list[Post]:
    """Let members speak until the gate names nobody, or the cap is reached."""
    answers: list[Post] = []
    caller = team.ctx.caller
    others = [
        member for member in members if not (caller.is_agent and member.agent == caller.subject)
    ]
    addressed = bool(_mentioned(members, opening.text))  # Then only mentions give turns.
    post, queue = opening, await _gate(team, rules, transcript, others, opening)
    while queue and post.streak < rules.max_turns and len(answers) < rules.max_turns:
        member = queue.pop(0)
        said = await _speak(team, rules, transcript, members, member, post)
        if said is None:  # It is asked no more, and the gate chooses again without it.
            others = [each for each in others if each is not member]
            if not (queue or addressed or team.in_doubt or _mentioned([member], post.text)):
                queue = await _gate(team, rules, transcript, others, post)
            continue
        turn = f"{team.ctx.task_id}/{len(answers)}"
        agent = "" if member.speaker == member.agent else member.agent
        post = Post(turn, member.speaker, said, by_agent=True, seated=True)
        post = await transcript.append(post, agent)
        await team.ctx.write(("\n\n" if answers else "") + quoted(member.name, said))
        answers.append(post)
        if _mentioned(others, said) or not (queue or addressed):
            following = await _gate(team, rules, transcript, others, post)
            queue += [each for each in following if each not in queue]
    return answers


async def _gate(
    team: TeamRun,
    rules: RoomOptions,
    transcript: Transcript,
    members: list[ResolvedMember],
    post: Post,
) -> list[ResolvedMember]:
    """Who answers a post. A mention always decides."""
    able = [member for member in members if not (post.seated and member.speaker == post.speaker)]
    if (named := _mentioned(able, post.text)) or not able or rules.gate == "mention":
        return named
    if rules.gate == "turns":
        after = next(
            (n for n, member in enumerate(members, 1) if member.speaker == post.last_seated), 0
        )
        return [members[after % len(members)]]
    if post.seated or _MENTION.match(post.text):  # It answers, or it is meant for a person.
        return []
    if len(able) == 1:
        return able
    recent = await transcript.between(post.number - 5, post.number)
    choice = await team.ask_model(
        "Choose the member who should answer the last message.",
        [
            quoted("Members", "\n".join(member.about for member in able)),
            *(quoted(each.speaker, each.text) for each in recent),
        ],
        member={"enum": [member.name for member in able]},
    )
    if choice is not None:
        return [member for member in able if member.name == choice["member"]]
    # Where nothing fits, as with "and then?", the member that spoke last goes on.
    fits = dict(zip(able, await team.fits(able, post.text), strict=True))
    return [max(able, key=lambda member: (fits[member], member.speaker == post.last_seated))]


async def _speak(
    team: TeamRun,
    rules: RoomOptions,
    transcript: Transcript,
    members: list[ResolvedMember],
    member: ResolvedMember,
    post: Post,
) -> str | None:
    recent = await transcript.between(post.number - rules.window, post.number)
    posts = [{"speaker": p.speaker, "text": clipped(p.text, _LONGEST_SHOWN)} for p in recent]
    brief = [
        _SPEAK.format(name=member.name, members=", ".join(each.name for each in members)),
        *(quoted(each["speaker"], each["text"]) for each in posts[:-1]),
        f"The latest message, from {transcript.speaker(post)}, follows.",
    ]
    material = [Part(text=post.text), *attachments(team.ctx.message.parts)]
    reply = await team.try_ask(member, "speak", material, "\n\n".join(brief), posts=posts)
    if reply is None or not (said := team.words(member, reply)):
        return None
    if files := attachments(reply.parts):
        await team.ctx.artifact(files, name=member.name)
    return clipped(said, _LONGEST_POST)


def _needs_absent(
    team: TeamRun, rules: RoomOptions, members: list[ResolvedMember], text: str
) -> bool:
    """Whether a post was for members that could not be found."""
    listed = [options.Member(agent=m) if isinstance(m, str) else m for m in rules.members]
    names = [m.name or team.shown(m.agent) for m in listed if m.name or m.agent]
    absent = {name.casefold() for name in names} - {member.name.casefold() for member in members}
    named = {name.casefold() for name in _MENTION.findall(text)}
    return bool(absent & named) or (not members and rules.gate != "mention")


def _mentioned(members: list[ResolvedMember], text: str) -> list[ResolvedMember]:
    by_name = {member.name.casefold(): member for member in members}
    names = dict.fromkeys(name.casefold() for name in _MENTION.findall(text))
    return [by_name[name] for name in names if name in by_name]
