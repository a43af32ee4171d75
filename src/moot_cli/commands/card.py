"""`moot card` gets, checks, signs and verifies Agent Cards."""

import asyncio
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, NamedTuple
from urllib.parse import urljoin

import typer

from moot import settings
from moot._utils.state_folder import prepare
from moot.protocol.cards.fields import decode, load_document
from moot.protocol.cards.model import JWKS_PATH, Card
from moot.protocol.cards.reader import read_card
from moot.protocol.errors import BadCard, MootError, UsageError
from moot.protocol.extensions import UNVERIFIED
from moot.trust import signing
from moot.trust.callers import SCOPE
from moot.trust.keyring import identity
from moot.trust.keys import NAME, Key, slug, thumbprint
from moot_cli.options import DEFAULT_STATE, Format, Gateway, Output, State, Token
from moot_cli.output import emit, note, one_line, say, table

app = typer.Typer(help="Get, check, sign or verify an Agent Card.", no_args_is_help=True)

Source = Annotated[
    str,
    typer.Argument(metavar="FILE|URL|NAME", help="A file (- for stdin), a URL or a mesh agent."),
]
SigningKey = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="A P-256 key in PEM form. [default: the agent's own]"),
]
TrustedKeys = Annotated[
    list[str] | None,
    typer.Option("--key", metavar="FILE|URL", help="A JWKS or PEM key to trust. Repeatable."),
]

_UNVERIFIED = "unverified: no key that its gateway trusts signed its own card"


class LoadedCard(NamedTuple):
    raw: bytes
    url: str = ""  # Empty for a file.


@app.command()
def get(
    source: Source = "",
    gateway: Gateway = None,
    token: Token = None,
    output: Output = Format.TEXT,
    state: State = DEFAULT_STATE,
) -> None:
    """Show an agent's card, by default the gateway's. JSON output is the card as served."""
    found = _obtain(source, state, gateway, token)
    if output is Format.TEXT:
        _describe(read_card(*found)[0])
    else:
        emit(decode(found.raw)[0], output)


@app.command()
def check(
    source: Source,
    gateway: Gateway = None,
    token: Token = None,
    output: Output = Format.TEXT,
    state: State = DEFAULT_STATE,
) -> None:
    """Say what is wrong with a card. JSON output is the repaired card, in A2A 1.0 form."""
    card, warnings = read_card(*_obtain(source, state, gateway, token))
    _warn(warnings)
    if output is not Format.TEXT:
        emit(card, output)
        return
    _describe(card)
    say(f"\nUsable, with warnings: {len(warnings)}." if warnings else "\nThe card is valid.")


@app.command()
def sign(
    file: Annotated[str, typer.Argument(metavar="FILE", help="The card; - for stdin.")],
    key: SigningKey = None,
    output: Output = Format.JSON,
    state: State = DEFAULT_STATE,
) -> None:
    """Print a card repaired and signed, in a form that the A2A SDKs verify too."""
    card, warnings = read_card(_read(file))
    _warn(warnings)
    if key:
        signer = Key.read(key.expanduser())
    else:
        prepare(state)
        signer = identity(state, name := slug(card.name))
        note(f"Signed as {name}; the public key is in {state / 'trusted' / name}.json", style="dim")
    signed = signing.publish(card, [signer])
    if _requirements(read_card(signed)[0]) != _requirements(card):
        change = f"schemes without scopes got the scope {SCOPE}, and any {{}} was dropped"
        _warn([f"securityRequirements: the SDKs leave empty values unsigned, so {change}"])
    emit(load_document(signed), output)


@app.command()
def verify(
    source: Source,
    keys: TrustedKeys = None,
    gateway: Gateway = None,
    token: Token = None,
    output: Output = Format.TEXT,
    state: State = DEFAULT_STATE,
) -> None:
    """Check a card's signature against --key and the keys enrolled in the state folder."""
    from moot_cli.card_keys import trusted_keys

    found = _obtain(source, state, gateway, token)
    document = load_document(found.raw)
    trusted = asyncio.run(trusted_keys(keys or [], state))
    try:
        verified = signing.verify_card(document, [jwk for each in trusted.values() for jwk in each])
    except signing.Untrusted as error:
        raise BadCard(asyncio.run(_why_untrusted(document, found.url, error))) from None
    holder = next(where for where, each in trusted.items() if verified.kid in _kids(each))
    unsigned = signing.uncovered(document, verified)
    if unsigned:
        _warn([f"the signature does not cover, so Moot does not trust: {', '.join(unsigned)}"])
    signer, vouched = f"the key {verified.kid} of {holder}", not _is_marked(found)
    if output is not Format.TEXT:
        result = {"verified": vouched, "kid": verified.kid, "key": holder, "unsigned": unsigned}
        emit(result, output)
    elif vouched:
        say(one_line(f"The card is verified: signed by {signer}"))
    else:
        say(one_line(f"The agent is {_UNVERIFIED}. The gateway's copy is signed by {signer}"))


def _is_marked(found: LoadedCard) -> bool:
    try:
        return read_card(*found)[0].extension(UNVERIFIED) is not None
    except BadCard:  # A signature can be good on a card that no gateway would front.
        return False


def _kids(keys: list[dict[str, Any]]) -> Iterator[str]:
    for jwk in keys:
        with suppress(LookupError, TypeError, ValueError):
            yield jwk.get("kid") or thumbprint(jwk)


async def _why_untrusted(document: dict[str, Any], url: str, error: signing.Untrusted) -> str:
    """Whoever can change a served card can change the keys beside it, so those prove little."""
    from moot_cli.card_keys import fetch_keys

    origin = urljoin(url, "/")
    places = [error.jku, urljoin(url, "jwks.json"), urljoin(url, JWKS_PATH)] if url else []
    for place in dict.fromkeys(each for each in places if each.startswith(origin)):
        try:
            signing.verify_card(document, await fetch_keys(place))
        except signing.Changed:
            return f"{error}, and does not even match that key as its own origin offers it"
        except MootError:
            continue
        return (
            "the signature matches a key that only the card's own origin offers, which is not "
            f"trusted; if you trust that server, add --key {place}"
        )
    pointer = f" (the card says it is at {error.jku})" if error.jku else ""
    return f"{error}{pointer}; give the signer's public key with --key"


def _obtain(source: str, state: Path, gateway: str | None, token: str | None) -> LoadedCard:
    is_name = NAME.fullmatch(source) and not source.endswith(".json") and not Path(source).is_file()
    if source and not is_name and "://" not in source:
        return LoadedCard(_read(source))
    return asyncio.run(_fetch(source, state, gateway, token))


def _read(file: str) -> bytes:
    limit = settings.load().max_card
    try:
        with sys.stdin.buffer if file == "-" else Path(file).expanduser().open("rb") as stream:
            raw = stream.read(limit + 1)
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror}; check the path") from None
    if len(raw) > limit:
        raise BadCard(f"{file} is larger than a card may be ({limit} bytes, MOOT_MAX_CARD)")
    return raw


async def _fetch(source: str, state: Path, gateway: str | None, token: str | None) -> LoadedCard:
    # Imported here: a card in a file needs no HTTP client, and starts faster without.
    from moot.client.cards import fetch_card
    from moot.client.transports.pool import open_http
    from moot_cli.access import Access

    access = Access(state, gateway, token)
    url = access.url_of(source)
    limits = access.settings(url)
    async with open_http(limits) as http:
        credentials = access.credentials(url, http)
        fetched = await fetch_card(http, url, settings=limits, credentials=credentials)
    assert fetched is not None  # No ETag was sent.
    return LoadedCard(fetched.raw, fetched.url)


def _requirements(card: Card) -> list[Any]:
    return [card.security_requirements, *(skill.security_requirements for skill in card.skills)]


def _warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        note(one_line(f"warning: {warning}"), style="yellow")


def _describe(card: Card) -> None:
    say(one_line(f"{card.name} {card.version}"), style="bold")
    say(one_line(card.description))
    if card.extension(UNVERIFIED):
        say(f"This agent is {_UNVERIFIED}.", style="yellow")
    ways = (" and ".join(each.get("schemes") or ["none"]) for each in card.security_requirements)
    offered = f"not stated, but it offers {', '.join(card.security_schemes)}"
    fallback = offered if card.security_schemes else "none declared"
    say(one_line(f"Authentication: {' or '.join(ways) or fallback}") + "\n")
    table(
        ("BINDING", "A2A", "URL"),
        ((i.protocol_binding, i.protocol_version, i.url) for i in card.supported_interfaces),
    )
    say()
    table(("SKILL", "DESCRIPTION"), ((skill.id, skill.description) for skill in card.skills))
