"""Questions to others and callbacks, through a gateway."""

import json

import httpx
import pytest
from a2a.client import ClientConfig, ClientFactory
from a2a.client.card_resolver import A2ACardResolver
from a2a.types import a2a_pb2 as pb

from moot import Agent, Client
from moot.protocol.errors import Forbidden, TaskNotFound
from tests.interop.test_python_sdk import holding, saying
from tests.support.waiting import eventually
from tests.trust.mesh import Mesh, agent, bearer, provider

POLICY = """
[policy]
groups.managers = ["corp:*", "max"]
[policy.agents.front]
[policy.agents.desk]
[policy.agents.vault]
callers = ["* via front"]
"""


def asking(name, urls):
    made = Agent(name, "Asks a manager.")

    @made.skill(description="Asks a manager.")
    async def ask(ctx):
        if ctx.text == "pass on":
            return await ctx.send("ask", agent="front", skill="who")
        answer = await ctx.ask("May I?", to="group:managers")
        if ctx.text == "call back":
            callback = await ctx.callback()
            urls.append(callback.url)
            await callback.wait()
        return f"{answer.sender}: {answer.text}"

    return made


@pytest.fixture(scope="module")
async def firm(tmp_path_factory):
    async with provider() as corp, Mesh(tmp_path_factory.mktemp("firm")) as made:
        made.corp, made.urls = corp, []
        await made.gateway(corp.table() + POLICY)
        await made.join(agent("front"), asking("desk", made.urls), asking("vault", made.urls))
        yield made


async def test_a_manager_answers_deep_in_a_tree_and_the_claimant_cannot(firm):
    ann, mia = firm.corp.token("ann"), firm.corp.token("mia")
    async with Client(firm.proxied("front"), token=ann) as client:
        sent = await client.send("to vault secret", skill="who", wait=False)
        [entry] = await eventually(lambda: firm.rows("task", "inbox", "--token", mia))
        assert (entry["question"], entry["from"]) == ("May I?", "corp:ann")
        assert "vault" not in json.dumps(entry) and "secret" not in json.dumps(entry)
        assert "May I?" in await firm.moot("task", "inbox", "--token", mia)
        assert await firm.rows("task", "inbox", "--token", ann) == []
        with pytest.raises(Forbidden, match="group:managers"):
            await firm.moot("task", "answer", entry["id"], "yes", "--token", ann)
        for token in firm.token("eve"), firm.token("max", only=["front"]):
            with pytest.raises(TaskNotFound):
                await firm.moot("task", "answer", entry["id"], "yes", "--token", token)
        await firm.moot("task", "answer", entry["id"], "yes", "--token", mia)
        [audited] = [row for row in await firm.rows("audit") if row["event"] == "answer"]
        assert (audited["caller"], audited["agent"]) == ("corp:mia", "vault")

        async def result():
            return [each.text for each in (await client.get(sent.task_id)).artifacts]

        assert await eventually(result) == ["corp:mia: yes"]


@pytest.mark.parametrize(("at", "text"), [("front", "ask"), ("desk", "pass on")])
async def test_the_inbox_has_a_users_own_questions_and_those_sent_for_them(firm, at, text):
    token = firm.token("zoe")
    await firm.say(firm.proxied(at), token, text, skill="who" if at == "front" else "ask")
    [entry] = await eventually(lambda: firm.rows("task", "inbox", "--token", token), 10)
    assert (entry["agent"], entry["question"]) == ("front", "Well?")
    await firm.moot("task", "answer", entry["id"], "fine", "--token", token)
    assert await firm.rows("task", "inbox", "--token", token) == []


@pytest.mark.parametrize(("where", "by_task_id"), [("", False), ("", True), ("/agents/desk", True)])
async def test_the_stock_client_sees_only_legal_states(firm, where, by_task_id):
    ann, manager = holding(firm.token("ann")), holding(firm.token("max"))
    async with httpx.AsyncClient(timeout=30) as http:

        async def connect(url, streaming):
            card = await A2ACardResolver(http, url).get_agent_card()
            return ClientFactory(ClientConfig(streaming=streaming, httpx_client=http)).create(card)

        claimant = await connect(firm.proxied("desk"), True)
        approver = await connect(firm.url() + where, by_task_id)
        states = []
        async for event in claimant.send_message(saying("call back"), context=ann):
            if event.HasField("artifact_update"):
                continue
            update = event.task if event.HasField("task") else event.status_update
            states.append(pb.TaskState.Name(update.status.state).removeprefix("TASK_STATE_"))
            text = "".join(part.text for part in update.status.message.parts)
            if text == "Waiting for an answer from group:managers":
                query = pb.ListTasksRequest(status="TASK_STATE_INPUT_REQUIRED")
                [listed] = (await approver.list_tasks(query, context=manager)).tasks
                name = update.task_id if by_task_id else listed.id
                got = await approver.get_task(pb.GetTaskRequest(id=name), context=manager)
                assert got.status.state == pb.TASK_STATE_INPUT_REQUIRED
                assert got.status.message.parts[0].text == "May I?" and "call back" not in str(got)
                refused = await http.post(
                    f"{firm.url()}/inbox/{name}",
                    json={"text": "y"},
                    headers=bearer(firm.token("ann")),
                )
                assert refused.status_code == 403
                answers = approver.send_message(saying("yes", task_id=name), context=manager)
                [done] = [each async for each in answers]
                assert done.task.status.state == pb.TASK_STATE_COMPLETED
            elif text == "Waiting for a callback":
                assert (await http.post(f"{firm.urls[-1][:-8]}00000000")).status_code == 404
                assert (await http.post(firm.urls[-1], data={"ok": "1"})).status_code == 200
    assert (states[0], set(states[1:-1]), states[-1]) == ("SUBMITTED", {"WORKING"}, "COMPLETED")
