"""Defines what the gateway stores of grants and consents."""

from datetime import datetime
from typing import Literal

from msgspec import Struct

from moot.client.user_oauth import UserOAuth
from moot.protocol.codec import digest
from moot.protocol.errors import MootError

CALLBACK_PATH = "/grants/callback"


def user_prefix(user: str) -> str:
    """Return how the ids of a user's grants and consents begin."""
    return digest(["user", user])[:16]


class Target(Struct, frozen=True):
    """What a grant is for: one agent that acts as one user at one server."""

    user: str
    agent: str
    server: str  # its URL
    oauth: UserOAuth

    @property
    def id(self) -> str:
        return user_prefix(self.user) + digest([self.user, self.agent, self.server])[:16]


class Grant(Struct, frozen=True):
    """A user's consent, once given. The MCP SDK keeps its tokens."""

    target: Target
    consent: str  # the id of the consent that gave it
    granted: datetime
    serial: str  # It names the grant among the mesh's revocations, and outlasts a new consent.
    tokens: tuple[str, ...] = ()  # the latest access tokens, which a server may yet quote


class Waiter(Struct, frozen=True, omit_defaults=True):
    """A task to wake when a consent is settled."""

    agent: str
    task: str
    owner: str = ""  # for a task of an external agent, which only its owner can reach
    is_early: bool = False  # The consent may not have been settled yet.


class Consent(Struct, frozen=True):
    """One request for a grant. Its id is in the link, and begins with that of the grant."""

    target: Target
    waiters: tuple[Waiter, ...]
    until: int  # in microseconds
    replaces: str  # the `consent` of the grant that would not do, if there was one
    challenge: dict[str, str] = {}
    state: Literal["pending", "granted", "refused"] = "pending"
    reason: str = ""


class ConsentFailed(MootError):
    """The issuer gave no grant. With `is_refusal`, that was the user's own choice."""

    def __init__(self, message: str, *, is_refusal: bool = False) -> None:
        super().__init__(message)
        self.is_refusal = is_refusal
