"""The router asks for what a skill needs, and separate texts reach the caller apart."""

import pytest

from moot import Part
from moot.client.reply import joined
from moot.protocol.errors import InvalidParams, UnsupportedOperation
from moot.protocol.extensions import QUESTION, ROUTE
from moot.protocol.types import Event
from moot_cli.access import Access
from moot_cli.view import View
from tests.gateway.console import try_agents
from tests.gateway.mesh import running_mesh

WISH = "book a table for dinner"


@pytest.fixture(scope="module")
async def mesh(tmp_path_factory):
    agents = try_agents.office(), try_agents.diner()
    async with running_mesh(tmp_path_factory.mktemp("mesh"), *agents, auth=True) as running:
        yield running


def required(reply):
    return reply.metadata[QUESTION]["schema"]["required"]


async def test_a_client_that_sends_only_text_is_asked_for_each_input(mesh):
    asked = await mesh.send(WISH)
    assert required(asked) == ["day", "guests", "name"]
    assert "day (a date, such as 2030-05-17); guests (a whole number)" in asked.text
    assert asked.metadata[ROUTE]["reason"] == "incomplete"

    async def say(text, **options):
        return await mesh.send(text, context_id=asked.context_id, **options)

    await say("Friday")
    assert "does not fit guests" in (await say("0")).text
    for _ in range(2):  # A repeated message is not taken for the next input.
        assert required(await say("12", message_id="twice")) == ["name"]
    again = await say("Ada")
    assert "does not fit day" in again.text
    assert required(again) == ["day"]
    assert (await say("2030-05-17")).text == "Table for 12 on 2030-05-17 for Ada"


async def test_data_answers_at_once_and_only_once(mesh):
    asked = await mesh.send([Part(text=WISH), Part(data={"guests": 2})])
    assert list(asked.metadata[QUESTION]["schema"]["properties"]) == ["day", "name", "contact"]
    named = {QUESTION: {"id": asked.metadata[QUESTION]["id"]}}
    values, how = {"day": "2030-05-17", "name": "Bo"}, {"context_id": asked.context_id}
    reply = await mesh.send(values, metadata=named, **how)
    assert reply.text == "Table for 2 on 2030-05-17 for Bo"
    with pytest.raises(UnsupportedOperation, match="no longer open"):
        await mesh.send(values, metadata=named, **how)


async def test_the_caller_may_give_up_or_ask_for_something_else(mesh):
    for text, wanted in ("cancel", "dropped"), ("write the quarterly report please", "I made"):
        context_id = (await mesh.send(WISH)).context_id
        assert wanted in (await mesh.send(text, context_id=context_id)).text


async def test_a_caller_that_names_the_skill_gets_the_error(mesh):
    with pytest.raises(InvalidParams, match="day"):
        await mesh.send(WISH, skill="book_table")


async def test_separate_texts_stay_apart_in_a_reply_and_in_the_cli(mesh, capsys, tmp_path):
    wanted = '{"ok": true}\nI made the report.\nSee C:\\dir\\_x\\*.txt'
    async with mesh.client("office") as client:
        reply = await client.send("it", skill="report")
        task = await client.get(reply.task_id)
    assert reply.text == wanted
    view = View(Access(state=tmp_path), "office")
    view.add(Event(task))
    view.finish()
    assert capsys.readouterr().out.endswith(wanted + "\n")


def test_unmarked_texts_are_chunks_unless_their_files_or_types_differ():
    file, table = Part(text="{}", filename="a.json"), Part(text="a,b", media_type="text/csv")
    parts = [file, Part(text="Do"), Part(text="ne."), table]
    assert joined(parts) == [file, Part(text="Done."), table]
