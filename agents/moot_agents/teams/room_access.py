"""Decides who may be in a room. Callers go by `ctx.caller.name`, which tells issuers apart."""

import hashlib
import time
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager

from moot import Context, Rejected

_SCHEDULER = "scheduler"  # It sends the schedules in moot.toml; nobody can be given its name.
_OPERATOR = "operator"  # The scope that an operator's credentials have.
_MOST_GUESTS = 1000
# A task that waits for a call is rerun daily, which renews its stay. A cancelled one lets it lapse,
# since an undo would make `moot task retry` refuse the task.
_STAY = 25 * 3600


class RoomAccess:
    """The hosts are those in moot.toml or, where it names none, the mesh's operators."""

    def __init__(self, ctx: Context, listed: Sequence[str], longest_post: float) -> None:
        self._caller, self._notes, self._longest_post = ctx.caller, ctx.notes, longest_post
        self._task_id = ctx.task_id
        self._visit = f"operator/{hashlib.sha256(ctx.caller.user.encode()).hexdigest()}"
        self._hosts = {name.strip() for name in listed}
        # Only an open service has callers with no issuer, and it tells none from its operator.
        is_operator = _OPERATOR in ctx.caller.scopes or not ctx.caller.issuer
        self._is_operators = not self._hosts
        if self._is_operators and is_operator:
            self._hosts = {ctx.caller.name}

    async def admit(self, members: Iterable[str]) -> None:
        """Raise Rejected at an outsider. It is not recorded, so a rerun heeds a removal."""
        # An agent's word on whom it works for grants no access, but can deny it: otherwise an
        # outsider could have a member read the room aloud.
        asking = {self._caller.name, self._caller.user} - {_SCHEDULER}
        strangers = asking - {f"agent:{name}" for name in members} - await self.inside()
        if self._is_operators:
            # An operator's right does not pass through agents, so the room notes each visit for
            # the members who call back while they answer.
            if self._hosts:
                until = time.time() + self._longest_post
                await self._notes.put(self._visit, until, user=self._caller.user)
            elif self._caller.is_agent and await self._is_visiting():
                strangers.discard(self._caller.user)
        if strangers:
            host = "an operator" if self._is_operators else "its host"
            # The user may come to read this, and may not know of the agent.
            who = self._caller.user if self._caller.user in strangers else "The calling agent"
            raise Rejected(f"{who} is not in this room; ask {host} for an invitation")

    @asynccontextmanager
    async def staying(self) -> AsyncIterator[None]:
        """Keep an operator's visit open, since members may wait for days before they call back."""
        if not (self._is_operators and self._hosts):
            yield
            return
        key = f"{self._visit}/{self._task_id}"
        await self._notes.put(key, True, ttl=_STAY + self._longest_post, user=self._caller.user)
        try:
            yield
        except Exception:  # A task that is only suspended stays.
            await self._notes.delete(key)
            raise
        await self._notes.delete(key)

    async def _is_visiting(self) -> bool:
        until = (await self._notes.get(self._visit)).value or 0
        return time.time() < until or bool(await self._notes.list(f"{self._visit}/"))

    async def inside(self) -> set[str]:
        return self._hosts | await self._guests()

    async def _guests(self) -> set[str]:
        """Each guest has a note, which is erased with them. Format 1 kept them in one list."""
        own = {key.removeprefix("guest/") for key in await self._notes.list("guest/")}
        return own | set((await self._notes.get("guests")).value or ())

    async def set_guest(self, guest: str, welcome: bool) -> None:
        if self._caller.name not in self._hosts:
            raise Rejected("Only a host may invite or remove someone")
        if len(guest) > 256 or not guest.isprintable():
            raise Rejected("A name has up to 256 printable characters")
        if guest in self._hosts and not self._is_operators:
            raise Rejected(f"{guest} is a host; hosts are set by `people` in moot.toml")
        if not welcome:
            await self._notes.delete(f"guest/{guest}")
        elif len(await self._guests() - {guest}) >= _MOST_GUESTS:
            raise Rejected(f"A room has at most {_MOST_GUESTS} guests")
        else:
            await self._notes.put(f"guest/{guest}", True, user=guest)
        while guest in ((note := await self._notes.get("guests")).value or ()):
            others = [each for each in note.value if each != guest]
            await self._notes.put("guests", others, version=note.version)
