"""Other vendors' agents behind the gateway."""

import asyncio
import json
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from moot import Agent, Context, TaskState
from moot.protocol import errors
from moot.protocol.cards.model import CARD_PATH, JWKS_PATH
from moot.protocol.extensions import UNVERIFIED
from moot.trust.keyring import jwks
from moot.trust.keys import Key, write_private
from moot.trust.signing import sign_card, verify_card
from tests.cli.command import moot
from tests.gateway.mesh import running_mesh
from tests.support import scripted as s
from tests.support.sdk_agent import sdk_agent
from tests.support.waiting import eventually

QUICK = {"registration_lease": 1.5, "trust_refresh": 0.1}


@asynccontextmanager
async def vendor(**card):
    """Cannot stream. Each message completes a task, which shows the message as it arrived."""
    it = SimpleNamespace(down=False, refusing=False, tasks={}, sent=[], unchanged=0)

    async def serve(peer):
        if it.down:
            return None
        if peer.verb == "GET":
            etag = f'"{hash(json.dumps(it.card))}"'
            if peer.headers.get("if-none-match") == etag:
                it.unchanged += 1
                return await s.respond(status=304)(peer)
            return await s.respond(it.card, etag=etag)(peer)
        if it.refusing:
            return await s.respond(status=401)(peer)
        if peer.method == "GetTask":
            found = it.tasks.get(peer.body["params"]["id"])
            return await (s.result(found) if found else s.respond(s.error(-32001)))(peer)
        it.sent.append(peer)
        message, number = peer.body["params"]["message"], len(it.sent)
        context = message.get("contextId", f"c{number}")
        task = s.task("COMPLETED", "done", id=f"t{number}", contextId=context, history=[message])
        it.tasks[task["id"]] = task
        return await s.result({"task": task})(peer)

    async with s.scripted(serve) as server:
        it.url, it.requests = server.url, server.requests
        it.card = s.card(server.url, streaming=False) | card
        yield it


def arrived(agent):
    return agent.sent[-1].body["params"]["message"]


def trust(state, name, key):
    write_private(state / "trusted" / f"{name}.json", jwks([key.jwk]))


async def until(gateway, check):
    async def holds():
        return check(await gateway.listed())

    await eventually(holds)


async def test_any_binding_and_version_streams_from_an_old_agent(gateway_with, monkeypatch):
    monkeypatch.setenv("VENDOR_TOKEN", "for-the-gateway")
    with sdk_agent(bindings=["JSONRPC"], versions=["0.3"], token="for-the-gateway") as old:
        table = {"url": old.url, "allow_unsigned": True}
        config = {"agents": {"old": {**table, "credentials": {"token": "${VENDOR_TOKEN}"}}}}
        async with gateway_with(config) as gateway:
            await until(gateway, lambda listed: "old" in listed)
            ways = [(b, v) for b in ("jsonrpc", "rest") for v in ("1.0", "0.3")] + [("grpc", "1.0")]
            for binding, version in ways:
                async with gateway.client("old", binding=binding, version=version) as client:
                    events = [event async for event in client.stream("chunks 3")]
                    chunks = [e.artifact_update.artifact.text for e in events if e.artifact_update]
                    assert "".join(chunks) == "0 1 2 "
                    assert events[-1].status.state is TaskState.COMPLETED
                    question = await client.send("ask", context_id=f"mine-{binding}-{version}")
                    ids = {"task_id": question.task_id, "context_id": question.context_id}
                    assert question.context_id == f"mine-{binding}-{version}"
                    assert (await client.send("this one", **ids)).text == "this one"
                    assert (await client.send("message hi")).text == "echo: hi"
                    working = await client.send("hang", wait=False)
                    assert (await client.cancel(working.task_id)).status.state is TaskState.CANCELED
            with pytest.raises(errors.InvalidParams, match="it needs credentials"):
                await gateway.register(old.url, allow_unsigned=True)


async def test_each_of_a_vendors_questions_is_passed_up_once(tmp_path):
    parent = Agent("parent")

    @parent.skill
    async def delegate(ctx: Context):
        return await ctx.call("ask", agent="sdk-echo")

    with sdk_agent(bindings=["JSONRPC"], versions=["1.0"]) as child:
        async with running_mesh(tmp_path, parent) as mesh:
            body = {"url": child.url, "allow_unsigned": True}
            (await mesh.post("/registry/foreign", body)).raise_for_status()
            for answers in (["this one"], ["ask", "this one"]):  # "ask" makes it ask again.
                reply = await mesh.send("go", "parent")
                for answer in answers:
                    assert (reply.state, reply.text) == (TaskState.INPUT_REQUIRED, "Which one?")
                    reply = await mesh.send(answer, "parent", task_id=reply.task_id)
                assert (reply.state, reply.text) == (TaskState.COMPLETED, "this one")


async def test_an_agent_that_cannot_stream_is_polled(gateway_with):
    able = {"streaming": False, "pushNotifications": True, "extendedAgentCard": True}
    async with vendor(capabilities=able) as agent, gateway_with() as gateway:
        await gateway.register(agent.url, allow_unsigned=True)
        async with gateway.client("scripted", binding="grpc") as client:
            events = [event async for event in client.stream("hi", message_id="m1")]
            fronted = (await client.card()).capabilities
    assert events[0].task.history[0].message_id == "m1"
    assert events[1].artifact_update.artifact.text == "done"
    assert events[2].status.state is TaskState.COMPLETED
    assert fronted.streaming and not fronted.push_notifications and not fronted.extended_agent_card


async def test_callers_are_kept_apart(gateway_with):
    async with vendor() as agent, gateway_with() as gateway:
        await gateway.register(agent.url, allow_unsigned=True)
        async with (
            gateway.client("scripted", "caller-a") as a,
            gateway.client("scripted", "caller-b", version="0.3") as b,
        ):
            first = await a.send("hi", message_id="m1")
            id_of_a = arrived(agent)["messageId"]
            await a.send("again", context_id=first.context_id, message_id="m1")
            assert arrived(agent)["contextId"] == first.context_id
            assert arrived(agent)["messageId"] == id_of_a

            second = await b.send("hi", context_id=first.context_id, message_id="m1")
            assert arrived(agent)["contextId"] != first.context_id == second.context_id
            assert arrived(agent)["messageId"] != id_of_a
            shown = (await b.get(second.task_id)).history[0]
            assert (shown.message_id, shown.context_id) == ("m1", first.context_id)

            for attempt in (b.get, b.cancel, lambda id: b.send("more", task_id=id)):
                with pytest.raises(errors.TaskNotFound):
                    await attempt(first.task_id)
            assert len([task async for task in a.tasks(context_id=first.context_id)]) == 2

        async def refer(caller):
            message = s.said("see") | {"role": "ROLE_USER", "referenceTaskIds": [first.task_id]}
            headers = {"authorization": f"Bearer {gateway.token(caller)}", "a2a-version": "1.0"}
            url = f"{gateway.url}/agents/scripted/rest/message:send"
            return await gateway.http.post(url, json={"message": message}, headers=headers)

        assert (await refer("caller-b")).status_code == 404
        assert (await refer("caller-a")).status_code == 200
        assert arrived(agent)["referenceTaskIds"] == [first.task_id]
    assert len(agent.sent) == 4
    for peer in agent.sent:
        assert peer.headers["a2a-version"] == "1.0"
        assert "authorization" not in peer.headers


async def test_refused_credentials_are_not_the_callers_fault(gateway_with):
    async with vendor() as agent, gateway_with() as gateway:
        await gateway.register(agent.url, allow_unsigned=True)
        agent.refusing = True
        async with gateway.client("scripted") as client:
            with pytest.raises(errors.InvalidAgentResponse, match="the gateway's credentials"):
                await client.send("hi")


async def test_a_key_that_the_agent_quotes_reaches_no_caller_or_log(
    gateway_with, monkeypatch, caplog
):
    monkeypatch.setenv("VENDOR_TOKEN", "open-sesame")

    async def serve(peer):
        refusal = s.error(-32603, f"no quota for {peer.headers['authorization']}")
        if peer.path.startswith("/locked"):
            return await s.respond(refusal, status=401)(peer)
        return await s.respond(s.card(agent.url) if peer.verb == "GET" else refusal)(peer)

    options = {"allow_unsigned": True, "credentials": {"token": "${VENDOR_TOKEN}"}}
    async with s.scripted(serve) as agent, gateway_with() as gateway:
        await gateway.register(agent.url, **options)
        async with gateway.client("scripted") as client:
            for attempt in (
                gateway.register(f"{agent.url}/locked", **options),
                client.send("hi"),
                anext(client.stream("hi")),
            ):
                with pytest.raises(errors.A2AError, match="no quota for") as raised:
                    await attempt
                assert "sesame" not in str(raised.value) + caplog.text


@pytest.mark.parametrize("streaming", [True, False])
async def test_a_key_that_a_status_message_quotes_is_blanked(gateway_with, monkeypatch, streaming):
    monkeypatch.setenv("VENDOR_TOKEN", "open-sesame")

    async def serve(peer):
        if peer.verb == "GET":
            return await s.respond(s.card(agent.url, streaming=streaming))(peer)
        said = s.said(f"no quota for {peer.headers['authorization']}") | {"messageId": "m"}
        status = {"state": "TASK_STATE_FAILED", "message": said}
        if peer.method == "SendStreamingMessage":
            update = {"statusUpdate": {"taskId": "t1", "contextId": "c1", "status": status}}
            return await s.stream(s.snapshot("WORKING"), update)(peer)
        task = s.task("FAILED", status=status, history=[said])
        return await s.result(task if peer.method == "GetTask" else {"task": task})(peer)

    async with s.scripted(serve) as agent, gateway_with() as gateway:
        credentials = {"token": "${VENDOR_TOKEN}"}
        await gateway.register(agent.url, allow_unsigned=True, credentials=credentials)
        async with gateway.client("scripted") as client:
            events = [event async for event in client.stream("hi")]
            for shown in map(repr, (events, await client.get("t1"))):
                assert "no quota for Bearer ***" in shown and "sesame" not in shown


async def test_an_unsigned_agent_is_marked_everywhere(gateway_with, tmp_path):
    key, claims = Key(), [{"uri": UNVERIFIED}, {"uri": "urn:moot:ext:verified:v1"}]
    async with (
        vendor(capabilities={"extensions": claims}) as agent,
        vendor() as known,
        gateway_with() as gateway,
    ):
        known.card = sign_card(agent.card, [key])
        trust(tmp_path, "known", key)
        await gateway.register(known.url, name="known")
        await gateway.register(agent.url, allow_unsigned=True)
        headers = {"authorization": f"Bearer {gateway.token('operator')}"}

        async def get(path):
            return (await gateway.http.get(gateway.url + path, headers=headers)).json()

        keys = (await get(JWKS_PATH))["keys"]
        assert not (await get(f"/agents/known{CARD_PATH}"))["capabilities"].get("extensions")
        card = await get(f"/agents/scripted{CARD_PATH}")
        signed = verify_card(card, keys).document
        assert [each["uri"] for each in signed["capabilities"]["extensions"]] == [UNVERIFIED]
        del card["capabilities"]["extensions"]
        with pytest.raises(errors.BadCard):
            verify_card(card, keys)

        for path in ("/.well-known/ard.json", "/.well-known/ai-catalog.json"):
            items = (await get(path))["entries"][:2]
            assert [each["metadata"]["verified"] for each in items] == [True, False]
        params = {"name": "find_agents", "arguments": {}}
        request = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
        headers["accept"] = "application/json, text/event-stream"
        found = await gateway.http.post(f"{gateway.url}/mcp", json=request, headers=headers)
        assert found.text.index('"verified":true') < found.text.index('"verified":false')

        options = ("--state", tmp_path, "--gateway", gateway.url)
        token, skill = gateway.token("operator"), card["skills"][0]["description"]
        for command in (["card", "verify", "scripted"], ["agents"], ["search", skill]):
            done = await asyncio.to_thread(moot, tmp_path, *command, *options, MOOT_TOKEN=token)
            assert (done.returncode, done.stdout.count("unverified")) == (0, 1), done


async def test_only_a_trusted_key_verifies_a_card(gateway_with, tmp_path):
    key = Key()
    async with vendor() as agent, vendor() as other, gateway_with() as gateway:
        agent.card, other.card = sign_card(agent.card, [key]), sign_card(other.card, [Key()])
        with pytest.raises(errors.InvalidParams, match="which is not trusted"):
            await gateway.register(agent.url)
        trust(tmp_path, "scripted", key)
        assert (await gateway.register(agent.url, poll=0.05))["verified"]
        with pytest.raises(errors.InvalidParams, match="belongs to a trusted key"):
            await gateway.register(other.url, allow_unsigned=True)
        assert not (await gateway.register(other.url, name="other", allow_unsigned=True))[
            "verified"
        ]

        gateway_keys = (await gateway.http.get(f"{gateway.url}/.well-known/jwks.json")).json()
        async with gateway.client("scripted", keys=gateway_keys) as client:
            assert (await client.send("hi")).text == "done"
        assert (len(agent.sent), len(other.sent)) == (1, 0)

        agent.card = agent.card | {"description": "Changed after signing."}
        await until(gateway, lambda listed: "scripted" not in listed)
        rows = await gateway.directory().request("GET", "/registry/foreign", list)
        assert "changed after it was signed" in rows[1]["problem"]


async def test_a_vendors_key_verifies_its_cards_until_it_is_revoked(gateway_with):
    key = Key()
    async with vendor() as agent, gateway_with(**QUICK) as gateway:
        operator = gateway.directory()
        await operator.request("POST", "/admin/keys", object, {"name": "acme", "keys": [key.jwk]})
        signed = sign_card(agent.card, [key])
        agent.card = signed | {"description": "Changed after signing."}
        with pytest.raises(errors.InvalidParams, match="changed after it was signed"):
            await gateway.register(agent.url, allow_unsigned=True)
        agent.card = signed
        assert (await gateway.register(agent.url, poll=600))["verified"]
        await operator.request("POST", "/admin/revocations", object, {"what": "acme"})
        await until(gateway, lambda listed: not listed)


async def test_a_refusal_says_why_and_changes_nothing(gateway_with, tmp_path):
    config = {"agents": {"local": {"run": "local.py"}}}
    async with (
        vendor() as agent,
        vendor(description="Another.") as other,
        vendor(description="x" * 5000) as large,
        s.scripted(s.respond({"name": "nowhere"})) as endless,
        gateway_with(config, max_card=4000) as gateway,
    ):
        with pytest.raises(errors.InvalidParams, match=r"not signed|no signature"):
            await gateway.register(agent.url)
        await gateway.register(agent.url, allow_unsigned=True)
        before = await gateway.listed()
        for url, more, reason in [
            (other.url, {}, "belongs to the agent at"),
            (other.url, {"name": "local"}, "taken in moot.toml"),
            (other.url, {"name": "gateway"}, "the gateway's"),
            (other.url, {"name": "../up"}, "a name is up to 64"),
            (other.url, {"name": "free", "caller": "caller-a"}, "Only an operator"),
            (other.url, {"credentials": {"token": "literal"}}, "may not hold the secret"),
            (other.url, {"credentials": {"token": "${NOT_SET_ANYWHERE}"}}, "is not set"),
            (large.url, {}, "over max_card"),
            (endless.url, {}, "endpoint"),
            ("ftp://127.0.0.1/card.json", {}, "http"),
        ]:
            with pytest.raises(errors.A2AError, match=reason):
                await gateway.register(url, allow_unsigned=True, **more)
        assert await gateway.listed() == before
        assert len(await gateway.directory().request("GET", "/registry/foreign", list)) == 1


async def test_a_host_that_hangs_is_given_up_on(gateway_with):
    async with s.scripted(s.silence) as host, gateway_with(connect_timeout=0.1) as gateway:
        with pytest.raises(errors.Unavailable, match=r"in time|silent|connect_timeout"):
            await gateway.register(host.url, allow_unsigned=True)
        assert not await gateway.listed()


async def test_the_card_and_the_health_are_polled(gateway_with):
    async with vendor() as agent, vendor() as site, gateway_with(**QUICK) as gateway:
        site.card = agent.card  # The card is on one host and the endpoint on another.
        await gateway.register(site.url, allow_unsigned=True, poll=0.05)
        await eventually(lambda: site.unchanged)
        site.card = site.card | {"description": "New."}
        await until(gateway, lambda got: [e.card.description for e in got.values()] == ["New."])
        agent.down = True
        async with gateway.client("scripted") as client:
            with pytest.raises(errors.Unavailable):
                await client.send("hi")
        await until(gateway, lambda listed: not listed)
        agent.down = False
        await until(gateway, lambda listed: "scripted" in listed)


async def test_replicas_and_restarts_share_registrations(gateway_with, monkeypatch, tmp_path):
    monkeypatch.setenv("VENDOR_KEY", "a-secret-value")
    credentials = {"headers": {"X-Api-Key": "${VENDOR_KEY}"}}
    async with vendor() as agent:
        async with gateway_with() as one, gateway_with() as two:
            await one.register(agent.url, allow_unsigned=True, credentials=credentials)
            await until(two, lambda listed: "scripted" in listed)
            async with two.client("scripted") as client:
                first = await client.send("hi")
        async with gateway_with() as again:
            await until(again, lambda listed: "scripted" in listed)
            async with again.client("scripted") as client:
                await client.send("more", context_id=first.context_id)
                assert arrived(agent)["contextId"] == first.context_id
                assert (await client.get(first.task_id)).id == first.task_id
                await again.directory().request("DELETE", "/registry/foreign/scripted", object)
                assert not await again.listed()
                with pytest.raises(errors.NotFound):
                    await client.send("gone")
    assert {peer.headers["x-api-key"] for peer in agent.requests} == {"a-secret-value"}
    assert not any(b"a-secret-value" in file.read_bytes() for file in tmp_path.rglob("*.db*"))


async def test_the_command(gateway_with, tmp_path):
    async with vendor() as agent, gateway_with() as gateway:

        async def register(*arguments):
            command = "register", *arguments, "--gateway", gateway.url
            token = gateway.token("operator")
            done = await asyncio.to_thread(moot, tmp_path, *command, MOOT_TOKEN=token)
            return done.returncode, done.stdout + done.stderr

        code, printed = await register(agent.url)
        assert (code, printed.count("\n")) == (4, 1) and "--allow-unsigned" in printed
        more = ("--name", "theirs", "--credential", "headers.X-Team=blue")
        code, printed = await register(agent.url, "--allow-unsigned", *more)
        assert (code, printed.split(" at ")[0]) == (0, "Registered theirs (unverified)")
        assert agent.requests[-1].headers["x-team"] == "blue"
        assert await register("--remove", "theirs") == (0, "Removed theirs.\n")
        assert not await gateway.listed()
