import asyncio
import time
from contextlib import aclosing

import pytest

from moot import Client
from moot.protocol.errors import TaskNotFound, Unavailable
from moot.server.audit import Audit, AuditEntry
from moot.store.connect import connect
from moot.store.documents import Documents, Trail
from tests.gateway.mesh import running_mesh
from tests.support.waiting import eventually
from tests.trust.mesh import bearer


async def test_one_trail_follows_a_call_across_the_mesh(office):
    token = office.corp.token("audited@finance.example")
    reply = await office.say(office.proxied("front"), token, "to payroll hello")

    async def both_hops():
        rows = await office.rows("audit", "--caller", "corp:audited@finance.example")
        return len(rows) >= 2 and sorted(rows, key=lambda row: row["service"])

    first, second = await eventually(both_hops)
    assert (first["service"], first["agent"], first["task"]) == ("gateway", "front", reply.task_id)
    assert (second["service"], second["caller"]) == ("payroll", "agent:front")
    assert second["user"] == first["caller"]
    assert second["trace"] == first["trace"] != ""
    assert first["outcome"] == second["outcome"] == "ok"
    assert token not in await office.moot("audit", "-ojsonl")


async def test_a_stream_through_the_router_names_its_agent_and_task(office):
    async with Client(office.url(), token=office.token("streamer")) as client:
        events = [event async for event in client.stream("say who is calling")]
    (row,) = await office.rows("audit", "--caller", "streamer", "--event", "SendStreamingMessage")
    assert (row["agent"], row["task"]) == ("front", events[0].task.id)


async def test_refusals_are_kept_and_callers_text_stays_text(office):
    assert await office.status(office.proxied("x%1B[2J%0A"), office.token("prowler")) == 403
    async with Client(office.proxied("front"), token=office.token("prowler")) as client:
        with pytest.raises(TaskNotFound):
            await client.get("absent")
    rows = await office.rows("audit", "--caller", "prowler", "--outcome", "refused")
    assert [(row["agent"], row["outcome"]) for row in rows] == [
        ("x\x1b[2J\n", "PERMISSION_DENIED"),
        ("front", "TASK_NOT_FOUND"),
    ]
    shown = await office.moot("audit", "--caller", "prowler")
    assert len(shown.splitlines()) == 3
    assert "\x1b" not in shown


async def test_direct_calls_made_while_the_gateway_is_down_reach_the_trail_once(mesh):
    await mesh.gateway()
    await mesh.join("front")
    await mesh.stop("gateway")
    await mesh.say(mesh.url("front"), mesh.token("reader"))
    assert await mesh.status(mesh.url("front"), "") == 401
    await mesh.stop("front")
    await mesh.gateway()
    await mesh.join("front")

    async def delivered():
        rows = await mesh.rows("audit", "--agent", "front")
        return [(row["event"], row["outcome"]) for row in rows if row["service"] == "front"]

    await eventually(delivered)
    await mesh.stop("front")
    assert await delivered() == [("SendMessage", "ok"), ("admit", "UNAUTHENTICATED")]


async def test_entries_ride_on_the_next_commit(tmp_path):
    async with aclosing(await connect(f"sqlite:///{tmp_path}/store.db")) as database:
        audit = Audit("gateway", database)
        audit.add(AuditEntry(1, "gateway", "SendMessage", "ok"))
        flushing = asyncio.create_task(audit.flush(linger=600))
        assert not (await asyncio.wait([flushing], timeout=0.1))[0]
        await Documents(database, "other", int).put("work", 1)
        assert len(await audit.trail.after()) == 1
        await flushing


async def test_a_flood_is_counted_and_hides_nothing_else(tmp_path):
    async with aclosing(await connect(f"sqlite:///{tmp_path}/store.db")) as database:
        audit = Audit("gateway", database)
        async with audit.running():
            for _ in range(20_000):
                audit.add(AuditEntry(1, "gateway", "admit", "UNAUTHENTICATED"))
                audit.add(AuditEntry(1, "gateway", "GetTask", "ok", "reader"), is_read=True)
            audit.add(AuditEntry(1, "gateway", "SendMessage", "PERMISSION_DENIED", "reader"))
        entries = [entry for _, batch in await audit.trail.after() for entry in batch]
    assert len(entries) < 1020
    assert sum(entry.count for entry in entries) == 40_001
    assert "PERMISSION_DENIED" in [entry.outcome for entry in entries if entry.caller]


async def test_pruning_takes_only_the_oldest_and_is_recorded_once(store_url):
    async with aclosing(await connect(store_url)) as database:
        audit, replica, other = (Audit(name, database) for name in ("gateway", "gateway", "other"))
        await other.trail.append([AuditEntry(1, "other", "kept", "ok")])
        for moment, event in [*[(1, "old")] * 30, (time.time(), "new"), (1, "late")]:
            await audit.trail.append([AuditEntry(moment, "gateway", event, "ok")])
        await asyncio.gather(audit.prune(3600), replica.prune(3600))
        left = [entry for _, batch in await audit.trail.after() for entry in batch]
        assert [entry.event for entry in left] == ["new", "late", "prune"]
        assert left[-1].detail.startswith("entries removed: 30,")
        assert len(await other.trail.after()) == 1


async def test_audit_retention_prunes_a_running_gateways_trail(tmp_path):
    async with running_mesh(tmp_path, auth=True, audit_retention=1) as mesh:
        assert (await mesh.get("/admin/keys", "reader")).status_code == 403

        async def only_the_record_is_left():
            entries = (await mesh.get("/admin/audit")).json()["entries"]
            return {entry["event"] for entry in entries} == {"prune"}

        await eventually(only_the_record_is_left)


async def test_a_revocation_is_not_confirmed_without_its_entry(mesh, monkeypatch):
    async def fail(*arguments, **options):
        raise Unavailable("The store is down")

    await mesh.gateway()
    with monkeypatch.context() as patch:
        patch.setattr(Trail, "append", fail)
        headers = bearer(mesh.token("boss", operator=True))
        url = f"{mesh.url()}/admin/revocations"
        assert (await mesh.http.post(url, json={"what": "x"}, headers=headers)).status_code == 503
    assert [row["detail"] for row in await mesh.rows("audit", "--event", "revoke")] == ["x"]


@pytest.mark.parametrize("service", ["gateway", "front"])
async def test_a_clean_stop_loses_no_entry_or_count(mesh, monkeypatch, service):
    monkeypatch.setattr("moot.server.audit._BURST", 3)
    await mesh.gateway()
    await mesh.join("front")
    url = mesh.proxied("front") if service == "gateway" else mesh.url("front")
    token = mesh.token("reader")
    sends = [
        asyncio.create_task(mesh.say(url, token, "count", binding=binding))
        for binding in ("jsonrpc", "grpc")
    ]

    async def both_run():
        async with Client(mesh.url("front"), token=token) as client:
            return len([task async for task in client.tasks()]) == 2

    await eventually(both_run)
    for _ in range(10):
        assert await mesh.status(url, "") == 401
        assert await mesh.status(url, mesh.token("lister")) == 200
    await mesh.stop(service)
    for send in sends:
        send.cancel()
    await asyncio.gather(*sends, return_exceptions=True)
    if service == "gateway":
        await mesh.gateway()

    async def count(*filters):
        return sum(row.get("count", 1) for row in await mesh.rows("audit", *filters))

    assert await count("--outcome", "UNAUTHENTICATED") == 10
    assert await count("--caller", "lister") == 10
    assert await count("--caller", "reader", "--event", "SendMessage") >= 2
