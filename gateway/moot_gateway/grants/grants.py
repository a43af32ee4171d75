"""Gives agents their users' tokens, and takes each request for a grant from its link to its end."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from datetime import UTC, datetime
from importlib import import_module
from typing import TYPE_CHECKING

from msgspec.structs import replace

from moot._utils.clock import micros_now
from moot.mesh.grants import Access, GrantInfo, Rejection, expired, host_of, why_no_user
from moot.protocol.errors import NotFound, UnsupportedOperation
from moot.server.address import Addresses
from moot.server.admin.keyring_manager import TrustRecord
from moot.settings import Settings
from moot.store.database import Database
from moot.trust import delegation
from moot.trust.callers import NO_PROOF, Caller, Proof
from moot.trust.keys import Key
from moot_gateway.grants.encrypted import EncryptedDocuments
from moot_gateway.grants.models import Consent, ConsentFailed, Grant, Target, Waiter, user_prefix
from moot_gateway.grants.wakes import Wakes
from moot_gateway.mesh_keyring import MeshKeyring

if TYPE_CHECKING:
    from moot_gateway.grants.oauth import OAuthClient

_REMEMBERED = 8
_KEPT = 7 * 86_400  # seconds after its end for which a task can learn how a consent went


class Grants:
    """Its methods raise Unavailable while the store or an issuer is down."""

    def __init__(
        self,
        database: Database,
        keyring: MeshKeyring,
        addresses: Addresses,
        settings: Settings,
        is_recent: Callable[[delegation.Chain], Awaitable[bool]],
    ) -> None:
        self._database, self._keyring, self._is_recent = database, keyring, is_recent
        self._addresses, self._settings = addresses, settings
        self._grants = EncryptedDocuments(database, "grants", Grant, self._keys)
        self._consents = EncryptedDocuments(database, "grant-consents", Consent, self._keys)
        self._client: OAuthClient | None = None
        self._encrypted_with = ""
        self.wakes = Wakes(database)

    async def why_refused(
        self, caller: Caller, proof: Proof, server: str, *, is_new_work: bool = True
    ) -> str:
        """Return why a caller may not use its user's grant, or nothing if it may.

        Following or cancelling a task is not new work, and is allowed however old the request is.
        """
        if problem := why_no_user(caller, server):
            return problem
        if not caller.is_agent or proof is NO_PROOF:  # The gateway's own calls have no proof.
            return ""
        if not (self._keyring.guard.closed and proof.chain):
            return (
                "An agent uses a user's grant only with proof that it works for them, "
                "which takes a gateway that is started by `moot up` or with --auth"
            )
        chain = delegation.read(proof.chain, self._keyring.guard.keyring)
        if chain.first.is_declared:
            cause = "only an agent's word says whose request this is"
        elif is_new_work and not await self._is_recent(chain):
            cause = "the user's request ended too long ago (grant_grace)"
        else:
            return ""
        return f"The user's grant cannot be used, because {cause}; the user must send it again"

    async def access(
        self,
        target: Target,
        waiters: Sequence[Waiter] = (),
        *,
        consent: str = "",
        declines: bool = False,
        rejection: Rejection | None = None,
    ) -> Access:
        """Return the user's token or, failing that, what to wait for.

        Args:
            target: Whose token is wanted, for which agent and which server.
            waiters: The tasks to wake after consent. With none, the user is not asked.
            consent: The consent that an earlier call gave, if it is still being waited for.
            declines: Whether the user has refused that consent.
            rejection: A token that the server has just refused.
        """
        grant = await self.get(target.id)
        current = grant.consent if grant else ""
        if consent.startswith(target.id):
            if declines:
                await self._settle(target, _refused(target), only=consent)
            asked = await self._consents.get(consent)
            if asked is None or (asked.state != "granted" and current in ("", asked.replaces)):
                return self._standing(target, consent, asked)
        if grant is not None:
            try:
                token = await (await self._oauth()).token(target, rejection)
            except ConsentFailed as error:
                return Access(refusal=f"The grant for {host_of(target.server)} failed: {error}")
            if token:
                # A revocation will need the client's current secret, which is in the target.
                tokens = (*(each for each in grant.tokens if each != token), token)[-_REMEMBERED:]
                if (latest := replace(grant, target=target, tokens=tokens)) != grant:
                    await self._grants.swap(target.id, grant, latest)
                return Access(token, tokens[:-1], current)
        if not waiters:
            return Access()
        return await self.ask(target, waiters, rejection, replaces=current)

    async def ask(
        self,
        target: Target,
        waiters: Sequence[Waiter],
        rejection: Rejection | None = None,
        *,
        replaces: str | None = None,
    ) -> Access:
        """Make a link at which the user can give a grant, in place of any that they have.

        It expires after `consent_timeout`.
        `replaces` names the grant that would not do, so that one given meanwhile is used.
        """
        if replaces is None:
            replaces = grant.consent if (grant := await self.get(target.id)) else ""
        consent, lifetime = target.id + secrets.token_hex(16), self._settings.consent_timeout
        until, challenge = micros_now() + int(lifetime * 1e6), rejection and rejection.challenge
        asked = Consent(target, tuple(waiters), until, replaces, challenge or {})
        await self._consents.put(consent, asked, lifetime + _KEPT)
        return self._standing(target, consent, asked)

    async def consent_of(self, user: str, consent: str) -> Consent:
        """Raise NotFound unless it is this user's. Nobody else learns that it exists."""
        asked = await self._consents.get(consent)
        if asked is None or asked.target.user != user:
            raise NotFound("This link was made for someone else, or has expired")
        return asked

    async def start(self, user: str, consent: str, gateway: str, session: str) -> str:
        """Return the issuer's page, or nothing if the consent has failed already."""
        asked, client = await self._pending(user, consent), await self._oauth()
        try:
            return await client.start(asked.target, asked.challenge, gateway, consent + session)
        except ConsentFailed as error:
            await self._settle(asked.target, _failed(asked.target, error))
            return ""

    async def finish(self, user: str, consent: str, callback: str, session: str) -> None:
        """Settle a consent with the issuer's answer, and wake the tasks that wait for it."""
        target = (await self._pending(user, consent)).target
        try:
            await (await self._oauth()).finish(target, callback, consent + session)
        except ConsentFailed as error:
            await self._settle(target, _failed(target, error))
        else:
            old = await self.get(target.id)
            serial = old.serial if old else f"grant:{secrets.token_hex(8)}"
            grant = Grant(target, consent, datetime.now(UTC), serial, old.tokens if old else ())
            async for _, asked in self._open_consents(target):
                await self.wakes.add(asked.waiters, is_early=True)
            await self._grants.put(target.id, grant)
            await self._settle(target, "")

    async def decline(self, user: str, consent: str) -> None:
        target = (await self._pending(user, consent)).target
        await self._settle(target, _refused(target))

    async def listed(self, user: str = "") -> list[GrantInfo]:
        """Return a user's grants or, with no user, everyone's."""
        found = []
        async for key, grant in self._grants.scan(user_prefix(user) if user else ""):
            if grant and not self._is_revoked(grant) and user in ("", grant.target.user):
                target = grant.target
                status = await (await self._oauth()).status(target)
                server = host_of(target.server)
                found.append(
                    GrantInfo(key, target.user, target.agent, server, grant.granted, *status)
                )
        return found

    async def get(self, grant_id: str) -> Grant | None:
        grant = await self._grants.get(grant_id)
        return None if grant is None or self._is_revoked(grant) else grant

    async def revoke(self, grant: Grant) -> bool:
        """Forget a grant, and return whether its issuer has revoked it too."""
        at_issuer = await (await self._oauth()).revoke(grant.target)
        await self._keyring.add(TrustRecord("revoked", grant.serial))
        await self._grants.delete(grant.target.id)
        return at_issuer

    async def erase(self, user: str) -> None:
        prefix, had_any = user_prefix(user), False
        async for key, _ in self._consents.scan(prefix):
            had_any = True
            await self._consents.delete(key)
        async for key, grant in self._grants.scan(prefix):
            had_any = True
            await (self.revoke(grant) if grant else self._grants.delete(key))
        if had_any:
            await (await self._oauth()).erase(user)

    async def follow_rotation(self) -> None:
        """Encrypt the grants again when the gateway has moved to a new key."""
        kid = self._keyring.signer.key.kid
        if kid != self._encrypted_with:
            if await self._grants.has_other_keys():
                await (await self._oauth()).encrypt_again()
                await self._grants.encrypt_again()
            self._encrypted_with = kid

    def _is_revoked(self, grant: Grant) -> bool:
        """A backup can bring a grant back, but the state folder remembers its revocation."""
        return grant.serial in self._keyring.guard.keyring.revoked

    async def _pending(self, user: str, consent: str) -> Consent:
        asked = await self.consent_of(user, consent)
        if asked.state != "pending":
            raise UnsupportedOperation("This link has been used")
        if asked.until <= micros_now():
            raise UnsupportedOperation("This link has expired")
        return asked

    def _standing(self, target: Target, consent: str, asked: Consent | None) -> Access:
        if asked is not None and asked.state == "refused":
            return Access(refusal=asked.reason)
        if asked is None or asked.until <= micros_now():
            return expired(target.server)
        url = f"{self._addresses.advertised().url}/console#/consent/{consent}"
        return Access(consent=consent, url=url, until=asked.until)

    async def _settle(self, target: Target, refusal: str, only: str = "") -> None:
        """One answer holds for all of the user's tasks that wait for the same grant."""
        async for key, asked in self._open_consents(target):
            if only in ("", key):
                await self.wakes.add(asked.waiters, is_early=True)
                ended = replace(asked, state="refused" if refusal else "granted", reason=refusal)
                await self._consents.swap(key, asked, ended, _KEPT)
                await self.wakes.add(asked.waiters)

    async def _open_consents(self, target: Target) -> AsyncIterator[tuple[str, Consent]]:
        async for key, asked in self._consents.scan(target.id):
            if asked and asked.state == "pending" and asked.until > micros_now():
                yield key, asked

    async def _oauth(self) -> "OAuthClient":
        if self._client is None:
            module = await asyncio.to_thread(import_module, "moot_gateway.grants.oauth")
            self._client = module.OAuthClient(self._database, self._keys, self._settings)
        assert self._client is not None
        return self._client

    def _keys(self) -> list[Key]:
        return [self._keyring.signer.key, *self._keyring.rotation.held()]


def _refused(target: Target) -> str:
    return f"Consent to act at {host_of(target.server)} was refused"


def _failed(target: Target, error: ConsentFailed) -> str:
    failure = f"Consent to act at {host_of(target.server)} failed: {error}"
    return _refused(target) if error.is_refusal else failure
