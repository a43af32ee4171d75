"""Users' grants, against a real OAuth server."""

import asyncio
import json
import logging
import sqlite3
from contextlib import closing
from importlib import import_module
from itertools import count

import pytest
from mcp.client.oauth import issuer_hash
from msgspec.structs import replace

from moot import Agent, Context, TaskState
from moot.mesh.registry_client import RegistryClient
from moot.server.agent_app import running_agent
from moot.store.backends.sqlite import back_up
from moot.testing import FakeModel
from moot.trust.keys import Key, rotate
from moot_agents import ModelAgent
from moot_agents.mcp.agent import build
from tests.cli.command import moot
from tests.files.test_expiry import expire  # noqa: F401
from tests.gateway.mesh import running_mesh
from tests.grants.servers import (
    claims_of,
    consent,
    issuers_answer,
    link_of,
    next_state,
    route_of,
    vendor,
    wiki,
)
from tests.interop.oauth_server import oauth_server
from tests.support.waiting import eventually

pytestmark = pytest.mark.interop
_numbers = count()


@pytest.fixture(scope="module")
async def issuer():
    async with oauth_server() as server:
        yield server


def notes(server, name="notes", **entry):
    agent = Agent(name, "Uses the wiki.", mcp={"wiki": {"url": server.url, "oauth": True, **entry}})

    @agent.skill
    async def use(ctx: Context):
        tool, _, fail = ctx.text.partition(" ")
        if tool == "list":
            return " ".join(sorted(each.name for each in await ctx.tools()))
        if tool == "all":
            replies = await asyncio.gather(*(ctx.tool("whoami") for _ in range(3)))
            return " ".join(each.text for each in replies)
        reply = await ctx.tool(tool.removesuffix("+"), {"fail": True} if fail else {})
        if tool.endswith("+"):
            await ctx.step("hold", asyncio.Event().wait)
        return reply

    return agent


def relay(name, callee):
    agent = Agent(name, "Passes it on.")

    @agent.skill
    async def forward(ctx: Context):
        return await ctx.call(ctx.text, agent=callee)

    return agent


@pytest.fixture(scope="module")
async def server(issuer):
    async with wiki(issuer) as running:
        yield running


@pytest.fixture(scope="module")
async def billing(issuer):
    async with vendor(issuer) as running:
        yield running


def config_for(billing):
    return {"agents": {"billing": {"url": billing.url, "allow_unsigned": True, "oauth": True}}}


@pytest.fixture(scope="module")
async def mesh(tmp_path_factory, server, billing):
    agents = [notes(server), notes(server, "old", protocol="legacy")]
    agents += [relay("desk", "notes"), relay("front", "desk"), relay("clerk", "billing")]
    folder = tmp_path_factory.mktemp("mesh")
    async with running_mesh(folder, *agents, config=config_for(billing), auth=True) as running:
        await eventually(lambda: running.find(name="billing"))
        yield running


@pytest.fixture
def user():
    return f"user-{next(_numbers)}"


async def granted(mesh, issuer, agent, user, text="whoami", **how):
    asked = await mesh.send(text, agent, user)
    assert (await consent(mesh, issuer, link_of(asked), user, **how))["state"] == "granted"
    return await next_state(mesh, agent, asked, user)


async def refreshes(issuer, user):
    issued = await issuer.issued()
    return sum((each["user"], each["grant_type"]) == (user, "refresh_token") for each in issued)


@pytest.mark.parametrize("agent", ["notes", "old", "front"])
async def test_a_task_at_any_depth_goes_on_after_consent(mesh, issuer, agent, user):
    done = await granted(mesh, issuer, agent, user, login="their-account")
    assert (done.state, done.text) == (TaskState.COMPLETED, "their-account")
    assert (await mesh.send("wiki.whoami", agent, user)).text == "their-account"
    assert (await mesh.send("whoami", agent, f"not-{user}")).state is TaskState.AUTH_REQUIRED


async def test_the_top_task_is_working_again_as_soon_as_consent_is_given(mesh, issuer, user):
    asked = await mesh.send("whoami+", "front", user)
    await consent(mesh, issuer, link_of(asked), user)
    async with mesh.client("front", user) as client:

        async def is_working():
            return (await client.get(asked.task_id)).status.state is TaskState.WORKING

        await eventually(is_working, 20)
        await client.cancel(asked.task_id)


async def test_one_consent_serves_all_waiting_tasks_but_no_other_agent(mesh, issuer, user):
    first, second, other = [await mesh.send("whoami", a, user) for a in ("notes", "desk", "old")]
    await consent(mesh, issuer, link_of(first), user)
    assert (await next_state(mesh, "desk", second, user)).text == user
    assert (await mesh.get(route_of(link_of(other)), user)).json()["state"] == "pending"


@pytest.mark.parametrize("agent", ["front", "billing", "clerk"])
async def test_a_refusal_at_the_issuer_fails_the_task(mesh, issuer, agent, user):
    asked = await mesh.send("whoami", agent, user)
    assert (await consent(mesh, issuer, link_of(asked), user, deny=True))["state"] == "refused"
    ended = await next_state(mesh, agent, asked, user)
    assert ended.state is TaskState.FAILED and "was refused" in ended.text


async def test_a_link_works_only_for_its_user_in_one_tab_and_once(mesh, issuer, user):
    asked, theirs = (
        await mesh.send("whoami", "notes", user),
        await mesh.send("whoami", "notes", "eve"),
    )
    route, answer = (
        route_of(link_of(asked)),
        await issuers_answer(mesh, issuer, link_of(asked), user),
    )
    attempts = [
        (route, answer, "eve", 404),
        (route, answer, "operator", 404),
        (route_of(link_of(theirs)), answer, "eve", 403),
        (route, {**answer, "session": "that-of-another-browser"}, user, 403),
        (route, answer, user, 200),
        (route, answer, user, 400),
    ]
    for path, body, caller, status in attempts:
        assert (await mesh.post(f"{path}/finish", body, caller)).status_code == status
    assert "has been used" in (await mesh.post(f"{route}/start", answer, user)).text
    assert (await mesh.get("/grants", "eve")).json() == []
    assert (await next_state(mesh, "notes", asked, user)).text == user


async def test_users_share_no_session_and_no_list_of_tools(mesh, issuer, server, user):
    assert "purge" in (await granted(mesh, issuer, "old", "admin", "list", login="root")).text
    assert "purge" not in (await granted(mesh, issuer, "old", user, "list")).text
    assert "purge" in (await mesh.send("list", "old", "admin")).text
    sessions = [users for session, users in server.sessions.items() if session]
    assert len(sessions) > 1 and all(len(users) == 1 for users in sessions)


async def test_a_refused_token_is_refreshed_and_a_dead_grant_asks_again(mesh, issuer, server, user):
    await granted(mesh, issuer, "notes", user)
    server.refused.add(server.tokens[-1])
    assert (await mesh.send("whoami", "notes", user)).text == user
    assert await refreshes(issuer, user) == 1
    server.refused.add(server.tokens[-1])
    await issuer.revoke(user)
    assert (await granted(mesh, issuer, "notes", user)).text == user


async def test_a_task_waits_while_the_gateway_may_not_refresh(
    tmp_path, issuer, server, user, monkeypatch
):
    """The pause after a failed refresh is longer than either of the agent's own limits here."""
    async with running_mesh(tmp_path, notes(server), auth=True, reconnect_timeout=1) as mesh:
        await granted(mesh, issuer, "notes", user)
        monkeypatch.setattr(RegistryClient.__init__, "__defaults__", (None, 1))
        server.refused.add(server.tokens[-1])
        await issuer.fail_once()
        assert (await mesh.send("whoami", "notes", user)).text == user


async def test_parallel_calls_share_one_consent_and_one_refresh(mesh, issuer, user):
    await issuer.set_lifetime(4)
    try:
        assert (await granted(mesh, issuer, "notes", user, "all")).text.split() == [user] * 3
    finally:
        await issuer.set_lifetime(3600)

    async def has_refreshed():
        replies = await asyncio.gather(*(mesh.send("all", "notes", user) for _ in range(2)))
        assert {each.state for each in replies} == {TaskState.COMPLETED}
        return await refreshes(issuer, user)

    assert await eventually(has_refreshed) == 1


async def test_a_tool_that_needs_another_scope_asks_for_it_and_runs_once(
    mesh, issuer, server, user
):
    await granted(mesh, issuer, "notes", user)
    done = await granted(mesh, issuer, "notes", user, "publish")
    assert set(done.text.split()) == {"read", "write"} and server.calls.count("publish") == 1


async def test_no_token_reaches_a_result_a_log_or_a_store(mesh, issuer, server, user, caplog):
    caplog.set_level(logging.DEBUG)
    server.tokens.clear()
    replies = [await granted(mesh, issuer, "desk", user, "leak")]
    server.refused.add(server.tokens[-1])  # The server goes on quoting the one that is replaced.
    replies += [await mesh.send(text, "desk", user) for text in ("leak", "leak fail")]
    replies.append(await granted(mesh, issuer, "billing", user, "leak"))
    assert all("***" in repr(reply.parts) for reply in replies), replies
    issued = [each for each in await issuer.issued() if each["user"] == user]
    secrets = [each[kind] for each in issued for kind in ("access_token", "refresh_token")]
    asked = {"user": user, "place": {"service": "gateway"}}
    exported = (await mesh.post("/admin/exports", asked)).text
    assert '"kind":"grant"' in exported
    servers = ("a2a", "mcp.server", "sse_starlette")  # They run in this process too.
    logged = [each.getMessage() for each in caplog.records if not each.name.startswith(servers)]
    seen = [repr([replies, exported, logged]).encode()]
    seen += [path.read_bytes() for path in mesh.folder.rglob("*.db*")]
    assert secrets and not [each for each in secrets for place in seen if each.encode() in place]


async def is_alive(issuer, mesh, user):
    """Whether the issuer still honours the user's latest refresh token."""
    latest = [each for each in await issuer.issued() if each["user"] == user][-1]
    claims = claims_of(latest["access_token"])
    form = {"token": latest["refresh_token"], "client_id": claims["client_id"]}
    found = await mesh.http.post(issuer.metadata["introspection_endpoint"], data=form)
    return found.raise_for_status().json()["active"]


async def test_a_grant_is_listed_and_revoked_at_its_issuer_too(mesh, issuer, user):
    await granted(mesh, issuer, "notes", user)
    (grant,) = (await mesh.get("/grants", user)).json()
    assert (grant["agent"], grant["scopes"], grant["expired"]) == ("notes", ["read"], False)
    assert grant in (await mesh.get("/grants", all=True)).json()
    assert (await mesh.get("/grants", user, all=True)).status_code == 403
    url = f"{mesh.url}/grants/{grant['id']}"
    assert (await mesh.http.delete(url, headers=mesh.headers("eve"))).status_code == 404
    assert await is_alive(issuer, mesh, user)
    assert (await mesh.http.delete(url, headers=mesh.headers(user))).json() == {"at_issuer": True}
    assert not await is_alive(issuer, mesh, user)
    assert (await mesh.send("whoami", "notes", user)).state is TaskState.AUTH_REQUIRED


async def test_an_erasure_revokes_grants_and_ends_links(mesh, issuer, user):
    await granted(mesh, issuer, "notes", user)
    link = link_of(await mesh.send("hello", "billing", user))
    (await mesh.post("/admin/erasures", {"user": user})).raise_for_status()
    assert not await is_alive(issuer, mesh, user)
    assert user not in (await mesh.get("/grants", all=True)).text
    assert (await mesh.get(route_of(link), user)).status_code in (401, 404)


@pytest.mark.parametrize("agent", ["billing", "clerk"])
async def test_a_vendor_gets_the_message_once_after_consent(mesh, issuer, billing, agent, user):
    asked = await mesh.send("ask", agent, user)
    again = await mesh.send("done", agent, user, task_id=asked.task_id)
    assert link_of(again) == link_of(asked)
    await consent(mesh, issuer, link_of(asked), user)
    await eventually(lambda: (user, "ask") in billing.calls)  # Nobody has looked at the task.
    question = await next_state(mesh, agent, asked, user)
    assert (question.text, question.task_id) == ("Which one?", asked.task_id)
    async with mesh.client(agent, user) as client:
        events = [each async for each in client.stream("chunks 3", task_id=asked.task_id)]
        assert {(e.status_update or e.artifact_update).task_id for e in events[1:]} == {
            asked.task_id
        }
        assert [task.id async for task in client.tasks()] == [asked.task_id]
    assert (await next_state(mesh, agent, question, user)).text == "0 1 2 "
    assert [text for who, text in billing.calls if who == user] == ["ask", "chunks 3"]


async def test_a_vendor_gets_a_fresh_link_after_a_long_wait(mesh, issuer, billing, user, expire):  # noqa: F811
    async with mesh.client("billing", user) as client:
        asked = await client.send(["ask", await client.upload(b"an invoice")])
    expire()
    await consent(mesh, issuer, link_of(asked), user)
    await eventually(lambda: (user, "ask") in billing.calls)
    assert [(await mesh.http.get(each)).content for each in billing.links] == [b"an invoice"]


async def test_a_vendors_task_outlasts_its_grant(mesh, issuer, billing, user):
    await granted(mesh, issuer, "billing", user, "message hello")
    question = await mesh.send("ask", "billing", user)
    billing.refused.add(billing.tokens[-1])
    await issuer.revoke(user)
    asked = await mesh.send("the red one", "billing", user, task_id=question.task_id)
    async with mesh.client("billing", user) as client:
        events = client.subscribe(asked.task_id)
        assert (await anext(events)).status.state is TaskState.AUTH_REQUIRED
        await consent(mesh, issuer, link_of(asked), user)
        rest = [each async for each in events]
    assert rest[-1].status.state is TaskState.COMPLETED and "the red one" in repr(rest)


async def test_replicas_share_a_consent_and_refresh_once(tmp_path, issuer, server, billing, user):
    options = {"config": config_for(billing), "auth": True, "trust_refresh": 0.05}
    async with running_mesh(tmp_path, **options) as one, running_mesh(tmp_path, **options) as two:
        running = await one.add(notes(server))
        await eventually(lambda: one.find(name="billing"))
        asked = {name: await one.send("whoami", name, user) for name in ("notes", "billing")}
        answers = {n: await issuers_answer(one, issuer, link_of(r), user) for n, r in asked.items()}
        await running.aclose()
        await one.restart()
        for name, answer in answers.items():
            finished = await two.post(f"{route_of(link_of(asked[name]))}/finish", answer, user)
            assert finished.json()["state"] == "granted"
        await two.add(notes(server))
        await eventually(lambda: one.find(name="notes"))
        for name, text in (("notes", user), ("billing", "whoami")):
            assert (await next_state(one, name, asked[name], user)).text == text
        assert billing.calls.count((user, "whoami")) == 1

        # A second use of this issuer's refresh token would end the grant.
        billing.refused.add(billing.tokens[-1])
        sends = [each.send("hi", "billing", user) for each in (one, two) * 6]
        assert {reply.text for reply in await asyncio.gather(*sends)} == {"hi"}
        assert await refreshes(issuer, user) == 1


async def test_a_restart_repeats_no_message_and_a_backup_revives_no_grant(
    tmp_path, issuer, billing, user
):
    store, backup = tmp_path / "data" / "gateway.db", tmp_path / "backup.db"
    async with running_mesh(tmp_path, config=config_for(billing), auth=True) as mesh:
        await eventually(lambda: mesh.find(name="billing"))
        asked = await mesh.send("stall", "billing", user)
        await consent(mesh, issuer, link_of(asked), user)
        await eventually(lambda: (user, "stall") in billing.calls)
        await mesh.restart()
        await eventually(lambda: mesh.find(name="billing"))
        ended = await next_state(mesh, "billing", asked, user)
        assert ended.outcome_unknown and "was cut off" in ended.text
        assert billing.calls.count((user, "stall")) == 1
        back_up(store, backup)
        (grant,) = (await mesh.get("/grants", user)).json()
        await mesh.http.delete(f"{mesh.url}/grants/{grant['id']}", headers=mesh.headers(user))
    await asyncio.to_thread(
        moot, tmp_path, "restore", backup, "--state", tmp_path, "--store", f"sqlite:///{store}"
    )
    assert list(store.parent.glob("replaced-*"))
    async with running_mesh(tmp_path, auth=True) as mesh:
        assert (await mesh.get("/grants", user)).json() == []


async def test_grants_follow_a_new_key_and_no_other_key_opens_them(tmp_path, issuer, server, user):
    key = tmp_path / "keys" / "gateway.pem"
    async with running_mesh(tmp_path, notes(server), auth=True, trust_refresh=0.05) as mesh:
        await granted(mesh, issuer, "notes", user)
        new = rotate(tmp_path, "gateway")
        store = tmp_path / "data" / "gateway.db"

        def kids():
            with closing(sqlite3.connect(store)) as database:
                query = "SELECT body FROM moot_documents WHERE space IN ('grants', 'grant-tokens')"
                return {json.loads(body)["kid"] for (body,) in database.execute(query)}

        await eventually(lambda: kids() == {new.kid})
    for pem, grants in ((new.pem(), 1), (Key().pem(), 0)):
        key.write_bytes(pem)
        async with running_mesh(tmp_path, auth=True) as mesh:
            assert [e["expired"] for e in (await mesh.get("/grants", user)).json()] == [
                False
            ] * grants


@pytest.mark.parametrize("public_list", [False, True])
async def test_a_model_agent_asks_when_it_must(mesh, issuer, user, public_list):
    # The agent would import this in a thread, which the test's own polling starves of the GIL.
    import_module("pydantic_ai.models.openai")
    async with (
        wiki(issuer, public_list=public_list) as own,
        FakeModel({"tool": "leak"}, {"tool": "whoami"}, "Done.") as model,
    ):
        entry, name = {"wiki": {"url": own.url, "oauth": True}}, f"helper-{user}"
        endpoint = {"name": "fake", "url": model.url}
        running = await mesh.add(
            ModelAgent(name, "Helps.", model=endpoint, mcp=entry, agents=False)
        )
        asked = await mesh.send("Who am I?", name, user)
        assert len(model.requests) == public_list
        await consent(mesh, issuer, link_of(asked), user)
        assert (await next_state(mesh, name, asked, user)).text == "Done."
        await running.aclose()
    shown = repr(model.requests)
    assert model.requests[-1]["messages"][-1]["content"] == user and len(model.requests) == 3
    assert "***" in shown and own.tokens[-1] not in shown and "consent" not in shown


async def test_an_agent_with_no_code_and_a_client_of_its_own(mesh, issuer, monkeypatch, user):
    back = f"{mesh.url}/grants/callback/{issuer_hash(issuer.url)}"
    wanted = {"redirect_uris": [back], "grant_types": ["authorization_code", "refresh_token"]}
    made = (await mesh.http.post(issuer.metadata["registration_endpoint"], json=wanted)).json()
    monkeypatch.setenv("WIKI_SECRET", made["client_secret"])
    oauth = {
        "issuer": issuer.url,
        "client_id": made["client_id"],
        "client_secret": "${WIKI_SECRET}",
    }
    async with wiki(issuer, sse=True) as own:
        table = {"mcp": {"url": own.url, "type": "sse", "oauth": oauth}, "approve": ["wiki.pubish"]}
        running = await mesh.add(build("wiki", table, mesh.folder))
        asked = await mesh.send("all", "wiki", user, skill="list_tools")
        await consent(mesh, issuer, link_of(asked), user)
        assert "whoami" in [e["tool"] for e in (await next_state(mesh, "wiki", asked, user)).data]
        own.refused.add(own.tokens[-1])
        # The misspelt name must not let its tool run unasked, so every tool needs approval.
        asked = await mesh.send({"tool": "whoami"}, "wiki", user, skill="call_tool")
        assert asked.state is TaskState.INPUT_REQUIRED
        assert (await mesh.send("yes", "wiki", user, task_id=asked.task_id)).text == user
        await running.aclose()
    assert claims_of(own.tokens[-1])["client_id"] == made["client_id"]


async def test_an_agent_with_no_open_port_and_an_issuer_named_by_its_endpoints(
    mesh, issuer, server, user
):
    back = f"{mesh.url}/grants/callback/{issuer_hash(issuer.url)}"
    wanted = {"redirect_uris": [back], "token_endpoint_auth_method": "none"}
    made = (await mesh.http.post(issuer.metadata["registration_endpoint"], json=wanted)).json()
    oauth = {"issuer": issuer.url, "client_id": made["client_id"], "scopes": ["write"]}
    oauth["authorization_url"] = issuer.metadata["authorization_endpoint"]
    oauth["token_url"] = issuer.metadata["token_endpoint"]
    settings = replace(mesh.settings, join=mesh.url, outbound=True, port=None)
    async with running_agent(notes(server, "laptop", oauth=oauth), settings):
        await eventually(lambda: mesh.find(name="laptop"))
        assert (await granted(mesh, issuer, "laptop", user)).text == user
    assert claims_of(server.tokens[-1])["scope"] == "write"


async def test_an_issuer_that_registers_no_clients_is_explained(mesh, user):
    async with oauth_server(registration=False) as closed, wiki(closed) as own:
        running = await mesh.add(notes(own, "unknown"))
        asked = await mesh.send("whoami", "unknown", user)
        await mesh.post(f"{route_of(link_of(asked))}/start", {"session": "s" * 16}, user)
        ended = await next_state(mesh, "unknown", asked, user)
        await running.aclose()
    assert f"redirect URI {mesh.url}/grants/callback/" in ended.text
