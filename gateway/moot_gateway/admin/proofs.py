"""Renews agents' proofs, and exchanges a caller's credential for a token that one agent takes."""

import time
from urllib.parse import parse_qsl

from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from moot.mesh.proofs import BATCH, PATH, Wanted
from moot.protocol.codec import invalid
from moot.protocol.errors import Forbidden, Unauthenticated, Unavailable
from moot.protocol.lifecycle import ENDED
from moot.server.bindings.http import http_call, json_response, read_body
from moot.server.endpoints import agent_of, endpoint, read_json
from moot.server.pipeline import RequestPipeline
from moot.settings import GATEWAY, MIB
from moot.store.forwarded import ForwardedTasks
from moot.store.listing import TaskQuery
from moot.trust import delegation, tokens
from moot.trust.callers import Caller, owner_as_caller
from moot.trust.delegation import Chain, Link
from moot.trust.keys import NAME
from moot_gateway.mesh_keyring import MeshKeyring
from moot_gateway.tasks.directory import TaskDirectory

_EXCHANGE = "urn:ietf:params:oauth:grant-type:token-exchange"
_ACCESS_TOKEN = "urn:ietf:params:oauth:token-type:access_token"
_EXCHANGED_LIFETIME = 3600
_LARGEST_FORM = 32 * 1024
_NO_STORE = {"cache-control": "no-store"}


class ProofsApi:
    """Serves both routes."""

    def __init__(
        self,
        pipeline: RequestPipeline,
        keys: MeshKeyring,
        forwarded: ForwardedTasks,
        tasks: TaskDirectory,
    ) -> None:
        self._pipeline, self._keys, self._forwarded = pipeline, keys, forwarded
        self._tasks = tasks

    def routes(self) -> list[Route]:
        return [
            Route(PATH, endpoint(self._give), methods=["POST"]),
            Route("/auth/token", endpoint(self._exchange), methods=["POST"]),
        ]

    async def _give(self, request: Request) -> dict[str, str]:
        """Return a proof for each task that may have one."""
        caller = (await agent_of(self._pipeline, request)).caller
        wanted = await read_json(request, list[Wanted], MIB)
        if len(wanted) > BATCH:
            raise invalid("tasks", f"at most {BATCH} are allowed")
        links = {
            each.task: await self._renewed(caller.subject, each) for each in wanted if each.proof
        }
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

    async def _renewed(self, agent: str, wanted: Wanted) -> Link | None:
        """A proof gets more time only while the task that the user opened is unfinished."""
        keyring, now = self._keys.guard.keyring, time.time()
        try:
            chain = delegation.read(wanted.proof, keyring)
        except Unauthenticated:
            return None
        first = chain.first
        if chain.revoked or chain.last.aud != agent or first.iss != GATEWAY:
            return None
        named = ((link.iss, link.task) for link in chain.links if link.task)
        origin = first.origin or next(named, (agent, wanted.task))
        ended = (
            now if await self._goes_on(chain, *origin) else chain.expires - keyring.proof_lifetime
        )
        if ended + keyring.proof_lifetime <= now:
            return None
        return replace(first, aud=agent, exp=ended, origin=origin, holder=None, scope="")

    async def _goes_on(self, chain: Chain, agent: str, task: str) -> bool:
        """An agent could make up a task, or hide its end, so the gateway's record must agree."""
        if not (task.isprintable() and len(task) <= self._pipeline.settings.max_id_length):
            return False
        is_open = chain.first.is_declared or any(
            known.agent == agent
            and known.state not in ENDED
            and not (owner := owner_as_caller(known.owner)).on_behalf_of
            and owner.name == chain.first.user
            for known in await self._forwarded.get(task)
        )
        if not is_open:
            return False
        page = await self._tasks.page(TaskQuery(id=task, agent=agent))
        if page.unreachable and all(each.stale for each in page.tasks):
            raise Unavailable("The agent that has the user's task does not answer")
        return any(each.state not in ENDED and each.user == chain.first.user for each in page.tasks)

    async def _exchange(self, request: Request) -> Response:
        """This is RFC 8693. With no `subject_token`, the request's own credentials count."""
        form = dict(parse_qsl((await read_body(request, _LARGEST_FORM)).decode("latin-1")))
        call, agent = http_call(request), form.get("audience", "")
        if subject := form.get("subject_token"):
            call.headers = {**call.headers, "authorization": f"Bearer {subject}"}
        await self._pipeline.admit(call)
        if call.caller.is_agent or not call.caller.issuer:
            raise (Forbidden if call.caller.issuer else Unauthenticated)(
                "Only a user's credential can be exchanged"
            )
        if form.get("grant_type") != _EXCHANGE:
            return _oauth_error("unsupported_grant_type", f"grant_type must be {_EXCHANGE}")
        is_agent = NAME.fullmatch(agent) and agent != GATEWAY
        if not (is_agent and self._pipeline.guard.allows(call.caller, agent)):
            return _oauth_error("invalid_target", "audience must name an agent that you may call")
        expires = min(call.proof.expires, time.time() + _EXCHANGED_LIFETIME)
        token = tokens.for_caller(
            self._keys.signer.key, call.proof._replace(expires=expires), agent
        )
        call.reached = agent
        self._pipeline.accepted(call, "token-exchange")
        answer = {
            "access_token": token,
            "issued_token_type": _ACCESS_TOKEN,
            "token_type": "Bearer",
            "expires_in": int(expires - time.time()),
        }
        return json_response(answer, headers=_NO_STORE)


def _oauth_error(error: str, description: str) -> Response:
    return json_response({"error": error, "error_description": description}, 400, _NO_STORE)
