"""The PostgreSQL URLs that hosted databases hand out, and what each transaction sets."""

import socket
import time
from contextlib import aclosing
from urllib.parse import urlsplit

import pytest

from moot.protocol.errors import UsageError
from moot.store.connect import connect
from moot.store.documents import store_id
from tests.support.postgres import run_sql
from tests.support.self_signed import self_signed
from tests.support.waiting import eventually


async def use(url):
    async with aclosing(await connect(url)) as database:
        return await store_id(database)


async def test_libpqs_own_options_are_not_sent_to_the_server(postgres):
    options = "connect_timeout=5&keepalives=1&keepalives_idle=30&channel_binding=prefer"
    assert await use(f"{postgres}?{options}&gssencmode=disable") == await use(postgres)
    for option in ("connect_timeout=soon", "gssencmode=require", "misspelt=1"):
        with pytest.raises(UsageError, match=option.partition("=")[0]):
            await use(f"{postgres}?{option}")


@pytest.mark.parametrize(("given", "weakest"), [("off", "on"), ("remote_apply", "remote_apply")])
async def test_commits_are_synced_whatever_the_default(postgres, given, weakest):
    name = urlsplit(postgres).path[1:]
    await run_sql(postgres, f"ALTER DATABASE {name} SET synchronous_commit = {given}")
    async with aclosing(await connect(postgres)) as database:
        database.statements["show"] = (
            "INSERT INTO moot_format VALUES (1) RETURNING current_setting('synchronous_commit')",
            [],
        )
        assert (await database.write(("show", {})))[0][0] == weakest


async def test_a_silent_host_is_passed_over(postgres):
    parts = urlsplit(postgres)
    login = parts.netloc.rpartition("@")[0]
    with socket.create_server(("127.0.0.1", 0)) as silent:
        port = silent.getsockname()[1]
        for url in (
            f"postgresql://{login}@127.0.0.1:{port},{parts.hostname}:{parts.port}{parts.path}?",
            f"postgresql://{login}@{parts.path}?host=127.0.0.1,{parts.hostname}"
            f"&port={port},{parts.port}&",
        ):
            began = time.monotonic()
            await use(f"{url}connect_timeout=1&target_session_attrs=read-write")
            assert time.monotonic() - began < 8


async def test_the_systems_roots_verify_the_server(own_postgres, tmp_path, monkeypatch):
    url = own_postgres.url.replace("127.0.0.1", "localhost")
    key, certificate = self_signed(tmp_path).pair
    own_postgres.write("server.key", key)
    own_postgres.write("server.crt", certificate)
    await run_sql(url, "ALTER SYSTEM SET ssl = on")
    await run_sql(url, "SELECT pg_reload_conf()")
    await eventually(lambda: run_sql(url, "SELECT 1 FROM pg_stat_ssl WHERE ssl"))
    options = ("sslrootcert=system", "sslmode=require&channel_binding=require")
    for option in options:
        with pytest.raises(UsageError, match="certificate verify failed"):
            await use(f"{url}?{option}")
    (tmp_path / "roots.pem").write_bytes(certificate)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "roots.pem"))
    for option in options:
        await use(f"{url}?{option}")
        with pytest.raises(UsageError, match="mismatch"):
            await use(f"{own_postgres.url}?{option}")
