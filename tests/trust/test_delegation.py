"""An agent works for a user only with proof, and what it is sent opens no other door."""

import asyncio
import time
from datetime import datetime
from functools import partial
from types import SimpleNamespace

import jwt
import pytest
from aiohttp import web

from moot import Agent, Client, Context, TaskState
from moot.protocol.errors import A2AError, Forbidden
from moot.server.admin.task_proofs import TaskProofs
from moot.store.connect import connect
from moot.trust import delegation
from moot.trust.delegation import Link
from moot.trust.guard import Guard
from moot.trust.keyring import Keyring, identity
from moot.trust.keys import key_path, read_keys
from moot.trust.narrowing import INTRODUCTION_PATH
from moot.trust.tokens import Signer
from tests.support.waiting import eventually
from tests.trust.mesh import Mesh, bearer

DAY = 86_400


def patient(name="patient"):
    """Calls `back` only once it has been let go, with no new request from its user."""
    made = Agent(name, "Waits.")
    made.released, made.callers, made.heard = asyncio.Event(), [], []

    @made.skill
    async def who(ctx: Context) -> str:
        """Wait, and then call."""
        if ctx.text == "post":
            await ctx.send("now", agent=name)
            return "posted"
        if ctx.text == "ask":
            await ctx.ask("Well?")
        else:
            made.callers.append(ctx.caller)
            await made.released.wait()
        made.heard.append((await ctx.call("hello", agent="back", skill="who")).text)
        return made.heard[-1]

    return made


@pytest.fixture(scope="module")
async def trio(tmp_path_factory):
    async with Mesh(tmp_path_factory.mktemp("trio")) as made:
        await made.gateway(trust_refresh=2)
        await made.join("front", "middle", "back", trust_refresh=2)
        yield made


@pytest.fixture
def received(monkeypatch):
    """The tokens that each service is sent."""
    seen, prove = {}, Guard.prove_token

    async def noting(self, header):
        seen.setdefault(self.audience, set()).add(header.removeprefix("Bearer "))
        return await prove(self, header)

    monkeypatch.setattr(Guard, "prove_token", noting)
    return seen


@pytest.fixture
def skip(monkeypatch):
    def by(seconds, *, stores=False):
        real, real_ns = time.time, time.time_ns
        monkeypatch.setattr(time, "time", lambda: real() + seconds)
        if stores:  # A running task would then pass its deadline.
            monkeypatch.setattr(time, "time_ns", lambda: real_ns() + seconds * 10**9)
            clock = SimpleNamespace(now=lambda zone: datetime.fromtimestamp(time.time(), zone))
            monkeypatch.setattr("moot.runtime.journal.datetime", clock)

    return by


def proof_in(token):
    return jwt.decode(token, options={"verify_signature": False}).get("proof", "")


def claiming(mesh, name, audience, user, proof=""):
    signer = Signer(name, identity(mesh.state, name))
    return signer.header(audience, user=user, proof=proof).removeprefix("Bearer ")


async def status(mesh, service, token):
    """The token goes as it is, as from a stock client."""
    headers = {"a2a-version": "1.0", **bearer(token)}
    return (await mesh.http.get(f"{mesh.url(service)}/rest/tasks", headers=headers)).status_code


async def begin(mesh, url, text="wait", user="ann"):
    async with Client(url, token=mesh.token(user)) as client:
        return (await client.send(text, skill="who", wait=text != "wait")).task_id


async def outcome(mesh, task, user="ann"):
    async def ended():
        async with Client(mesh.url("patient"), token=mesh.token(user)) as client:
            found = (await client.get(task)).status
        return found if found.state in (TaskState.COMPLETED, TaskState.FAILED) else None

    found = await eventually(ended)
    return found.message.text if found.state is TaskState.FAILED else "completed"


async def proofs_of(mesh, name):
    database = await connect(mesh.hosts[name].settings.store_url(name))
    mesh.push_async_callback(database.aclose)
    return TaskProofs(database, Guard(name, Keyring()))


async def test_an_agent_cannot_work_for_a_user_without_that_users_proof(trio):
    anns = proof_in(trio.token("ann", audience="front"))
    key, now = identity(trio.state, "front"), time.time()
    own = delegation.sign(key, Link("front", "front", now, user="bob", iat=now))
    posing = delegation.sign(key, Link("gateway", "front", now, user="bob", iat=now))
    for service in ("back", "gateway"):
        assert await status(trio, service, claiming(trio, "front", service, "ann", anns)) == 200
        bad = [("front", "bob", each) for each in ("", anns, own, posing, "junk", "~" * 99)]
        for name, user, proof in [*bad, ("middle", "ann", anns)]:
            assert await status(trio, service, claiming(trio, name, service, user, proof)) == 401


@pytest.mark.parametrize("way", ["gateway", "client", "stock", "command", "exchanged"])
async def test_nothing_that_an_agent_is_sent_opens_another_door(trio, received, way):
    text, boss = "to middle to back who is calling", trio.token("operator", operator=True)
    if way == "command":
        said = await trio.moot("send", "-a", trio.url("front"), "--skill", "who", text)
    else:
        token = {
            "stock": await trio.moot("token", "operator", "--operator", "--audience", "front"),
            "exchanged": (await trio.exchange(boss, "front")).json()["access_token"],
        }.get(way, boss)
        url = trio.proxied("front") if way == "gateway" else trio.url("front")
        said = (await trio.say(url, token, text)).text
    assert said == "agent:middle for operator"
    sent = {name: set(received[name]) for name in ("front", "middle", "back")}
    for name, tokens in sent.items():
        for token in tokens:
            proof = proof_in(token)
            for piece in {token, proof, *proof.split("~")}:
                for other in trio.hosts.keys() - {name}:
                    assert await status(trio, other, piece) == 401, (name, other)
            assert (await trio.exchange(token, "back")).status_code == 401


async def test_an_agent_takes_no_credential_that_opens_the_gateway(trio):
    key = await trio.moot("keys", "api-key", "ann")
    for credential in (key, trio.token("ann"), trio.token("ann", only=["front"])):
        assert [await status(trio, each, credential) for each in ("gateway", "front")] == [200, 401]
    exchanged = (await trio.exchange(key, "front")).json()["access_token"]
    assert await status(trio, "front", exchanged) == 200
    scoped = trio.token("ann", only=["front"])
    for audience in ("back", "gateway", "moot:mesh", ""):
        assert (await trio.exchange(scoped, audience)).json()["error"] == "invalid_target"
    await trio.moot("keys", "revoke", key)
    await trio.until_status(trio.url("front"), exchanged, 401)


@pytest.mark.parametrize("poses", [True, False])
async def test_the_client_gives_no_token_to_a_server_that_poses_as_the_gateway(trio, poses):
    introduction = (await trio.http.get(trio.url() + INTRODUCTION_PATH)).content
    headers = []

    async def serve(request):
        headers.append(request.headers.get("authorization"))
        is_asked = poses and request.path == INTRODUCTION_PATH
        return web.Response(body=introduction) if is_asked else web.Response(status=404)

    runner = web.ServerRunner(web.Server(serve))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    with pytest.raises(A2AError):
        await trio.say(f"http://127.0.0.1:{runner.addresses[0][1]}", trio.token("ann"))
    await runner.cleanup()
    assert len(headers) > 1 and not any(headers)


async def test_only_a_message_gives_proof_and_no_record_holds_it(trio, received, caplog):
    caplog.set_level("DEBUG", "moot")
    async with Client(trio.proxied("front"), token=trio.token("cy")) as client:
        assert not [task async for task in client.tasks()]
        assert not any(map(proof_in, received.get("front", ())))
        task = (await client.send("to back hello", skill="who")).task_id
    signatures = [each[-40:] for t in received["back"] for each in proof_in(t).split("~") if each]
    shown = [await trio.moot(*line) for line in (("export", "cy"), ("trace", task, "-ojson"))]
    boss = bearer(trio.token("boss", operator=True))
    shown.append((await trio.http.get(f"{trio.url()}/traces/{task}/records", headers=boss)).text)
    everything = "".join([*shown, await trio.moot("audit", "-ojson"), caplog.text])
    assert signatures and task in everything
    assert not [each for each in signatures if each in everything]


async def test_a_proof_outlasts_days_restarts_and_a_gateway_that_is_down(mesh, skip):
    await mesh.gateway()
    await mesh.join(waiter := patient(), "back")
    waiter.released.set()
    await outcome(mesh, await begin(mesh, mesh.proxied("patient")))  # It finds its peer.
    waiter.released.clear()
    tasks = [await begin(mesh, url) for url in (mesh.proxied("patient"), mesh.url("patient"))]
    await begin(mesh, mesh.proxied("patient"), "post", "bob")
    await eventually(lambda: any(caller.user == "bob" for caller in waiter.callers))
    await mesh.stop("gateway")
    await mesh.stop("patient")
    skip(20 * DAY)
    await mesh.lone(waiter := patient(), join=mesh.url())
    waiter.released.set()
    assert [await outcome(mesh, task) for task in tasks] == ["completed"] * 2
    await eventually(lambda: "agent:patient for bob" in waiter.heard)


async def test_only_an_unfinished_task_has_its_proof_renewed(mesh, skip):
    await mesh.gateway()
    await mesh.join(patient(), "back")
    url, store = mesh.proxied("patient"), await proofs_of(mesh, "patient")
    going, over = await begin(mesh, url), await begin(mesh, url, "post", "bob")
    asking = await begin(mesh, mesh.url("patient"), "ask")
    kept = await store.get(over)
    async with Client(mesh.url("back"), token=claiming(mesh, "patient", "back", "bob", kept)) as it:
        child = (await it.send("ask", skill="who")).task_id
    await mesh.stop("patient")
    skip(31 * DAY)

    await mesh.join(waiter := patient())
    waiter.released.set()
    assert await outcome(mesh, going) == "completed"
    async with Client(mesh.url("patient"), token=mesh.token("ann")) as client:
        assert (await client.send("yes", task_id=asking)).text == "agent:patient for ann"
    own = bearer(claiming(mesh, "patient", "gateway", ""))
    for task, proof in [(over, kept), (going, kept), ("made-up", kept), (over, "")]:
        wanted = [{"task": task, "user": "bob", "proof": proof}]
        given = await mesh.http.post(f"{mesh.url()}/registry/proofs", json=wanted, headers=own)
        assert given.json() == {}
    late = claiming(mesh, "patient", "back", "bob", kept)
    assert await status(mesh, "back", late) == 401
    async with Client(mesh.url("back"), token=late, binding="jsonrpc") as client:
        with pytest.raises(Forbidden, match="has expired"):
            await client.send("hello", skill="who")
        await client.cancel(child)


async def test_a_task_that_waits_for_months_can_call_however_it_was_sent(mesh, skip):
    await mesh.gateway()
    await mesh.join(first := patient(), "back")
    await begin(mesh, mesh.proxied("patient"), user="ann")
    await begin(mesh, mesh.url("patient"), user="bob")
    await begin(mesh, mesh.proxied("patient"), "post", "cy")
    own = delegation.sign(
        identity(mesh.state, "back"),
        Link("back", "back", time.time(), user="agent:back", iat=time.time()),
    )
    async with Client(mesh.url("patient"), token=claiming(mesh, "back", "patient", "", own)) as it:
        await it.send("wait", skill="who", wait=False)
    await eventually(lambda: len(first.callers) == 4)
    await mesh.stop("patient")
    skip(60 * DAY)
    await mesh.join(waiter := patient())
    waiter.released.set()
    await eventually(lambda: len(waiter.heard) == 4)
    users = ["agent:back", "ann", "bob", "cy"]
    assert sorted(waiter.heard) == [f"agent:patient for {user}" for user in users]
    renewals = [each for each in await mesh.rows("audit") if each["event"] == "renew-proof"]
    assert sorted(each["user"] for each in renewals) == ["agent:back", "bob", "cy"]


async def test_a_grant_needs_a_recent_request_and_renewals_have_an_end(mesh, skip):
    await mesh.gateway()
    await mesh.join(patient(), "back")
    store, proxied = await proofs_of(mesh, "patient"), mesh.proxied("patient")
    tasks = {
        "ann": await begin(mesh, proxied, "ask", "ann"),
        "bob": await begin(mesh, mesh.url("patient"), "ask", "bob"),
        "cy": await begin(mesh, proxied, "post", "cy"),
        "di": await begin(mesh, mesh.url("patient"), "post", "di"),
        "ed": await begin(mesh, proxied, "ask", "ed"),
    }
    proofs = {user: await store.get(task) for user, task in tasks.items()}
    signer = Signer("patient", identity(mesh.state, "patient"))

    async def post(path, body, **claims):
        headers = {"authorization": signer.header("gateway", **claims)}
        return await mesh.http.post(mesh.url() + path, json=body, headers=headers)

    async def renewed():
        wanted = [{"task": tasks[user], "user": user, "proof": proofs[user]} for user in tasks]
        given = (await post("/registry/proofs", wanted)).json()
        proofs.update({user: given[task] for user, task in tasks.items() if task in given})
        return [user for user, task in tasks.items() if task in given]

    async def with_grants():
        path, body = "/registry/grants/token", {"server": "http://127.0.0.1:1", "oauth": {}}
        return [
            user
            for user, task in tasks.items()
            if (await post(path, body, user=user, proof=proofs[user], task=task)).is_success
        ]

    assert await with_grants() == list(tasks)
    skip(2 * DAY, stores=True)
    assert await with_grants() == ["ann", "bob", "ed"]
    skip(58 * DAY, stores=True)
    async with Client(proxied, token=mesh.token("ed")) as client:
        await client.cancel(tasks["ed"])  # Its undos and its outbox may have work left.
    assert await renewed() == ["ann", "bob", "ed"]
    assert await with_grants() == ["ann", "ed"]
    skip(400 * DAY, stores=True)
    assert await renewed() == ["ann"]


async def test_a_proof_outlasts_rotation_and_ends_with_revocation(mesh, skip):
    await mesh.gateway()
    await mesh.join("front", waiter := patient(), "back")
    proofs = {user: proof_in(mesh.token(user, audience="front")) for user in ("ann", "bob")}
    handed = {u: proof_in(claiming(mesh, "front", "patient", u, p)) for u, p in proofs.items()}
    task = await begin(mesh, mesh.proxied("patient"))

    async def until(user, wanted):
        token = claiming(mesh, "patient", "back", user, handed[user])
        await mesh.until_status(mesh.url("back"), token, wanted)

    async def have_rotated():
        return len(await mesh.rows("keys", "list")) == 6

    for name in ("gateway", "front"):
        await mesh.moot("keys", "rotate", name)
    await eventually(have_rotated)
    old = Signer("front", read_keys(key_path(mesh.state, "front"))[1])
    skip(2 * DAY)
    await mesh.until_status(mesh.url("back"), old.header("back").removeprefix("Bearer "), 401)
    await until("ann", 200)
    await mesh.moot("keys", "revoke", "ann")
    await until("ann", 401)
    await until("bob", 200)
    waiter.released.set()
    assert "is revoked" in await outcome(mesh, task)
    await mesh.moot("keys", "revoke", "front")
    await until("bob", 401)


async def test_tasks_from_before_proofs_are_declared_once(mesh):
    await mesh.gateway(auth=False)
    await mesh.join(patient(), "back")
    task = await begin(mesh, mesh.proxied("patient"))
    assert await (await proofs_of(mesh, "patient")).get(task) == ""  # An open mesh keeps none.
    for name in ("patient", "gateway"):
        await mesh.stop(name)
    await mesh.gateway()
    await mesh.until_status(mesh.url("back"), "", 401)
    unproved = claiming(mesh, "patient", "back", "bob")
    assert await status(mesh, "back", unproved) == 200  # It may still run the earlier release.
    await mesh.join(waiter := patient())
    await mesh.until_status(mesh.url("back"), unproved, 401)
    declared = await eventually(partial((await proofs_of(mesh, "patient")).get, task))
    asked = await mesh.http.post(
        f"{mesh.url()}/registry/grants/token",
        json={"server": "http://127.0.0.1:1", "oauth": {}},
        headers=bearer(claiming(mesh, "patient", "gateway", "ann", declared)),
    )
    assert asked.status_code == 403 and "only an agent's word" in asked.text
    waiter.released.set()
    assert await outcome(mesh, task) == "completed"
    assert waiter.heard == ["agent:patient for ann"]


async def test_an_operators_retry_of_an_old_task_has_proof(mesh):
    await mesh.gateway()
    await mesh.join(waiter := patient())
    waiter.released.set()
    task = await begin(mesh, mesh.proxied("patient"))
    assert "No running agent" in await outcome(mesh, task)
    await (await proofs_of(mesh, "patient")).put(task, "")  # An earlier release stored none.
    await mesh.join("back")
    await mesh.moot("task", "retry", task)
    await eventually(lambda: waiter.heard == ["agent:patient for ann"])


async def test_a_long_proof_is_shortened_and_gains_no_time(trio):
    first = proof = proof_in(trio.token("ann", audience="front"))
    for _ in range(20):
        proof = proof_in(claiming(trio, "front", "front", "ann", proof))
    wanted, own = (
        [{"task": "t", "user": "bob", "proof": proof}],
        claiming(trio, "front", "gateway", ""),
    )
    given = await trio.http.post(f"{trio.url()}/registry/proofs", json=wanted, headers=bearer(own))
    new, old = (
        jwt.decode(each, options={"verify_signature": False}) for each in (given.json()["t"], first)
    )
    assert (new["user"], new["exp"], new["credential"]) == ("ann", old["exp"], old["credential"])
