"""Approvals and elicitation, with an `mcp` agent and a real server of each era."""

import asyncio
import sys
from pathlib import Path

import pytest
from aiohttp import BasicAuth, web
from aiohttp.test_utils import RawTestServer

from moot import Message, MootError, Part, TaskState
from moot.protocol.types import Role
from moot.testing import serve
from moot.tools import pending_calls
from moot.tools.elicitation import elicit
from moot.tools.types import Answer, Elicitation
from moot_agents import from_entry
from tests.agents.model import office
from tests.agents.model.talking import answer, question, result
from tests.support.waiting import eventually

SEAT = {"side": "aisle", "row": 3}


def clerk(mcp, **keys):
    return from_entry("clerk", {"mcp": mcp, **keys}, Path())


@pytest.fixture(scope="module")
async def client(office_url):
    servers = {
        "new": {"url": office_url},
        "old": {"url": office_url, "protocol": "legacy"},
        "piped": {"command": sys.executable, "args": [office.__file__]},
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pending_calls, "_MOMENT", 0.4)
        async with serve(clerk(servers, approve=["new.p*"])) as started:
            yield started


async def events(client, skill, label):
    return result(await client.send(label, skill=skill.split(".")[0] + ".events")).split()


async def outputs(client, task_id):
    return (await client.get(task_id)).artifacts


async def test_a_tool_runs_only_after_a_plain_yes(client):
    reply = await client.send("rent\u202e", skill="new.pay")
    assert question(reply) == 'Allow new.pay with {"label":"rent\\u202e"}? Answer yes or no.'
    assert reply.parts[0].metadata["approval"]["arguments"] == {"label": "rent\u202e"}
    reply = await answer(client, reply, "yes, but only half")
    assert question(reply).startswith("That is neither yes nor no.")
    assert not office.seen["rent\u202e"]
    assert result(await answer(client, reply, "Yes.")) == "paid rent\u202e"
    assert office.seen["rent\u202e"] == ["paid"]


@pytest.mark.parametrize("no", ["no", "No, too dear", {"approve": False}])
async def test_a_denied_tool_does_not_run(client, no):
    reply = await answer(client, await client.send("yacht", skill="new.pay"), no)
    assert reply.state is TaskState.REJECTED
    assert reply.text.startswith("The call to new.pay was not approved")
    assert not office.seen["yacht"]


async def test_a_misspelt_approval_stops_the_agent(office_url):
    with pytest.raises(MootError, match="approve: unknown tool 'pai'; did you mean 'pay'"):
        async with serve(clerk({"url": office_url}, approve=["pai"])):
            pass


@pytest.mark.parametrize("skill", ["new.reserve", "old.book", "piped.book"])
async def test_a_question_is_answered_and_the_tool_begins_once(client, skill):
    reply = await client.send(skill, skill=skill)
    assert f"Which seat for {skill}?\nGive side (aisle or window); row (integer)" in question(reply)
    reply = await answer(client, reply, "roof")
    assert question(reply).startswith("That value does not fit side.")
    reply = await answer(client, reply, "Window")
    assert question(reply).endswith("What is row (integer)?")
    assert result(await answer(client, reply, "12")) == f"{skill}: window 12"
    assert (await events(client, skill, skill)).count("began") == 1


@pytest.mark.parametrize("skill", ["new.reserve", "piped.book"])
async def test_a_refusal_reaches_the_server(client, skill):
    assert result(await answer(client, await client.send("x", skill=skill), "no")) == "decline"


@pytest.mark.parametrize("skill", ["new.reserve", "old.book", "piped.quote"])
async def test_each_caller_gets_its_own_question(client, skill):
    labels = [f"{skill}-{number}" for number in range(4)]
    asked = await asyncio.gather(*(client.send(label, skill=skill) for label in labels))
    for label, reply in zip(labels, asked, strict=True):
        assert f"Which seat for {label}?" in question(reply)
    seats = [{"side": "aisle", "row": row} for row in range(4)]
    done = await asyncio.gather(*map(answer, [client] * 4, asked, seats))
    assert [*map(result, done)] == [f"{label}: aisle {row}" for row, label in enumerate(labels)]


async def test_a_question_is_not_put_to_whoever_else_has_a_call_under_way(client):
    other = await client.send("other", skill="piped.meet", wait=False)

    async def under_way():
        return (await client.get(other.task_id)).status.state is TaskState.WORKING

    await eventually(under_way)
    asking = asyncio.create_task(client.send("mine", skill="piped.quote"))
    await client.send("second", skill="piped.meet")
    assert "Which seat for mine?" in question(await asking)
    assert (await eventually(lambda: outputs(client, other.task_id)))[0].text == "met other"


async def test_a_page_to_visit(client):
    reply = await client.send("form", skill="old.sign")
    assert "Sign in first.\nOpen http://127.0.0.1/sign-in and answer yes" in question(reply)
    assert result(await answer(client, reply, "yes")) == "signed"


@pytest.mark.parametrize("skill", ["new.nap", "old.nap", "piped.book", "piped.nap"])
async def test_cancel_reaches_the_call(client, skill):
    label = f"cancel-{skill}"
    reply = await client.send(label, skill=skill, wait=skill.endswith("book"))
    await eventually(lambda: events(client, skill, label))
    await client.cancel(reply.task_id)

    async def ended():
        return await events(client, skill, label) == ["began", "ended"]

    await eventually(ended)


async def test_oauth_tokens_go_with_every_request(office_url, monkeypatch):
    async def grant(request):
        if BasicAuth.decode(request.headers.get("authorization", "Basic Og==")).password != "right":
            return web.json_response({"error": "invalid_client"}, status=401)
        return web.json_response({"access_token": "open-sesame", "expires_in": 600})

    async with RawTestServer(grant) as issuer:
        oauth = {"token_url": str(issuer.make_url("/")), "client_id": "c"}
        entry = {"url": office_url, "credentials": {**oauth, "client_secret": "${OFFICE_SECRET}"}}
        for problem, secret in (("OFFICE_SECRET is not set", "wrong"), ("invalid_client", "right")):
            with pytest.raises(MootError, match=problem):
                async with serve(clerk(entry)):
                    pass
            monkeypatch.setenv("OFFICE_SECRET", secret)
        async with serve(clerk(entry)) as client:
            office.seen["authorization"].clear()
            assert result(await client.send({"a": 1, "b": 2}, skill="add")) == "3"
    assert b"Bearer open-sesame" in office.seen["authorization"]


def form(required=True, **field):
    return {"type": "object", "properties": {"x": field}, "required": ["x"] * required}


@pytest.mark.parametrize(
    ("schema", "said", "expected"),
    [
        ({}, "yes", Answer("accept", {})),
        ({}, "no", Answer("decline")),
        (form(type="boolean"), "no", Answer("accept", {"x": False})),
        (form(type="boolean"), "decline", Answer("decline")),
        (form(type="string"), "No Name Ltd", Answer("accept", {"x": "No Name Ltd"})),
        (form(type="string", pattern=r"^\p{L}+$"), "Zoë", Answer("accept", {"x": "Zoë"})),
        (form(type="string"), "cancel", Answer("cancel")),
        (form(enum=["keep", "cancel"]), "cancel", Answer("accept", {"x": "cancel"})),
        (form(False, type="integer"), "yes", Answer("accept", {})),
        (
            form(type="integer"),
            {"action": "accept", "content": {"x": 1}},
            Answer("accept", {"x": 1}),
        ),
        (form(type="integer"), {"action": "decline"}, Answer("decline")),
    ],
)
async def test_how_an_answer_is_read(schema, said, expected):
    replies = [Part(text=said) if isinstance(said, str) else Part(data=said)]

    async def ask(part):
        return Message("1", Role.USER, [replies.pop()])

    assert await elicit("tool", Elicitation("Well?", schema), ask) == expected
