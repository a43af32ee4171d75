"""Decides who may be in a room. Callers go by `ctx.caller.name`, which tells issuers apart."""

from collections.abc import Iterable, Sequence

from moot import Context, Rejected

_SCHEDULER = "scheduler"  # It sends the schedules in moot.toml; nobody can be given its name.
_MOST_GUESTS = 1000


class RoomAccess:
    """The hosts are those in moot.toml or, where it names none, whoever came first."""

    def __init__(self, ctx: Context, listed: Sequence[str]) -> None:
        self._caller, self._notes = ctx.caller, ctx.notes
        self._listed = {name.strip() for name in listed}

    async def admit(self, members: Iterable[str]) -> None:
        """Raise Rejected at an outsider. It is not recorded, so a rerun heeds a removal."""
        # An agent's word on whom it works for grants no access, but can deny it: otherwise an
        # outsider could have a member read the room aloud.
        asking = {self._caller.name, self._caller.user} - {_SCHEDULER}
        strangers = asking - {f"agent:{name}" for name in members}
        if not self._listed and self._caller.user in strangers and not await self._hosts():
            await self._notes.put("hosts", sorted(strangers), version=0)
        if strangers - await self.inside():
            raise Rejected(f"{self._caller} is not in this room; ask its host for an invitation")

    async def inside(self) -> set[str]:
        return await self._hosts() | set((await self._notes.get("guests")).value or ())

    async def _hosts(self) -> set[str]:
        return self._listed or set((await self._notes.get("hosts")).value or ())

    async def set_guest(self, guest: str, welcome: bool) -> None:
        hosts = await self._hosts()
        if self._caller.name not in hosts:
            raise Rejected("Only a host may invite or remove someone")
        if len(guest) > 256 or not guest.isprintable():
            raise Rejected("A name has up to 256 printable characters")
        if guest in hosts:
            raise Rejected(f"{guest} is a host; hosts are set by `people` in moot.toml")
        while True:
            note = await self._notes.get("guests")
            guests = [each for each in note.value or () if each != guest] + [guest] * welcome
            if len(guests) > _MOST_GUESTS:
                raise Rejected(f"A room has at most {_MOST_GUESTS} guests")
            if await self._notes.put("guests", guests, version=note.version):
                return
