"""Keeps an agent in its mesh: registers it, renews its lease and fetches the keyring."""

import asyncio
from collections.abc import Callable, Collection
from contextlib import suppress
from urllib.parse import urlsplit

import httpx
import msgspec

from moot.client.credentials import static
from moot.mesh.registry_client import Registration, RegistryClient
from moot.protocol.codec import digest, dumps, loads
from moot.protocol.errors import (
    A2AError,
    MootError,
    Retryable,
    Revoked,
    Unauthenticated,
    Unavailable,
    Untrusted,
    UsageError,
)
from moot.server.address import check_url, is_loopback
from moot.server.admin import revocations
from moot.server.admin.enrolment import SignedKeyring, Successor, how_to_trust, keyring_path
from moot.server.cards import Published
from moot.settings import GATEWAY, Settings
from moot.telemetry import log
from moot.trust import tls
from moot.trust.guard import Guard
from moot.trust.keyring import Keyring, enrolled
from moot.trust.keys import Jwk, Key, key_path, write_private
from moot.trust.policy import Policy
from moot.trust.rotation import Rotation
from moot.trust.rules import Rules
from moot.trust.tokens import Signer

_RETRY = 1.0


class Membership:
    """Registers one agent with its gateway, and applies the mesh's keyring to its guard.

    The last keyring is kept on disk, so callers are known even while the gateway is down.
    """

    def __init__(
        self,
        http: httpx.AsyncClient,
        signer: Signer,
        guard: Guard,
        settings: Settings,
        instance: str,
    ) -> None:
        async def credentials() -> dict[str, str]:
            return {"authorization": signer.header(GATEWAY)}

        self.registry = RegistryClient(http, check_url(settings.join, "--join"), credentials)
        self._signer, self._guard = signer, guard
        self._http, self._settings = http, settings
        self._rotation = Rotation(signer, guard, settings, self._announce)
        self._path = keyring_path(settings, signer.name)
        self._expulsion = self._path.with_suffix(".revoked")
        self._instance = instance
        self.revocations = revocations.RevocationSync(self._read_revocations)
        self._last_error = self._unreachable = ""
        self.public_url = ""  # this agent's, at its gateway, once that has said
        self.has_tried = False  # to register; it may have failed
        self._fetching = asyncio.Lock()
        self._keyring: Keyring | None = None
        self._is_fresh = False  # The keyring is from the gateway, and not only from the disk.
        self._skills: Collection[str] = ()
        with suppress(OSError, msgspec.DecodeError):
            self._keyring = msgspec.json.decode(self._path.read_bytes(), type=Keyring)
            guard.expelled = self._expulsion.exists()
        self.apply()
        guard.refresh, guard.insists = self.refresh, settings.auth

    def apply(self) -> None:
        """Until the gateway has said that its mesh is open, this agent is closed."""
        settings = self._settings
        keyring = self._keyring or Keyring(enrolled(settings.folder), auth=not settings.open)
        roots = keyring.client_ca + tls.client_roots(settings)
        exposed = not (is_loopback(settings.host) or settings.open)
        is_closed = keyring.auth or settings.auth or exposed or bool(roots)
        policy = self._checked(keyring.policy)
        own = msgspec.structs.replace(keyring, auth=is_closed, client_ca=roots, policy=policy)
        self._guard.use(own)
        self._guard.waiting = self._keyring is None and is_closed

    def check_policy(self, skills: Collection[str], written: Rules | None) -> None:
        """Stop the start if the gateway's policy leaves open what was meant to be closed."""
        self._skills = skills
        if self._keyring and self._is_fresh:
            policy = self._keyring.policy
            if mistake := policy.misspelling(self._signer.name, skills):
                raise mistake
            if written and written.policy != policy and policy == Policy():
                raise UsageError(
                    "moot.toml has a [policy], but it is the gateway's that holds, and that has "
                    "none; start the gateway with --config"
                )
            if written and written.quotas and not self._keyring.quotas:
                raise UsageError(
                    "moot.toml has [quotas], but it is the gateway's that hold, and that has "
                    "none; start the gateway with --config"
                )
        self.apply()

    def _checked(self, policy: Policy) -> Policy:
        """A mistake that arrives while the agent runs is too late to stop its start."""
        name = self._signer.name
        if mistake := policy.misspelling(name, self._skills):
            log.error("closing the skills that the policy does not name: %s", mistake)
            return policy.closing_unnamed_skills(name)
        return policy

    async def refresh(self, issuer: str | None = None) -> None:
        """Fetch the keyring.

        Given an issuer (empty for Moot's own), the gateway first refreshes its own keys.
        """
        with suppress(MootError, TimeoutError):
            async with asyncio.timeout(self._settings.connect_timeout):
                await self._fetch_keyring(issuer)

    async def _read_revocations(self) -> None:
        with suppress(MootError, TimeoutError):
            async with asyncio.timeout(self._settings.connect_timeout):
                latest = await self.registry.request("GET", revocations.PATH, str)
                if latest != digest(self._guard.keyring.revoked):
                    await self._fetch_keyring()
                if latest == digest(self._guard.keyring.revoked):
                    return
        raise Unavailable("the gateway has not said what is revoked")

    async def _fetch_keyring(self, issuer: str | None = None) -> None:
        async with self._fetching:  # An older answer must not overwrite a newer.
            query = "" if issuer is None else f"?issuer={issuer}"
            signed = await self._ask(f"/registry/keyring{query}")
            keyring = signed.verified(await self._gateway_keys())
            if keyring is None:
                raise UsageError(
                    "the gateway's key is not the one that this agent trusts, or a clock is far "
                    "out; if the key was replaced, join again with a new invite"
                )
            self._is_fresh = True
            if keyring != self._keyring:
                self._keyring = keyring
                self.apply()
                with suppress(OSError, UsageError):
                    await asyncio.to_thread(write_private, self._path, dumps(keyring))
            if self._guard.expelled:
                self._guard.expelled = False
                with suppress(OSError):
                    self._expulsion.unlink()

    async def _ask(self, path: str) -> SignedKeyring:
        """After a rotation while this agent was stopped, the gateway knows only its older key."""
        try:
            return await self.registry.request("GET", path, SignedKeyring)
        except Unauthenticated as refusal:
            for key in self._rotation.held():
                if key.kid != self._signer.key.kid:
                    with suppress(Unauthenticated):
                        signed = await self._as(key).request("GET", path, SignedKeyring)
                        self._signer.use(key)
                        return signed
            if isinstance(refusal, Revoked) and not self._guard.expelled:
                self._expel()
            raise

    def _expel(self) -> None:
        """It would hear of no later revocation, and so go on serving callers who are shut out."""
        self._guard.expelled = True
        with suppress(OSError, UsageError):  # The gateway may be down at the next start.
            write_private(self._expulsion, b"")

    async def _gateway_keys(self) -> list[Jwk]:
        folder, last = self._settings.folder, self._keyring
        known = enrolled(folder).get(GATEWAY, [])
        if last is not None:
            ended = last.revoked.keys() | last.retiring.keys()
            return last.keys.get(GATEWAY, []) + [key for key in known if key["kid"] not in ended]
        # With no key pinned, the first answer is believed where nobody can stand in between.
        url = urlsplit(self.registry.url)
        is_safe = url.scheme == "https" or is_loopback(url.hostname or "") or self._settings.open
        if is_safe and (not known or key_path(folder, GATEWAY).exists()):
            return known + await self.registry.gateway_keys()
        return known

    async def keep(
        self,
        store: str,
        describe: Callable[[], tuple[str, Published]],
        unlisted: dict[str, list[str]],
    ) -> None:
        """Stay registered. `describe` gives this instance's URL and its card."""
        registered = ""
        while True:
            url, card = describe()
            outbound = self._settings.outbound
            registration = Registration(
                "" if outbound else url, store, card.etag, outbound=outbound
            )
            if registered != card.etag:
                registration.card, registration.key = loads(card.body), self._signer.key.jwk
                registration.unlisted = unlisted
            wait = _RETRY
            try:
                async with asyncio.timeout(self._settings.connect_timeout):
                    lease = await self.registry.register(
                        self._signer.name, self._instance, registration
                    )
                    if lease.url:
                        self.public_url = f"{lease.url}/agents/{self._signer.name}"
                    is_same = self._keyring is not None and lease.keyring == digest(self._keyring)
                    if self._guard.expelled or not is_same:
                        await self._fetch_keyring()
                if lease.seconds and (self._last_error or not registered):
                    log.info("registered with the gateway at %s", self.registry.url)
                self._report_unreachable(lease.unreachable)
                is_renewal = registration.card is None
                registered, self._last_error = card.etag if lease.seconds else "", ""
                # The keyring may just have changed the card, by opening or closing the agent.
                is_current = registered == describe()[1].etag
                wait = min(lease.seconds / 4, self._settings.trust_refresh)
                if not (is_current and is_renewal):  # The first renewal has the gateway call back.
                    wait = 0.05
            except (MootError, TimeoutError) as error:
                self._report(error)
                if not isinstance(error, Retryable | TimeoutError):
                    await self.refresh()  # Revocations matter even to an agent that is not listed.
            self.has_tried = True
            await asyncio.sleep(wait)

    def _report(self, error: Exception) -> None:
        reason = str(error) or "it did not answer in time"
        if isinstance(error, Unauthenticated):
            reason = f"this agent's key is not enrolled there; see `moot invite` ({reason})"
        elif isinstance(error, Untrusted):
            reason += how_to_trust(error)
        if reason != self._last_error:
            log.warning("cannot register with the gateway, and will keep trying: %s", reason)
        self._last_error = reason

    def _report_unreachable(self, reason: str) -> None:
        if reason and not self._unreachable:
            advice = "open that port, correct --public-url, or add --outbound to need no port"
            advice = "" if self._settings.outbound else f"; {advice}"
            log.warning("the gateway cannot reach this agent (%s)%s", reason, advice)
        elif self._unreachable and not reason:
            log.info("the gateway can reach this agent")
        self._unreachable = reason

    async def rotate(self) -> None:
        with suppress(A2AError):  # It is tried again, and the old key serves meanwhile.
            await self._rotation.step()

    async def _announce(self, old: Key, new: Jwk) -> None:
        await self._as(old).request("POST", "/registry/successor", object, Successor(new))
        await self.refresh()

    def _as(self, key: Key) -> RegistryClient:
        header = Signer(self._signer.name, key).header(GATEWAY)
        credentials = static({"authorization": header})
        return RegistryClient(self._http, self.registry.url, credentials)

    async def leave(self) -> None:
        with suppress(A2AError, TimeoutError):
            async with asyncio.timeout(1):
                await self.registry.leave(self._signer.name, self._instance)
