"""Finds the other agents of a mesh and connects to them."""

import asyncio
import random
from collections import Counter
from functools import partial

import httpx
from msgspec.structs import replace

from moot.client.remote import Remote
from moot.mesh.grants import TOKEN_PATH, Access, TokenRequest
from moot.mesh.lookup_cache import Lookup, LookupCache
from moot.mesh.proofs import Proofs, ProofStore
from moot.mesh.registry_client import Instance, Listing, RegistryClient, relay_url
from moot.mesh.traffic import Traffic
from moot.protocol.cards.model import JSONRPC, Card, Interface
from moot.protocol.errors import Retryable
from moot.settings import GATEWAY, Settings
from moot.trust.callers import SCOPE, Caller
from moot.trust.guard import Guard, with_skills
from moot.trust.keys import NAME
from moot.trust.tokens import Signer

CALLEE_AUTHORIZATION = "moot-authorization"  # The relay passes this on as `authorization`.
_LOOKUP_TIMEOUT = 1.0  # Seconds to wait for the gateway when there is an older answer to use.


def at(card: Card, url: str) -> Card:
    """The card of one of Moot's services, as reached at one base URL."""
    return replace(card, supported_interfaces=[Interface(f"{url}/rpc", JSONRPC, "1.0")])


class Peers:
    def __init__(
        self,
        registry: RegistryClient,
        http: httpx.AsyncClient,
        signer: Signer,
        settings: Settings,
        lookups: LookupCache,
        guard: Guard,
        store: ProofStore,
    ) -> None:
        self._registry, self._http, self._signer = registry, http, signer
        # A cut stream is taken up by the caller, which can turn to another instance.
        self._settings = replace(settings, reconnect_timeout=0)
        self._lookups, self._guard = lookups, guard
        self.proofs = Proofs(signer, guard, registry, store)
        self.traffic = Traffic(registry)

    async def find(
        self,
        text: str = "",
        name: str = "",
        skill: str = "",
        tag: str = "",
        limit: int = 10,
        *,
        anew: bool = False,
    ) -> list[Listing]:
        lookup = Lookup(text[: self._settings.max_query], name, skill, tag, limit)
        known, is_fresh = self._lookups.remembered(lookup)
        if known and is_fresh and not anew:
            return known
        try:
            async with asyncio.timeout(_LOOKUP_TIMEOUT if known else None):
                found = await self._registry.find(
                    lookup.text, name=name, skill=skill, tag=tag, limit=limit
                )
        except (Retryable, TimeoutError):
            if known := await self._lookups.fall_back(lookup):
                return known
            raise
        await self._lookups.keep(lookup, found.agents)
        return found.agents

    async def find_for(
        self,
        user: str,
        text: str = "",
        name: str = "",
        skill: str = "",
        tag: str = "",
        limit: int = 10,
    ) -> list[Listing]:
        """Find only the agents and skills that this agent may call for `user`.

        The answer of `find` serves all of this agent's users, and mostly it is right for each.
        """
        shared = await self.find(text, name, skill, tag, limit)
        if not self._guard.closed:
            return shared
        caller = Caller("agent", self._signer.name, user, (SCOPE,))
        usable = [each for each in shared if self._allows_all(caller, each)]
        if len(usable) == len(shared):
            return shared
        try:  # The gateway ranks again without the rest, so that they use up none of the limit.
            async with asyncio.timeout(_LOOKUP_TIMEOUT if usable else None):
                found = await self._as(user).find(
                    text[: self._settings.max_query], name=name, skill=skill, tag=tag, limit=limit
                )
        except (Retryable, TimeoutError):
            return [each for listing in shared if (each := self._narrowed(caller, listing, skill))]
        return found.agents

    def _allows_all(self, caller: Caller, listing: Listing) -> bool:
        skills = ("", *(skill.id for skill in listing.card.skills))
        return all(self._guard.allows(caller, listing.name, each) for each in skills)

    def _narrowed(self, caller: Caller, listing: Listing, wanted: str) -> Listing | None:
        """Return a listing with only the skills that the caller may use, if it still fits."""
        allows = partial(self._guard.allows, caller, listing.name)
        skills = [skill for skill in listing.card.skills if allows(skill.id)]
        if not (skills and allows(wanted or listing.skill)):
            return None
        return replace(listing, card=with_skills(listing.card, skills))

    async def named(self, name: str, *, anew: bool = False) -> Listing | None:
        return next(iter(await self.find(name=name, limit=1, anew=anew)), None)

    async def addresses(self, service: str) -> list[str]:
        """Return the base URLs that may serve a service's files.

        The gateway comes last. It passes a link on even if the policy hides its agent from ours.
        """
        is_agent = service != GATEWAY and NAME.fullmatch(service)
        listing = await self.named(service) if is_agent else None
        direct = [self._url(service, each) for each in listing.instances] if listing else []
        return [*direct, self._registry.url] if self._registry.url else direct

    def _url(self, name: str, instance: Instance) -> str:
        """If either side has no port, the two may share no network, so the gateway relays."""
        is_relayed = instance.outbound or self._settings.outbound
        return relay_url(self._registry.url, name, instance.store) if is_relayed else instance.url

    def authorized(self, url: str, token: str) -> dict[str, str]:
        """Return the headers that take `token` to the service at one of `addresses`."""
        if url == self._registry.url:
            return {"authorization": self._signer.header(GATEWAY)}
        if url.startswith(f"{self._registry.url}/relay/"):
            return {"authorization": self._signer.header(GATEWAY), CALLEE_AUTHORIZATION: token}
        return {"authorization": token}

    async def audience(self, tag: str, user: str = "") -> dict[str, list[str]]:
        """The skills with a tag that `user` may call, by agent, even if it is down."""
        kind = dict[str, list[str]]
        return await self._as(user).request("POST", "/registry/audience", kind, {"tag": tag})

    async def user_token(self, user: str, request: TokenRequest) -> Access:
        """Ask the gateway for the token with which this agent acts as `user` at a server."""
        # A gateway that was killed during a refresh leaves the grant locked for a minute.
        registry = self._as(user, timeout=self._settings.idle_timeout)
        return await registry.request("POST", TOKEN_PATH, Access, request)

    def _as(self, user: str, **options: float) -> RegistryClient:
        if type(self._registry) is not RegistryClient:  # A stand-in has no policy, and no address.
            return self._registry

        async def as_user() -> dict[str, str]:
            return {"authorization": await self.proofs.header(GATEWAY, user)}

        return RegistryClient(self._http, self._registry.url, as_user, **options)

    async def wake(self, agent: str, task_id: str) -> None:
        """Wake a task that waits for one of ours. The policy may not let us call its agent."""
        await self._registry.request("POST", f"/registry/wake/{agent}/{task_id}", object)

    def connect(
        self, listing: Listing, store: str, user: str, tried: Counter[str]
    ) -> Remote | None:
        """A way to an instance that has `store`; to another vendor's agent, through the gateway.

        A dead instance stays listed for a while, so the one that was `tried` least is taken.
        """
        if listing.instances:
            at_store = (each for each in listing.instances if each.store == store)
            ways = [(self._url(listing.name, each), each.standby) for each in at_store]
            if not ways:
                return None
            random.shuffle(ways)
            (url, _), audience = min(ways, key=lambda way: (tried[way[0]], way[1])), listing.name
            tried[url] += 1
        else:
            url, audience = f"{self._registry.url}/agents/{listing.name}", GATEWAY

        async def credentials() -> dict[str, str]:
            return self.authorized(url, await self.proofs.header(audience, user))

        card = at(listing.card, url)
        return Remote(
            card, self._http, self._settings, credentials=credentials, retry=False, exact=True
        )
