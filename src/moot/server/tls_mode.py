"""Decides whether a service uses TLS. Unless `tls` is set, a mesh does beyond loopback."""

from urllib.parse import urlsplit

from moot.protocol.errors import UsageError
from moot.server.address import check_url, is_loopback
from moot.settings import GATEWAY, GATEWAY_PORT, Settings
from moot.trust.tls import ca_path

_OPT_OUT = "set tls = false (MOOT_TLS=false) to let tokens cross the network unencrypted"


def serves_tls(name: str, settings: Settings) -> bool:
    """Return whether a service serves TLS, with any certificate."""
    return bool(settings.tls_cert) or is_private(name, settings)


def is_private(name: str, settings: Settings) -> bool:
    """Return whether a service serves a certificate from the mesh's private CA."""
    if settings.tls or settings.tls_cert:
        return settings.tls or (settings.mtls and not settings.client_ca)
    if settings.mtls or settings.client_ca:
        return True
    if settings.tls is False:
        return False
    is_exposed = not is_loopback(settings.host)
    if name == GATEWAY:
        return is_exposed and settings.auth and not _is_behind_proxy(settings)
    if settings.join and ca_path(settings.folder).exists():
        return is_exposed or settings.join.startswith("https:")
    return is_exposed and _joins_closed_from_afar(settings)


def uses_private_ca(name: str, settings: Settings) -> bool:
    """Return whether a service needs the private CA, for itself or for its agents.

    A gateway that serves no certificate of that CA still signs those of agents on other hosts.
    """
    if is_private(name, settings):
        return True
    if settings.join:
        return ca_path(settings.folder).exists()
    is_reached = not is_loopback(settings.host) or settings.public_url or settings.trusted_proxies
    return name == GATEWAY and settings.tls is None and settings.auth and bool(is_reached)


def is_cleartext(url: str) -> bool:
    """Return whether a request to this URL would cross the network unencrypted."""
    parts = urlsplit(url)
    return parts.scheme == "http" and not is_loopback(parts.hostname or "")


def check_urls(name: str, settings: Settings) -> None:
    """Raise UsageError at an `http` URL that would defeat the default."""
    if settings.tls is not None:
        return
    if _joins_closed_from_afar(settings) and is_cleartext(settings.join):
        raise UsageError(f"--join must begin with https:// beyond loopback; or {_OPT_OUT}")
    is_default = not (settings.mtls or settings.client_ca) and is_private(name, settings)
    if is_default and settings.public_url.lower().startswith("http:"):
        raise UsageError(
            f"this service uses TLS, so --public-url must begin with https://; or {_OPT_OUT}"
        )


def _joins_closed_from_afar(settings: Settings) -> bool:
    if not settings.join or (settings.open and not settings.auth):
        return False
    return not is_loopback(urlsplit(check_url(settings.join, "--join")).hostname or "")


def _is_behind_proxy(settings: Settings) -> bool:
    """Callers and remote agents then reach the proxy, and TLS is the proxy's job."""
    if settings.trusted_proxies or not settings.public_url:
        return bool(settings.trusted_proxies)
    public = urlsplit(check_url(settings.public_url, "--public-url"))
    port = public.port or (443 if public.scheme == "https" else 80)
    return port != (GATEWAY_PORT if settings.port is None else settings.port)
