"""Works out the containers that run a moot.toml, whichever platform starts them."""

import hashlib
import math
import os
import posixpath
import re
import shutil
from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moot.client.secrets import REFERENCE
from moot.protocol.errors import UsageError
from moot.server.address import check_url
from moot.settings import AGENT_PORT, GATEWAY, GATEWAY_PORT, Settings, read_table
from moot.store.urls import is_postgres
from moot_cli import config, loader
from moot_cli.deploy.requirements import Requirements
from moot_cli.supervisor.parent_watch import MARGIN

# As in deploy/Dockerfile.
USER = 10001
STATE = "/var/lib/moot"
WORKDIR = "/srv/mesh"

GRPC_PORT = 8712
POSTGRES = "postgres"
POSTGRES_IMAGE = "postgres:17-bookworm"
POSTGRES_USER = 999
DATABASES = "databases"  # The job that gives each service its database.

_CONNECTIONS = 6  # for each process, with one to spare
_DECIDED_HERE = ("host", "port", "grpc_port", "state", "store", "join", "outbound", "auth", "tls")
_SET_HERE = frozenset(f"MOOT_{key.upper()}" for key in _DECIDED_HERE)
# A container has its own of these. With this machine's PATH, it would not even find `moot`.
_CONTAINERS_OWN = _SET_HERE | {"PATH", "HOME", "HOSTNAME"}
_PLACES = {"PWD": WORKDIR, "TMPDIR": "/tmp"}  # Likewise, but nothing sets them there.
_UNSUITABLE = {
    "tls_cert": "containers take theirs from the private CA; give yours to a proxy",
    "invite": "the keys are enrolled ahead of time; remove it",
    "replica_url": "each replica of the gateway has an address of its own; remove it",
    "open": "a deployed mesh requires tokens; remove it",
}


@dataclass(frozen=True)
class StackService:
    name: str  # in the mesh
    label: str  # as a host, an object or a database may be named
    arguments: list[str]
    env: dict[str, str]
    settings: Settings  # as the file gives them
    needs: Requirements

    @property
    def is_gateway(self) -> bool:
        return self.name == GATEWAY

    @property
    def port(self) -> int:
        return int(self.env["MOOT_PORT"])

    @property
    def grpc_port(self) -> int | None:
        return int(self.env.get("MOOT_GRPC_PORT", 0)) or None

    @property
    def stop_timeout(self) -> int:
        """The seconds from SIGTERM by which it has handed its tasks over and exited."""
        return math.ceil(self.settings.grace) + MARGIN

    @property
    def processes(self) -> int:
        return 1 if self.is_gateway else self.settings.workers

    @property
    def has_own_store(self) -> bool:
        return is_postgres(self.settings.store)

    @property
    def files(self) -> dict[str, str]:
        """Each secret file's name among the secrets, and its place in the container."""
        return {file_name(path): _mounted_at(path) for path in sorted(self.needs.files)}


@dataclass(frozen=True)
class Stack:
    name: str
    image: str
    folder: Path
    tls: bool
    services: list[StackService]  # the gateway first

    @property
    def gateway(self) -> StackService:
        return self.services[0]

    @property
    def tenants(self) -> list[StackService]:
        """Those that keep their data in the stack's own PostgreSQL."""
        return [each for each in self.services if not each.has_own_store]

    def postgres_arguments(self, replicas: int) -> list[str]:
        processes = replicas * sum(each.processes for each in self.tenants)
        return ["postgres", "-c", f"max_connections={max(100, 10 + processes * _CONNECTIONS)}"]


def label(name: str, taken: tuple[str, ...] = ()) -> str:
    """A DNS label. A name that had to be changed gets a suffix, so that no two come out alike."""
    if re.fullmatch(r"[a-z]([a-z0-9-]{0,38}[a-z0-9])?", name) and name not in taken:
        return name
    plain = re.sub(r"[^a-z0-9]+", "-", name.lower()).lstrip("-0123456789")[:32].rstrip("-")
    return f"{plain or 'x'}-{hashlib.sha256(os.fsencode(name)).hexdigest()[:6]}"


def file_name(written: str) -> str:
    return label(posixpath.normpath(written))


def _mounted_at(written: str) -> str:
    return posixpath.normpath(posixpath.join(WORKDIR, re.sub(r"^~(?=/)", STATE, written)))


def read(path: Path, *, name: str = "", image: str = "", public_url: str = "") -> Stack:
    """Variables of this shell play no part: the same file always gives the same stack."""
    from moot_gateway.config import read as check_gateway

    file = config.read(path)
    check_gateway(file.document)
    if not file.document.get("agents"):
        raise UsageError(f'{path} has no agents; add [agents.NAME] with run = "FILE.py" below it')
    name = name or f"moot-{label(file.folder.resolve().name)}"
    if not re.fullmatch(r"[a-z]([a-z0-9-]{0,61}[a-z0-9])?", name):
        raise UsageError("--name is up to 63 small letters, digits and '-', from a letter on")
    if image and not re.fullmatch(r"[a-z0-9][\w./:@-]*", image, re.ASCII):
        raise UsageError("--image must be an image's name, such as registry.example.org/mesh:1")
    settings = {each: _settings(file, each) for each in (GATEWAY, *file.entries)}
    tls = settings[GATEWAY].tls is not False
    tls |= any(each.tls or each.mtls or each.client_ca for each in settings.values())
    gateway = _gateway(file, settings[GATEWAY], tls, public_url)
    join = f"{'https' if tls else 'http'}://{GATEWAY}:{gateway.port}"
    agents = [_agent(file, each, settings[each], join, tls) for each in file.entries]
    return Stack(name, image or f"{name}:dev", file.folder, tls, [gateway, *agents])


def _settings(file: config.MeshConfig, name: str) -> Settings:
    settings = read_table(file.settings_of(name), Settings, str(file.path))
    for key, advice in _UNSUITABLE.items():
        if getattr(settings, key):
            raise UsageError(f"{file.path}: `{key}` cannot be deployed: {advice}")
    if settings.files and not settings.files.startswith("s3://"):
        raise UsageError(
            f"{file.path}: `files` cannot be a folder, which would go with its container; "
            "remove it to keep files in the database, or name an s3:// bucket"
        )
    return settings


def _needs(table: dict[str, Any], where: str, settings: Settings, folder: Path) -> Requirements:
    needs = Requirements()
    needs.read(table, where, folder)
    needs.files.update(filter(None, (settings.tls_ca, settings.client_ca)))
    return needs


def _keep_local(needs: Requirements) -> dict[str, str]:
    """Take out the variables that describe a machine, and give those that must then be set."""
    places = {name: place for name, place in _PLACES.items() if name in needs.variables}
    for name in (*_CONTAINERS_OWN, *places):
        needs.variables.pop(name, None)
    return places


def _gateway(
    file: config.MeshConfig, settings: Settings, tls: bool, public_url: str
) -> StackService:
    foreign = {k: v for k, v in file.document["agents"].items() if k not in file.entries}
    needs = _needs({**file.document, "agents": foreign}, "", settings, file.folder)
    port, public = settings.port or GATEWAY_PORT, public_url or settings.public_url
    local = f"{'https' if tls else 'http'}://localhost:{port}"
    env = _listening(port, tls) | {"MOOT_PUBLIC_URL": check_url(public or local, "--public-url")}
    if tls and env["MOOT_PUBLIC_URL"].lower().startswith("http:"):
        raise UsageError(
            "--public-url must begin with https://, since this mesh uses TLS "
            "unless moot.toml has tls = false"
        )
    # Behind a public URL, gRPC goes into the card only if the user says that it gets through.
    if settings.grpc_port or settings.public_grpc or not public:
        env["MOOT_GRPC_PORT"] = str(settings.grpc_port or GRPC_PORT + (port == GRPC_PORT))
    arguments = ["gateway", f"--config={file.path.name}"]
    return StackService(GATEWAY, GATEWAY, arguments, env | _keep_local(needs), settings, needs)


def _agent(
    file: config.MeshConfig, name: str, settings: Settings, join: str, tls: bool
) -> StackService:
    where, own = f"agents.{name}", file.entry(name).process.env
    if settings.public_url or settings.public_grpc:
        raise UsageError(f"{where}: each replica announces its own address; remove the public one")
    if clash := sorted(own.keys() & _SET_HERE):
        raise UsageError(f"{where}: env: the deployment sets {clash[0]}; remove it")
    needs = _needs(file.document["agents"][name], where, settings, file.folder)
    for variable, text in own.items():
        if not REFERENCE.search(text):
            needs.variables.pop(variable, None)
    _check(file, name, needs)
    env = _listening(AGENT_PORT, tls) | {"MOOT_GRPC_PORT": str(GRPC_PORT), "MOOT_JOIN": join}
    arguments = ["serve", posixpath.join(".", f"{file.path.name}:{name}")]
    taken = (POSTGRES, DATABASES, "localhost")
    return StackService(
        name, label(name, taken), arguments, env | _keep_local(needs), settings, needs
    )


def _listening(port: int, tls: bool) -> dict[str, str]:
    env = {"MOOT_HOST": "0.0.0.0", "MOOT_PORT": str(port), "MOOT_AUTH": "true"}
    return env | {"MOOT_TLS": "true" if tls else "false"}


def _check(file: config.MeshConfig, name: str, needs: Requirements) -> None:
    """A mistake stops the command, unless it may come of something that only the container has."""
    try:
        with chdir(file.folder):
            loader.check(file, name)
    except UsageError as error:
        programs = (str(file.folder / each) if "/" in each else each for each in needs.programs)
        is_all_here = (
            all(each in os.environ for each, needed in needs.variables.items() if needed)
            and all((file.folder / Path(each).expanduser()).exists() for each in needs.files)
            and all(map(shutil.which, programs))
        )
        run = file.entry(name).kind.get("run")
        if loader.is_file(loader.split(run)[0]) if run else is_all_here:
            raise
        needs.remarks.append(f"{name} could not be checked here: {error}")
