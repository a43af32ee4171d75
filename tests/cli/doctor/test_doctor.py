"""Each of `moot doctor`'s findings, by causing it."""

import asyncio
import json
import os
import shutil
import socket
import sqlite3
import time
from contextlib import closing
from datetime import timedelta
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from moot.protocol.cards.model import JWKS_PATH
from moot.settings import Settings
from moot.store.connect import connect
from moot.store.identity import unbind
from moot.trust import authority, tls
from moot.trust.keys import Key, own_key
from moot_cli import config
from moot_cli.access import Access
from moot_cli.doctor import findings as doctor_findings
from moot_cli.doctor import network as doctor_network
from moot_cli.doctor import store as doctor_store
from moot_cli.doctor.command import examine
from moot_cli.doctor.findings import Report
from tests.cli.command import moot, url_of
from tests.support.postgres import run_sql
from tests.support.waiting import eventually
from tests.trust.mesh import Mesh, agent, bearer, provider


@pytest.fixture
async def mesh(tmp_path):
    async with Mesh(tmp_path) as made:
        yield made


@pytest.fixture
def nowhere():
    with socket.socket() as unheard:
        yield url_of(unheard)


def problems(findings):
    """All but what is well, as text."""
    found = [each for each in findings if each.level != "ok"]
    assert all(each.advice for each in found)
    return "\n".join(f"{e.level} {e.check} {e.subject}: {e.detail} -> {e.advice}" for e in found)


async def doctor(state, gateway=None, token=None, **settings):
    chosen = Settings(**{"state": str(state), "connect_timeout": 30, **settings})
    return problems(await examine(Access(state, gateway, token), chosen))


def has(text, *words):
    """Whether one finding has all of these."""
    return any(all(word in line for word in words) for line in text.splitlines())


async def test_the_command(mesh):
    await mesh.gateway(tls=True)
    await mesh.join("desk")
    line = mesh.folder, "doctor", "--state", mesh.state
    well = await asyncio.to_thread(moot, *line, "-o", "json", MOOT_CONNECT_TIMEOUT="30")
    findings = json.loads(well.stdout)
    assert (well.returncode, {each["level"] for each in findings}) == (0, {"ok"})
    checks = {"reachable", "address", "key", "enrolment", "certificate", "clock", "store"}
    assert {each["check"] for each in findings} == checks

    for path in (mesh.state, mesh.state / "keys", mesh.state / "keys/desk.pem"):
        path.chmod(0o755)
    ill = await asyncio.to_thread(moot, *line, MOOT_CONNECT_TIMEOUT="30")
    assert ill.returncode == 1
    assert has(ill.stdout, "problem", "desk.pem: other users can read it")
    assert has(ill.stdout, "-> chmod 600") and has(ill.stdout, "problem: 1")


async def test_the_policy_and_the_issuers_in_the_file(tmp_path):
    async def found(toml):
        (file := tmp_path / "moot.toml").write_text(toml)
        return problems(
            await examine(Access(tmp_path), Settings(state=str(tmp_path)), config.read(file))
        )

    assert has(await found("[policy]\noperator = []"), "problem policy", "'operators'")
    async with provider() as corp:
        assert not has(await found(corp.table()), "corp")
        slashed = corp.table().replace(corp.url, f"{corp.url}/")
        assert has(await found(slashed), "problem reachable the issuer corp", "is about the issuer")
        corp.keys = []
        assert has(await found(corp.table()), "problem reachable the issuer corp", "no key")


async def test_a_state_folder_on_its_own(tmp_path):
    assert has(await doctor(tmp_path / "none"), "problem", "nothing is running", "moot up")
    assert not (tmp_path / "none").exists()

    for name, text in {
        "keys/desk.pem": "lost",
        "trusted/desk.json": "{",
        "tls/desk.pem": "lost",
        "run/desk.json": '{"pid": 2147483646, "url": "http://127.0.0.1:1"}',
        "data/desk.db": "not a database" * 100,
    }.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    found = await doctor(tmp_path)
    assert has(found, "problem key", "desk.pem", "backup")
    assert has(found, "problem key", "desk.json is not a JSON Web Key Set")
    assert has(found, "problem certificate", "not a readable certificate")
    assert has(found, "problem reachable desk", "crashed")
    assert has(found, "problem store", "not a database")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away")
async def test_a_key_that_root_left_in_a_services_folder(tmp_path):
    own_key(tmp_path, "desk")
    os.chown(tmp_path, 10001, 10001)
    assert has(await doctor(tmp_path), "problem key", "owner cannot read it", "chown 10001")
    os.chown(tmp_path / "keys/desk.pem", 10001, 10001)
    assert not has(await doctor(tmp_path), "problem key")


@pytest.mark.parametrize(
    ("lifetime", "finding"), [(-1, "problem certificate"), (86_400, "warning certificate")]
)
async def test_a_certificate_on_disk(tmp_path, monkeypatch, lifetime, finding):
    monkeypatch.setattr(authority, "SERVICE_LIFETIME", lifetime)
    tls.Issued(tmp_path, "desk").make(authority.Authority(tmp_path), ["localhost"])
    assert has(await doctor(tmp_path), finding, "desk.pem: expire")


async def test_a_certificate_from_the_future(tmp_path, monkeypatch):
    monkeypatch.setattr(authority, "_BACKDATED", timedelta(days=-1))
    tls.keep_ca(tmp_path, authority.Authority(tmp_path).pem)
    assert has(await doctor(tmp_path), "problem certificate", "not valid yet", "clock")


async def test_certificates_from_afar(mesh, tmp_path, monkeypatch):
    monkeypatch.setattr(authority, "SERVICE_LIFETIME", 86_400)
    await mesh.gateway(tls=True)
    await mesh.moot("keys", "certificate", "reader", tmp_path / "reader.pem", "--expires", "1d")
    away, token = tmp_path / "away", mesh.token("root", operator=True)
    assert has(await doctor(away, mesh.url(), token), "cannot trust", "MOOT_TLS_CA")
    plain = mesh.url().replace("https:", "http:")
    assert has(await doctor(away, plain), "problem reachable", "write its URL with https://")
    found = await doctor(away, mesh.url(), token, tls_ca=str(tls.ca_path(mesh.state)))
    assert has(found, "warning certificate gateway at https://", "expires on")
    assert has(found, "warning certificate reader", "moot keys certificate")


async def test_on_an_agents_host_under_mutual_tls(mesh, tmp_path):
    await mesh.gateway(mtls=True)
    away = tmp_path / "away"
    await mesh.join("desk", state=str(away), invite=await mesh.moot("invite", "desk"))
    assert await doctor(away, mesh.url()) == ""


async def test_a_gateway_that_is_not_there(tmp_path, nowhere):
    assert has(await doctor(tmp_path, nowhere), "problem reachable", "connection refused")
    async with TestServer(web.Application()) as other:
        assert has(await doctor(tmp_path, str(other.make_url(""))), "problem", "not Moot")
    with socket.create_server(("127.0.0.1", 0)) as mute:
        url = f"http://127.0.0.1:{mute.getsockname()[1]}"
        assert has(await doctor(tmp_path, url, connect_timeout=0.1), "problem reachable")


async def test_a_proxy_that_drops_the_card(tmp_path):
    async def keys(request):
        return web.json_response({"keys": [Key().jwk]})

    proxy = web.Application()
    proxy.add_routes([web.get("/readyz", keys), web.get(JWKS_PATH, keys)])
    async with TestServer(proxy) as server:
        assert has(await doctor(tmp_path, str(server.make_url(""))), "card cannot be read")


async def test_advertised_addresses(mesh, nowhere, caplog):
    await mesh.gateway(public_url=nowhere, public_grpc=nowhere.removeprefix("http://"))
    await mesh.join("desk")
    await mesh.lone(agent("lost"), join=mesh.url(), public_url=nowhere)
    await mesh.lone(agent("twin"), join=mesh.url(), public_url=mesh.url("desk"))
    await eventually(lambda: "cannot reach this agent" in caplog.text)
    await listed(mesh, 2)
    found = await doctor(mesh.state)
    assert has(found, "problem reachable lost", "--outbound")
    assert has(found, f"problem address gateway at {nowhere}", "--public-url")
    assert has(found, "problem address gateway", "gRPC port cannot be reached")
    assert has(found, f"problem address lost at {nowhere}", "connection refused")
    assert has(found, "problem address twin", "another service answers")
    assert len(found.splitlines()) == 5, found


async def listed(mesh, count):
    async def check():
        return len((await Access(mesh.state).find(limit=10)).agents) == count

    await eventually(check)


async def test_an_agent_alone_whose_card_leads_to_another(mesh):
    await mesh.lone(agent("desk"))
    await mesh.lone(agent("twin"), public_url=mesh.url("desk"))
    [line] = (await doctor(mesh.state)).splitlines()
    assert has(line, "problem address twin", "another service answers")
    assert not (mesh.state / "keys/gateway.pem").exists()


def test_loopback_advertised_to_another_machine():
    report = Report()
    network = doctor_network.Network(report, None, None, Settings())
    assert not network.is_misplaced("desk", "http://127.0.0.1:1", "http://localhost:2")
    assert network.is_misplaced("desk", "http://127.0.0.1:1", "https://mesh.example")
    assert has(problems(report.findings), "problem address", "--host 0.0.0.0")


async def test_enrolment(mesh, tmp_path):
    await mesh.gateway()
    await mesh.join("desk", "gone")
    await mesh.stop("gone")
    (mesh.state / "run/gone.json").unlink()
    await mesh.lone(agent("apart"))
    async with Mesh(tmp_path) as twin:
        twin.hosts = dict(mesh.hosts)
        unbind(mesh.state, "desk")
        await twin.join("desk", store=f"sqlite:///{tmp_path / 'other.db'}")
        found = await doctor(mesh.state)
    assert has(found, "warning reachable gone", "enrolled, but not running")
    assert has(found, "problem enrolment apart", "not listed", "--join")
    assert has(found, "warning store desk", "different stores")

    away = tmp_path / "away"
    assert has(await doctor(away, mesh.url()), "warning", "agents were not checked", "--token")
    assert has(await doctor(away, mesh.url(), "stale"), "problem", "agents were not checked")
    own_key(away, "stranger")
    assert has(await doctor(away, mesh.url()), "problem enrolment stranger", "moot invite stranger")


async def test_an_agent_that_the_gateway_cannot_reach_is_still_running(mesh, nowhere, caplog):
    await mesh.gateway()
    await mesh.lone(agent("desk"), join=mesh.url(), public_url=nowhere)
    await eventually(lambda: "desk is running, but cannot be reached" in caplog.text)
    (mesh.state / "run/desk.json").unlink()  # It is as if on another host.
    message = {"messageId": "1", "role": "ROLE_USER", "parts": [{"text": "hello"}]}
    headers = {"a2a-version": "1.0", **bearer(mesh.token("reader"))}
    url = f"{mesh.proxied('desk')}/rest/message:send"
    assert (await mesh.http.post(url, json={"message": message}, headers=headers)).is_server_error
    assert await mesh.rows("agents") == []
    found = await doctor(mesh.state)
    assert has(found, "problem reachable desk", "running, but the gateway cannot reach it")
    assert has(found, f"problem address desk at {nowhere}") and "not running" not in found


async def test_a_guest_a_vendor_and_another_gateway(mesh, tmp_path, nowhere):
    await mesh.gateway(f'[agents.vendor]\nurl = "{nowhere}"', auth=False)
    await mesh.join("guest", state=str(tmp_path / "away"))
    found = await doctor(mesh.state)
    assert has(found, "warning enrolment guest", "unverified")
    assert has(found, "problem reachable vendor", "does not list it")
    assert has(await doctor(tmp_path / "away", nowhere), "guest: its gateway was not checked")


async def test_clocks_and_readiness(mesh, monkeypatch):
    await mesh.gateway()
    for offset, words in ((-600, ("problem clock", "ahead of")), (20, ("warning clock", "behind"))):
        own = SimpleNamespace(time=lambda offset=offset: time.time() + offset)
        for module in (doctor_findings, doctor_network):
            monkeypatch.setattr(module, "time", own)
        assert has(await doctor(mesh.state), *words, "NTP")
    mesh.hosts["gateway"].ready = lambda: False
    assert has(await doctor(mesh.state), "problem reachable gateway", "not ready")


async def store(url):
    report = Report()
    await doctor_store.check_store(report, Settings(store=url, connect_timeout=30))
    return problems(report.findings)


async def test_sqlite(tmp_path, monkeypatch):
    path = tmp_path / "a #1?.db"
    url = f"sqlite:///{path}"
    assert has(await store("mysql://db"), "not a store's URL")
    assert has(await store(url), "no such file") and not path.exists()
    await (await connect(url)).aclose()
    assert await store(url) == ""
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 999")
    assert has(await store(url), "problem", "migration 999", "upgrade Moot")
    monkeypatch.setattr(doctor_store, "_LOW_SPACE", shutil.disk_usage(tmp_path).total + 1)
    assert has(await store(url), "store", "MiB free")
    path.chmod(0o400)
    if not os.access(path, os.W_OK):  # Root may write regardless.
        assert has(await store(url), "problem store", "read-only")


async def test_postgres(postgres, nowhere, monkeypatch):
    for url in (nowhere.replace("http://", "postgresql://a:sesame@"), "postgresql://a:sesame/@b/c"):
        found = await store(url)
        assert has(found, "problem store") and "sesame" not in found
    assert has(await store(f"{postgres}_gone"), "problem store", "does not exist")
    syncs = await run_sql(
        postgres, "SELECT FROM pg_settings WHERE (name, setting) = ('fsync', 'on')"
    )
    found = await store(f"{postgres}?synchronous_commit=off&connect_timeout=5")
    assert has(found, "warning", "can lose tasks") != bool(syncs) and "problem" not in found
    assert has(await store(f"{postgres}?default_transaction_read_only=on"), "problem", "read-only")
    assert has(await store(f"{postgres}?search_path=none"), "problem", "cannot make tables")
    monkeypatch.setattr(doctor_store, "_FEW_CONNECTIONS", 1_000_000)
    assert has(await store(postgres), "warning store", "connections are free")
    assert await run_sql(postgres, "SELECT FROM pg_tables WHERE tablename = 'moot_format'") == []

    await (await connect(postgres)).aclose()
    await run_sql(postgres, "INSERT INTO moot_format VALUES (999)")
    assert has(await store(postgres), "problem", "migration 999")
    monkeypatch.setattr(doctor_findings, "time", SimpleNamespace(time=lambda: time.time() - 600))
    assert has(await store(postgres), "problem clock postgresql://", "ahead of")
