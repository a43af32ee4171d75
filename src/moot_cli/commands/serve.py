"""`moot serve` and `moot gateway`: one service in this process."""

import os
import re
from contextlib import chdir
from functools import partial
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

import typer
from msgspec.structs import replace
from typer import Option

from moot.protocol.errors import UsageError
from moot.settings import GATEWAY, Settings
from moot_cli import config
from moot_cli.options import DEFAULT_STATE, Host, Port, State, seconds
from moot_cli.state import address, prepare
from moot_cli.supervisor.parent_watch import watch_parent

GrpcPort = Annotated[int | None, Option(min=0, max=65535, metavar="PORT", help="The gRPC port.")]
Store = Annotated[
    str | None,
    Option(metavar="URL", help="sqlite:///FILE or postgresql://… [default: in the state folder]"),
]
PublicUrl = Annotated[str | None, Option(metavar="URL", help="The URL to put in the card.")]
PublicGrpc = Annotated[
    str | None, Option(metavar="HOST:PORT", help="The gRPC address to put in the card.")
]
Auth = Annotated[bool, Option("--auth", help="Require a token of every caller.")]
Open = Annotated[bool, Option("--open", help="Allow callers with no token beyond loopback.")]
Tls = Annotated[bool, Option("--tls", help="Serve TLS under the mesh's private CA.")]
Mtls = Annotated[bool, Option("--mtls", help="Require a client certificate of every caller.")]
TlsCert = Annotated[str | None, Option(metavar="FILE", help="Serve TLS with this certificate.")]
TlsKey = Annotated[str | None, Option(metavar="FILE", help="Its key, if that is kept apart.")]
TlsCa = Annotated[str | None, Option(metavar="FILE", help="More CAs to trust when calling out.")]
ClientCa = Annotated[
    str | None, Option(metavar="FILE", help="Require client certificates from these CAs.")
]
WebhookAllow = Annotated[
    list[str] | None, Option(metavar="HOST", help="A private host that webhooks may go to.")
]
TrustedProxy = Annotated[
    list[str] | None, Option(metavar="ADDRESS", help="A proxy whose forwarded headers count.")
]
CorsOrigin = Annotated[
    list[str] | None, Option(metavar="ORIGIN", help="A web origin that may call from a browser.")
]
Retention = Annotated[
    float | None,
    Option(parser=seconds, metavar="TIME", help="Delete ended tasks after this long, such as 30d."),
]
Grace = Annotated[
    float | None,
    Option(parser=seconds, metavar="TIME", help="How long running work may take on a stop."),
]

_PATHS = ("state", "tls_cert", "tls_key", "tls_ca", "client_ca")
_LISTS = {
    "webhook_allow": "webhook_allow",
    "trusted_proxy": "trusted_proxies",
    "cors_origin": "cors_origins",
}


def serve(
    context: typer.Context,
    target: Annotated[
        str,
        typer.Argument(
            metavar="AGENT", help="FILE.py, FILE.py:variable, a module or moot.toml:NAME"
        ),
    ],
    port: Port = None,
    grpc_port: GrpcPort = None,
    host: Host = None,
    store: Store = None,
    public_url: PublicUrl = None,
    public_grpc: PublicGrpc = None,
    workers: Annotated[
        int | None, Option(min=1, max=256, metavar="N", help="How many processes serve it.")
    ] = None,
    join: Annotated[str | None, Option(metavar="URL", help="A gateway to register with.")] = None,
    invite: Annotated[
        str | None, Option(metavar="TOKEN", help="From `moot invite`; needed the first time only.")
    ] = None,
    auth: Auth = False,
    open: Open = False,
    tls: Tls = False,
    mtls: Mtls = False,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    tls_ca: TlsCa = None,
    client_ca: ClientCa = None,
    webhook_allow: WebhookAllow = None,
    trusted_proxy: TrustedProxy = None,
    cors_origin: CorsOrigin = None,
    retention: Retention = None,
    grace: Grace = None,
    state: State = DEFAULT_STATE,
) -> None:
    """Run one agent as an A2A service, over JSON-RPC, REST and gRPC."""
    from moot.server.agent_app import serve_agent
    from moot.trust.rules import read_rules
    from moot_cli import loader
    from moot_cli.supervisor.workers import is_worker, supervise

    mesh: config.Config | None
    if found := re.fullmatch(r"(.*\.toml)(?::(.*))?", target):
        mesh = config.read(Path(found[1]))
        if not (name := found[2]):
            raise UsageError(f"name one agent, as in {found[1]}:NAME, or run all with `moot up`")
        with chdir(mesh.folder):
            os.environ.update(mesh.entry(name).environment())
        _withhold_gateways_secrets(mesh, name)
        settings = _guarded(_settings(context, mesh.settings_of(name)), mesh)
        if not settings.join:
            _check_tables(mesh)
        rules = read_rules(mesh.document)
        load = partial(loader.from_config, mesh, name)
    else:
        settings, rules, mesh = _settings(context, {}), None, None
        load = partial(loader.from_python, target, Path())
    watch_parent(settings.grace)
    if settings.workers > 1 and not is_worker():
        raise typer.Exit(supervise(settings))
    if mesh:
        settings = _enter(mesh, name, settings)
    agent = load()
    prepare(settings.folder)
    serve_agent(agent, settings, rules)


def gateway(
    context: typer.Context,
    file: Annotated[
        Path | None,
        Option("--config", metavar="FILE", help="A moot.toml with settings and outside agents."),
    ] = None,
    port: Port = None,
    grpc_port: GrpcPort = None,
    host: Host = None,
    store: Store = None,
    public_url: PublicUrl = None,
    public_grpc: PublicGrpc = None,
    auth: Auth = False,
    open: Open = False,
    tls: Tls = False,
    mtls: Mtls = False,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    tls_ca: TlsCa = None,
    client_ca: ClientCa = None,
    webhook_allow: WebhookAllow = None,
    trusted_proxy: TrustedProxy = None,
    cors_origin: CorsOrigin = None,
    retention: Retention = None,
    grace: Grace = None,
    state: State = DEFAULT_STATE,
) -> None:
    """Run the gateway, where agents register and callers find them."""
    from moot_gateway.app import serve_gateway

    mesh = config.read(file) if file else None
    settings = _guarded(_settings(context, mesh.settings_of(GATEWAY) if mesh else {}), mesh)
    watch_parent(settings.grace)
    prepare(state)
    settings = _enter(mesh, GATEWAY, settings) if mesh else settings
    serve_gateway(settings, mesh.document if mesh else {})


def _settings(context: typer.Context, from_file: dict[str, Any]) -> Settings:
    """Each option of the command that was given, as the setting of the same name."""
    given = {
        name: value
        for name, value in context.params.items()
        if name in Settings.__struct_fields__ and value is not False
    }
    given["state"] = str(given["state"])
    for option, setting in _LISTS.items():
        given[setting] = " ".join(context.params[option] or ()).replace(",", " ").split() or None
    settings = config.load_settings(from_file, **given)
    if given.get("host") is None and "host" not in from_file and _joins_afar(settings):
        return replace(settings, host="0.0.0.0")  # Off loopback, it always requires tokens.
    return settings


def _enter(mesh: config.Config, name: str, settings: Settings) -> Settings:
    """Go to the file's folder, where its paths start. Flags and variables keep their meaning."""
    if mesh.folder == Path.cwd():
        return settings
    from moot.store.connect import sqlite_path
    from moot_cli.supervisor.plan import SAMPLE

    if mesh.path == SAMPLE:  # It works on the folder that it is started in.
        return settings
    paths = {key: text for key in _PATHS if (text := getattr(settings, key))}
    if Path(settings.search_model).is_dir():
        paths["search_model"] = settings.search_model
    fixed = {key: str(Path(text).expanduser().absolute()) for key, text in paths.items()}
    if store := sqlite_path(settings.store):
        fixed["store"] = f"sqlite:///{store.absolute()}"
    written = mesh.settings_of(name)
    given = {key: fixed[key] for key in fixed if written.get(key) != getattr(settings, key)}
    os.chdir(mesh.folder)
    return replace(settings, **given)


def _guarded(settings: Settings, mesh: config.Config | None) -> Settings:
    """A file with [auth] or [policy] turns authentication on."""
    from moot.trust.rules import TABLES

    has_rules = mesh is not None and any(table in mesh.document for table in TABLES)
    return replace(settings, auth=True) if has_rules and not settings.open else settings


def _withhold_gateways_secrets(mesh: config.Config, name: str) -> None:
    """Other vendors' credentials are not for this agent, or for the programs that it starts."""
    agents = mesh.document["agents"]
    vendors = [table for key, table in agents.items() if key not in mesh.entries]
    own = _variables(agents[name]) | mesh.entry(name).process.env.keys()
    for variable in _variables([vendors, mesh.document.get("catalog")]) - own:
        os.environ.pop(variable, None)


def _variables(tables: object) -> set[str]:
    from moot.client.secrets import REFERENCE

    return {name for _, name, _ in REFERENCE.findall(str(tables)) if name}


def _check_tables(mesh: config.Config) -> None:
    """With no gateway to read the file, a misspelt [policy] would leave the agent open."""
    from moot.trust.rules import TABLES

    if mesh.document.keys() - {"agents", "settings", *TABLES}:
        from moot_gateway.config import read  # It is slow to import.

        read(mesh.document)


def _joins_afar(settings: Settings) -> bool:
    """Whether the gateway is on another host, from which loopback cannot be reached."""
    from moot.server.address import check_url, is_loopback

    if not settings.join or settings.public_url or settings.open:
        return False
    if address(settings.folder, GATEWAY):  # as under `moot up --host`
        return False
    return not is_loopback(urlsplit(check_url(settings.join, "--join")).hostname or "")
