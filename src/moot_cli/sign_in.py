"""Asks the gateway for a link that signs the operator in to the console."""

from dataclasses import replace

from msgspec import Struct

from moot.protocol.errors import MootError
from moot.trust.tokens import issue
from moot_cli.access import OPERATOR, Access

_SESSION = 8 * 3600


class SignInLink(Struct):
    url: str


async def sign_in_link(access: Access) -> str:
    url = access.gateway_url()
    if not access.token and isinstance(access.token_for(url), str):  # A login is a function.
        # The browser keeps this token, so it lasts less long than a command's own.
        token = issue(access.state, OPERATOR, operator=True, lifetime=_SESSION)
        access = replace(access, token=token)
    return (await access.request("POST", "/console/api/links", SignInLink, url=url)).url


async def welcome_link(access: Access) -> str:
    """For `moot up`, whose mesh must not stop for want of a link."""
    try:
        return await sign_in_link(access)
    except MootError as error:
        return f"moot console (no link could be made just now: {error})"
