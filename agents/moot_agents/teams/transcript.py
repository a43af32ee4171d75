"""Keeps a room's transcript as one note for each post, so that every post costs the same.

A writer claims the next number by compare-and-set, which gives all replicas one order with no
gaps but those that an erasure leaves. The note `head` says where to start looking for the end.
"""

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import replace

from moot_agents.teams.options import Member
from moot_agents.teams.team_run import TeamRun


class Post(msgspec.Struct, omit_defaults=True):
    id: str
    speaker: str
    text: str
    by_agent: bool = False
    seated: bool = False  # It is a member's turn, given by the gate.
    number: int = 0
    streak: int = 0  # How many posts by agents there have been in a row, this one included.
    last_seated: str = ""  # The member that had the latest turn.
    agent: str = ""  # The agent behind a member, where `speaker` is another name.


class Transcript:
    """Its steps return plain JSON, so that no record depends on the name of a class."""

    def __init__(self, team: TeamRun, members: Sequence[str | Member]) -> None:
        self._team, self._ctx, self._notes = team, team.ctx, team.ctx.notes
        self._given_names = {each.name for each in members if isinstance(each, Member)}

    def speaker(self, post: Post) -> str:
        """Return who wrote a post, as this task's user may know them."""
        if not post.seated:
            return self.caller(post.speaker)
        agent = post.agent or post.speaker
        is_known = post.speaker in self._given_names or self._ctx.may_see(agent)
        return post.speaker if is_known else self._team.shown(agent)

    def caller(self, name: str) -> str:
        """Return a caller's name, as this task's user may know it."""
        kind, _, agent = name.partition(":")
        return f"agent:{self._team.shown(agent)}" if kind == "agent" else name

    async def last(self) -> Post:
        """Return the last post, without its speaker and its text."""
        return msgspec.convert(await self._ctx.step("last", self._last), Post)

    async def append(self, post: Post, agent: str = "") -> Post:
        """Add a post exactly once, and give it with its number and its `agent`."""
        # Where the transcript ended is recorded before anything is written. So a rerun of the
        # step below passes over the post that a crash left unrecorded, and knows it by its id.
        end = await self.last()
        # The step's arguments make its key, which in format 1 has no agent.
        append = partial(self._append, agent)
        return msgspec.convert(await self._ctx.step("append", append, post, end), Post)

    async def between(self, first: int, last: int) -> list[Post]:
        """Return posts to show to this task's user. They never change, so they need no record."""
        found = await asyncio.gather(*map(self._get, range(max(first, 1), last + 1)))
        return [replace(post, speaker=self.speaker(post)) for post in found if post is not None]

    async def _last(self) -> Any:
        head = (await self._notes.get("head")).value or 0
        last = await self._get(head) or Post("", "", "", number=head)
        while following := await self._get(last.number + 1):
            last = following
        # This is recorded in a task that may be another user's, which an erasure leaves alone.
        return msgspec.to_builtins(replace(last, speaker="", text=""))

    async def _append(self, agent: str, post: Post, last: Post) -> Any:
        while last.id != post.id:
            if following := await self._get(last.number + 1):
                last = following
                continue
            numbered = replace(
                post,
                agent=agent,
                number=last.number + 1,
                streak=last.streak + 1 if post.by_agent else 0,
                last_seated=post.speaker if post.seated else last.last_seated,
            )
            if await self._notes.put(
                f"post/{numbered.number}", numbered, version=0, user=self._ctx.caller.user
            ):
                last = numbered
        await self._notes.put("head", last.number)
        return msgspec.to_builtins(last)

    async def _get(self, number: int) -> Post | None:
        note = await self._notes.get(f"post/{number}")
        return msgspec.convert(note.value, Post) if note.version else None
