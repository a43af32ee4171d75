"""Serves the routes under /registry, where agents join the mesh and look each other up."""

from msgspec.structs import replace
from starlette.requests import Request
from starlette.routing import Route

from moot.mesh.registry_client import (
    Found,
    Instance,
    Lease,
    Listing,
    Query,
    Registration,
    relay_url,
)
from moot.protocol.cards.model import JSONRPC, REST, Interface
from moot.protocol.cards.reader import read_card
from moot.protocol.codec import invalid
from moot.protocol.errors import BadCard, Forbidden, Unauthenticated, Unavailable, UsageError
from moot.server.address import Addresses, check_url
from moot.server.admin.enrolment import SignedKeyring
from moot.server.endpoints import as_invalid, caller_of, endpoint, read_json
from moot.server.pipeline import RequestPipeline
from moot.server.tls_mode import is_cleartext
from moot.settings import GATEWAY, Settings
from moot.trust import tokens
from moot.trust.callers import Caller
from moot.trust.guard import Security
from moot.trust.keyring import Keyring
from moot.trust.keys import NAME, Jwk, signing_jwk, slug
from moot.trust.policy import ANY
from moot.trust.signing import verify_card
from moot_gateway.mesh_keyring import MeshKeyring
from moot_gateway.registry.models import LINK_SCHEME, link_id
from moot_gateway.registry.registry import Registry
from moot_gateway.registry.restarts import Restarts
from moot_gateway.registry.search import Hit, Search


class RegistryApi:
    """Registers instances, renews their leases, and answers look-ups."""

    def __init__(
        self,
        pipeline: RequestPipeline,
        settings: Settings,
        addresses: Addresses,
        keys: MeshKeyring,
        registry: Registry,
        search: Search,
    ) -> None:
        self._pipeline, self._settings, self._addresses = pipeline, settings, addresses
        self._keys, self._registry, self._search = keys, registry, search
        self._restarts = Restarts(registry, search, settings.reconnect_timeout)

    def routes(self) -> list[Route]:
        path = "/registry/agents/{name}/{instance}"
        return [
            Route("/registry/find", endpoint(self.find), methods=["POST"]),
            Route("/registry/keyring", endpoint(self.keyring)),
            Route(path, endpoint(self.register), methods=["PUT"]),
            Route(path, endpoint(self.leave), methods=["DELETE"]),
        ]

    async def find(self, request: Request) -> Found:
        caller, search = await caller_of(self._pipeline, request), self._search
        if caller.is_agent and not caller.on_behalf_of:
            caller = replace(caller, on_behalf_of=ANY)  # One look-up serves all of its users.
        query = await read_json(request, Query, self._settings.max_card)
        hits = await search.find(caller, query)
        if not hits and caller.is_agent and self._restarts.will_answer(caller, query):
            raise Unavailable("That agent has just stopped, and may be restarting")
        base = self._addresses.seen_by(request).url
        security = self._keys.guard.security()
        return Found([listing(hit, base, security) for hit in hits], search.method)

    async def keyring(self, request: Request) -> SignedKeyring:
        caller, guard = await caller_of(self._pipeline, request), self._keys.guard
        # The policy names private agents. An open gateway has none, and its guests have no key yet.
        if guard.closed and not (caller.is_agent or guard.is_operator(caller)):
            raise Forbidden("Only the mesh's agents may read its keyring")
        if "issuer" in request.query_params:  # The agent has met a credential that it lacks.
            await guard.refresh_keys(request.query_params["issuer"])
        return self._keys.signed()

    async def register(self, request: Request) -> Lease:
        caller, settings = await caller_of(self._pipeline, request), self._settings
        name, instance_id = request.path_params["name"], request.path_params["instance"]
        if not (NAME.fullmatch(name) and NAME.fullmatch(instance_id)) or name.lower() == GATEWAY:
            raise invalid("name", "it must be 1 to 64 letters, digits, dots, dashes or underscores")
        if self._keys.guard.closed and not _is(caller, name):
            raise Forbidden(f"The name {name} belongs to another key")
        asked = await read_json(request, Registration, settings.max_card)
        if asked.card is not None:
            await self._join(request, caller, name, instance_id, asked)
        elif not (
            _is(caller, name) and await self._registry.renew(name, instance_id, asked.digest)
        ):
            return Lease(0, self._keys.digest)
        public = self._addresses.seen_by(request).url
        instance = self._registry.instance(name, instance_id)
        unreachable = instance.probe_error if instance and instance.is_unreachable else ""
        return Lease(settings.registration_lease, self._keys.digest, public, unreachable)

    async def _join(
        self, request: Request, caller: Caller, name: str, instance_id: str, asked: Registration
    ) -> None:
        known = _is(caller, name)
        keys = self._keys.guard.keyring.keys[name] if known else self._guest(request, name, asked)
        try:
            linked = f"{LINK_SCHEME}://{link_id(name, instance_id)}"
            url = linked if asked.outbound else check_url(asked.url, "url")
            card, _ = read_card(verify_card(asked.card or {}, keys).document)
        except (BadCard, UsageError) as error:
            raise invalid("card" if isinstance(error, BadCard) else "url", str(error)) from None
        if (
            is_cleartext(url)
            and self._keys.guard.keyring.mesh_ca
            and self._settings.tls is not False
        ):
            problem = "this mesh uses TLS beyond loopback, so the agent must serve https"
            raise invalid("url", f"{problem}; or set tls = false at the gateway too")
        if slug(card.name) != name:
            raise invalid("card", f"it is the card of {card.name[:100]!r}, not of {name!r}")
        if not NAME.fullmatch(asked.store):
            raise invalid("store", "it must be the id of the instance's store")
        if not known:
            await self._keys.add_guest(name, keys[0])
        verified = name in self._keys.trusted
        await self._registry.join(
            name,
            instance_id,
            card,
            url=url,
            store=asked.store,
            verified=verified,
            tag=asked.digest,
            unlisted=asked.unlisted,
        )
        detail = f"{url} ({'verified' if verified else 'unverified'})"
        await self._keys.audit.change(Caller("agent", name), "register", agent=name, detail=detail)

    def _guest(self, request: Request, name: str, asked: Registration) -> list[Jwk]:
        """An open gateway takes a key that is not enrolled, for a name that is free."""
        if name in self._keys.trusted or self._registry.live(name):
            raise Forbidden(f"The name {name} belongs to another key")
        with as_invalid("key"):
            keys = [signing_jwk(asked.key or {})]
        token = request.headers.get("authorization", "").removeprefix("Bearer ")
        if not _is(tokens.verify(token, Keyring({name: keys}), GATEWAY).caller, name):
            raise Unauthenticated
        return keys

    async def leave(self, request: Request) -> None:
        name = request.path_params["name"]
        if not _is(await caller_of(self._pipeline, request), name):
            raise Forbidden(f"The name {name[:64]} belongs to another key")
        await self._registry.leave(name, request.path_params["instance"])
        await self._keys.audit.change(Caller("agent", name), "unregister", agent=name)


def _is(caller: Caller, name: str) -> bool:
    return caller.is_agent and caller.subject == name


def listing(hit: Hit, base: str, security: Security | None = None) -> Listing:
    agent, match = hit
    own, standbys = [each.presence for each in agent.at_store(None)], agent.standbys()
    reached = (
        Instance(relay_url(base, agent.name, each.store), each.store, outbound=True)
        if each.is_linked
        else Instance(each.url, each.store, standby=each.url in standbys)
        for each in own
    )
    instances = list(dict.fromkeys(reached))
    url = f"{base}/agents/{agent.name}"
    interfaces = [Interface(f"{url}/rpc", JSONRPC, "1.0"), Interface(f"{url}/rest", REST, "1.0")]
    card = replace(agent.card, supported_interfaces=interfaces)
    if security is not None:
        card.security_schemes, card.security_requirements = security
    found = Listing(agent.name, card, agent.verified, url, instances)
    if match is not None:
        found.skill, found.score, found.confident = match.skill, match.score, match.confident
    return found
