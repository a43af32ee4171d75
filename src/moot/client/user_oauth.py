"""Reads an entry's `oauth` key, which has a service called with each user's own grant."""

from collections.abc import Iterable
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from moot.client.credentials import UrlOrigin
from moot.client.secrets import Outbound, check_reference, fill
from moot.protocol.errors import UsageError


class UserOAuth(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """An `oauth` table. docs/guides/grants.md has a row for each key."""

    scopes: tuple[str, ...] | None = None
    issuer: str = ""
    client_id: str = ""
    client_secret: str = ""
    authorization_url: str = ""
    token_url: str = ""
    resource: str | bool = True
    params: dict[str, str] = {}

    def __post_init__(self) -> None:
        if bool(self.authorization_url) != bool(self.token_url):
            raise ValueError("give both of authorization_url and token_url, or neither")
        if (self.client_secret or self.token_url) and not self.client_id:
            raise ValueError("client_secret and token_url need a client_id")
        if self.client_id and not self.issuer:
            raise ValueError("client_id needs the `issuer` that the client is registered with")
        if any(scope.split() != [scope] for scope in self.scopes or ()):
            raise ValueError("write each scope as an item of its own, with no space")


def check_oauth(
    oauth: UserOAuth | bool, credentials: Outbound | None, headers: Iterable[str] = ()
) -> None:
    """Raise ValueError if an entry holds the client's secret, or has a token of its own too."""
    if isinstance(oauth, UserOAuth):
        check_reference("oauth: client_secret", oauth.client_secret)
    names = {name.lower() for name in (*headers, *(credentials.headers if credentials else ()))}
    has_token = credentials and (credentials.token or credentials.token_url)
    if oauth and (has_token or "authorization" in names):
        raise ValueError("`oauth` sends each user's token, so give no other token beside it")


def check_transport(url: str, where: str) -> None:
    with suppress(ValueError):
        if (origin := UrlOrigin.of(url)).secure or origin.is_local:
            return
    raise UsageError(f"{where}: with `oauth`, the url must be https, or on loopback")


def filled_oauth(oauth: UserOAuth | bool, where: str) -> UserOAuth:
    """Return the table with each `${VAR}` filled in. Raises UsageError if one is not set."""
    if isinstance(oauth, bool):
        return UserOAuth()
    keys = ("issuer", "client_id", "client_secret", "authorization_url", "token_url")
    return replace(oauth, **{key: fill(getattr(oauth, key), where) for key in keys})
