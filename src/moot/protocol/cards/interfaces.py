"""Finds where a card says its agent listens, and what it speaks there."""

import re
from collections.abc import Iterator
from urllib.parse import urljoin, urlsplit

from moot.protocol.cards.fields import Fields, as_text, fold, shown
from moot.protocol.cards.model import CARD_PATH, GRPC, JSONRPC, OLD_CARD_PATH, REST, Interface
from moot.protocol.errors import BadCard

_URL_KEYS = (
    *("url", "a2aUrl", "a2aEndpoint", "endpoint", "endpointUrl", "serviceUrl", "serviceEndpoint"),
    *("rpcUrl", "jsonRpcUrl", "agentUrl", "serverUrl", "apiUrl", "baseUrl", "uri", "address"),
)
_LIST_KEYS = ("additionalInterfaces", "interfaces", "endpoints", "transports", "services", "a2a")
_BINDINGS = {
    JSONRPC: re.compile(r"(a2a)?(https?)?(json)?rpc(v?20?)?(over)?(https?)?(sse)?|a2a|https?"),
    REST: re.compile(r"(a2a)?((https?)?(json|rest|restful)(api)?(https?|json|rest)?)"),
    GRPC: re.compile(r"(a2a)?grpcs?"),
}
_HOST = re.compile(r"(localhost|[\w-]+(\.[\w-]+)+|\[[0-9a-f:]+\]|[\w-]+(?=:\d))(:\d+)?(/.*)?", re.I)
_VERSION = re.compile(r"(?:a2a)?\W*v?([0-9])(?:\.([0-9]{1,2}))?(?![0-9])", re.I)
_LOOPBACK = re.compile(r"localhost|127\.|0\.0\.0\.0|\[::1?\]")

# The fields that a card for both versions repeats for 0.3 clients.
V03_FIELDS = ("url", "preferredTransport", "additionalInterfaces", "protocolVersion")


def read_interfaces(card: Fields, source: str) -> list[Interface]:
    """The card's interfaces, best first. `source` is where it was fetched, if it was."""
    stated = card.values.get("protocolVersion") or card.values.get("protocol_version")
    version = as_text(stated or card.values.get("protocolVersions"))
    listed = card.objects("supportedInterfaces", key="protocolBinding", bare="url")
    base = source or as_text(card.values.get("url"))
    found = [each for entry in listed if (each := _listed(entry, version, base))]
    if not _callable(found):
        found += _older(card, source)
    if not found:
        reasons = [warning for warning in card.warnings if warning.endswith("; left out")]
        if reasons:
            raise BadCard(f"the card has no usable endpoint: {reasons[0].rpartition(';')[0]}")
        raise BadCard("the card names no endpoint: it needs a url in supportedInterfaces")
    if not _callable(found):
        card.warn("supportedInterfaces", f"none is {JSONRPC}, {REST} or {GRPC}, which Moot calls")
    unique = {(i.url, i.protocol_binding, i.protocol_version, i.tenant): i for i in found}
    return list(unique.values())


def _callable(interfaces: list[Interface]) -> bool:
    return any(interface.protocol_binding in _BINDINGS for interface in interfaces)


def _listed(entry: Fields, card_version: str, base: str) -> Interface | None:
    address = entry.text(*_URL_KEYS)
    binding = _binding(
        entry, address, "protocolBinding", "transport", "binding", "protocol", "type"
    )
    likely = card_version or ("0.3" if entry.has("transport") else "1.0")
    version = _version(entry, likely)
    url, tenant = _url(entry, address, binding, base), entry.text("tenant")
    entry.finish()
    return Interface(url, binding, version, tenant) if url else None


def _older(card: Fields, source: str) -> Iterator[Interface]:
    """The interfaces of a card in 0.3's shape, or in a shape of its vendor's own."""
    if not card.has(*_URL_KEYS, *_LIST_KEYS):
        return
    version = _version(card, "0.3")
    if version != "0.3":
        card.warn("supportedInterfaces", f"missing from a {version} card; made from older fields")
    main = ""
    if address := card.text(*_URL_KEYS):
        binding = _binding(card, address, "preferredTransport", "transport", "protocolBinding")
        if main := _url(card, address, binding, source):
            yield Interface(main, binding, version)
    # Beside a main URL, a vendor's own list is as likely to name its documentation.
    keys = _LIST_KEYS[:2] if main else _LIST_KEYS
    for entry in card.objects(*keys, key="transport", bare="url"):
        address = entry.text(*_URL_KEYS)
        binding = _binding(
            entry, address, "transport", "protocolBinding", "protocol", "type", "name"
        )
        own = _version(entry, version) if entry.has("protocolVersion") else version
        if url := _url(entry, address, binding, main or source):
            yield Interface(url, binding, own)


def _binding(entry: Fields, address: str, name: str, *others: str) -> str:
    written = entry.text(name, *others).strip()
    if not written:
        guess = GRPC if address.lower().startswith("grpc") else JSONRPC
        if (name, guess) != ("preferredTransport", JSONRPC):  # 0.3's own default
            entry.warn(name, f"missing; assumed {guess}")
        return guess
    meant = next((key for key, form in _BINDINGS.items() if form.fullmatch(fold(written))), written)
    if meant != written:
        entry.warn(name, f"{shown(written)} read as {meant}")
    return meant


def _version(entry: Fields, likely: str) -> str:
    written = entry.text("protocolVersion", "protocolVersions", "a2aVersion")
    number = _VERSION.match(written or likely)
    major, minor = (int(number[1]), int(number[2] or 0)) if number else (0, 3)
    # Agents older than 0.3 are called as 0.3: from 0.2 on, the wire form is the same.
    version = f"{major}.{minor}" if major else "0.3"
    if not written:
        entry.warn("protocolVersion", f"missing; assumed {version}")
    elif not re.fullmatch(rf"{re.escape(version)}(\.\d+)?", written):
        entry.warn("protocolVersion", f"{shown(written)} read as {version}")
    return version


def _url(entry: Fields, written: str, binding: str, base: str) -> str:
    try:
        url = _repaired(written.strip(), binding, base)
    except ValueError as error:
        entry.warn("url", f"{error if type(error) is _Unusable else 'not a valid URL'}; left out")
        return ""
    if url != written:
        entry.warn("url", f"repaired to {shown(url)}")
    return url


class _Unusable(ValueError):
    """Why an address cannot be repaired. It never repeats the address, which may hold a secret."""


def _repaired(url: str, binding: str, base: str) -> str:
    url = url.removeprefix("POST ")
    if not url:
        raise _Unusable("missing")
    if binding not in _BINDINGS:
        return url
    url = _checked(url)
    if binding == GRPC and url.startswith("dns:"):
        return url
    if "://" in url:
        return _absolute(url, binding, base)
    if not _HOST.fullmatch(url):
        if not base.lower().startswith(("http://", "https://")):
            raise _Unusable("is relative, and the card was not fetched from a URL")
        return _absolute(urljoin(base, url), binding, base)
    if binding == GRPC:
        return _absolute(f"grpc://{url}", binding, base).removeprefix("grpc://")
    return _absolute(f"{'http' if _LOOPBACK.match(url) else 'https'}://{url}", binding, base)


def _absolute(url: str, binding: str, base: str) -> str:
    parts = urlsplit(url)
    schemes = ("http", "https", "grpc", "grpcs") if binding == GRPC else ("http", "https")
    if parts.scheme not in schemes or not parts.hostname or parts.port == 0:
        raise _Unusable(f"not an address at which {binding} can be reached")
    host = parts.netloc.rpartition("@")[2]
    # A server that wrote down its bind address is found where its card was.
    if parts.hostname in ("0.0.0.0", "::"):
        real = urlsplit(base).hostname or ""
        real = "localhost" if real in ("", "0.0.0.0", "::") else real
        host = (f"[{real}]" if ":" in real else real) + (f":{parts.port}" if parts.port else "")
    path = parts.path.removesuffix(CARD_PATH).removesuffix(OLD_CARD_PATH)
    return _checked(parts._replace(netloc=host, path=path).geturl())  # Part may be from `base`.


def _checked(url: str) -> str:
    if not url.isprintable() or re.search(r"[{}<>\\]", url):
        raise _Unusable("holds a placeholder or a character that no URL has")
    return url.replace(" ", "%20")
