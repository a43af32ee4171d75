"""What holds before any issuer is involved."""

import asyncio
from base64 import b64encode
from contextlib import suppress

import pytest

from moot import Agent, Client, Context, Failed, TaskState
from moot.client.blanking import ChunkBlanker, blank
from moot.protocol import types as t
from moot.protocol.errors import Unavailable, UnsupportedOperation, UsageError
from moot.settings import GATEWAY
from moot.tools.config import expand, read_server
from moot.trust.keyring import identity
from moot.trust.tokens import Signer
from moot_gateway.grants.wakes import Wakes
from tests.gateway.mesh import running_mesh
from tests.grants.servers import link_of, next_state, route_of
from tests.support import scripted as s
from tests.support.waiting import eventually


def agents(url):
    notes = Agent("notes", "Uses the wiki.", mcp={"wiki": {"url": url, "oauth": True}})
    desk = Agent("desk", "Passes it on.")

    @notes.skill
    async def use(ctx: Context):
        return await ctx.tool("whoami")

    @desk.skill
    async def forward(ctx: Context):
        return await ctx.call("hello", agent=ctx.text)

    return notes, desk


@pytest.fixture(scope="module")
async def closed():
    """A vendor and an MCP server in one, which show their card and refuse all else."""

    async def serve(peer):
        return await (s.respond(s.card(it.url)) if peer.verb == "GET" else s.respond(status=401))(
            peer
        )

    async with s.scripted(serve) as it:
        yield it


def mesh_at(folder, url, **settings):
    config = {"agents": {"billing": {"url": url, "allow_unsigned": True, "oauth": True}}}
    return running_mesh(folder, *agents(url), config=config, **settings)


@pytest.fixture(scope="module")
async def mesh(tmp_path_factory, closed):
    async with mesh_at(tmp_path_factory.mktemp("mesh"), closed.url, auth=True) as running:
        await eventually(lambda: running.find(name="billing"))
        yield running


ROUTES = [("notes", "hi"), ("billing", "hi"), ("desk", "notes"), ("desk", "billing")]


@pytest.mark.parametrize(("agent", "text"), ROUTES)
async def test_only_its_user_can_decline_a_link(mesh, agent, text):
    asked = await mesh.send(text, agent, "alice")
    route = route_of(link_of(asked))
    for other in ("bob", "operator"):
        assert (await mesh.get(route, other)).status_code == 404
        assert (await mesh.post(f"{route}/start", {"session": "s" * 16}, other)).status_code == 404
        assert (await mesh.post(f"{route}/decline", {}, other)).status_code == 404
    assert (await mesh.http.get(mesh.url + route)).status_code == 401
    assert (await mesh.post(f"{route}/decline", {}, "alice")).json()["state"] == "refused"
    ended = await next_state(mesh, agent, asked, "alice")
    assert ended.state is TaskState.FAILED and "was refused" in ended.text
    (listed,) = (await mesh.get("/admin/tasks", id=asked.task_id)).json()["tasks"]
    assert listed["problem"] == ended.text


@pytest.mark.parametrize(("agent", "text"), ROUTES)
async def test_an_answer_repeats_the_link_unless_it_declines(mesh, agent, text):
    asked = await mesh.send(text, agent, "alice")
    for _ in range(2):
        again = await mesh.send("done", agent, "alice", task_id=asked.task_id)
        assert link_of(again) == link_of(asked)
    ended = await mesh.send("No.", agent, "alice", task_id=asked.task_id)
    assert ended.state is TaskState.FAILED and "was refused" in ended.text


async def test_a_wake_outlives_a_failure_just_after_the_consent_is_settled(mesh, monkeypatch):
    add = Wakes.add

    async def cut_off(self, waiters, *, is_early=False):
        if not is_early:
            raise Unavailable("The store is down")
        await add(self, waiters, is_early=True)

    asked = await mesh.send("hi", "notes", "dan")
    monkeypatch.setattr(Wakes, "add", cut_off)
    assert (await mesh.post(f"{route_of(link_of(asked))}/decline", {}, "dan")).status_code == 503
    monkeypatch.setattr("moot_gateway.grants.wakes._EARLY", 0)
    assert "was refused" in (await next_state(mesh, "notes", asked, "dan")).text


async def test_a_busy_task_that_must_not_run_again_goes_on_in_the_same_run(mesh, closed):
    agent = Agent("once", "Runs once.", mcp={"wiki": {"url": closed.url, "oauth": True}})

    @agent.skill(resume=False)
    async def use(ctx: Context):
        busy = asyncio.create_task(asyncio.sleep(60))  # This keeps the task from being suspended.
        with suppress(Failed):
            await ctx.tool("whoami")
        busy.cancel()
        return await ctx.step("after", lambda: "went on")

    await mesh.add(agent)
    asked = await mesh.send("hi", "once", "eve")
    await mesh.post(f"{route_of(link_of(asked))}/decline", {}, "eve")
    assert (await next_state(mesh, "once", asked, "eve")).text == "went on"


async def test_a_deferred_message_opens_one_task_which_can_be_canceled(mesh):
    first, second = [await mesh.send("hi", "billing", "carol", message_id="m") for _ in range(2)]
    assert first.task_id == second.task_id
    async with mesh.client("billing", "carol") as client:
        assert (await client.cancel(first.task_id)).status.state is TaskState.CANCELED
        assert (await client.get(first.task_id)).status.state is TaskState.CANCELED


async def test_a_link_that_expires_fails_its_tasks(tmp_path, closed):
    async with mesh_at(tmp_path, closed.url, consent_timeout=1, auth=True) as mesh:
        await eventually(lambda: mesh.find(name="billing"))
        asked = [(agent, await mesh.send(text, agent, "alice")) for agent, text in ROUTES]
        for agent, reply in asked:
            ended = await next_state(mesh, agent, reply, "alice")
            assert ended.state is TaskState.FAILED and "not given in time" in ended.text
        late = await mesh.post(f"{route_of(link_of(reply))}/start", {"session": "s" * 16}, "alice")
        assert "has expired" in late.text


async def test_an_open_gateway_tells_a_task_that_it_has_no_proved_user(tmp_path, closed):
    async with mesh_at(tmp_path, closed.url) as mesh:
        await eventually(lambda: mesh.find(name="billing"))
        async with Client(f"{mesh.url}/agents/desk") as client:
            for callee in ("notes", "billing"):
                assert "each user's own grant" in (await client.send(callee)).text
                assert "with --auth" in (await mesh.send(callee, "desk", "alice")).text
        async with Client(f"{mesh.url}/agents/billing") as client:
            with pytest.raises(UnsupportedOperation, match="was sent with no token"):
                await client.send("hi")


async def test_an_agent_can_neither_consent_nor_have_a_token_for_itself(mesh):
    headers = {"authorization": Signer("notes", identity(mesh.folder, "notes")).header(GATEWAY)}
    body = {"server": "https://wiki.example.com", "oauth": {}, "task": "t"}
    asked = await mesh.http.post(f"{mesh.url}/registry/grants/token", json=body, headers=headers)
    listed = await mesh.http.get(f"{mesh.url}/grants", headers=headers)
    assert (asked.status_code, listed.status_code) == (403, 403)


@pytest.mark.parametrize(
    ("entry", "problem"),
    [
        ({"url": "", "command": "x"}, "`oauth` does not go with `command`"),
        ({"url": "http://wiki.example.com"}, "must be https"),
        ({"headers": {"Authorization": "${KEY}"}}, "no other token"),
        ({"oauth": {"client_id": "a"}}, "needs the `issuer`"),
        ({"oauth": {"issuer": "i", "client_id": "a", "client_secret": "b"}}, "the secret itself"),
        ({"oauth": {"scopes": ["a b"]}}, "with no space"),
        ({"oauth": {"scope": ["a"]}}, "scope"),
    ],
)
def test_a_mistake_in_an_entry_is_named(entry, problem):
    with pytest.raises(UsageError, match=problem):
        expand(read_server({"url": "https://wiki.example.com", "oauth": True, **entry}, "w"), "w")


@pytest.mark.parametrize("size", [1, 3, 7, 25, 200])
def test_a_secret_is_blanked_however_a_stream_cuts_it(size):
    secret, chunks = "sk-0123456789abcdefghijKLMNOPQRSTUVWXYZ!", ChunkBlanker()
    text, shown = f"sk-01 is not {secret}, nor is {secret} it", ""
    for at in range(0, len(text), size):
        artifact = t.Artifact("a", [t.Part(text=text[at : at + size])])
        update = blank(chunks(t.ArtifactUpdate("t", "c", artifact, at > 0), [secret]), [secret])
        shown += update.artifact.text
    assert shown.startswith("sk-01 is not ") and ", nor is " in shown and shown.endswith("* it")
    assert not set(secret[20:]) & set(shown) - set("is not, nor is it")


async def test_a_vendors_own_credential_is_blanked_in_every_part(tmp_path, monkeypatch):
    monkeypatch.setenv("VENDOR_TOKEN", "open-sesame")
    monkeypatch.setenv("TENANT", "acme-corporation")

    async def serve(peer):
        if peer.verb == "GET":
            return await s.respond(s.card(it.url, streaming=False))(peer)
        said = f"{peer.headers['x-tenant']} {peer.headers['authorization']}"
        parts = [
            {"text": said},
            {"data": {said: [said]}},
            {"raw": b64encode(said.encode()).decode()},
        ]
        task = s.task(
            "COMPLETED", artifacts=[{"artifactId": "a", "parts": parts}], metadata={"k": said}
        )
        return await s.result({"task": task})(peer)

    credentials = {"token": "${VENDOR_TOKEN}", "headers": {"X-Tenant": "${TENANT}"}}
    async with s.scripted(serve) as it:
        table = {"url": it.url, "allow_unsigned": True, "credentials": credentials}
        async with running_mesh(tmp_path, config={"agents": {"billing": table}}) as mesh:
            await eventually(lambda: mesh.find(name="billing"))
            reply = await mesh.send("hi", "billing")
    assert repr([reply.parts, reply.metadata]).count("acme-corporation Bearer ***") == 5


async def test_an_agent_that_only_claims_a_user_gets_no_token_and_no_link(mesh):
    claim = Signer("notes", identity(mesh.folder, "notes")).header(GATEWAY, user="alice")
    body = {"server": "https://wiki.example.com", "oauth": {}, "task": "t"}
    url = f"{mesh.url}/registry/grants/token"
    asked = await mesh.http.post(url, json=body, headers={"authorization": claim})
    assert asked.status_code in (401, 403), asked.text
