"""A throwaway PostgreSQL: the one in MOOT_TEST_POSTGRES, else local binaries, else a container."""

import os
import shutil
import socket
import subprocess
import tempfile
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
