import asyncio

import pytest

from moot import Agent, Context, Part
from moot.protocol.errors import InvalidParams, TaskNotFound, UnsupportedOperation, UsageError
from moot.protocol.types import TaskState
from moot.trust.tokens import issue
from moot_gateway import config
from tests.gateway.mesh import ROUTE, payroll, running_mesh, weather
from tests.support.scripted import card, respond, result, scripted, task
from tests.support.waiting import eventually


def why(reply):
    return reply.metadata["agent"], reply.metadata[ROUTE]["reason"]


@pytest.mark.parametrize(
    ("binding", "version"), [("JSONRPC", "1.0"), ("HTTP+JSON", "0.3"), ("GRPC", "1.0")]
)
async def test_the_reply_says_who_answered_and_why(mesh, binding, version):
    async with mesh.client(binding=binding, version=version) as client:
        reply = await client.send("what is the pollen count before my flight?")
        route = reply.metadata[ROUTE]
        assert why(reply) == ("weather", "match")
        assert route["skill"] == reply.data["skill"] == "pollen"
        assert route["runnersUp"][0]["agent"] == "travel"
        assert route["score"] > route["runnersUp"][0]["score"] > 0
        assert (await client.get(reply.task_id)).metadata[ROUTE] == route


async def test_a_conversation_moves_between_specialists_with_its_transcript(mesh):
    async with mesh.client() as client:
        events = [event async for event in client.stream("will it rain in Oslo?")]
        context = events[0].task.context_id
        assert events[0].task.metadata["agent"] == "weather"
        vague = await client.send("and tomorrow?", context_id=context)
        moved = await client.send("show my payslip", context_id=context)
    assert why(vague) == ("weather", "follow-up")
    assert vague.data["skill"] == "forecast"
    assert why(moved) == ("payroll", "match")
    assert moved.metadata[ROUTE]["previous"] == "weather"
    assert moved.data["history"] == ["will it rain in Oslo?", "Rain.", "and tomorrow?", "Rain."]


async def test_another_caller_gets_nothing_of_a_conversation(mesh):
    first = await mesh.send("will it rain in Oslo?")
    async with mesh.client(caller="caller-b") as other:
        assert why(await other.send("and then?", context_id=first.context_id))[1] == "unmatched"
        reply = await other.send("show my payslip", context_id=first.context_id)
        assert reply.data["history"] == []
        with pytest.raises(TaskNotFound):
            await other.get(first.task_id)


@pytest.mark.parametrize("names_task", [True, False])
async def test_an_answer_goes_back_to_who_asked(mesh, names_task):
    asked = await mesh.send("book a flight to Rome")
    assert (asked.state, asked.text) == (TaskState.INPUT_REQUIRED, "Window or aisle?")
    address = {"task_id": asked.task_id} if names_task else {"context_id": asked.context_id}
    for _ in range(2):  # The second is a retry.
        done = await mesh.send("is snow forecast?", message_id=f"a-{names_task}", **address)
        assert (done.task_id, done.context_id) == (asked.task_id, asked.context_id)
        assert (why(done), done.data["answer"]) == (("travel", "answer"), "is snow forecast?")


async def test_a_question_answered_past_the_router_no_longer_holds_the_conversation(mesh):
    asked = await mesh.send("book a flight to Rome")
    await mesh.send("aisle", "travel", task_id=asked.task_id)
    reply = await mesh.send("is snow forecast?", context_id=asked.context_id)
    assert why(reply) == ("weather", "match")
    assert reply.data["history"][:3] == ["book a flight to Rome", "Window or aisle?", "aisle"]


async def test_with_no_match_it_asks_and_passes_the_first_message_on(mesh):
    asked = await mesh.send("bake a cake")
    assert (why(asked), asked.task_id) == (("router", "unmatched"), "")
    options = [each["agent"] for each in asked.metadata[ROUTE]["runnersUp"]]
    number = options.index("payroll") + 1
    assert f"{number}. payroll" in asked.text
    reply = await mesh.send(f"{number}, please", context_id=asked.context_id)
    assert (why(reply), reply.data["text"]) == (("payroll", "picked"), "bake a cake")


@pytest.mark.parametrize("text", ["hello", "help", "what can you do?", "bake a cake"])
async def test_with_nothing_near_it_says_what_the_mesh_can_do(mesh, text):
    said = (await mesh.send(text)).text
    assert "nearest" not in said
    assert all(f". {name}: " in said for name in ("payroll", "travel", "weather"))


async def test_any_agent_that_was_introduced_can_be_picked(tmp_path):
    async with running_mesh(tmp_path, *map(echo, "abcd")) as mesh:
        asked = await mesh.send("hello")
        assert why(await mesh.send("4", context_id=asked.context_id)) == ("d", "picked")


def echo(name):
    agent = Agent(name, "Repeats a text.")

    @agent.reply
    async def reply(ctx: Context):
        return ctx.text

    return agent


async def test_a_named_skill_decides(mesh):
    reply = await mesh.send({"month": 3}, skill="payslip")
    assert (why(reply), reply.data["month"]) == (("payroll", "named-skill"), 3)
    assert why(await mesh.send("is snow forecast?", skill="route")) == ("weather", "match")
    with pytest.raises(InvalidParams, match="no running agent has the skill 'juggle'"):
        await mesh.send("is snow forecast?", skill="juggle")


async def test_a_complaint_about_the_input_names_who_was_chosen(mesh):
    with pytest.raises(InvalidParams, match=r"month.*\(sent to payroll's skill payslip\)"):
        await mesh.send([Part(text="show my payslip"), Part(data={"month": "May"})])


async def test_a_narrow_token_lists_only_the_tasks_in_its_scope(mesh):
    await mesh.send("show my payslip", caller="clerk")
    kept = await mesh.send("is snow forecast?", caller="clerk")
    token = issue(mesh.folder, "clerk", only=["weather"], lifetime=600)
    listed = await mesh.http.get(
        f"{mesh.url}/rest/tasks", headers={"authorization": f"Bearer {token}"}
    )
    assert [each["id"] for each in listed.json()["tasks"]] == [kept.task_id]


async def test_tasks_stay_reachable_at_the_router(mesh):
    direct = await mesh.send("show my payslip", "payroll", "caller-c")
    async with mesh.client(caller="caller-c") as client:
        running = await client.send("watch the fare", wait=False)
        events = client.subscribe(running.task_id)
        assert (await anext(events)).task.metadata["agent"] == "travel"
        assert (await client.cancel(running.task_id)).metadata[ROUTE]["skill"] == "watch_fare"
        assert [event.status.state async for event in events][-1] is TaskState.CANCELED
        listed = {each.id: each.metadata["agent"] async for each in client.tasks()}
    assert listed == {direct.task_id: "payroll", running.task_id: "travel"}


async def test_a_transcript_is_bounded_and_leaves_files_out(mesh):
    file = Part(bytes=b"x" * 100_000, filename="map.png")
    async with mesh.client() as client:
        first = await client.send([Part(text="is snow forecast? " * 2000), file], skill="forecast")
        context = first.context_id
        await client.send([Part(text="is snow forecast?"), file], context_id=context)
        history = (await client.send("show my payslip", context_id=context)).data["history"]
    assert len(history[0]) == 8001
    assert "is snow forecast?\n[map.png, left out]" in history


async def test_retries_and_conversations_outlast_a_restart_and_a_better_agent(tmp_path, store_url):
    rival = Agent("oslo", "Will it rain in Oslo today?")
    rival.skill(id="oslo", examples=["will it rain in Oslo today?"])(lambda ctx: "rival")
    text = "will it rain in Oslo today?"
    async with running_mesh(tmp_path, weather(), store=store_url) as mesh:
        assert why(await mesh.send("bake a cake")) == ("weather", "only-agent")
        copies = await asyncio.gather(*(mesh.send(text, message_id="m") for _ in range(3)))
        await mesh.add(rival)
        await mesh.restart()
        copies.append(await mesh.send(text, message_id="m"))
        assert {(each.metadata["agent"], each.task_id) for each in copies} == {
            ("weather", copies[0].task_id)
        }
        assert why(await mesh.send(text)) == ("oslo", "match")
        with pytest.raises(InvalidParams, match="used before"):
            await mesh.send("something else", message_id="m")
        later = await mesh.send("thanks", context_id=copies[0].context_id)
        assert (why(later), later.data["history"]) == (("weather", "follow-up"), [text, "Rain."])


async def test_a_fallback_a_refusal_and_announced_hand_offs(tmp_path):
    helper = Agent("helper", "Tries anything.")

    @helper.reply
    async def reply(ctx: Context):
        return "I can try."

    table = {"fallback": "helper", "unmatched": "refuse", "announce": True}
    async with running_mesh(tmp_path, weather(), config={"router": table}) as mesh:
        with pytest.raises(UnsupportedOperation, match="No agent fits"):
            await mesh.send("bake a cake")
        await mesh.add(helper)
        first = await mesh.send("bake a cake")
        assert why(first) == ("helper", "fallback")
        assert first.text.split("\n\n") == ["Handing over to helper.", "I can try."]
        assert (await mesh.send("a big one", context_id=first.context_id)).text == "I can try."
        async with mesh.client() as client:
            events = [
                e async for e in client.stream("is snow forecast?", context_id=first.context_id)
            ]
        assert events[0].task.status.message.text == "Handing over to weather.\n"


@pytest.mark.parametrize("shared", [False, True])
async def test_another_vendor_gets_the_transcript_only_if_allowed(tmp_path, shared):
    done = result({"task": task("COMPLETED", "Bonjour")})
    async with scripted(done, result(task("COMPLETED", "Bonjour"))) as vendor:
        skill = {"id": "t", "name": "Translate", "description": "Into French", "tags": ["a"]}
        async with scripted(respond({**card(vendor.url), "skills": [skill]})) as host:
            settings = {
                "agents": {"french": {"url": host.url, "allow_unsigned": True}},
                "router": {"share_with": ["french"] * shared},
            }
            async with running_mesh(tmp_path, payroll(), config=settings) as mesh:
                await eventually(lambda: mesh.find(name="french"))
                context = (await mesh.send("show my payslip")).context_id
                for _ in range(2):  # It does not know a repeated message, so the router must.
                    reply = await mesh.send(
                        "translate into French", context_id=context, message_id="m"
                    )
                    assert (why(reply), reply.text) == (("french", "match"), "Bonjour")
    assert [each.method for each in vendor.requests] == ["SendMessage", "GetTask"]
    assert ("show my payslip" in str(vendor.requests[0].body)) == shared


def test_a_mistake_in_the_table_is_named():
    with pytest.raises(UsageError, match="did you mean 'fallback'"):
        config.read({"router": {"fallbak": "helper"}})
