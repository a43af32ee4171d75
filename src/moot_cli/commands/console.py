"""`moot console` prints a link that signs you in to the console."""

import asyncio

from moot_cli.access import Access
from moot_cli.options import DEFAULT_STATE, Gateway, State, Token
from moot_cli.output import say
from moot_cli.sign_in import sign_in_link


def console(gateway: Gateway = None, token: Token = None, state: State = DEFAULT_STATE) -> None:
    """Print a link that signs you in to the console. It works once, within an hour."""
    say(asyncio.run(sign_in_link(Access(state, gateway, token))))
