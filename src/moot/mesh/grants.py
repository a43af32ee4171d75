"""What an agent and its gateway say about a user's OAuth grant, which the gateway keeps."""

from datetime import datetime
from typing import Annotated
from urllib.parse import urlsplit

from msgspec import Meta, Struct

from moot.client.user_oauth import UserOAuth
from moot.trust.callers import ANONYMOUS, SCHEDULER, Caller

TOKEN_PATH = "/registry/grants/token"
_Id = Annotated[str, Meta(pattern=r"^[\w-]{0,64}\Z")]


class Rejection(Struct, frozen=True, omit_defaults=True):
    """A token that a server refused, with the parameters of its `WWW-Authenticate` header."""

    token: str
    challenge: dict[str, str] = {}


class TokenRequest(Struct, frozen=True, omit_defaults=True):
    """Asks for the user's access token for one server."""

    server: str  # its URL
    oauth: UserOAuth
    task: _Id = ""  # It is woken after consent. With no task, the user is not asked.
    consent: _Id = ""  # the id of the consent that the task has been waiting for
    declines: bool = False  # The user has refused that consent, in an answer to the task.
    rejection: Rejection | None = None


class Access(Struct, frozen=True, omit_defaults=True):
    """Has a token, or the consent to wait for, or why there is neither."""

    token: str = ""
    earlier: tuple[str, ...] = ()  # The server may still quote these.
    grant: str = ""  # It changes with each consent, which may be for another account.
    consent: str = ""
    url: str = ""
    until: int = 0  # when the link expires, in microseconds
    refusal: str = ""


class GrantInfo(Struct):
    """A grant as it is listed. It holds no secret."""

    id: str
    user: str
    agent: str
    server: str
    granted: datetime
    scopes: tuple[str, ...]
    expired: bool  # The next task will ask for consent again.


class Revocation(Struct):
    """The outcome of revoking a grant. The gateway has forgotten it either way."""

    at_issuer: bool


def host_of(url: str) -> str:
    """Return what a user is shown of a server. The rest of its URL may hold a key."""
    return urlsplit(url).netloc.rpartition("@")[2]


def expired(server: str) -> Access:
    return Access(refusal=f"Consent to act at {host_of(server)} was not given in time")


def why_no_user(caller: Caller, server: str) -> str:
    """Return why a caller can have no grant, or nothing if it can."""
    if caller.user == ANONYMOUS.user:
        cause, advice = "was sent with no token", "; send it with the user's token"
    elif caller.top.is_agent or caller.user == SCHEDULER:
        cause, advice = "was started by an agent or a schedule", ""
    else:
        return ""
    return f"{server} is used with each user's own grant, and this task {cause}{advice}"
