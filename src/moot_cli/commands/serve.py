"""`moot serve` and `moot gateway` each run one service in this process."""

import re
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from moot._utils.state_folder import prepare
from moot.protocol.errors import UsageError
from moot.settings import GATEWAY
from moot_cli import config, service_setup
from moot_cli.options import DEFAULT_STATE, Host, Port, State, Store, seconds
from moot_cli.supervisor.parent_watch import watch_parent

GrpcPort = Annotated[int | None, Option(min=0, max=65535, metavar="PORT", help="The gRPC port.")]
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
    outbound: Annotated[
        bool, Option("--outbound", help="Open no port; be served over a link to the gateway.")
    ] = False,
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

    mesh: config.MeshConfig | None
    if found := re.fullmatch(r"(.*\.toml)(?::(.*))?", target):
        mesh = config.read(Path(found[1]))
        if not (name := found[2]):
            raise UsageError(f"name one agent, as in {found[1]}:NAME, or run all with `moot up`")
        service_setup.use_environment(mesh, name)
        settings = service_setup.with_auth(
            service_setup.from_options(context.params, mesh.settings_of(name)), mesh
        )
        if not settings.join:
            service_setup.check_tables(mesh)
        rules = read_rules(mesh.document)
        load = partial(loader.from_config, mesh, name)
    else:
        settings, rules, mesh = service_setup.from_options(context.params, {}), None, None
        load = partial(loader.from_python, target, Path())
    watch_parent(settings.grace)
    if settings.workers > 1 and not is_worker():
        raise typer.Exit(supervise(settings))
    if mesh:
        settings = service_setup.enter_folder(mesh, name, settings)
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
    settings = service_setup.with_auth(
        service_setup.from_options(context.params, mesh.settings_of(GATEWAY) if mesh else {}), mesh
    )
    watch_parent(settings.grace)
    prepare(state)
    settings = service_setup.enter_folder(mesh, GATEWAY, settings) if mesh else settings
    serve_gateway(settings, mesh.document if mesh else {})
