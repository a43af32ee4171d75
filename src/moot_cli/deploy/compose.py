"""Writes a stack as a Compose file."""

import os
import shlex
from pathlib import Path
from typing import Any

from moot_cli.deploy import secrets
from moot_cli.deploy.files import as_yaml, literal
from moot_cli.deploy.stack import (
    DATABASES,
    POSTGRES,
    POSTGRES_IMAGE,
    POSTGRES_USER,
    STATE,
    Stack,
    StackService,
)

_REPLICAS = 4  # that PostgreSQL has room for, under `--scale`
_PASSWORD = "/run/secrets/password"
_SCRIPT = "/run/secrets/databases.sql"
_CONFINED = {"read_only": True, "cap_drop": ["ALL"], "security_opt": ["no-new-privileges:true"]}
_CHECKS = {"interval": "5s", "timeout": "5s", "retries": 3, "start_period": "120s"}


def files(stack: Stack, into: Path) -> dict[str, str]:
    services = _database(stack) if stack.tenants else {}
    services |= {each.label: _service(stack, each, into) for each in stack.services}
    mounted = [each for service in services.values() for each in service["secrets"]]
    sources = {_secret_name(each["source"]): {"file": f"./{each['source']}"} for each in mounted}
    for each in mounted:
        each["source"] = _secret_name(each["source"])
    document = {"name": stack.name, "services": services, "secrets": sources}
    volumes: dict[str, Any] = {"volumes": {POSTGRES: {}}} if stack.tenants else {}
    return {"compose.yaml": as_yaml({**document, **volumes})}


def _secret_name(path: str) -> str:
    return path.removeprefix(f"{secrets.FOLDER}/").replace("/", "-")


def _mounts(stack: Stack, service: StackService) -> dict[str, str]:
    """Each place in the container, and the file that is mounted there."""
    own = [secrets.private_key(service)]
    own += map(secrets.public_key, stack.services if service.is_gateway else [stack.gateway])
    if stack.tls:
        own.append(secrets.CA_KEY if service.is_gateway else secrets.CA_CERTIFICATE)
    mounts = {STATE + path.removeprefix(secrets.FOLDER): path for path in own}
    return mounts | {place: secrets.secret_file(name) for name, place in service.files.items()}


def _secrets(mounts: dict[str, str]) -> list[dict[str, str]]:
    return [{"source": path, "target": literal(place)} for place, path in mounts.items()]


def _service(stack: Stack, service: StackService, into: Path) -> dict[str, Any]:
    variables = {
        name: f"${{{name}:?set it in the shell or in .env}}" if is_needed else None
        for name, is_needed in sorted(service.needs.variables.items())
    }
    url = f"{'https' if stack.tls else 'http'}://localhost:{service.port}/readyz"
    ca = ["--cacert", f"{STATE}/tls/ca.crt"] if stack.tls else []
    waits = {} if service.is_gateway else {stack.gateway.label: {"condition": "service_healthy"}}
    if not service.has_own_store:
        waits[DATABASES] = {"condition": "service_completed_successfully"}
    return {
        "image": stack.image,
        **(_front(stack, into) if service.is_gateway else {"pull_policy": "never"}),
        "command": [literal(word) for word in service.arguments],
        "environment": variables | {name: literal(text) for name, text in service.env.items()},
        "env_file": [secrets.env_file(service)],
        "secrets": _secrets(_mounts(stack, service)),
        # Unnamed, so that each replica has its own: it holds a certificate for one address.
        "volumes": [STATE],
        "tmpfs": ["/tmp"],
        **_CONFINED,
        "depends_on": waits,
        "healthcheck": {"test": ["CMD", "curl", "-fsS", "--noproxy", "*", *ca, url], **_CHECKS},
        "stop_grace_period": f"{service.stop_timeout}s",
        "restart": "unless-stopped",
    }


def _front(stack: Stack, into: Path) -> dict[str, Any]:
    gateway, folder, here = stack.gateway, stack.folder.resolve(), into.resolve()
    ports = filter(None, (gateway.port, gateway.grpc_port))
    return {
        "build": {
            "context": literal(Path(os.path.relpath(folder, here)).as_posix()),
            "dockerfile": literal(Path(os.path.relpath(here / "Dockerfile", folder)).as_posix()),
        },
        "hostname": gateway.label,  # Its certificate has its host name.
        "ports": [f"${{PUBLISH_ON:-127.0.0.1}}:{port}:{port}" for port in ports],
    }


def _database(stack: Stack) -> dict[str, dict[str, Any]]:
    common = {"image": POSTGRES_IMAGE, "user": f"{POSTGRES_USER}:{POSTGRES_USER}", **_CONFINED}
    password = {_PASSWORD: secrets.POSTGRES_PASSWORD}
    psql = f"psql -h {POSTGRES} -U postgres -q -v ON_ERROR_STOP=1 -f {_SCRIPT}"
    return {
        POSTGRES: {
            **common,
            "command": stack.postgres_arguments(_REPLICAS),
            "environment": {"POSTGRES_PASSWORD_FILE": _PASSWORD},
            "secrets": _secrets(password),
            # The socket's folder is a volume, because Podman makes a tmpfs there root's alone.
            "volumes": [f"{POSTGRES}:/var/lib/postgresql/data", "/var/run/postgresql"],
            "tmpfs": ["/tmp"],
            # Over TCP: while it sets itself up, it listens on its socket alone.
            "healthcheck": {"test": ["CMD", "pg_isready", "-q", "-h", "127.0.0.1"], **_CHECKS},
            "restart": "unless-stopped",
        },
        DATABASES: {
            **common,
            "command": ["sh", "-c", literal(f"PGPASSWORD=$(cat {_PASSWORD}) exec {psql}")],
            "secrets": _secrets({**password, _SCRIPT: secrets.POSTGRES_SCRIPT}),
            "depends_on": {POSTGRES: {"condition": "service_healthy"}},
        },
    }


def finish(stack: Stack, into: Path) -> list[str]:
    """Ready the secrets for mounting, and say what is still to be supplied."""
    mounted = {path for each in stack.services for path in _mounts(stack, each).values()}
    for path in (*mounted, secrets.POSTGRES_PASSWORD, secrets.POSTGRES_SCRIPT):
        # Compose keeps a file's owner, who is not the container's user. The folder stays closed.
        if (into / path).exists():
            (into / path).chmod(0o644)
    variables = (each.needs.variables for each in stack.services)
    needed = sorted({name for each in variables for name, is_needed in each.items() if is_needed})
    return [f"set {', '.join(needed)} in the shell or in {into / '.env'}"] if needed else []


def next_steps(stack: Stack, into: Path) -> list[str]:
    return [f"docker compose -f {shlex.quote(str(into / 'compose.yaml'))} up --build --wait"]
