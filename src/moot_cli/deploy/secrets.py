"""Makes the keys and passwords of a deployment. They are made once, and never replaced.

They live in a state folder beside the written files, so that `moot token` and `moot keys` work
there. Each service has a database and a password of its own: whoever can write to the gateway's
store can enrol keys.
"""

import re
import secrets
from pathlib import Path

from moot._utils.state_folder import prepare
from moot.protocol.errors import UsageError
from moot.settings import read_text
from moot.trust import tls
from moot.trust.authority import Authority
from moot.trust.keyring import identity
from moot.trust.keys import key_path, write_once, write_private
from moot_cli.deploy.stack import POSTGRES, Stack, StackService, file_name
from moot_cli.options import DEFAULT_STATE

FOLDER = DEFAULT_STATE.name
CA_KEY = f"{FOLDER}/keys/mesh.ca"
CA_CERTIFICATE = f"{FOLDER}/tls/ca.crt"
POSTGRES_PASSWORD = f"{FOLDER}/postgres/password"
POSTGRES_SCRIPT = f"{FOLDER}/postgres/databases.sql"

# It may run any number of times, so an agent can be added to a mesh that is already up.
_TENANT = """\
SELECT 'CREATE ROLE "{name}"'
WHERE NOT EXISTS (SELECT FROM pg_roles WHERE rolname = '{name}')\\gexec
ALTER ROLE "{name}" LOGIN PASSWORD '{password}';
SELECT 'CREATE DATABASE "{name}" OWNER "{name}"'
WHERE NOT EXISTS (SELECT FROM pg_database WHERE datname = '{name}')\\gexec
REVOKE ALL ON DATABASE "{name}" FROM PUBLIC;
"""


def private_key(service: StackService) -> str:
    return f"{FOLDER}/keys/{service.name}.pem"


def public_key(service: StackService) -> str:
    return f"{FOLDER}/trusted/{service.name}.json"


def env_file(service: StackService) -> str:
    return f"{FOLDER}/env/{service.name}.env"


def secret_file(name: str) -> str:
    return f"{FOLDER}/files/{name}"


def variable_file(name: str) -> str:
    return f"{FOLDER}/variables/{name}"


def make(stack: Stack, into: Path) -> list[str]:
    """Make what is missing. Gives the names of the services that got a new key."""
    state = into / FOLDER
    prepare(state)
    state.chmod(0o700)
    (state / ".gitignore").write_text("*\n")
    new = [each.name for each in stack.services if not key_path(state, each.name).exists()]
    script = ""
    for service in stack.services:
        identity(state, service.name)
        env = into / env_file(service)
        write_once(env, b"# Variables for this service alone, as NAME=value. Add your own.\n")
        if not service.has_own_store:
            name = f"moot_{service.label}"
            password = _password(state / "postgres" / f"{service.name}.password")
            script += _TENANT.format(name=name, password=password)
            if not _store_in(env):
                line = f"MOOT_STORE=postgresql://{name}:{password}@{POSTGRES}:5432/{name}"
                write_private(env, f"{read_text(env).rstrip()}\n{line}\n".encode())
        _copy_files(stack, service, into)
    if script:
        _password(into / POSTGRES_PASSWORD)
        _refresh(into / POSTGRES_SCRIPT, script.encode())
    if stack.tls:
        tls.keep_ca(state, Authority(state).pem)
    return new


def _store_in(env: Path) -> str:
    found = re.search(r"^MOOT_STORE=(.*)", read_text(env), re.MULTILINE)
    return found[1] if found else ""


def _password(path: Path) -> str:
    write_once(path, secrets.token_hex(24).encode())
    if not (password := read_text(path).strip()):
        raise UsageError(f"{path} is empty; put the password back in it")
    return password


def _copy_files(stack: Stack, service: StackService, into: Path) -> None:
    for written in service.needs.files:
        source = stack.folder / Path(written).expanduser()
        copy = into / secret_file(file_name(written))
        if source.is_file() and not copy.exists():
            write_once(copy, source.read_bytes())


def _refresh(path: Path, content: bytes) -> None:
    if not path.exists() or path.read_bytes() != content:
        write_private(path, content)


def remarks(stack: Stack, into: Path) -> list[str]:
    """What the user must still supply, and where a copy has fallen behind."""
    found = []
    for service in stack.services:
        env = into / env_file(service)
        if service.has_own_store and f"@{POSTGRES}:" in _store_in(env):
            found.append(f"{service.name} has its own store now; remove MOOT_STORE from {env}")
        for written in sorted(service.needs.files):
            source = stack.folder / Path(written).expanduser()
            copy = into / secret_file(file_name(written))
            if not copy.exists():
                found.append(f"{service.name} reads {written}: put its content in {copy}")
            elif source.is_file() and source.read_bytes() != copy.read_bytes():
                found.append(f"{copy} is deployed, and differs from {written}")
    return found
