"""Sends one caller's request to an external agent, with the user's own OAuth grant."""

from collections.abc import Mapping
from typing import Any

from moot.client.remote import Remote
from moot.client.secrets import SecretCredentials
from moot.mesh.grants import Rejection
from moot.protocol import types as t
from moot.protocol.errors import (
    A2AError,
    Busy,
    Forbidden,
    InvalidAgentResponse,
    Unauthenticated,
    Unavailable,
)
from moot.protocol.operations import Operation
from moot_gateway.grants.grants import Grants
from moot_gateway.grants.models import Target
from moot_gateway.proxy.dispatcher import Dispatcher, Headers
from moot_gateway.proxy.parts import ProxyParts
from moot_gateway.registry.models import AgentInstance, RegisteredAgent

_MOST_REFUSALS = 8  # The MCP SDK gives a grant up before this.


class NoGrant(A2AError):
    """The user has no grant that the agent accepts. The agent has not acted on the request."""


class _UserToken(SecretCredentials):
    """Gives the entry's own headers and the user's token, which is looked up for each request."""

    def __init__(self, grants: Grants, target: Target, fixed: SecretCredentials | None) -> None:
        self._grants, self._target, self._fixed = grants, target, fixed
        self._known: set[str] = set()
        self.token, self.uses = "", 0

    async def fetch(self, rejection: Rejection | None = None) -> None:
        try:
            access = await self._grants.access(self._target, rejection=rejection)
        except Unavailable as error:  # The agent is not down, and has been sent nothing.
            raise Busy(str(error)) from None
        if access.refusal:
            raise InvalidAgentResponse(access.refusal)
        if not access.token:
            raise NoGrant
        self.token = access.token
        self._known.update([access.token, *access.earlier])

    async def __call__(self) -> Mapping[str, str]:
        self.uses += 1
        if self.uses > 1:
            await self.fetch()
        fixed = await self._fixed() if self._fixed else {}
        return {**fixed, "authorization": f"Bearer {self.token}"}

    def secrets(self) -> set[str]:
        return self._known | (self._fixed.secrets() if self._fixed else set())

    def hidden(self) -> set[str]:
        return self._known | (self._fixed.hidden() if self._fixed else set())


class UserDispatcher(Dispatcher):
    """A request whose token is refused is sent again with a new one. It may raise NoGrant."""

    def __init__(
        self,
        parts: ProxyParts,
        agent: RegisteredAgent,
        grants: Grants,
        target: Target,
        fixed: SecretCredentials | None,
        ids: Mapping[str, str],
    ) -> None:
        """`ids` has, for each task id at the agent, the one that the caller knows."""
        super().__init__(parts, agent)
        self._token, self._ids = _UserToken(grants, target, fixed), ids

    async def resume(
        self, location: str, task_id: str, position: str, headers: Headers
    ) -> tuple[list[t.Frame], t.Stream]:
        own = next((own for own, known in self._ids.items() if known == task_id), task_id)
        return await super().resume(location, own, position, headers)

    async def forward(
        self,
        location: str | None,
        operation: Operation,
        request: Any,
        headers: Headers,
        owner: str = "",
    ) -> tuple[Any, AgentInstance]:
        name, token, rejection = self._agent.name, self._token, None
        for _ in range(_MOST_REFUSALS):
            await token.fetch(rejection)
            token.uses = 0
            try:
                return await super().forward(location, operation, request, headers, owner)
            except (Unauthenticated, NoGrant):
                if token.uses > 1:  # The agent had accepted the first request.
                    raise Unavailable(f"{name} stopped accepting the user's grant") from None
                rejection = Rejection(token.token)
            except Forbidden as error:  # The caller would take it to be about its own token.
                raise InvalidAgentResponse(
                    f"{name} does not let this user do that: {error}"
                ) from None
        raise NoGrant

    def _remote(self, instance: AgentInstance) -> Remote:
        return super()._remote(instance).with_credentials(self._token)
