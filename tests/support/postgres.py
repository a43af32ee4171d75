"""A throwaway PostgreSQL: the one in MOOT_TEST_POSTGRES, else local binaries, else a container."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from moot.protocol.types import new_id


class NoPostgres(Exception):
    pass


def _binaries():
    on_path = shutil.which("pg_ctl")
    found = [Path(on_path)] if on_path else sorted(Path("/usr/lib/postgresql").glob("*/bin/pg_ctl"))
    return found[-1].resolve().parent if found else None


class LocalServer:
    def __init__(self, binaries, folder, durable):
        self._binaries, self._data = binaries, folder / "data"
        # PostgreSQL refuses to run as root.
        self._user = "postgres" if os.geteuid() == 0 else None
        if self._user:
            shutil.chown(folder, self._user)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.url = f"postgresql://moot@127.0.0.1:{port}/postgres"
        self._options = f"-p {port} -h 127.0.0.1 -k '' -c fsync={'on' if durable else 'off'}"
        self._run("initdb", "-U", "moot", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync")

    def _run(self, program, *arguments, check=True):
        command = [self._binaries / program, "-D", self._data, *arguments]
        subprocess.run(command, user=self._user, cwd="/", check=check, stdout=subprocess.DEVNULL)

    @property
    def pid(self):
        return int((self._data / "postmaster.pid").read_text().split()[0])

    def write(self, name, content):
        """Put a private file in the data folder."""
        path = self._data / name
        path.write_bytes(content)
        path.chmod(0o600)
        if self._user:
            shutil.chown(path, self._user)

    def start(self):
        self._run("pg_ctl", "-w", "-l", self._data / "log", "-o", self._options, "start")

    def crash(self):
        self._run("pg_ctl", "-w", "-m", "immediate", "stop", check=False)


@contextmanager
def local_server(durable=False):
    """A server of the caller's own, which it may stop and start."""
    binaries = _binaries()
    if binaries is None:
        raise NoPostgres("PostgreSQL's server binaries (pg_ctl) are not installed")
    with tempfile.TemporaryDirectory(prefix="moot-postgres-") as folder:
        server = LocalServer(binaries, Path(folder), durable)
        server.start()
        try:
            yield server
        finally:
            server.crash()


@contextmanager
def pgbouncer(server_url, mode):
    """The URL of the same database through a PgBouncer that has stock settings but for its mode."""
    program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
    if program is None:
        raise NoPostgres("PgBouncer is not installed")
    server, user = urlsplit(server_url), "postgres" if os.geteuid() == 0 else None
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory(prefix="moot-pgbouncer-") as name:
        folder = Path(name)
        (folder / "users").write_text(f'"{server.username}" "{server.password or ""}"')
        (folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host={server.hostname} port={server.port or 5432}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            f"auth_type = trust\nauth_file = {folder}/users\npool_mode = {mode}\n"
            # Each transaction then goes to another server connection, as it would under load.
            "server_round_robin = 1\n"
        )
        if user:
            shutil.chown(folder, user)
        process = subprocess.Popen([program, "-q", folder / "pgbouncer.ini"], user=user, cwd="/")
        try:
            while not _is_listening(port):
                assert process.poll() is None, "PgBouncer did not start"
                time.sleep(0.02)
            yield server._replace(netloc=f"{server.username}@127.0.0.1:{port}").geturl()
        finally:
            process.kill()
            process.wait()


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def any_server():
    """The URL of a server on which databases may be created."""
    with ExitStack() as stack:
        if url := os.environ.get("MOOT_TEST_POSTGRES"):
            yield url
        elif _binaries():
            yield stack.enter_context(local_server()).url
        else:
            yield _container(stack)


def _container(stack):
    try:
        from testcontainers.postgres import PostgresContainer

        container = stack.enter_context(PostgresContainer("postgres:17-alpine", driver=None))
    except Exception as error:
        raise NoPostgres(
            f"no PostgreSQL: set MOOT_TEST_POSTGRES, or install its server or Docker ({error})"
        ) from None
    return container.get_connection_url()


async def run_sql(url, statement):
    import asyncpg

    connection = await asyncpg.connect(url)
    try:
        return await connection.fetch(statement)
    finally:
        await connection.close()


async def new_database(server_url):
    """The name and URL of an empty database."""
    name = f"moot_{new_id().replace('-', '')}"
    await run_sql(server_url, f"CREATE DATABASE {name}")
    return name, urlsplit(server_url)._replace(path=f"/{name}").geturl()
