"""Builds the keyring, at a gateway or at an agent that has none.

It comes from three places: moot.toml, the state folder's `trusted/`, and the records that
operators have put in the store, which replicas share.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Literal

import httpx
import msgspec

from moot.client.key_sets import KeySets
from moot.protocol.codec import digest
from moot.protocol.errors import Forbidden, Unavailable, UsageError
from moot.server.address import serves_locally
from moot.server.admin.revocations import CONFIRM_AFTER, RevocationSync
from moot.server.audit import Audit
from moot.server.tls_mode import uses_private_ca
from moot.settings import GATEWAY, Settings
from moot.store.database import Database
from moot.store.documents import Documents
from moot.store.revocations import save as save_revocations
from moot.telemetry import log
from moot.trust import tls
from moot.trust.authority import DAY
from moot.trust.callers import Caller
from moot.trust.guard import Guard
from moot.trust.keyring import ApiKey, Keyring, api_key_id, enrolled
from moot.trust.keys import Jwk, Key, key_id, thumbprint
from moot.trust.policy import Policy
from moot.trust.rotation import Rotation
from moot.trust.rules import Rules
from moot.trust.tokens import Signer

# An agent's tokens last minutes. Those that the gateway's key signed last 30 days by default.
_AGENT_OVERLAP, _GATEWAY_OVERLAP = 3600, 30 * DAY
_MOST_KEYS = 32

Kind = Literal["agent", "guest", "vendor", "api-key", "certificate", "retiring", "revoked"]


class TrustRecord(msgspec.Struct, omit_defaults=True):
    """One fact about trust. It holds no secret."""

    kind: Kind
    id: str  # of a key, an API key (its hash) or a certificate; or a name that is revoked
    name: str = ""
    made: float = 0
    expires: float | None = None
    key: Jwk | None = None
    url: str = ""  # of a vendor's key set
    scopes: tuple[str, ...] = ()
    hosts: list[str] = []  # that an agent may have a certificate for

    @property
    def short_id(self) -> str:
        return api_key_id(self.id) if self.kind == "api-key" else self.id

    @property
    def stored_as(self) -> str:
        return f"{self.kind}/{digest([self.name, '' if self.kind == 'guest' else self.id])}"


class KeyringManager:
    """Keeps the keyring of its `guard` up to date, and stores changes to it.

    `is_opaque` tells the guard which agents choose their own skill, as external agents do.
    """

    def __init__(
        self,
        settings: Settings,
        database: Database,
        signer: Signer,
        *,
        is_opaque: Callable[[str], bool] | None = None,
    ) -> None:
        self.settings, self.signer = settings, signer
        self.audit = Audit(signer.name, database)
        self.guard = Guard(signer.name, Keyring(auth=settings.auth), is_opaque)
        self.guard.refresh = self._refresh
        self.rotation = Rotation(signer, self.guard, settings, self._announce)
        self.revocations = RevocationSync(self._read_revocations)
        self.records: list[TrustRecord] = []  # The state folder's keys are among them.
        self.trusted: dict[str, list[Jwk]] = {}  # The enrolled keys: all but guests' and vendors'.
        self.digest = ""
        self._database = database
        self._stored = Documents(database, f"trust/{signer.name}", TrustRecord)
        self._rules: Rules | None = None
        self._sets = KeySets(None, settings)
        self._folder: list[TrustRecord] | None = None
        ca = tls.mesh_ca(settings.folder) if uses_private_ca(signer.name, settings) else ""
        self._roots = ca, tls.client_roots(settings)
        self._reloading = asyncio.Lock()
        self._last_error = ""
        self._proofs_since, self._unproved = 0.0, list[str]()  # Only a gateway sets these.

    async def configure(self, rules: Rules | None, http: httpx.AsyncClient) -> None:
        if rules and self.settings.open:
            raise UsageError(
                "--open would let callers past [auth] and [policy] or [quotas]; remove one"
            )
        self._rules, self._sets = rules, KeySets(http, self.settings)
        await self.reload()

    async def reload(self) -> None:
        async with self._reloading:  # An older reading must not overwrite a newer.
            stored = [each.value async for each in self._stored.scan()]
            self.records = [*await asyncio.to_thread(self._read_folder), *stored]
            await self._read_more()
            self._build()

    async def _read_more(self) -> None:
        """A gateway reads the rest of what its keyring holds here."""

    async def _read_revocations(self) -> None:
        """Take up what a replica has revoked. This is much cheaper than a reload."""
        stored = [each.value async for each in self._stored.scan(after="revoked")]
        revoked = {each.id: each.made for each in stored if each.kind == "revoked"}
        if revoked != self.guard.keyring.revoked:
            await self.reload()

    async def fetch_key_sets(self, age: float | None = None) -> None:
        """Fetch the keys of outside issuers and of vendors, where they are older than `age`."""
        issuers = self._rules.issuers.values() if self._rules else ()
        urls = {each.url for each in self._valid("vendor") if each.url}
        await asyncio.gather(*(self._sets.refresh(each, age) for each in (*issuers, *urls)))
        self._build()

    def for_card(self, name: str) -> list[Jwk]:
        """Return the keys whose signature on the card of `name` counts."""
        keys = [*self.trusted.get(name, ())]
        for vendor in self._valid("vendor"):
            keys += [vendor.key] if vendor.key else self._sets.keys(vendor.url)
        revoked = self.guard.keyring.revoked
        return [key for key in keys if not (key_id(key) in revoked or thumbprint(key) in revoked)]

    async def add(self, *records: TrustRecord) -> None:
        for each in records:
            each.made = time.time()
            await self._stored.put(each.stored_as, each)
        await self.reload()
        await save_revocations(self._database, self.settings.folder, self.signer.name)

    async def remove(self, *records: TrustRecord) -> None:
        for each in records:
            await self._stored.delete(each.stored_as)
        await self.reload()

    async def enrol(self, name: str, key: Jwk) -> None:
        self.check_free(name, key)
        await self.add(TrustRecord("agent", key["kid"], name, key=key))

    async def succeed(self, name: str, old: str, new: Jwk) -> None:
        """Enrol the key that the key `old` vouches for, and set the end of the old one."""
        if old in self.guard.keyring.retiring or old == new["kid"]:
            raise Forbidden("A key that is being replaced cannot name another successor")
        self.check_free(name, new)
        ends = time.time() + (_GATEWAY_OVERLAP if name == GATEWAY else _AGENT_OVERLAP)
        kind: Kind = "agent" if name in self.trusted else "guest"
        hosts = [host for each in self.records if each.id == old for host in each.hosts]
        await self.add(
            TrustRecord(kind, new["kid"], name, key=new, hosts=hosts),
            TrustRecord("retiring", old, name, expires=ends),
        )
        detail = f"{old} gives way to {new['kid']}"
        await self.audit.change(Caller("agent", name), "rotate", agent=name, detail=detail)

    async def revoke(self, caller: Caller, what: str) -> list[TrustRecord]:
        """Revoke an id, or all that a name holds, and return the records that this ended.

        By then the revocation is in the audit trail, and no process can start a webhook against it.
        """
        await self.reload()
        held = list(self._valid("agent", "guest", "vendor", "api-key", "certificate"))
        ended = [each for each in held if what in (each.short_id, each.name)]
        ended += [e for e in held if e.kind in ("agent", "guest") and what == f"agent:{e.name}"]
        own = {key.kid for key in self.rotation.held()}
        valid = {each.id for each in held if each.name == self.signer.name}
        if not (own & valid) - {each.id for each in ended}:
            raise Forbidden(f"That would leave {self.signer.name} with no key; rotate it first")
        ids = dict.fromkeys([what, *(each.short_id for each in ended)])
        await self.add(*(TrustRecord("revoked", each) for each in ids))
        await self.audit.change(caller, "revoke", detail=" ".join(ids))
        await self.rotation.step()
        await asyncio.sleep(CONFIRM_AFTER)
        return ended

    def check_free(self, name: str, key: Jwk) -> None:
        keyring, kid = self.guard.keyring, key["kid"]
        if kid in keyring.revoked or not self._is_current(kid):
            raise Forbidden("That key has been revoked; `moot keys rotate` makes another")
        if any(each.id == kid and each.name != name for each in self._valid("agent")):
            raise Forbidden("That key belongs to another name")
        if len(keyring.keys.get(name, ())) >= _MOST_KEYS:
            raise Forbidden(f"{name} has {_MOST_KEYS} keys already; revoke some")

    def _is_current(self, kid: str) -> bool:
        return self.guard.keyring.retiring.get(kid, float("inf")) > time.time()

    def _valid(self, *kinds: Kind) -> Iterator[TrustRecord]:
        return (each for each in self.records if each.kind in kinds and self.is_valid(each))

    def is_valid(self, record: TrustRecord) -> bool:
        return record.short_id not in self.guard.keyring.revoked and self._is_current(record.id)

    def _read_folder(self) -> list[TrustRecord]:
        try:
            found = enrolled(self.settings.folder)
            found.setdefault(self.signer.name, []).extend(key.jwk for key in self.rotation.held())
        except UsageError as error:
            if self._folder is None:
                raise
            # Revocations must go on arriving, whatever someone has left in the folder.
            if str(error) != self._last_error:
                log.error("keeping the keys that were last read: %s", error)
            self._last_error = str(error)
            return self._folder
        keys = {(name, key["kid"]): key for name, own in found.items() for key in own}
        self._folder = [
            TrustRecord("agent", kid, name, key=key) for (name, kid), key in keys.items()
        ]
        return self._folder

    def _build(self) -> None:
        now, records = time.time(), self.records
        issuers, policy, quotas = self._rules or Rules({}, Policy(), [])
        is_closed = bool(self.settings.auth or self._rules or self._roots[1])
        revoked = {each.id: each.made for each in records if each.kind == "revoked"}
        retiring = {each.id: each.expires or 0 for each in records if each.kind == "retiring"}
        keys: dict[str, defaultdict[str, list[Jwk]]] = defaultdict(lambda: defaultdict(list))
        for each in records:
            is_valid = each.id not in revoked and retiring.get(each.id, now) >= now
            if each.key and is_valid and each.key not in keys[each.kind][each.name]:
                keys[each.kind][each.name].append(each.key)
        revoked_keys: dict[str, list[Jwk]] = {}
        for each in records:
            if each.key and each.kind == "agent" and each.id in revoked:
                revoked_keys.setdefault(each.name, []).append(each.key)
        former_keys: dict[str, list[Jwk]] = {}
        for each in records:
            if each.key and each.kind == "agent" and retiring.get(each.id, now) < now:
                former_keys.setdefault(each.name, []).append(each.key)
        self.trusted = dict(keys["agent"])
        guests = {} if is_closed else keys["guest"]
        keyring = Keyring(
            {**guests, **self.trusted},
            is_closed,
            sorted(guests.keys() - self.trusted.keys()),
            retiring,
            revoked,
            {
                each.id: ApiKey(each.name, each.scopes, each.made, each.expires)
                for each in records
                if each.kind == "api-key"
                and each.short_id not in revoked
                and (each.expires or now) >= now
            },
            issuers,
            {name: self._sets.keys(issuer) for name, issuer in issuers.items()},
            policy,
            *self._roots,
            revoked_keys=revoked_keys,
            revoked_api_keys={
                each.id: ApiKey(each.name, (), each.made, None)
                for each in records
                if each.kind == "api-key" and each.short_id in revoked
            },
            quotas=quotas,
            former_keys=former_keys,
            proof_lifetime=self.settings.proof_lifetime if is_closed else 0,
            proofs_since=self._proofs_since,
            unproved=self._unproved,
            local=serves_locally(self.settings),
        )
        if keyring != self.guard.keyring:
            self.guard.use(keyring)
            self.digest = digest(keyring)

    async def _refresh(self, issuer: str) -> None:
        if issuer:
            await self._sets.refresh(self.guard.keyring.issuers[issuer], 0)
            self._build()
        else:
            with suppress(Unavailable):
                await self.reload()

    async def _announce(self, old: Key, new: Jwk) -> None:
        with suppress(Forbidden):  # A replica was quicker, or the new key is revoked.
            await self.succeed(self.signer.name, old.kid, new)
