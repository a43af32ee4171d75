"""Renews agents' proofs, and gives proofs to the tasks that are older than proofs."""

import time
from contextlib import suppress

from msgspec.structs import replace
from starlette.requests import Request
from starlette.routing import Route

from moot.mesh.proofs import BATCH, PATH, Wanted
from moot.protocol.codec import invalid
from moot.protocol.errors import Unauthenticated, Unavailable
from moot.server.endpoints import agent_of, endpoint, read_json
from moot.server.pipeline import RequestPipeline
from moot.settings import GATEWAY, MIB
from moot.trust import delegation
from moot.trust.callers import Caller
from moot.trust.delegation import Link
from moot_gateway.mesh_keyring import MeshKeyring
from moot_gateway.tasks.user_requests import UserRequests


class ProofsApi:
    """Serves the route at which agents ask for proofs."""

    def __init__(
        self, pipeline: RequestPipeline, keys: MeshKeyring, requests: UserRequests
    ) -> None:
        self._pipeline, self._keys, self._requests = pipeline, keys, requests

    def routes(self) -> list[Route]:
        return [Route(PATH, endpoint(self._give), methods=["POST"])]

    async def _give(self, request: Request) -> dict[str, str]:
        """Return a proof for each task that may have one."""
        caller = (await agent_of(self._pipeline, request)).caller
        wanted = await read_json(request, list[Wanted], MIB)
        if len(wanted) > BATCH:
            raise invalid("tasks", f"at most {BATCH} are allowed")
        links = {each.task: await self._renewed(caller, each) for each in wanted if each.proof}
        older = [each for each in wanted if not each.proof]
        if not links and await self._keys.accept_declaration(caller.subject):
            links.update({each.task: self._declared(caller.subject, each) for each in older})
            await self._audit_declaration(caller, older)
        key = self._keys.signer.key
        return {task: delegation.sign(key, link) for task, link in links.items() if link}

    def _declared(self, agent: str, wanted: Wanted) -> Link:
        since, origin = self._keys.guard.keyring.proofs_since, (agent, wanted.task)
        return Link(
            GATEWAY,
            agent,
            time.time(),
            user=wanted.user,
            iat=since,
            origin=origin,
            is_declared=True,
        )

    async def _audit_declaration(self, caller: Caller, tasks: list[Wanted]) -> None:
        for user in sorted({each.user for each in tasks}):
            await self._keys.audit.change(replace(caller, on_behalf_of=user), "declare-tasks")

    async def _renewed(self, caller: Caller, wanted: Wanted) -> Link | None:
        """A proof gets its time from the user's task or, failing that, from its holder's own."""
        agent, keyring, now = caller.subject, self._keys.guard.keyring, time.time()
        try:
            chain = delegation.read(wanted.proof, keyring)
        except Unauthenticated:
            return None
        if chain.revoked or chain.last.aud != agent:
            return None
        first, lifetime = chain.first, keyring.proof_lifetime
        origin, ended = chain.origin or (agent, wanted.task), chain.ended
        if first.iss != GATEWAY:  # The user is an agent, and revoking its key must end the proof.
            first = Link(GATEWAY, user=first.user, credential=chain.kid, iat=first.iat)
        with suppress(Unavailable):  # The holder's own task may be reason enough.
            ended = await self._requests.ended(chain, *origin)
        seen = max(ended, chain.expires - lifetime)
        if seen < now - lifetime / 2:
            own = await self._requests.last_unfinished(agent, wanted.task, first.user)
            if (own := min(own, ended + self._pipeline.settings.proof_renewal)) > seen:
                seen, holder = own, replace(caller, on_behalf_of=first.user)
                await self._keys.audit.change(holder, "renew-proof", detail=wanted.task)
        if seen + lifetime <= now:
            return None
        return replace(first, aud=agent, exp=ended, seen=seen, origin=origin, holder=None, scope="")
