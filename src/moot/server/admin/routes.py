"""Serves the routes under /admin, behind `moot keys` and `moot audit`.

A gateway serves them for its mesh, and an agent that has no gateway for itself.
"""

import re
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Annotated

import httpx
from cryptography import x509
from msgspec import Meta, Struct
from starlette.requests import Request
from starlette.routing import Route

from moot._utils.periodic import PeriodicTask, background
from moot.client.key_sets import KeySets
from moot.protocol.codec import digest, invalid
from moot.protocol.errors import NotFound, Unavailable
from moot.server.admin.audit_query import AuditPage, AuditQuery, read_page
from moot.server.admin.keyring_manager import KeyringManager, TrustRecord
from moot.server.endpoints import as_invalid, endpoint, operator_of, read_json, read_query
from moot.server.pipeline import RequestPipeline
from moot.settings import GATEWAY, Seconds
from moot.trust import authority, tls
from moot.trust.callers import Caller, check_name
from moot.trust.keyring import CREDENTIAL
from moot.trust.keys import NAME, Jwk, key_id, public_jwk, signing_jwk, thumbprint
from moot.trust.rules import Rules
from moot.trust.tokens import scopes_for


class TrustRequest(Struct, forbid_unknown_fields=True):
    """An operator's request to trust a vendor's or an agent's keys."""

    name: str
    keys: Annotated[list[Jwk], Meta(max_length=100)] = []
    url: str = ""
    agent: bool = False  # The keys may join and call as this name, and not just sign cards.


class NewApiKey(Struct, forbid_unknown_fields=True):
    """An operator's request to accept an API key."""

    name: str
    hash: str  # The key itself stays with whoever made it.
    only: list[str] = []
    operator: bool = False
    lifetime: Seconds | None = None


class NewCertificate(Struct, forbid_unknown_fields=True):
    """An operator's request for a caller's client certificate."""

    name: str
    request: str
    lifetime: Seconds


class Certificate(Struct):
    """A certificate and that of its CA, both in PEM."""

    certificate: str
    ca: str


class Revocation(Struct, forbid_unknown_fields=True):
    """An operator's request to revoke an id, or all that a name holds."""

    what: str


class KeyListing(Struct, omit_defaults=True):
    """A row of `moot keys list`."""

    name: str
    kind: str
    id: str
    status: str  # active, retiring, expired or revoked
    ends: float | None = None
    url: str = ""
    scopes: tuple[str, ...] = ()


@asynccontextmanager
async def administering(
    manager: KeyringManager, pipeline: RequestPipeline, rules: Rules | None, http: httpx.AsyncClient
) -> AsyncIterator[list[Route]]:
    """Keep the keyring and the trail up to date, and give the routes."""
    await manager.configure(rules, http)
    await manager.rotation.step()
    api = _AdminApi(manager, pipeline, KeySets(http, manager.settings))
    period = manager.settings.trust_refresh
    jobs = [
        PeriodicTask(manager.reload, period)(),
        PeriodicTask(manager.fetch_key_sets, period)(),
        PeriodicTask(manager.rotation.step, min(period, 1))(),
    ]
    if retention := manager.settings.audit_retention:
        prune = partial(manager.audit.prune, retention)
        jobs.append(PeriodicTask(prune, min(max(retention / 4, 0.25), 3600))())
    async with manager.audit.running(), background(*jobs):
        yield [
            Route("/admin/keys", endpoint(api.list_keys)),
            Route("/admin/keys", endpoint(api.trust), methods=["POST"]),
            Route("/admin/api-keys", endpoint(api.add_api_key), methods=["POST"]),
            Route("/admin/certificates", endpoint(api.certify), methods=["POST"]),
            Route("/admin/revocations", endpoint(api.revoke), methods=["POST"]),
            Route("/admin/audit", endpoint(api.audit)),
        ]


class _AdminApi:
    def __init__(self, manager: KeyringManager, pipeline: RequestPipeline, sets: KeySets) -> None:
        self._manager, self._pipeline, self._sets = manager, pipeline, sets
        self._audit, self._limit = manager.audit, manager.settings.max_card

    async def _named_operator(self, request: Request) -> Caller:
        # What is granted while a service is open would still count once it is closed.
        return await operator_of(self._pipeline, request, named=True)

    async def list_keys(self, request: Request) -> list[KeyListing]:
        await operator_of(self._pipeline, request)
        await self._manager.reload()
        records = self._manager.records
        rows = {
            (each.name, each.kind, each.short_id): self._listing(each)
            for each in records
            if each.kind not in ("retiring", "revoked")
        }
        ids = {each.short_id for each in records if each.kind != "revoked"}
        others = self._manager.guard.keyring.revoked.keys() - ids
        return [rows[key] for key in sorted(rows)] + [
            KeyListing("", "tokens", each, "revoked") for each in sorted(others)
        ]

    def _listing(self, record: TrustRecord) -> KeyListing:
        keyring = self._manager.guard.keyring
        ends = keyring.retiring.get(record.id, record.expires)
        status = "retiring" if record.id in keyring.retiring else "active"
        if record.short_id in keyring.revoked:
            status = "revoked"
        elif ends is not None and ends < time.time():
            status = "expired"
        kind = "gateway" if (record.name, record.kind) == (GATEWAY, "agent") else record.kind
        return KeyListing(
            record.name, kind, record.short_id, status, ends, record.url, record.scopes
        )

    async def trust(self, request: Request) -> list[str]:
        caller, asked = (
            await self._named_operator(request),
            await read_json(request, TrustRequest, self._limit),
        )
        check_agent_name(asked.name)
        if bool(asked.url) == bool(asked.keys) or (asked.url and asked.agent):
            raise invalid("keys", "give either keys or, for a vendor, the URL of a key set")
        with as_invalid("keys"):
            keys = [(signing_jwk if asked.agent else public_jwk)(key) for key in asked.keys]
        if asked.url:
            keys = await self._trust_url(asked.name, asked.url)
        elif asked.agent:
            for key in keys:
                await self._manager.enrol(asked.name, key)
        else:
            # Not by `kid`, which is the vendor's choice and may be another's too.
            records = [TrustRecord("vendor", thumbprint(key), asked.name, key=key) for key in keys]
            if not all(map(self._manager.is_valid, records)):
                raise invalid("keys", "one of them has been revoked")
            await self._manager.add(*records)
        ids = [key_id(key) for key in keys]
        await self._audit.change(caller, "trust", agent=asked.name, detail=" ".join(ids))
        return ids

    async def _trust_url(self, name: str, url: str) -> list[Jwk]:
        try:
            keys = await self._sets.fetch(url)
        except Unavailable as error:
            raise invalid("url", str(error)) from None
        if not keys:
            raise invalid("url", "it lists no public key that can verify a card")
        # The id is new each time, so that a URL can be trusted again after it was revoked.
        await self._manager.add(
            TrustRecord("vendor", digest([url, time.time()])[:16], name, url=url)
        )
        await self._manager.fetch_key_sets(0)
        return keys

    async def add_api_key(self, request: Request) -> str:
        caller = await self._named_operator(request)
        asked = await read_json(request, NewApiKey, self._limit)
        if not re.fullmatch("[0-9a-f]{64}", asked.hash):
            raise invalid("hash", "it must be the key's SHA-256, in hexadecimal")
        with as_invalid("name"):
            record = TrustRecord("api-key", asked.hash, check_name(asked.name))
        with as_invalid("only"):
            record.scopes = scopes_for(asked.only, asked.operator)
        record.expires = asked.lifetime and time.time() + asked.lifetime
        await self._manager.add(record)
        detail = f"{record.short_id} for {record.name} ({' '.join(record.scopes)})"
        await self._audit.change(caller, "api-key", detail=detail)
        return record.short_id

    async def certify(self, request: Request) -> Certificate:
        caller = await self._named_operator(request)
        asked = await read_json(request, NewCertificate, self._limit)
        ca = authority_of(self._manager)
        with as_invalid("request"):
            key = authority.requested_key(asked.request)
        with as_invalid("name"):
            pem = ca.for_caller(check_name(asked.name), key, asked.lifetime)
        made = x509.load_pem_x509_certificate(pem.encode())
        id, ends = authority.serial(made), made.not_valid_after_utc.timestamp()
        await self._manager.add(TrustRecord("certificate", id, asked.name, expires=ends))
        await self._audit.change(caller, "certificate", detail=f"{id} for {asked.name}")
        return Certificate(pem, ca.pem)

    async def revoke(self, request: Request) -> list[KeyListing]:
        caller = await self._named_operator(request)
        what = (await read_json(request, Revocation, self._limit)).what
        if not (0 < len(what) <= 400 and what.isprintable()):
            raise invalid("what", "it must be a name or an id")
        if "*" in what:
            raise invalid("what", "a wildcard would revoke nothing; give one name or id")
        if what.startswith("group:") or (":" not in what and ("," in what or " via " in what)):
            raise invalid(
                "what", "a group, a list or `via` would revoke nothing; give one name or id"
            )
        if what != what.strip():
            raise invalid("what", "it begins or ends with a space, so it would revoke nothing")
        if CREDENTIAL.search(what):  # It would revoke nothing, and be handed to every agent.
            raise invalid("what", "give the credential's id, or use `moot keys revoke`")
        ended = await self._manager.revoke(caller, what)
        return list({each.short_id: self._listing(each) for each in ended}.values())

    async def audit(self, request: Request) -> AuditPage:
        await operator_of(self._pipeline, request)
        query = read_query(request, AuditQuery)
        await self._audit.settle()
        return await read_page(self._audit.trail, query)


def check_agent_name(name: str) -> None:
    if not NAME.fullmatch(name):
        raise invalid("name", "it must be 1 to 64 letters, digits, dots, dashes or underscores")
    if name.lower() == GATEWAY:
        raise invalid("name", "that is the gateway's own; choose another")


def authority_of(manager: KeyringManager) -> authority.Authority:
    if ca := tls.held_authority(manager.settings.folder):
        return ca
    raise NotFound("This mesh has no private CA; start its gateway with --tls")
