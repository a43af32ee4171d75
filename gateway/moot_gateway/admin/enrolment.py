"""Serves the routes by which an agent's key comes to be trusted: invites, certificates and
rotation.
"""

import re
import time
from typing import Annotated

from msgspec import Meta, Struct
from starlette.requests import Request
from starlette.routing import Route

from moot.client.credentials import LOOPBACK
from moot.protocol.codec import digest, invalid
from moot.protocol.errors import Forbidden, Unauthenticated
from moot.server.address import Addresses
from moot.server.admin import revocations
from moot.server.admin.enrolment import Application, CertificateRequest, SignedKeyring, Successor
from moot.server.admin.keyring_manager import TrustRecord
from moot.server.admin.routes import Certificate, authority_of, check_agent_name
from moot.server.bindings.http import http_call
from moot.server.endpoints import agent_of, as_invalid, endpoint, operator_of, read_json
from moot.server.pipeline import RequestPipeline
from moot.store.database import Database
from moot.store.documents import Documents
from moot.trust import authority, invites, tokens
from moot.trust.callers import Caller
from moot.trust.keyring import Keyring
from moot.trust.keys import Jwk, Key, signing_jwk
from moot_gateway.mesh_keyring import MeshKeyring

_LARGEST = 16 * 1024
_HOST = re.compile(r"[a-z0-9_.:-]{1,253}")
_INVALID_INVITE = (
    "The invite has expired, has been used, or is another gateway's; ask for a new one"
)


class NewInvite(Struct, forbid_unknown_fields=True):
    """An operator's request for an invite."""

    name: str
    lifetime: Annotated[float, Meta(gt=0, le=7 * authority.DAY)] = 900
    hosts: Annotated[list[str], Meta(max_length=20)] = []


class Invitation(Struct):
    """An invite, with the URL of the gateway that takes it."""

    invite: str
    url: str


class _StoredInvite(Struct):
    name: str
    key: Jwk
    hosts: list[str]
    made: float
    used_by: str = ""  # That key may ask again, in case the first answer was lost.


class EnrolmentApi:
    """Issues and redeems invites, signs agents' certificates and enrols their next keys."""

    def __init__(
        self, pipeline: RequestPipeline, keys: MeshKeyring, addresses: Addresses, database: Database
    ) -> None:
        self._pipeline, self._keys, self._addresses = pipeline, keys, addresses
        self._pending = Documents(database, "invites", _StoredInvite)

    def routes(self) -> list[Route]:
        return [
            Route("/admin/invites", endpoint(self.invite), methods=["POST"]),
            Route("/registry/enrol", endpoint(self.enrol), methods=["POST"]),
            Route("/registry/certificate", endpoint(self.certify), methods=["POST"]),
            Route("/registry/successor", endpoint(self.succeed), methods=["POST"]),
            Route(revocations.PATH, endpoint(self.digest_revocations)),
        ]

    async def invite(self, request: Request) -> Invitation:
        caller = await operator_of(self._pipeline, request, named=True)
        asked, key = await read_json(request, NewInvite, _LARGEST), Key()
        check_agent_name(asked.name)
        hosts = [host.lower() for host in asked.hosts]
        if not all(map(_HOST.fullmatch, hosts)):
            raise invalid("hosts", "each must be a host name or an IP address")
        pending = _StoredInvite(asked.name, key.jwk, hosts, time.time())
        await self._pending.put(key.kid, pending, ttl=asked.lifetime)
        await self._keys.audit.change(caller, "invite", agent=asked.name, detail=key.kid)
        ca = self._keys.guard.keyring.mesh_ca
        invite = invites.Invite.of(asked.name, key, self._keys.signer.key.jwk, ca)
        return Invitation(invite.text(), self._addresses.advertised().url)

    async def enrol(self, request: Request) -> SignedKeyring:
        try:
            pending, key = await self._redeem(await read_json(request, Application, _LARGEST))
        except (Unauthenticated, Forbidden) as error:
            self._pipeline.refused(http_call(request), error, "enrol")
            raise
        name = pending.name
        await self._keys.add(TrustRecord("agent", key["kid"], name, key=key, hosts=pending.hosts))
        await self._keys.audit.change(Caller("agent", name), "enrol", agent=name, detail=key["kid"])
        return self._keys.signed()

    async def _redeem(self, application: Application) -> tuple[_StoredInvite, Jwk]:
        id = str(tokens.unchecked(application.token)[0].get("kid"))
        stored = await self._pending.get(id) if re.fullmatch(r"[\w-]{43}", id, re.ASCII) else None
        if stored is None:
            raise Unauthenticated(_INVALID_INVITE)
        pending = stored.value
        ring = Keyring({pending.name: [pending.key]})
        claims = tokens.verified_claims(application.token, ring, [invites.AUDIENCE])
        with as_invalid("key"):
            key = signing_jwk(claims.get("key", {}))
        await self._keys.reload()
        revoked = self._keys.guard.keyring.revoked
        names = (id, pending.name, f"agent:{pending.name}")
        if any(revoked.get(each, 0) >= pending.made for each in names):
            raise Unauthenticated("The invite has been revoked")
        self._keys.check_free(pending.name, key)
        if not pending.used_by:
            pending.used_by = key["kid"]
            if not await self._pending.put(id, pending, version=stored.version, ttl=60):
                raise Unauthenticated(_INVALID_INVITE)
        if pending.used_by != key["kid"]:
            raise Unauthenticated(_INVALID_INVITE)
        return pending, key

    async def certify(self, request: Request) -> Certificate:
        call = await agent_of(self._pipeline, request, token_only=True)
        name, ca = call.caller.subject, authority_of(self._keys)
        asked = await read_json(request, CertificateRequest, _LARGEST)
        await self._keys.reload()
        for host in asked.hosts:
            if not self._may_claim(name, host, call.peer):
                raise Forbidden(
                    f"{name} may not have a certificate for {host[:100]!r}; "
                    f"invite it with `moot invite {name} --hostname HOST`"
                )
        with as_invalid("request"):
            pem = ca.for_service(name, authority.requested_key(asked.request), asked.hosts)
        detail = " ".join(asked.hosts)
        await self._keys.audit.change(call.caller, "certificate", agent=name, detail=detail)
        return Certificate(pem, ca.pem)

    def _may_claim(self, name: str, host: str, peer: str) -> bool:
        """With a certificate for any host it liked, an agent could pose as the gateway."""
        in_cluster = re.escape(name.lower()) + r"(\.[a-z0-9-]+\.svc(\.cluster\.local)?)?"
        granted = {
            each
            for record in self._keys.records
            if record.name == name and self._keys.is_valid(record)
            for each in record.hosts
        }
        is_own = "." not in name and re.fullmatch(in_cluster, host)
        return host in (*LOOPBACK, peer.removeprefix("::ffff:"), *granted) or bool(is_own)

    async def digest_revocations(self, request: Request) -> str:
        """Return a digest of what is revoked, for an agent to check its keyring against."""
        await agent_of(self._pipeline, request)
        await self._keys.revocations.ensure_within(revocations.GATEWAY_AGE)
        return digest(self._keys.guard.keyring.revoked)

    async def succeed(self, request: Request) -> None:
        call = await agent_of(self._pipeline, request)
        with as_invalid("key"):
            key = signing_jwk((await read_json(request, Successor, _LARGEST)).key)
        await self._keys.reload()
        await self._keys.succeed(call.caller.subject, call.proof.credential, key)
