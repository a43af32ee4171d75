"""Defines a caller's identity, and what is remembered of the credential that proved it."""

from typing import NamedTuple

from msgspec import Struct

from moot.protocol.codec import dumps, loads
from moot.protocol.errors import UsageError

SCOPE = "a2a"  # Narrower ones are `a2a:AGENT` and `a2a:AGENT/SKILL`.
OPERATOR = "operator"
SCHEDULER = "scheduler"  # The gateway sends schedules under this name, and every room admits it.


class Caller(Struct, frozen=True, omit_defaults=True):
    """An authenticated identity. It is stored with each task, and never holds a credential."""

    issuer: str = ""
    subject: str = "anonymous"
    on_behalf_of: str = ""
    scopes: tuple[str, ...] = ()

    @property
    def is_agent(self) -> bool:
        return self.issuer == "agent"

    @property
    def is_delegated(self) -> bool:
        """Whether this is an agent that works for someone."""
        return self.is_agent and bool(self.on_behalf_of)

    @property
    def name(self) -> str:
        """As a policy writes it: `alice`, `agent:NAME`, `cert:NAME` or `ISSUER:SUBJECT`."""
        return f"agent:{self.subject}" if self.is_agent else self.subject

    @property
    def user(self) -> str:
        """The name of the person or program at the top of the chain of calls."""
        return self.on_behalf_of or self.name

    @property
    def top(self) -> "Caller":
        """The user as a direct caller. Its issuer and scopes do not pass through agents."""
        if not self.on_behalf_of:
            return self
        name = self.on_behalf_of.removeprefix("agent:")
        return Caller("moot" if name == self.on_behalf_of else "agent", name)

    @property
    def owner(self) -> str:
        """The key that this caller's tasks and contexts are stored under."""
        return dumps((self.issuer, self.subject, self.on_behalf_of)).decode()

    def __str__(self) -> str:
        return f"{self.subject} for {self.on_behalf_of}" if self.on_behalf_of else self.subject


ANONYMOUS = Caller()


class Proof(NamedTuple):
    """A credential that was checked, less its secret: enough to tell later if it is revoked."""

    caller: Caller
    expires: float
    issued: float = 0
    ids: tuple[str, ...] = ()  # its own id, if it has one, then that of the key that signed it
    forwarded: bool = False
    chain: str = ""  # the proof with which the callee may work for the caller's user
    lapse: str = ""  # why an agent may only follow and cancel what it began for its user

    @property
    def credential(self) -> str:
        """The id that revokes this credential alone, if it has one."""
        return self.ids[0] if self.ids else ""


NO_PROOF = Proof(ANONYMOUS, float("inf"))


def owner_as_caller(owner: str) -> Caller:
    """Return the caller, without scopes, whose `owner` this is."""
    return Caller(*loads(owner.encode()))


def check_name(name: str) -> str:
    """A name that the operator gives a caller. None can pass for an agent or an outside user."""
    if not 0 < len(name) <= 128 or not name.isprintable():
        raise UsageError("a caller's name must be 1 to 128 printable characters")
    if any(sign in name for sign in ":*,") or name == ANONYMOUS.subject:
        raise UsageError("a caller's name may not hold ':', '*' or ',', or be 'anonymous'")
    if name != name.strip() or " via " in name:  # No policy could name such a caller.
        raise UsageError("a caller's name may not begin or end with a space, or hold ' via '")
    if name == SCHEDULER:
        raise UsageError(f"the name {name!r} is kept for the schedules in moot.toml; pick another")
    return name
