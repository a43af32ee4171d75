"""`moot keys` lists, trusts, rotates and revokes keys."""

import asyncio
import os
import re
import secrets
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer
from cryptography import x509
from typer import Argument, Option
from typer.core import TyperGroup

from moot._utils.state_folder import prepare
from moot.protocol.errors import Unauthenticated, UsageError
from moot.server.admin import routes as admin
from moot.trust import keyring, tls, tokens
from moot.trust.authority import Authority, serial, signing_request
from moot.trust.keys import NAME, Key, key_path, write_private
from moot.trust.keys import rotate as rotate_key
from moot_cli.access import Access
from moot_cli.card_keys import read_keys
from moot_cli.options import (
    DEFAULT_STATE,
    AsOperator,
    Format,
    Gateway,
    Output,
    Scopes,
    State,
    Token,
    check_life,
    seconds,
)
from moot_cli.output import note, say, show_list

T = TypeVar("T")
Name = Annotated[str, Argument(metavar="NAME", help="An agent's name, or `gateway`.")]
CallerName = Annotated[str, Argument(metavar="NAME", help="Who the caller is.")]


class _ListsByDefault(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        is_bare = not args or (args[0].startswith("-") and args[0] not in ctx.help_option_names)
        return super().parse_args(ctx, ["list", *args] if is_bare else args)


app = typer.Typer(help="List, trust, rotate or revoke keys.", cls=_ListsByDefault)


def _ask(access: Access, method: str, path: str, kind: type[T], body: Any = None) -> list[T]:
    return asyncio.run(access.request_each(method, path, kind, body))


@app.command("list")
def list_keys(
    gateway: Gateway = None,
    token: Token = None,
    output: Output = Format.TEXT,
    state: State = DEFAULT_STATE,
) -> None:
    """List every key, API key, certificate and revocation."""
    answers = _ask(Access(state, gateway, token), "GET", "/admin/keys", list[admin.KeyListing])
    held = list({(row.name, row.kind, row.id): row for rows in answers for row in rows}.values())
    rows = ((each.name, each.kind, each.status, _day(each.ends), each.id) for each in held)
    show_list(held, output, ("NAME", "KIND", "STATUS", "ENDS (UTC)", "ID"), rows)


def _day(moment: float | None) -> str:
    last = datetime(9999, 1, 1, tzinfo=UTC).timestamp()
    return f"{datetime.fromtimestamp(min(moment, last), UTC):%Y-%m-%d %H:%M}" if moment else ""


@app.command()
def trust(
    name: Annotated[str, Argument(metavar="NAME", help="Whose key it is.")],
    source: Annotated[str, Argument(metavar="FILE|URL", help="A JWKS, a JWK or a PEM key.")],
    agent: Annotated[
        bool, Option("--agent", envvar="MOOT_KEY_IS_AGENT", help="Let it join and call as NAME.")
    ] = False,
    gateway: Gateway = None,
    token: Token = None,
    state: State = DEFAULT_STATE,
) -> None:
    """Trust a vendor's key to sign cards, or enrol an agent's."""
    asked = admin.TrustRequest(name, agent=agent)
    if "://" not in source:
        asked.keys = read_keys(Path(source))
    elif agent:
        raise UsageError("an agent's key is given as a file; or use `moot invite`")
    else:
        asked.url = source
    for id in _ask(Access(state, gateway, token), "POST", "/admin/keys", list[str], asked)[0]:
        say(f"trusted {id}")


@app.command()
def new(
    name: Name,
    ca: Annotated[
        bool, Option("--ca", envvar="MOOT_NEW_CA", help="Make the mesh's private CA too.")
    ] = False,
    state: State = DEFAULT_STATE,
) -> None:
    """Make a service's key ahead of time, to be mounted as a secret. One that exists is kept."""
    _check(name)
    prepare(state)
    say(keyring.identity(state, name).kid)
    note(f"private: {key_path(state, name)}\npublic:  {state / 'trusted' / name}.json", style="dim")
    if ca:
        tls.keep_ca(state, Authority(state).pem)


@app.command()
def rotate(name: Name, state: State = DEFAULT_STATE) -> None:
    """Give a service a new key. Run this where its key is; it need not stop."""
    _check(name)
    if not key_path(state, name).exists():
        raise UsageError(f"{name} has no key in {state}; run this on its host, or give --state")
    say(rotate_key(state, name).kid)
    note(
        f"{name} takes it up by itself. `moot keys list` shows when the old one ends.", style="dim"
    )


def _check(name: str) -> None:
    if not NAME.fullmatch(name):
        raise UsageError("a name is up to 64 letters, digits, '.', '_' and '-'")


# An id may begin with a dash.
@app.command(context_settings={"ignore_unknown_options": True, "help_option_names": ["--help"]})
def revoke(
    what: Annotated[
        str,
        Argument(metavar="NAME|ID", help="Or the token, the API key or the certificate's file."),
    ],
    gateway: Gateway = None,
    token: Token = None,
    state: State = DEFAULT_STATE,
) -> None:
    """Revoke one credential, or all that an agent, a vendor or a caller has had until now."""
    # It may have been pasted with its header's name, or over several lines.
    found = keyring.CREDENTIAL.search("".join(what.split()))
    asked = admin.Revocation(_id_of(found[0]) if found else _as_listed(what.strip()))
    access = Access(state, gateway, token)
    ended = _ask(access, "POST", "/admin/revocations", list[admin.KeyListing], asked)[0]
    if found and found[0].startswith(keyring.API_KEY_PREFIX) and not ended:
        raise UsageError("no such API key is in force; copy all of it, or see `moot keys list`")
    for each in ended:
        say(f"revoked {each.name}'s {each.kind} {each.id}")
    if all(each.id != asked.what for each in ended):
        say(f"revoked every token so far with the name or id {asked.what}")
    if not ended and asked.what == what.strip():
        note(
            "Tokens are not listed anywhere, so check the spelling against `moot audit`. "
            "An outside caller's name has a prefix, as in cert:NAME.",
            style="dim",
        )


def _as_listed(what: str) -> str:
    """Any text can be revoked, so one that was meant as something else would seem to work."""
    if re.fullmatch(r"--[a-z-]{1,20}(=.*)?", what):
        raise UsageError(f"no such option: {what.partition('=')[0]}; give a name or an id")
    if what.endswith((".pem", ".crt")):
        return serial(x509.load_pem_x509_certificate(tls.read_roots(Path(what)).encode()))
    # As OpenSSL and browsers show a serial number.
    digits = what.removeprefix("serial=").replace(":", "")
    if re.fullmatch("[0-9A-F]{17,40}" if ":" not in what else "[0-9A-Fa-f]{16,40}", digits):
        return digits.lower().lstrip("0")
    return what


def _id_of(credential: str) -> str:
    if credential.startswith(keyring.API_KEY_PREFIX):
        return keyring.api_key_id(keyring.api_key_hash(credential))
    if credential.startswith("moot_invite_"):
        from moot.trust.invites import Invite

        return Invite.read(credential).key.kid
    try:
        claims = tokens.unchecked(credential)[1]
    except Unauthenticated:
        raise UsageError("the token is damaged; copy all of it, or revoke its holder") from None
    if id := claims.get("jti"):
        return str(id)
    raise UsageError("this token has no id; revoke its holder by name")


@app.command("api-key")
def api_key(
    name: CallerName,
    scope: Scopes = None,
    operator: AsOperator = False,
    expires: Annotated[
        float | None,
        Option(parser=seconds, metavar="TIME", help="How long it lasts. [default: for good]"),
    ] = None,
    gateway: Gateway = None,
    token: Token = None,
    state: State = DEFAULT_STATE,
) -> None:
    """Print a new API key, and nothing else. Only its hash is kept, so it is shown once."""
    check_life(expires)
    key = keyring.API_KEY_PREFIX + secrets.token_hex(32)
    asked = admin.NewApiKey(name, keyring.api_key_hash(key), scope or [], operator, expires)
    _ask(Access(state, gateway, token), "POST", "/admin/api-keys", str, asked)
    say(key)


@app.command()
def certificate(
    name: CallerName,
    file: Annotated[Path, Argument(metavar="FILE", help="Where to write it, with its key.")],
    expires: Annotated[
        float | None,
        Option(parser=seconds, metavar="TIME", help="How long it lasts. [default: 90d]"),
    ] = None,
    gateway: Gateway = None,
    token: Token = None,
    state: State = DEFAULT_STATE,
) -> None:
    """Make a caller's client certificate, signed by the mesh's private CA."""
    check_life(expires)
    if file.exists():
        raise UsageError(f"{file} already exists; choose another name")
    if not (file.parent.is_dir() and os.access(file.parent, os.W_OK)):  # before one is issued
        raise UsageError(f"cannot write {file}; choose a folder that exists and is yours")
    key, access = Key(), Access(state, gateway, token)
    lifetime = seconds("90d") if expires is None else expires
    asked = admin.NewCertificate(name, signing_request(key), lifetime)
    got = _ask(access, "POST", "/admin/certificates", admin.Certificate, asked)[0]
    write_private(file, got.certificate.encode() + key.pem())
    say(str(file))
