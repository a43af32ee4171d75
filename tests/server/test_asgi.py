"""An agent that is mounted in another application."""

import asyncio
import socket
import subprocess
import sys
from contextlib import asynccontextmanager

import httpx
import pytest
import uvicorn
from fastapi import FastAPI
from starlette.applications import Starlette

from moot import Agent, Client, TaskState
from moot.protocol.errors import UsageError
from moot.testing.mesh import Mesh
from tests.support.waiting import eventually

CARD = "/.well-known/agent-card.json"


def make_agent(gate=None):
    agent = Agent("greeter", "Greets.")

    @agent.skill
    async def greet(ctx):
        await ctx.write("Hello, ")
        if gate:
            await gate.wait()
        await ctx.write(ctx.text)

    return agent


@asynccontextmanager
async def listening(app):
    listener = socket.create_server(("127.0.0.1", 0))
    server = uvicorn.Server(uvicorn.Config(app, log_config=None))
    serving = asyncio.create_task(server._serve([listener]))
    await eventually(lambda: server.started)
    try:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
    finally:
        server.should_exit = True
        await serving


def direct(mounted, peer="127.0.0.1"):
    """Call the app with no socket, as a server does for a caller at `peer`."""
    app = Starlette()
    app.mount("/a2a", mounted)
    transport = httpx.ASGITransport(app, client=(peer, 1))
    return httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1:8000/a2a")


async def test_mounting_is_all_that_it_takes(tmp_path):
    app, inner, mounted = FastAPI(), Starlette(), make_agent().asgi(state=str(tmp_path))
    inner.mount("/{agent}", mounted)
    app.mount("/my agents", inner)
    async with listening(app) as root, httpx.AsyncClient() as http:
        url = f"{root}/my%20agents/x"
        first = await asyncio.gather(*(http.get(url + CARD) for _ in range(3)))
        card = first[0].json()
        assert {each["url"] for each in card["supportedInterfaces"]} == {
            f"{url}/rpc",
            f"{url}/rest",
        }
        assert card["signatures"] and len({each.text for each in first}) == 1
        async with Client(url) as client:
            events = [each async for each in client.stream("Ada")]
        version = {"a2a-version": "1.0"}
        task = await http.get(f"{url}/rest/tasks/{events[0].task.id}", headers=version)
        assert [part["text"] for part in task.json()["artifacts"][0]["parts"]] == ["Hello, ", "Ada"]
        extended = await http.get(f"{url}/rest/extendedAgentCard", headers=version)
        assert extended.json()["supportedInterfaces"][0]["url"] == f"{url}/rpc"
        assert (tmp_path / ".gitignore").exists()
        async with mounted.lifespan():
            pass


async def test_the_lifespan_hands_tasks_over_and_takes_them_up(tmp_path):
    gate = asyncio.Event()
    mounted = make_agent(gate).asgi(state=str(tmp_path), grace=0)
    app = FastAPI(lifespan=mounted.lifespan)
    app.mount("/a2a", mounted)
    async with listening(app) as root, Client(f"{root}/a2a") as client:
        task_id = (await client.send("Ada", wait=False)).task_id
    assert (await direct(mounted).get(CARD)).status_code == 503

    again = Agent("greeter", "Greets.")
    again.skill(id="greet")(lambda ctx: ran.append(ctx.task_id))
    ran = []
    async with listening(again.asgi(state=str(tmp_path))) as root, Client(root) as client:
        assert await eventually(lambda: ran) == [task_id]
        *_, last = [each async for each in client.stream("Grace")]
        assert (await client.get(task_id)).status.state is last.status.state is TaskState.COMPLETED


async def test_with_no_auth_only_direct_local_callers_are_answered(tmp_path):
    mounted = make_agent().asgi(state=str(tmp_path))
    async with mounted.lifespan():
        assert (await direct(mounted).get(CARD)).status_code == 200
        for path in (CARD, "/rest/tasks", "/admin/keys"):
            refused = await direct(mounted, "192.0.2.7").get(path)
            assert refused.status_code == 403 and "auth=True" in refused.text
        for headers in (
            {"x-forwarded-for": "127.0.0.1"},
            {"host": "example.org"},
            {"origin": "https://example.org"},
        ):
            assert (await direct(mounted).get(CARD, headers=headers)).status_code == 403


async def test_an_open_agent_answers_anyone_and_makes_nobody_an_operator(tmp_path):
    mounted = make_agent().asgi(state=str(tmp_path), open=True, public_url="https://example.org/x")
    async with mounted.lifespan():
        card = (await direct(mounted, "192.0.2.7").get(CARD)).json()
        assert card["supportedInterfaces"][0]["url"] == "https://example.org/x/rpc"
        assert (await direct(mounted).get("/admin/keys")).status_code in (401, 403)


async def test_with_auth_a_token_is_needed_from_anywhere(tmp_path):
    token = Mesh(tmp_path, None).token("ada")
    mounted = make_agent().asgi(state=str(tmp_path), auth=True)
    async with mounted.lifespan():
        assert (await direct(mounted).get("/rest/tasks")).status_code == 401
        headers = {"authorization": f"Bearer {token}", "a2a-version": "1.0"}
        remote = direct(mounted, "192.0.2.7")
        assert (await remote.get("/rest/tasks", headers=headers)).status_code == 200


async def test_a_start_that_fails_is_reported(tmp_path, caplog):
    (tmp_path / "file").touch()
    homeless = make_agent().asgi(state=str(tmp_path / "file"))
    assert (await direct(homeless).get(CARD)).status_code == 503
    assert "as the state folder" in caplog.text
    mounted = Agent("idle").asgi(state=str(tmp_path))
    assert (await direct(mounted).get(CARD)).status_code == 503
    with pytest.raises(UsageError, match="has no skill"):
        async with mounted.lifespan():
            pass


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"port": 80}, "cannot honour port"),
        ({"mtls": True}, "cannot honour mtls"),
        ({"join": "http://127.0.0.1:1"}, "needs public_url"),
        ({"auht": True}, "did you mean 'auth'"),
    ],
)
def test_settings_that_cannot_hold_are_refused(settings, problem):
    with pytest.raises(UsageError, match=problem):
        make_agent().asgi(**settings)


CLOSING_LOOP = """
import asyncio, sys, httpx, moot, moot_agents
agent = moot.Agent("slow")
assert not {"a2a", "moot.server"} & set(sys.modules)
@agent.skill
async def work(ctx):
    await ctx.step("wait", asyncio.sleep, 60) if ctx.text == "step" else await asyncio.sleep(60)
app = agent.asgi()
http = httpx.AsyncClient(transport=httpx.ASGITransport(app), headers={"a2a-version": "1.0"})
async def send():
    for text in ("step", "bare"):
        message = {"messageId": text, "role": "ROLE_USER", "parts": [{"text": text}]}
        body = {"message": message, "configuration": {"returnImmediately": True}}
        await http.post("http://localhost/rest/message:send", json=body)
async def show():
    for task in (await http.get("http://localhost/rest/tasks")).json()["tasks"]:
        print(task["status"]["state"])
asyncio.run(send())
asyncio.run(show())
"""


def test_a_loop_that_closes_with_no_lifespan_ends_cleanly_and_fails_no_task(tmp_path):
    command = [sys.executable, "-c", CLOSING_LOOP]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=30)
    assert done.stdout.split() == ["TASK_STATE_WORKING"] * 2, done.stderr
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
