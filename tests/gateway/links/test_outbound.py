"""An agent with no port, linked to one of two gateways that share a store."""

import asyncio
import hashlib
from types import SimpleNamespace

import httpx
import pytest
from websockets.asyncio.client import connect
from websockets.exceptions import InvalidStatus

from moot import TaskState
from moot.settings import GATEWAY
from moot.trust.keyring import identity
from moot.trust.keys import Key
from moot.trust.tokens import Signer
from tests.gateway.links.linked import PIECE, Laptop, linked
from tests.gateway.mesh import running_mesh
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
async def site(tmp_path_factory):
    folder, laptop, office = tmp_path_factory.mktemp("links"), Laptop(), Laptop("office")
    settings = {"auth": True, "keep_alive": 0.4}
    async with (
        running_mesh(folder, **settings) as near,
        running_mesh(folder, office.agent, **settings) as far,
        linked(near, laptop.agent) as wire,
    ):
        for mesh in (near, far):

            async def lists_both(mesh=mesh):
                return {"laptop", "office"} <= set(await mesh.find())

            await eventually(lists_both)
        yield SimpleNamespace(near=near, far=far, laptop=laptop, wire=wire)


@pytest.fixture(params=["near", "far"])
def mesh(site, request):
    """The replica that holds the link, and then the one that does not."""
    site.laptop.runs.clear()
    return getattr(site, request.param)


async def relay_of(mesh, name="laptop"):
    [instance] = (await mesh.find(name=name))[name]["instances"]
    assert instance["outbound"]
    return instance["url"]


async def cut(wire, how="cut"):
    before = wire.links
    getattr(wire, how)()
    await eventually(lambda: wire.links > before, what="a new link")


async def test_it_is_sent_to_and_told_who_calls(mesh):
    assert (await mesh.send("hi", "laptop", skill="who")).text == "caller-a"


@pytest.mark.parametrize("how", ["cut", "freeze"])
async def test_a_stream_loses_and_doubles_nothing_when_the_link_goes(site, mesh, how):
    text = ""
    site.laptop.allow(1)
    async with mesh.client("laptop") as client:
        async for event in client.stream("7", skill="count"):
            if update := event.artifact_update:
                text += "".join(part.text or "" for part in update.artifact.parts)
                if text in ("0 ", "0 1 2 3 "):
                    site.laptop.allow(3)  # These are written while the link is down.
                    await cut(site.wire, how if text == "0 " else "cut")
    assert (text, event.status.state) == ("0 1 2 3 4 5 6 ", TaskState.COMPLETED)
    assert len(site.laptop.runs) == 1


async def test_a_blocking_send_outlasts_a_cut_though_its_client_never_retries(site, mesh):
    message = {"messageId": mesh.url, "role": "ROLE_USER", "parts": [{"text": "2"}]}
    body = {"message": {**message, "metadata": {"skill": "count"}}}
    url, headers = f"{mesh.url}/agents/laptop/rest/message:send", mesh.headers("caller-a")
    sending = asyncio.create_task(
        mesh.http.post(url, json=body, headers={**headers, "a2a-version": "1.0"})
    )
    await eventually(lambda: site.laptop.runs)
    await cut(site.wire)
    site.laptop.allow(2)
    task = (await sending).json()["task"]
    assert (task["status"]["state"], site.laptop.runs) == ("TASK_STATE_COMPLETED", [task["id"]])


async def test_a_cancel_and_the_operators_routes_reach_it(mesh):
    asked = await mesh.send("hi", "laptop", skill="question")
    assert "Which one?" in (await mesh.get("/inbox", "caller-a")).text
    assert asked.task_id in (await mesh.get("/admin/tasks", agent="laptop")).text
    assert "Which one?" in (await mesh.get(f"/traces/{asked.task_id}/events", "caller-a")).text
    async with mesh.client("laptop") as client:
        assert (await client.cancel(asked.task_id)).status.state is TaskState.CANCELED
    metrics = await mesh.http.get(f"{await relay_of(mesh)}/metrics", headers=mesh.headers())
    assert "moot_requests" in metrics.text


async def test_callbacks_usage_and_erasure_reach_it(site):
    site.laptop.runs.clear()
    mesh, user = site.far, "caller-b"
    async with mesh.client("laptop", user) as client:
        sending = asyncio.create_task(client.send("hi", skill="hook"))
        [url, *_] = await eventually(lambda: site.laptop.runs)
        (await mesh.http.post(mesh.url + httpx.URL(url).path, content="paid")).raise_for_status()
        assert (await sending).text == "paid"
    assert "laptop" in (await mesh.get("/usage", user, by="agent")).text
    report = (await mesh.post("/admin/erasures", {"user": user})).json()
    [holder] = [each for each in report["holders"] if "laptop" in each["place"].values()]
    assert (holder["counts"]["tasks"], holder["owed"]) == (1, "")


@pytest.mark.parametrize(("caller", "callee"), [("office", "laptop"), ("laptop", "office")])
async def test_agents_call_it_and_it_calls_them_as_themselves(site, caller, callee):
    reply = await site.near.send(f"{callee} who hi", caller, skill="pass_on")
    assert reply.text == f"{caller} for caller-a"

    async def audited():
        entries = (await site.near.get("/admin/audit", agent=callee)).json()["entries"]
        sends = [each for each in entries if each["event"] == "SendStreamingMessage"]
        return [each["service"] for each in sends if each.get("caller") == f"agent:{caller}"]

    assert await eventually(audited) == [callee]
    assert callee in (await site.near.get(f"/traces/{reply.task_id}")).text


@pytest.mark.parametrize(("caller", "callee"), [("office", "laptop"), ("laptop", "office")])
async def test_files_pass_both_ways(site, tmp_path, caller, callee):
    (tmp_path / "in").write_bytes(content := caller.encode() + PIECE * 20)
    async with site.far.client(caller) as client:
        reply = await client.send([callee, await client.upload(tmp_path / "in")], skill="double")
    assert (await site.far.http.get(reply.files[0].url)).content == content * 4


async def test_another_agents_call_outlasts_a_cut(site):
    site.laptop.runs.clear()
    site.laptop.allow(1)
    sending = asyncio.create_task(site.far.send("laptop count 3", "office", skill="pass_on"))
    await eventually(lambda: site.laptop.runs)
    await cut(site.wire)
    site.laptop.allow(2)
    assert ((await sending).text, len(site.laptop.runs)) == ("0 1 2 ", 1)


async def test_any_request_passes_as_it_is(mesh):
    async def upload():
        for _ in range(64):
            yield PIECE

    url = f"{await relay_of(mesh)}/echo/a%2Fb?x=%20&y"
    answer = await mesh.http.put(url, content=upload(), headers=mesh.headers())
    digest = hashlib.sha256(PIECE * 64).hexdigest()
    assert (answer.status_code, answer.json()) == (201, ["PUT", "/echo/a%2Fb", "x=%20&y", digest])


async def test_a_response_that_is_not_read_stops_and_stalls_no_other(site, mesh):
    host, relay, headers = site.wire.host, await relay_of(mesh), mesh.headers()
    host.produced = 0
    async with mesh.http.stream("GET", f"{relay}/download?pieces=16384", headers=headers):

        async def has_stopped():
            before = host.produced
            assert (await mesh.send("hi", "laptop", skill="who")).text == "caller-a"
            return host.produced == before

        await eventually(has_stopped)
        assert host.produced < 32 * 1024 * 1024  # of 1 GiB; most is in the kernel's buffers
        other = await mesh.http.get(f"{relay}/download?pieces=40", headers=headers)
        assert (other.content == PIECE * 40, other.headers["x-kept"]) == (True, "yes")
        assert "set-cookie" not in other.headers
    await eventually(lambda: not host.downloads, what="the agent to see that its reader has gone")


async def test_a_cut_download_is_not_taken_for_a_whole_one(site, mesh):
    url = f"{await relay_of(mesh)}/download?pieces=16384"
    async with mesh.http.stream("GET", url, headers=mesh.headers()) as response:
        await cut(site.wire)
        with pytest.raises(Exception, match="incomplete chunked read"):
            await response.aread()


async def test_headers_that_are_too_large_fail_alone(site):
    before, headers = site.wire.links, {**site.near.headers(), "x-large": "x" * 62_000}
    answer = await site.near.http.get(f"{await relay_of(site.near)}/healthz", headers=headers)
    assert answer.status_code == 400
    assert (await site.near.send("hi", "laptop", skill="who")).text == "caller-a"
    assert site.wire.links == before


async def test_only_the_names_key_opens_its_link(site):
    mesh = site.near
    url = f"ws{mesh.url.removeprefix('http')}/registry/links/laptop/{site.wire.host.instance}"
    own = Signer("laptop", identity(mesh.folder, "laptop"))
    for token, status in [
        ("", 401),
        (Signer("laptop", Key()).header(GATEWAY), 401),
        (own.header("office"), 401),  # This is what the agents that it calls are given.
        (Signer("office", identity(mesh.folder, "office")).header(GATEWAY), 403),
        (mesh.headers("laptop")["authorization"], 403),
        (mesh.headers("operator")["authorization"], 403),
    ]:
        with pytest.raises(InvalidStatus) as refusal:
            await connect(url, additional_headers={"authorization": token}, proxy=None)
        assert refusal.value.response.status_code == status


async def test_an_agent_cannot_pass_for_a_replica(site):
    token = Signer("office", identity(site.near.folder, "office")).header("moot:link")
    answer = await site.near.http.get(f"{site.near.url}/links/a/b", headers={"moot-link": token})
    assert answer.status_code == 401


async def test_a_link_moves_to_another_replica(site):
    for holder in (site.far, site.near):
        site.wire.target = holder.url
        await cut(site.wire)
        for mesh in (site.near, site.far):
            assert (await mesh.send("hi", "laptop", skill="who")).text == "caller-a"


async def test_instances_share_the_work_and_one_may_go(site):
    first, second = Laptop("pair"), Laptop("pair")
    for each in (first, second):
        each.allow(100)
    async with linked(site.near, first.agent):
        async with linked(site.near, second.agent):
            for _ in range(4):
                await site.near.send("1", "pair", skill="count")
        assert first.runs and second.runs
        assert (await site.near.send("1", "pair", skill="count")).text == "0 "


async def test_a_revoked_agent_loses_its_link(site):
    async with linked(site.near, Laptop("stolen").agent) as wire:
        (await site.near.post("/admin/revocations", {"what": "stolen"})).raise_for_status()
        await eventually(lambda: not wire.host._link.is_open)
        assert wire.links == 1
