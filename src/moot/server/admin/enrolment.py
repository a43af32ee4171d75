"""Enrols the key of an agent on another host, and gets its certificate signed."""

import asyncio
import ssl
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct

from moot._utils import backoff
from moot.client.credentials import static
from moot.client.transports.pool import open_http
from moot.mesh.registry_client import RegistryClient
from moot.protocol.codec import digest
from moot.protocol.errors import (
    A2AError,
    Retryable,
    Unauthenticated,
    Unreachable,
    Untrusted,
    UsageError,
)
from moot.server.address import check_url
from moot.server.admin.routes import Certificate
from moot.server.tls_mode import check_urls
from moot.settings import GATEWAY, Settings
from moot.telemetry import log
from moot.trust import tls
from moot.trust.authority import signing_request
from moot.trust.invites import Invite
from moot.trust.keyring import Keyring, enrol
from moot.trust.keys import Jwk, Key, write_private
from moot.trust.tokens import Signer, verified_claims

T = TypeVar("T")
KEYRING_AUDIENCE = "moot:keyring"


class Application(Struct):
    """A request to enrol a key, signed with an invite."""

    token: str


class SignedKeyring(Struct):
    """The keyring, signed by each gateway key so that an agent which missed a rotation follows."""

    tokens: list[str]

    def verified(self, keys: list[Jwk]) -> Keyring | None:
        for token in self.tokens:
            with suppress(Unauthenticated, LookupError, msgspec.ValidationError):
                claims = verified_claims(token, Keyring({GATEWAY: keys}), [KEYRING_AUDIENCE])
                return msgspec.convert(claims["keyring"], Keyring)
        return None


class CertificateRequest(Struct):
    """An agent's request for a TLS certificate."""

    request: str
    hosts: list[str]


class Successor(Struct):
    """The key that is to replace an agent's present one."""

    key: Jwk


def keyring_path(settings: Settings, name: str) -> Path:
    return settings.folder / "joined" / f"{name}-{digest(settings.join.rstrip('/'))[:12]}.json"


async def accept_invite(name: str, key: Key, settings: Settings) -> None:
    """Use the invite, unless that has been done: it may stay in the environment for good."""
    invite, used = Invite.read(settings.invite), settings.folder / "joined" / f"{name}.invite"
    if not settings.join:
        raise UsageError("--invite needs --join, with the gateway's URL")
    if invite.name != name:
        raise UsageError(f"the invite is for {invite.name}, not {name}; run `moot invite {name}`")
    if used.exists() and used.read_text() == invite.key.kid:
        return
    url, context = check_url(settings.join, "--join"), tls.client_context(settings)
    ca = ssl.DER_cert_to_PEM_cert(invite.ca) if invite.ca else ""
    check_urls(name, settings)
    # A gateway behind a proxy has a CA for its agents, though its own port may be plain.
    hint = "; if the gateway uses TLS, its URL begins with https://"
    advice = hint if ca and not url.startswith("https:") else ""
    context.trust(ca)
    async with open_http(settings, tls=context) as http:
        registry, application = RegistryClient(http, url), Application(invite.application(key.jwk))
        signed = await _retry(
            lambda: registry.request("POST", "/registry/enrol", SignedKeyring, application),
            "cannot use the invite",
            settings,
            advice,
        )
    keyring = signed.verified([invite.gateway])
    if keyring is None or keyring.find(name, key.kid) is None:
        raise UsageError(f"{url} is not the gateway that made the invite, or a clock is far out")
    if ca:
        tls.keep_ca(settings.folder, ca)
        tls.Issued(settings.folder, name).path.unlink(missing_ok=True)  # It may be revoked.
    with suppress(UsageError):  # The keyring below holds the gateway's key too.
        enrol(settings.folder, GATEWAY, [invite.gateway])
    write_private(keyring_path(settings, name), msgspec.json.encode(keyring))
    write_private(used, invite.key.kid.encode())
    log.info("enrolled as %s; the invite is no longer needed", name)


async def certify(
    signer: Signer, settings: Settings, key: Key, hosts: list[str]
) -> tuple[str, str]:
    asked, context = CertificateRequest(signing_request(key), hosts), tls.client_context(settings)
    context.trust(tls.mesh_ca(settings.folder))
    # A pool of its own: this connection shows no certificate, so it is no good for anything else.
    async with open_http(settings, tls=context) as http:
        registry = RegistryClient(
            http, settings.join, static({"authorization": signer.header(GATEWAY)})
        )
        got = await _retry(
            lambda: registry.request("POST", "/registry/certificate", Certificate, asked),
            "cannot get a TLS certificate from the gateway",
            settings,
        )
    return got.certificate, got.ca


def how_to_trust(error: Untrusted) -> str:
    """Return the advice to add to an error about the gateway's certificate."""
    if "certificate is not valid for" in str(error):
        return "; join by a name that it has, or give the gateway this URL as --public-url"
    return "; join with a new invite, or give the gateway's CA (its tls/ca.crt) as --tls-ca"


async def _retry(
    attempt: Callable[[], Awaitable[T]], failure: str, settings: Settings, advice: str = ""
) -> T:
    """The gateway may be starting at the same moment."""
    loop, waits = asyncio.get_running_loop(), backoff.delays(0.1, 2)
    give_up = loop.time() + settings.reconnect_timeout
    while True:
        try:
            return await attempt()
        except A2AError as error:
            is_lasting = not isinstance(error, Retryable) or isinstance(error, Untrusted)
            # A TLS port hangs up on plain HTTP, which waiting does not mend.
            is_lasting |= bool(advice) and not isinstance(error, Unreachable)
            if isinstance(error, Untrusted):
                advice = how_to_trust(error)
            if is_lasting or loop.time() > give_up:
                raise UsageError(
                    f"{failure}: {error}{advice}", is_transient=not is_lasting
                ) from None
        await asyncio.sleep(next(waits))
