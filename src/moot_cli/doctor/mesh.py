"""Checks a running mesh: its gateway, who is enrolled there, and each instance that it lists."""

import asyncio
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from moot.client.credentials import Credentials, bearer, static
from moot.client.transports.pool import open_http
from moot.mesh.registry_client import Listing, RegistryClient
from moot.protocol.errors import Forbidden, MootError, Unauthenticated
from moot.server.address import check_url
from moot.server.admin.enrolment import keyring_path
from moot.server.admin.routes import KeyListing
from moot.settings import GATEWAY, Settings
from moot.trust import tls
from moot.trust.keys import Key, key_path, read_keys
from moot.trust.tokens import Signer
from moot_cli.access import Access
from moot_cli.doctor.findings import Report
from moot_cli.doctor.network import Network
from moot_cli.doctor.tasks import check_held
from moot_cli.state import listening


class _Foreign(Struct):
    name: str
    listed: bool
    problem: str = ""


async def check_mesh(
    report: Report, access: Access, settings: Settings, keys: dict[str, Key]
) -> None:
    """`keys` are those in the state folder."""
    running = listening(access.state)
    local = {name: each.url for name, each in running.items()}
    linked = (each.url.rpartition("/agents/")[0] for each in running.values() if each.outbound)
    given = access.gateway or settings.join or next(linked, "")
    url = check_url(given, "--gateway") if given else local.get(GATEWAY, "")
    if not (url or local):
        advice = "start a mesh with `moot up`, or give --state or --gateway"
        report.problem("reachable", access.state, "nothing is running from this folder", advice)
        return
    shown = access.settings(url or next(iter(local.values())))  # It has a client certificate.
    chosen = replace(settings, tls_cert=shown.tls_cert, tls_key=shown.tls_key)
    context = tls.client_context(chosen)
    context.trust(tls.mesh_ca(access.state))
    issued = (tls.Issued(access.state, name) for name in keys.keys() - {GATEWAY})
    # On an agent's host, mutual TLS is passed with the agent's own certificate.
    if not context.pair and (own := next((e for e in issued if e.serves((), margin=0)), None)):
        context.show(tls.Pair(own.path, own.path))
    async with open_http(chosen, tls=context) as http:
        mesh = _MeshChecks(report, Network(report, http, context, chosen), access, local, keys)
        # An agent's token goes to no gateway but its own.
        is_local = url and url == local.get(GATEWAY)
        for name in keys.keys() - {GATEWAY}:
            joined = list((access.state / "joined").glob(f"{name}-{'?' * 12}.json"))
            here = keyring_path(replace(settings, join=url), name)
            if joined and here not in joined and not is_local:
                mesh.leave_out(name, is_reported=name in local or GATEWAY not in keys)
        await (mesh.check(url) if url else mesh.check_alone())


class _MeshChecks:
    def __init__(
        self,
        report: Report,
        network: Network,
        access: Access,
        local: dict[str, str],
        keys: dict[str, Key],
    ) -> None:
        self._report, self._network, self._access = report, network, access
        self._has_gateway_key = GATEWAY in keys
        self._agents = {name: url for name, url in local.items() if name != GATEWAY}
        # Beside a gateway's key, there may be those of agents that are long gone.
        self._members = {name for name in keys if name in self._agents or GATEWAY not in keys}

    def _operator(self, url: str) -> Credentials | None:
        # Asked for the operator's token, a folder with no gateway key would be given one.
        may_ask = self._access.token or self._has_gateway_key
        token = self._access.token_for(url) if may_ask else None
        return bearer(token) if token else None

    def leave_out(self, name: str, *, is_reported: bool) -> None:
        """For an agent that joined some other URL."""
        self._members.discard(name)
        if is_reported:
            advice = "give the URL that it joined as --gateway"
            self._report.warning("enrolment", name, "its gateway was not checked", advice)

    async def check_alone(self) -> None:
        for name, url in self._agents.items():
            if keys := await self._network.check_service(name, url):
                await self._network.check_card(name, url, keys, self._operator(url))
                await check_held(self._report, self._network.registry(url, self._operator(url)))

    async def check(self, url: str) -> None:
        network, credentials = self._network, self._operator(url)
        if not (keys := await network.check_service(GATEWAY, url)):
            await asyncio.gather(*(network.check_service(*each) for each in self._agents.items()))
            return
        own = [await self._check_enrolled(url, name) for name in sorted(self._members)]
        credentials = credentials or next(filter(None, own), None)
        await network.check_card(GATEWAY, url, keys, credentials)
        registry = network.registry(url, credentials)
        try:
            listed = {each.name: each for each in (await registry.find(limit=50_000)).agents}
        except MootError as error:
            level = self._report.problem if credentials else self._report.warning
            advice = "give --token; `moot token NAME --operator` makes one at the gateway"
            level("enrolment", GATEWAY, f"its agents were not checked: {error}", advice)
            return
        held = None
        with suppress(MootError):  # These are for operators.
            held = await registry.request("GET", "/admin/keys", list[KeyListing])
            self._check_foreign(await registry.request("GET", "/registry/foreign", list[_Foreign]))
        expected = {each.name for each in held or () if each.kind in ("agent", "guest")}
        for name in sorted((expected | self._members) - listed.keys() - {GATEWAY}):
            listed |= await self._find_failing(registry, name)
        await asyncio.gather(*(self._check_agent(url, each, held) for each in listed.values()))
        if held is not None:  # Anyone else sees only the agents that the policy shows them.
            self._check_absent(listed, held)
            await check_held(self._report, registry)

    async def _find_failing(self, registry: RegistryClient, name: str) -> dict[str, Listing]:
        """An agent that the gateway's calls have failed to reach is found only by its name."""
        with suppress(MootError):
            for agent in (await registry.find(name=name)).agents:
                detail = "it is running, but the gateway cannot reach it"
                advice = "open its port to the gateway, fix its --public-url, or add --outbound"
                self._report.problem("reachable", name, detail, advice)
                return {name: agent}
        return {}

    async def _check_enrolled(self, url: str, name: str) -> Credentials | None:
        """Ask as the agent itself. During a rotation, any of its keys may be the known one."""
        for key in read_keys(key_path(self._access.state, name)):
            credentials = static({"authorization": Signer(name, key).header(GATEWAY)})
            try:
                await self._network.registry(url, credentials).find(limit=1)
            except (Unauthenticated, Forbidden) as error:
                reason = str(error)
            except MootError as error:
                self._report.warning("enrolment", name, f"not checked: {error}", "try again")
                return None
            else:
                self._report.ok("enrolment", name, "the gateway accepts its key")
                return credentials
        advice = f"run `moot invite {name}` there; if it was revoked, `moot keys rotate` first"
        self._report.problem("enrolment", name, f"the gateway refuses its key: {reason}", advice)
        return None

    async def _check_agent(
        self, gateway: str, agent: Listing, held: list[KeyListing] | None
    ) -> None:
        report, network, name = self._report, self._network, agent.name
        if not agent.verified:
            advice = "trust its key with `moot keys trust`, or `moot invite` it"
            report.warning("enrolment", name, "its card is unverified", advice)
        if len({each.store for each in agent.instances}) > 1:
            detail = "its replicas have different stores, so none can take over another's tasks"
            report.warning("store", name, detail, "give them the same --store")
        its_own = {each.id for each in held or () if each.name == name}
        for url in sorted({each.url for each in agent.instances if not each.outbound}):
            if network.is_misplaced(name, url, gateway):
                continue
            keys = await network.check_service(name, url, advertised=True)
            if keys and its_own and not keys & its_own:
                detail = "it advertises this address, where another service answers"
                report.problem("address", f"{name} at {url}", detail, "fix its --public-url")

    def _check_foreign(self, agents: list[_Foreign]) -> None:
        """The gateway holds their credentials, so its word on them is taken."""
        for each in agents:
            if each.listed:
                self._report.ok("reachable", each.name, "the gateway reaches it")
            else:
                advice = "check its URL and its key, or ask its vendor"
                detail = f"the gateway does not list it: {each.problem or 'no answer yet'}"
                self._report.problem("reachable", each.name, detail, advice)

    def _check_absent(self, listed: dict[str, Listing], held: list[KeyListing]) -> None:
        for name in (self._members & self._agents.keys()) - listed.keys():
            advice = "start it with --join and the gateway's URL; if it has that, read its log"
            self._report.problem("enrolment", name, "it runs here, but is not listed", advice)
        standing = [each for each in held if each.status == "active"]
        enrolled = {each.name for each in standing if each.kind == "agent"}
        for name in sorted(enrolled - listed.keys() - self._agents.keys()):
            advice = f"start it; if it is gone for good, `moot keys revoke {name}`"
            self._report.warning("reachable", name, "it is enrolled, but not running", advice)
        # A caller's certificate that has been followed by a newer one needs no attention.
        issued = [each for each in standing if each.kind == "certificate" and each.ends]
        latest = {each.name: each.ends or 0 for each in sorted(issued, key=lambda e: e.ends or 0)}
        for name, ends in latest.items():
            self._report.certificate(name, ends, "make another with `moot keys certificate`")
