import base64
import sys
from contextlib import asynccontextmanager

import httpx2
import pytest
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client

from moot import Part, Reply
from moot.protocol.types import TaskState
from moot_gateway.ingress.mcp.tools import result
from tests.support.waiting import eventually


@asynccontextmanager
async def host(mesh, caller="caller-a", **options):
    async with (
        httpx2.AsyncClient(headers=mesh.headers(caller), timeout=60) as http,
        Client(streamable_http_client(f"{mesh.url}/mcp", http_client=http), **options) as client,
    ):
        yield client


async def call(client, tool, **arguments):
    answer = await client.call_tool(tool, arguments)
    assert not answer.is_error, answer
    return answer.structured_content


async def books_a_flight(client):
    notes = []

    async def progress(done, total, message):
        notes.append(message)

    arguments = {"text": "book a flight to Rome"}
    asked = await client.call_tool("send_message", arguments, progress_callback=progress)
    about = asked.structured_content
    assert (asked.content[0].text, about["state"]) == ("Window or aisle?", "input-required")
    assert about["task_id"] in asked.content[-1].text
    await eventually(lambda: notes == ["Looking for seats"])
    done = await call(client, "send_message", text="aisle", task_id=about["task_id"])
    assert (done["task_id"], done["context_id"]) == (about["task_id"], about["context_id"])
    assert (done["agent"], done["state"]) == ("travel", "completed")
    assert done["data"][0]["answer"] == "aisle"


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_questions_and_progress_survive(mesh, mode):
    async with host(mesh, mode=mode) as client:
        await books_a_flight(client)


async def joins_the_hosts_trace(mesh, client):
    meta = {"traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01"}
    sent = await client.call_tool("send_message", {"text": "book a flight to Rome"}, meta=meta)
    tree = await mesh.get(f"/traces/{sent.structured_content['task_id']}")
    assert tree.json()["traceId"] == "ab" * 16


async def test_a_call_joins_the_hosts_trace(mesh):
    async with host(mesh) as client:
        await joins_the_hosts_trace(mesh, client)


async def test_a_host_finds_an_agent_and_sends_it_data(mesh):
    async with host(mesh) as client:
        best = (await call(client, "find_agents", query="when is my salary paid?"))["agents"][0]
        assert (best["agent"], best["skill"], best["confident"]) == ("payroll", "payslip", True)
        assert "month" in best["skills"][0]["input_schema"]["properties"]
        (data,) = (await call(client, "send_message", agent="payroll", data={"month": 4}))["data"]
        assert (data["month"], data["big"]) == (4, 9007199254740993)


async def test_a_long_task_is_fetched_and_canceled_by_its_owner_only(mesh):
    async with host(mesh) as client, host(mesh, "caller-b") as other:
        task_id = (await call(client, "send_message", text="watch the fare", wait=0))["task_id"]
        assert (await call(client, "get_task", task_id=task_id, wait=0.05))["state"] == "working"
        refused = await other.call_tool("cancel_task", {"task_id": task_id})
        assert (refused.is_error, refused.content[0].text) == (True, "Task not found")
        assert (await call(client, "cancel_task", task_id=task_id))["state"] == "canceled"


async def test_mistakes_are_told_to_the_model(mesh):
    async with host(mesh) as client:
        for tool, arguments, cause in [
            ("send_mesage", {}, "did you mean 'send_message'"),
            ("send_message", {}, "give a text"),
            ("send_message", {"text": "hello", "agent": "nobody"}, "nobody"),
            ("send_message", {"agent": "payroll", "data": {"month": "May"}}, "month"),
            ("get_task", {"task_id": 7}, "task_id"),
        ]:
            answer = await client.call_tool(tool, arguments)
            assert answer.is_error
            assert cause in answer.content[0].text


async def test_it_needs_a_token(mesh):
    asking = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}
    assert (await mesh.http.post(f"{mesh.url}/mcp", json=asking)).status_code == 401


async def test_the_command_serves_the_same_over_stdio(mesh):
    flags = ["--gateway", mesh.url, "--token", mesh.token("caller-a"), "--state", str(mesh.folder)]
    command = StdioServerParameters(command=sys.executable, args=["-m", "moot_cli", "mcp", *flags])
    async with Client(command) as client:
        names = [tool.name for tool in (await client.list_tools()).tools]
        assert names == ["find_agents", "send_message", "get_task", "cancel_task"]
        await books_a_flight(client)
        await joins_the_hosts_trace(mesh, client)


def test_files_keep_their_kind_and_a_failure_is_an_error():
    parts = [
        Part(bytes=b"png", media_type="image/png"),
        Part(bytes=b"pdf", filename="a b.pdf"),
        Part(url="https://example.org/x", filename="x"),
    ]
    answer = result(Reply(parts, state=TaskState.FAILED))
    image, file, link, _ = answer.content
    assert (base64.b64decode(image.data), image.mime_type) == (b"png", "image/png")
    assert (base64.b64decode(file.resource.blob), file.resource.uri) == (
        b"pdf",
        "moot:///a%20b.pdf",
    )
    assert (link.uri, answer.is_error) == ("https://example.org/x", True)
