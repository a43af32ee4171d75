"""An agent made from an `mcp` entry, as its callers see it."""

import json
import socket

import pytest

from moot import Part
from moot.protocol.errors import UsageError
from moot.protocol.types import TaskState
from moot.testing import serve
from moot_agents import from_entry
from tests.tools.servers import WORKSHOP, rough


@pytest.fixture(scope="module")
async def client(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mesh")
    servers = {"shop": WORKSHOP, "a": rough(tools=["echo"]), "b": rough(tools=["echo"])}
    (folder / "mcp.json").write_text(json.dumps({"mcpServers": servers}))
    entry = {"mcp": "mcp.json", "description": "A workshop.", "tags": ["craft"]}
    async with serve(from_entry("workshop", entry, folder)) as client:
        yield client


async def converse(client, skill, request, *answers):
    """Give the questions that were asked, and the last reply."""
    reply, questions = await client.send(request, skill=skill), []
    for answer in answers:
        assert reply.state is TaskState.INPUT_REQUIRED
        questions.append(reply.text)
        reply = await client.send(answer, task_id=reply.task_id)
    return questions, reply


async def test_each_tool_is_a_skill_with_its_schema(client):
    card = await client.card()
    skills = {skill.id: skill for skill in card.skills}
    assert {"shout", "add", "a.echo", "b.echo"} <= set(skills)
    assert skills["add"].description == "Add two whole numbers."
    assert (card.description, skills["add"].tags) == ("A workshop.", ["craft", "shop"])
    published = json.dumps([extension.params for extension in card.capabilities.extensions])
    assert '"required": ["a", "b"]' in published


@pytest.mark.parametrize("content", [{"a": 2, "b": 3}, '{"a": 2, "b": 3}'])
async def test_data_gives_the_arguments(client, content):
    assert (await client.send(content, skill="add")).data == {"total": 5}


async def test_a_tool_gets_whole_numbers_as_integers(client):
    given = {"text": "a", "folder": "b", "counts": [3.0, 0.5]}
    assert repr((await client.send(given, skill="a.echo")).data["counts"]) == "[3, 0.5]"


@pytest.mark.parametrize("text", ["hello", "12", '{"x": 1}'])
async def test_text_fills_the_one_required_string(client, text):
    assert (await client.send(text, skill="shout")).text == text.upper()


async def test_missing_arguments_are_asked_for_by_name(client):
    questions, reply = await converse(client, "add", "please", "two", " 2 ", {"b": 3})
    assert questions == [
        "add needs a (integer). It also needs b. What is a?",
        "That value does not fit a. add needs a (integer). It also needs b. What is a?",
        "add needs b (integer). What is b?",
    ]
    assert reply.data == {"total": 5}


async def test_answers_are_converted_to_the_schemas_types(client):
    request = [Part(text="boots"), Part(data={"speed": "fast"})]
    _, reply = await converse(client, "order", request, "41, 42", "Yes")
    assert reply.text == "('boots', [41, 42], True, 'fast')"


async def test_text_is_not_guessed_into_one_of_two_strings(client):
    questions, reply = await converse(client, "b.echo", "hello", "7", "here")
    assert "What is text?" in questions[0]
    assert reply.data == {"text": "7", "folder": "here"}


async def test_results_keep_their_form(client):
    parts = (await client.send("show", skill="gallery")).parts
    assert parts[1] == Part(bytes=b"\x89PNG", media_type="image/png")
    assert parts[-1] == Part(data={"big": 2**53 + 1})


async def test_progress_becomes_status_updates(client):
    statuses = [event.status async for event in client.stream({"to": 2}, skill="count")]
    said = [status.message.text for status in statuses if status and status.message]
    assert said == ["1 of 2", "nearly there"]


async def test_a_tools_error_fails_the_task_with_its_reason(client):
    reply = await client.send("no stock left", skill="refuse")
    assert reply.state is TaskState.FAILED
    assert "no stock left" in reply.text


@pytest.mark.parametrize(
    ("entry", "problem"),
    [
        ({}, ": say what kind of agent"),
        ({"mpc": {}}, ": unknown key 'mpc'; did you mean 'mcp'"),
        ({"mcp": {"command": "x"}, "tag": []}, ": unknown key 'tag'; did you mean 'tags'"),
        ({"mcp": {"command": "x", "arg": []}}, ".mcp: unknown key 'arg'; did you mean 'args'"),
        ({"mcp": {"a": {"url": 1}}}, ".mcp.a: url: expected `str`"),
        ({"mcp": {}}, ".mcp: give either"),
        ({"mcp": ["x"]}, ".mcp: expected a table"),
        ({"mcp": "absent.json"}, ".mcp: cannot read .*absent.json"),
        ({"mcp": {"command": "x"}, "card": "absent.json"}, ": card: there is no file"),
    ],
)
def test_a_mistake_names_the_agent_and_the_key(entry, problem, tmp_path):
    with pytest.raises(UsageError, match=f"^agents.shop{problem}"):
        from_entry("shop", entry, tmp_path)


async def test_broken_servers_in_a_hosts_file_are_named_and_left_out(tmp_path, caplog):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        broken = {
            "absent": {"command": "no-such-server", "cwd": "."},
            "dying": rough("only-if", "absent"),
            "keyless": rough(env={"KEY": "${NOT_SET_ANYWHERE}"}),
            "prompting": {"command": "${input:key}"},
            "remote": {"url": f"http://127.0.0.1:{closed.getsockname()[1]}/mcp"},
        }
        file = tmp_path / "mcp.json"
        file.write_text(json.dumps({"mcpServers": {**broken, "good": rough(tools=["pids"])}}))
        async with serve(from_entry("desk", {"mcp": "mcp.json"}, tmp_path)) as client:
            assert (await client.send("go")).data["pids"]
    assert [name for name in broken if name not in caplog.text] == []

    file.write_text(json.dumps({"mcpServers": {"absent": broken["absent"]}}))
    for mcp in ("mcp.json", {"absent": broken["absent"], "good": rough()}):
        with pytest.raises(UsageError, match="'absent' did not start"):
            async with serve(from_entry("desk", {"mcp": mcp}, tmp_path)):
                pass


async def test_approve_can_name_approvers(tmp_path):
    entry = {"mcp": WORKSHOP, "approve": {"shout": "group:managers", "*out": True}}
    async with serve(from_entry("shop", entry, tmp_path), groups={"managers": ["max"]}) as client:
        sent = await client.send("hi", skill="shout", wait=False)
        assert "group:managers" in (await client.result(sent.task_id)).text
        await client.answer(sent.task_id, "yes", user="max")
        assert (await client.result(sent.task_id)).state is TaskState.INPUT_REQUIRED
        assert (await client.send("yes", task_id=sent.task_id)).text == "HI"
        assert (await client.send({"a": 1, "b": 2}, skill="add")).data == {"total": 3}
