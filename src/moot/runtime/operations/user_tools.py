"""Reaches the MCP servers that are called with the user's own grant, and asks for that grant.

The gateway is asked for the token before each use, so a revoked grant stops working at once. The
token stays in this process's memory. Only the id of a consent is recorded.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

from moot._utils import backoff
from moot.mesh.grants import Access, Rejection, TokenRequest, expired, host_of, why_no_user
from moot.protocol.consent import consent_part, declines
from moot.protocol.errors import A2AError, Retryable
from moot.runtime import keys
from moot.runtime.failures import Failed
from moot.runtime.keys import Mark
from moot.runtime.operations.ask import relay, withdraw_question
from moot.runtime.state import RunState
from moot.tools.toolbox import Toolbox, named, one_named
from moot.tools.types import TokenRefused, Tool, ToolError

if TYPE_CHECKING:
    from moot.tools.user_servers import UserServer

T = TypeVar("T")
_MOST_REFUSALS = 32  # The gateway gives up long before this.


class UserTools:
    """An agent's tools as one task's user has them. It runs inside the operation `key`."""

    def __init__(self, run: RunState, key: str) -> None:
        self._run, self._key, self._toolbox = run, key, run.runtime.toolbox
        self._servers = self._toolbox.user_servers
        self._asked: Counter[str] = Counter()
        self._consents: dict[str, str] = {}

    async def tools(self) -> list[Tool]:
        """Return every tool. The user is asked for a grant only where the list needs one."""
        found = await self._toolbox.tools()
        for name in self._servers:
            found += await self._listed(name, asks=True)
        return found

    async def find(self, name: str) -> Tool:
        """Return a tool, and ask for a server's grant only if no other is known to have it."""
        if not self._servers:
            return await self._toolbox.find(name)
        if owner := next((each for each in self._servers if name.startswith(f"{each}.")), None):
            return await self._use(owner, lambda toolbox: toolbox.find(name), asks=True)
        if self._toolbox.is_qualified(name):
            return await self._toolbox.find(name)
        known = await self._toolbox.tools()
        for server in self._servers:
            known += await self._listed(server, asks=False)
        for server in self._servers:
            if not named(name, known) and all(each.server != server for each in known):
                known += await self._listed(server, asks=True)
        return one_named(name, known)

    async def use(self, server: str, work: Callable[[Toolbox], Awaitable[T]]) -> T:
        """Do some work with a server. It is done again if the server refused its token."""
        if server not in self._servers:
            return await work(self._toolbox)
        return await self._use(server, work, asks=True)

    async def _listed(self, name: str, *, asks: bool) -> list[Tool]:
        if not why_no_user(self._run.spec.caller, name):
            with suppress(_NoGrant):
                return await self._use(name, Toolbox.tools, asks=False)
        if (public := await self._servers[name].public_tools()) is not None:
            return public
        return await self._use(name, Toolbox.tools, asks=True) if asks else []

    async def _use(self, name: str, work: Callable[[Toolbox], Awaitable[T]], *, asks: bool) -> T:
        server, user, rejection = self._servers[name], self._run.spec.caller.user, None
        for _ in range(_MOST_REFUSALS):
            access = await self._access(server, rejection, asks)
            try:
                async with server.connection(
                    user, access.grant, [*access.earlier, access.token]
                ) as connection:
                    return await work(self._toolbox.only(connection))
            except TokenRefused as refused:
                rejection = Rejection(refused.token, refused.challenge)
        raise ToolError(f"MCP server {name!r} accepts none of the user's tokens")

    async def _access(
        self, server: "UserServer", rejection: Rejection | None, asks: bool
    ) -> Access:
        run, mark = self._run, keys.mark(self._key, Mark.CONSENT, server.name)
        if problem := why_no_user(run.spec.caller, f"MCP server {server.name!r}"):
            raise Failed(problem)
        consent = self._consents.get(mark, run.replay.noted(mark, str) or "")
        task = run.row.id if asks or consent else ""
        access = await self._request(server, task=task, consent=consent, rejection=rejection)
        while access.consent:
            if access.consent != consent:
                consent = self._consents[mark] = access.consent
                run.replay.mark(mark, consent)
            access = await self._wait(server, access)
        if consent:
            self._consents[mark] = ""
            run.replay.mark(mark, "")
            await withdraw_question(run, self._key)
        if access.refusal:
            raise Failed(access.refusal)
        if not access.token:
            raise _NoGrant
        return access

    async def _wait(self, server: "UserServer", pending: Access) -> Access:
        """Show the link until the consent is settled, or until the caller says something."""
        run, consent, is_declined = self._run, pending.consent, False

        async def is_settled() -> bool:
            found = await self._request(server, task=run.row.id, consent=consent)
            return found.consent != consent

        self._asked[consent] += 1
        key = keys.question(self._key, consent, self._asked[consent])
        parts = [consent_part(host_of(server.url), pending.url)]
        try:
            said = await relay(run, key, parts, auth=True, until=pending.until, is_over=is_settled)
            is_declined = declines(said)
        except TimeoutError:
            if run.runtime.now() >= pending.until:  # The gateway's clock may be behind.
                found = await self._request(server, task=run.row.id, consent=consent)
                return found if found.consent != consent else expired(server.url)
        return await self._request(server, task=run.row.id, consent=consent, declines=is_declined)

    async def _request(self, server: "UserServer", **fields: Any) -> Access:
        """Ask the gateway, and ride out its restart or an outage of the issuer."""
        run, peers = self._run, self._run.runtime.peers
        if peers is None:
            raise Failed(
                f"MCP server {server.name!r} has `oauth`, and it is a gateway that keeps users' "
                "grants; start this agent with `moot up` or with --join"
            )
        request = TokenRequest(server.url, server.oauth, **fields)
        give_up = time.monotonic() + run.runtime.settings.reconnect_timeout
        waits = backoff.delays(0.1, 2)
        while True:
            try:
                return await peers.user_token(run.spec.caller.user, request)
            except A2AError as error:
                if not isinstance(error, Retryable) or time.monotonic() > give_up:
                    raise Failed(f"No token for MCP server {server.name!r}: {error}") from None
            await asyncio.sleep(next(waits))


class _NoGrant(Exception):
    """The user has no grant that works, and was not asked for one."""
