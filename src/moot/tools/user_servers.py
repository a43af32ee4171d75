"""Gives each user a connection of their own to a server that is called with users' grants."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass

from moot._utils.periodic import PeriodicTask
from moot.client.credentials import Credentials
from moot.client.user_oauth import UserOAuth
from moot.settings import Settings
from moot.tools.auth import UserAuth
from moot.tools.config import Server
from moot.tools.connection import Connection
from moot.tools.types import Tool, ToolError

_IDLE = 120.0  # seconds after which a connection that nobody uses is closed
_MOST_IDLE = 100


@dataclass(eq=False)
class _Entry:
    connection: Connection
    auth: UserAuth
    users: int = 0
    last_used: float = 0


class UserServer:
    """One such server. Users share no session and no list of tools that took a token."""

    def __init__(
        self,
        name: str,
        server: Server,
        oauth: UserOAuth,
        secrets: set[str],
        settings: Settings,
        credentials: Callable[[], Credentials],
    ) -> None:
        self.name, self.url, self.oauth = name, server.url, oauth
        self._server, self._secrets, self._settings = server, secrets, settings
        self._credentials = credentials
        self._public = self._connect().connection
        self._current: dict[tuple[str, str], _Entry] = {}
        self._open: set[_Entry] = set()
        self._sweep = PeriodicTask(self._close_idle, _IDLE / 4)
        self._sweeping = asyncio.create_task(self._sweep())

    async def public_tools(self) -> list[Tool] | None:
        """Return the tools that the server lists with no token, or None if it lists none so."""
        await self._public.started()
        if self._public.tools is None:
            return None
        try:
            return await self._public.current_tools() or None
        except ToolError:
            return None

    @asynccontextmanager
    async def connection(
        self, user: str, grant: str, tokens: Sequence[str]
    ) -> AsyncIterator[Connection]:
        """Give the connection for one grant of one user.

        It sends the last of the `tokens` from here on, and blanks them all.
        """
        entry = self._current.get((user, grant))
        if entry is None or entry.connection.is_refused:
            entry = self._current[user, grant] = self._connect()
            self._open.add(entry)
            self._sweep.wake()
        for token in tokens:
            entry.auth.use(token)
        entry.users += 1
        try:
            yield entry.connection
        finally:
            entry.users, entry.last_used = entry.users - 1, time.monotonic()

    async def aclose(self) -> None:
        self._sweeping.cancel()
        await asyncio.wait([self._sweeping])
        await asyncio.gather(self._public.aclose(), *(e.connection.aclose() for e in self._open))

    def _connect(self) -> _Entry:
        auth = UserAuth(self.url, self._credentials())
        return _Entry(
            Connection(self.name, self._server, self._secrets, self._settings, auth), auth
        )

    async def _close_idle(self) -> None:
        idle = [each for each in self._open if not (each.users or each.connection.has_calls)]
        idle.sort(key=lambda each: -each.last_used)
        since = time.monotonic() - _IDLE
        closing = {
            each
            for rank, each in enumerate(idle)
            if rank >= _MOST_IDLE or each.last_used < since or each.connection.is_refused
        }
        self._current = {key: each for key, each in self._current.items() if each not in closing}
        await asyncio.gather(*(each.connection.aclose() for each in closing))
        self._open -= closing
