"""Defines the keys of moot.toml that every kind of team has."""

import re
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct

from moot import MootError

MOST_MEMBERS = 32
Seconds = Annotated[float, Meta(gt=0)]
Few = Annotated[int, Meta(ge=0, le=100)]
Some = Annotated[int, Meta(ge=1, le=100)]


class Member(Struct, kw_only=True, forbid_unknown_fields=True):
    agent: str = ""
    skill: str = ""
    role: str = ""
    name: str = ""  # What the team calls it, where one agent plays several roles.

    def __post_init__(self) -> None:
        self.agent, self.skill = self.agent.strip(), self.skill.strip()
        if not (self.agent or self.skill):
            raise ValueError("a member needs an `agent` or a `skill`")
        if self.name and not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,63}", self.name, re.ASCII):
            raise ValueError("`name` is up to 64 letters, digits, '.', '_' and '-'")


class TeamOptions(Struct, kw_only=True, forbid_unknown_fields=True):
    team: str
    members: list[str | Member] = []
    description: str = ""
    tags: list[str] = []
    examples: list[str] = []
    card: str = ""
    model: Any = None
    timeout: Seconds = 600

    def others(self) -> list[str | Member | None]:
        """Whom the team calls besides its members."""
        return []

    def prepare(self, name: str, folder: Path) -> None:
        """Refuse what cannot work, before anything starts."""
        if not 0 < len(self.members) <= MOST_MEMBERS:
            raise MootError(
                f"members: a team needs from 1 to {MOST_MEMBERS} members, "
                'as in members = ["drafter", "checker"]'
            )
        for member in (*self.members, *self.others()):
            if member is not None and not wanted(member):
                raise MootError("a member's name is empty")
            if member is not None and wanted(member) == name:
                raise MootError("the team contains itself; take it out of its own members")


def wanted(member: str | Member) -> str:
    return member.strip() if isinstance(member, str) else member.agent or member.skill
