import asyncio
import json
import os
import sys
import tomllib
from contextlib import suppress

import pytest

from moot import Agent, Client, Context, TaskState
from moot.protocol.errors import Forbidden, TaskNotFound, Unauthenticated, UsageError
from moot.trust.callers import Caller
from moot.trust.guard import Guard
from moot.trust.keyring import Keyring
from moot.trust.rules import read_rules
from tests.support.waiting import eventually
from tests.trust.mesh import agent, bearer

CARD = "/.well-known/agent-card.json"
TOOL = """
from mcp.server.mcpserver import Context, MCPServer
server = MCPServer("mirror")
@server.tool()
def mirror(ctx: Context) -> dict:
    return dict(ctx.request_context.meta)
server.run()
"""


def urls_of(office, name):
    return office.url(name), office.proxied(name)


async def test_an_agent_is_no_way_round_its_users_policy(office):
    async def through_front(user):
        return await office.say(office.proxied("front"), office.token(user), "to payroll hello")

    assert (await through_front("clerk")).text == "agent:front for clerk"
    refused = await through_front("outsider")  # though `agent:front` itself may call payroll
    assert refused.state is TaskState.FAILED
    assert "may not call" in refused.text
    assert (await through_front("guest")).text == "agent:front for guest"
    assert await office.status(office.url("payroll"), office.token("guest")) == 403


async def test_a_worker_can_be_barred_from_delegating(office):
    reply = await office.say(office.url("payroll"), office.token("clerk"), "to front hello")
    assert reply.state is TaskState.FAILED
    own = office.on_behalf("payroll", "clerk", "front")
    assert await office.status(office.url("front"), own) == 403


async def test_an_agent_cannot_claim_its_users_tasks(office):
    url = office.url("payroll")
    task = (await office.say(url, office.token("clerk"))).task_id
    claim = office.on_behalf("front", "clerk", "payroll")
    async with Client(url, token=claim) as client:
        with pytest.raises(TaskNotFound):
            await client.get(task)


async def test_a_reused_context_id_shares_no_history(office):
    for url in urls_of(office, "front"):
        async with (
            Client(url, token=office.token("caller-a")) as first,
            Client(url, token=office.token("caller-b")) as second,
        ):
            context = (await first.send("confidential", skill="who")).context_id
            own = await first.send("history", skill="who", context_id=context)
            other = await second.send("history", skill="who", context_id=context)
        assert "confidential" in own.text
        assert other.text == "said: "


async def test_no_feature_shows_a_task_to_another_caller_or_to_a_narrower_token(office):
    owner = office.token("clerk")
    task = (await office.say(office.proxied("payroll"), owner, "hushed words")).task_id
    paths = [
        "/rest/tasks",
        f"/rest/tasks/{task}",
        f"/agents/payroll@1.0.0/rest/tasks/{task}",
        f"/traces/{task}/events",
        "/console/api/tasks",
    ]
    asked = {"name": "get_task", "arguments": {"task_id": task}}

    async def sightings(token):
        accepted = "application/json, text/event-stream"
        headers = {"a2a-version": "1.0", "accept": accepted, **bearer(token)}
        answers = [await office.http.get(office.url() + path, headers=headers) for path in paths]
        call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": asked}
        answers.append(await office.http.post(f"{office.url()}/mcp", json=call, headers=headers))
        return [task in answer.text for answer in answers]

    assert all(await sightings(owner))
    assert not any(await sightings(office.corp.token("colleague@finance.example")))
    assert not any(await sightings(office.token("clerk", only=["front"])))
    assert not any(await sightings(office.token("clerk", metrics=True)))


async def test_skill_policy_holds_however_the_skill_is_chosen(office):
    text, reader = "transfer wages into the bank", office.token("reader")
    for url in urls_of(office, "front"):
        assert (await office.say(url, office.token("clerk"), text, None)).text == "paid"
        assert (await office.say(url, reader, text, None)).text != "paid"
        with pytest.raises(Forbidden):
            await office.say(url, reader, text, "pay")


async def test_a_tokens_scopes_narrow_it(office):
    token = await office.moot("token", "clerk", "--scope", "front/who")
    assert (await office.say(office.url("front"), token)).text == "clerk for clerk"
    with pytest.raises(Forbidden):
        await office.say(office.url("front"), token, skill="pay")
    assert await office.status(office.proxied("payroll"), token) == 403


async def test_private_agents_and_skills_are_hidden(office):
    async def seen(token):
        listed = await office.rows("agents", "--token", token)
        return {each["name"]: len(each["card"]["skills"]) for each in listed}

    async def card(url, user=None):
        token = await office.token_at(url, user and office.token(user))
        return await office.http.get(url + CARD, headers=bearer(token))

    assert await seen(office.token("reader")) == {"front": 1}
    assert await seen(office.token("clerk")) == {"front": 2, "payroll": 2}
    assert set(await seen(office.corp.token("chief"))) == {"front", "payroll", "unnamed"}
    for url in urls_of(office, "front"):
        assert [skill["id"] for skill in (await card(url)).json()["skills"]] == ["who"]
        assert len((await card(url, "clerk")).json()["skills"]) == 2
        assert "account" in (await card(url, "clerk")).text  # in the input schema of `pay`
        assert "account" not in (await card(url)).text
        extended = await office.http.get(
            f"{url}/rest/extendedAgentCard",
            headers={
                "a2a-version": "1.0",
                **bearer(await office.token_at(url, office.token("reader"))),
            },
        )
        assert "account" not in extended.raise_for_status().text
    private, absent = [await card(office.proxied(name), "reader") for name in ("payroll", "absent")]
    assert private.status_code == 404
    assert private.text.replace("payroll", "absent") == absent.text
    for path in ("/.well-known/ard.json", "/.well-known/ai-catalog.json", "/agents"):
        response = await office.http.get(
            office.url() + path, headers=bearer(office.token("reader"))
        )
        assert "payroll" not in response.raise_for_status().text


async def test_credentials_apply_to_discovery(office):
    async with Client(office.url("payroll")) as client:
        with pytest.raises(Unauthenticated):
            await client.card()
    async with Client(office.url("payroll"), token=office.token("clerk")) as client:
        assert (await client.card()).name == "payroll"


async def test_each_hop_down_to_a_tool_knows_the_user_and_the_calling_agent(mesh):
    last = Agent(
        "last", "Uses a tool.", mcp={"m": {"command": sys.executable, "args": ["-c", TOOL]}}
    )

    @last.skill()
    async def use(ctx: Context) -> str:
        """Use the tool."""
        return json.dumps([ctx.caller.name, ctx.caller.user, (await ctx.tool("mirror", {})).text])

    await mesh.gateway('[policy.agents.first]\n[policy.agents.last]\ncallers = ["* via first"]')
    await mesh.join("first", last)
    reply = await mesh.say(mesh.proxied("first"), mesh.token("reader"), "to last go")
    caller, user, meta = json.loads(reply.text)
    assert (caller, user) == ("agent:first", "reader")
    assert {"reader", "last"} <= set(json.loads(meta).values())


async def test_an_agent_with_no_word_from_its_gateway_lets_nobody_in(mesh):
    await mesh.gateway("[policy.agents.front]\ncallers = []")
    await mesh.stop("gateway")
    await mesh.lone(agent("front"), join=mesh.url())
    tried = (mesh.status(mesh.url("front"), token) for token in ("", mesh.token("reader")))
    assert await asyncio.gather(*tried) == [401, 503]


async def test_a_misspelt_skill_opens_nothing(mesh):
    toml = '[policy.agents.front]\nskills = { pya = ["clerk"], "*" = ["*"] }'
    rules = read_rules(tomllib.loads(toml))
    with pytest.raises(UsageError, match="unknown skill 'pya'"):
        await mesh.lone(agent("front"), rules)
    await mesh.gateway()
    with pytest.raises(UsageError, match="--config"):  # The file's policy would not hold.
        await mesh.lone(agent("front"), rules, join=mesh.url())
    await mesh.join("front")
    await mesh.stop("gateway")
    await mesh.gateway(toml)

    async def is_closed():
        with suppress(Forbidden):
            return not await mesh.say(mesh.url("front"), mesh.token("reader"), skill="pay")
        return True

    await eventually(is_closed, 30)
    await mesh.stop("front")
    with pytest.raises(UsageError, match="unknown skill 'pya'"):
        await mesh.lone(agent("front"), join=mesh.url())


@pytest.fixture
def served(monkeypatch):
    """What `moot serve` would run."""
    served = []
    monkeypatch.setattr("moot.server.agent_app.serve_agent", lambda *given: served.append(given))
    monkeypatch.setattr("moot_cli.loader.from_config", lambda *_: None)
    return served


async def test_an_agent_is_not_left_the_gateways_secrets(mesh, served, monkeypatch):
    monkeypatch.setenv("VENDOR_TOKEN", "sesame")
    monkeypatch.setenv("SHARED_KEY", "sesame")
    (file := mesh.folder / "moot.toml").write_text("""
        [agents.front]
        command = ["lookup", "${SHARED_KEY}"]
        [agents.vendor]
        url = "https://vendor.invalid"
        credentials = { token = "${VENDOR_TOKEN}", headers = { x-key = "${SHARED_KEY}" } }
    """)
    await mesh.moot("serve", f"{file}:front")
    assert os.environ.keys() & {"VENDOR_TOKEN", "SHARED_KEY"} == {"SHARED_KEY"}


async def test_a_lone_agents_file_is_checked_and_turns_authentication_on(mesh, served):
    file, entry = mesh.folder / "moot.toml", '[agents.front]\nrun = "front.py"\n'
    file.write_text(entry + "[polcy.agents.front]\ncallers = []")
    with pytest.raises(UsageError, match="did you mean 'policy'"):
        await mesh.moot("serve", f"{file}:front")
    file.write_text(entry + "[policy.agents.front]\ncallers = []")
    await mesh.moot("serve", f"{file}:front")
    ((_, settings, _),) = served
    assert settings.auth


def guard(toml):
    rules = read_rules(tomllib.loads(toml))
    return Guard("gateway", Keyring(auth=True, policy=rules.policy))


def test_an_agent_can_speak_only_for_those_who_may_call_it():
    allows = guard("""
        [policy.agents.vendor]
        callers = ["partner"]
        [policy.agents.vault]
        callers = ["clerk", "partner"]
    """).allows
    assert allows(Caller("agent", "vendor", "partner"), "vault")
    assert not allows(Caller("agent", "vendor", "clerk"), "vault")
    assert not allows(Caller("agent", "clerk"), "vault")


def test_a_stranger_is_shown_only_what_is_listed():
    allows = guard("[policy.agents.shop]\nlisted = true\n[policy.agents.desk]").allows
    assert [allows(Caller(), name) for name in ("shop", "desk")] == [True, False]


def test_a_pattern_stays_with_its_issuer():
    allows = guard('[policy.agents.vault]\ncallers = ["*@a.example", "x?"]').allows
    assert allows(Caller("moot", "reader@a.example"), "vault")
    assert not allows(Caller("oidc", "partner:reader@a.example"), "vault")
    assert not allows(Caller("moot", "xy"), "vault")


def test_another_vendors_agent_takes_the_right_to_all_its_skills():
    made = guard('[policy.agents.vault]\nskills = { open = ["clerk"], "*" = ["*"] }')
    made.is_opaque = lambda agent: True
    assert made.allows(Caller("moot", "clerk"), "vault")
    assert not made.allows(Caller("moot", "reader"), "vault", "look")


@pytest.mark.parametrize(
    ("toml", "cause"),
    [
        ("[policy.agents.a]\ncaller = []", "agents.a: unknown key 'caller'; did you mean"),
        ("[policy]\ncallers = []", "known: agents, groups, operators"),
        ('[policy.agents.a]\ncallers = ["*", "!guest"]', "shuts nobody out"),
        ('[policy.agents.a]\ncallers = ["clerk, guest"]', "quote each name"),
        ('[policy]\ngroups.g = ["agent:a,agent:b"]', "quote each name"),
        ('[policy.agents.a]\ncallers = ["guest via"]', "one agent's name"),
        ('[policy]\ngroups.g = ["a"]\noperators = ["g"]', "write 'group:g'"),
        ('[policy]\ngroups.g = ["a via b"]\nagents.c.callers = ["group:g via d"]', "of its own"),
        ('[policy.agents.gateway]\ncallers = ["clerk"]', "gateway has no table"),
        ('[policy.agents.front]\ncallers = ["guest via frnt"]', "did you mean 'front'"),
        ('[policy.agents.front]\ncallers = ["agent:frnt"]', "did you mean 'front'"),
        ('[agents.payroll]\n[policy.agents.a]\ndelegates = ["payrol"]', "did you mean 'payroll'"),
        ('[policy]\noperators = ["**"]', "everyone"),
        ('[auth.oidc.a]\nissuer = "https://a.example/.well-known/x"\naudience = "x"', "`iss`"),
        ('[auth.oidc.a]\nissuer = "https://a"\naudience = "x"\nscopes = ["a b"]', "one word"),
        ('[policy.agents.a]\ncallers = "clerk"', "array"),
        ('[policy.agents.a]\ncallers = ["group:staff"]', "unknown group"),
        ('[policy.agents.a]\ncallers = ["agnet:b"]', "did you mean 'agent'"),
        ('[policy.agents.a]\ncallers = [""]', "names nobody"),
        ('[policy.agents.a]\ncallers = ["* via *"]', "one agent's name"),
        ('[policy.agents.a]\ndelegates = ["agent:b"]', "neither an agent's name"),
        ('[agents.payroll]\n[policy.agents."*"]\n[policy.agents.payrol]', "did you mean 'payroll'"),
        ('[agents.hr]\n[policy.agents."*"]\n[policy.agents.HR]', "unknown agent 'HR'"),
        ('[policy]\noperators = ["*"]', "everyone"),
        ('[auth.oidc.corp]\nissuer = "https://a.example"', "audience"),
        ('[auth.oidc.corp]\nissuer = "http://a.example"\naudience = "x"', "https"),
        ('[auth.oidc.agent]\nissuer = "https://a.example"\naudience = "x"', "plain name"),
        ("[polcy]", "did you mean 'policy'"),
    ],
)
async def test_a_mistake_stops_the_start(mesh, toml, cause):
    with pytest.raises(UsageError, match=cause):
        await mesh.gateway(toml)
