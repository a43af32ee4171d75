"""Connects to PostgreSQL from a URL as libpq writes it, directly or through a pooler.

A pooler in transaction mode lends a different server connection to each transaction, and refuses
most startup parameters. So nothing is set for a session: `BEGIN` sets what a transaction needs.
A client cannot ask a pooler for its mode, so every pooler is taken to be in that one.
"""

import ssl
from typing import Any
from urllib.parse import parse_qsl, quote, urlencode, urlsplit

import asyncpg
import certifi

from moot.protocol.errors import UsageError
from moot.store.urls import redact

TIMEOUT = 10
# The levels above "off" all sync this server's log, and the choice among them is the operator's.
BEGIN = """
BEGIN ISOLATION LEVEL READ COMMITTED;
SELECT set_config('synchronous_commit', 'on', true)
WHERE current_setting('synchronous_commit') = 'off';
"""
OUTAGES = (
    OSError,
    asyncpg.InterfaceError,
    asyncpg.InternalClientError,
    asyncpg.PostgresConnectionError,
    asyncpg.OperatorInterventionError,
    asyncpg.InsufficientResourcesError,
    asyncpg.InvalidTransactionStateError,
    asyncpg.PostgresSystemError,
    # A database that is closed, locked, being restored or having its password changed.
    asyncpg.ObjectNotInPrerequisiteStateError,
    asyncpg.InvalidCatalogNameError,
    asyncpg.InvalidAuthorizationSpecificationError,
    asyncpg.InsufficientPrivilegeError,
    asyncpg.TransactionRollbackError,
)
FAILURES = (*OUTAGES, asyncpg.PostgresError, ValueError)

_LEAST_TIMEOUT = 2
# asyncpg would send these to the server, which does not know them. None is a safeguard, and the
# limit on each statement finds a dead connection sooner than keepalives would.
_IGNORED = {
    "keepalives",
    "keepalives_idle",
    "keepalives_interval",
    "keepalives_count",
    "tcp_user_timeout",
    "fallback_application_name",
    "load_balance_hosts",
    "sslcompression",
    "sslsni",
    "pgbouncer",
}


class Connector:
    """Makes connections to the first of a URL's hosts that answers.

    Raises:
        UsageError: The URL is malformed, or asks for something that cannot be done.
    """

    def __init__(self, url: str) -> None:
        self.where = redact(url).partition("?")[0]
        self.is_pooled = False  # This is as the last connection found it.
        parts = urlsplit(url)
        options = {key: value for key, value in parse_qsl(parts.query) if key not in _IGNORED}
        options.setdefault("application_name", "moot")
        _translate_security(options)
        login, at, listed = parts.netloc.rpartition("@")
        hosts = listed.split(",") if listed else _hosts_in(options)
        try:
            given = float(options.pop("connect_timeout", 0))
        except ValueError:
            raise UsageError("connect_timeout in the store's URL must be in seconds") from None
        self._timeout = given if given > 0 else max(TIMEOUT / len(hosts), _LEAST_TIMEOUT)
        # asyncpg has one time limit for all of a URL's hosts, so each host gets a URL of its own.
        rest = f"{parts.path}?{urlencode(options)}"
        self._urls = [f"postgresql://{login}{at}{host}{rest}" for host in hosts]

    async def connect(self, *, command_timeout: float | None = TIMEOUT) -> Any:
        """Return a connection, or raise one of `FAILURES`."""
        *others, last = self._urls
        for url in others:
            try:
                return await self._connect(url, command_timeout)
            except (OSError, asyncpg.CannotConnectNowError, asyncpg.InternalClientError):
                # It is silent, starting or of the wrong kind, so the next call tries it last.
                self._urls = sorted(self._urls, key=url.__eq__)
        return await self._connect(last, command_timeout)

    async def _connect(self, url: str, command_timeout: float | None) -> Any:
        # Prepared statements belong to a session, and must be turned off before connecting.
        for may_retry in (True, False):
            prepares = may_retry and not self.is_pooled
            connection = await asyncpg.connect(
                url,
                timeout=self._timeout,
                command_timeout=command_timeout,
                statement_cache_size=100 if prepares else 0,
            )
            try:
                # A pooler makes up the process id that it greets a client with.
                query = f"SELECT WHERE pg_backend_pid() = {connection.get_server_pid()}"
                self.is_pooled = await connection.execute(query, timeout=TIMEOUT) == "SELECT 0"
            except BaseException:
                connection.terminate()
                raise
            if not (prepares and self.is_pooled):
                break
            await connection.close()
        return connection

    def refusal(self, error: Exception) -> UsageError:
        """Return the error that says why the store cannot be opened."""
        cause = str(error) or "it did not answer in time"
        problem = f"cannot open the store {self.where}: {cause}; check --store"
        return UsageError(problem, is_transient=isinstance(error, OUTAGES))


def _hosts_in(options: dict[str, str]) -> list[str]:
    """Take several hosts out of `?host=a,b&port=1,2`. A single one is left to asyncpg."""
    if "," not in options.get("host", ""):
        return [""]
    hosts, ports = options.pop("host").split(","), options.pop("port", "").split(",")
    if len(ports) not in (1, len(hosts)):
        raise UsageError("the store's URL must give one port, or one for each host")
    ports *= len(hosts) // len(ports)
    return [
        quote(host, safe=":[]") + (port and f":{port}")
        for host, port in zip(hosts, ports, strict=True)
    ]


def _translate_security(options: dict[str, str]) -> None:
    """Replace the safeguards that asyncpg lacks with ones that are at least as strong."""
    if options.pop("gssencmode", "") == "require":
        raise UsageError("gssencmode=require is not supported; use sslmode=verify-full")
    # Channel binding keeps out a machine in the middle, and so does a verified certificate.
    if options.pop("channel_binding", "") == "require":
        options.setdefault("sslrootcert", "system")
        options["sslmode"] = "verify-full"
    if options.get("sslrootcert") == "system":
        options["sslrootcert"] = ssl.get_default_verify_paths().cafile or certifi.where()
        options["sslmode"] = "verify-full"  # libpq allows no weaker mode with public CAs.
