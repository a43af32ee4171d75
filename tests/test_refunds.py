"""The refunds example, with its agent and its gateway killed wherever it waits."""

import asyncio
import runpy
import socket
from datetime import timedelta

import httpx
import pytest
import uvicorn
from starlette.responses import Response

from moot import TaskState
from moot.protocol.errors import InvalidParams
from moot.testing import serve
from tests.support.services import ROOT
from tests.support.waiting import eventually

FOLDER = ROOT / "examples/refunds"
CLAIM = {"customer": "ada", "amount": 900}


class Bank(runpy.run_path(str(ROOT / "examples/refunds/bank.py"))["Bank"]):
    """The example's bank. It calls back only when it is told to, and may sit on a reply."""

    def __init__(self):
        super().__init__(delay=0.05)
        self.callbacks, self.pay_requests, self.replies = [], 0, asyncio.Event()

    async def serve(self, request) -> Response:
        response = await super().serve(request)
        if request.url.path.endswith("/pay"):
            self.pay_requests += 1
            await self.replies.wait()
        return response

    async def confirm(self, url, receipt):
        self.callbacks.append((url, receipt))

    async def call_back(self):
        await super().confirm(*self.callbacks[-1])


@pytest.fixture
async def bank(monkeypatch):
    made, listener = Bank(), socket.create_server(("127.0.0.1", 0))
    monkeypatch.setenv("BANK_URL", f"http://127.0.0.1:{listener.getsockname()[1]}")
    server = uvicorn.Server(uvicorn.Config(made.app, lifespan="off", log_config=None))
    serving = asyncio.create_task(server.serve([listener]))
    yield made
    made.replies.set()
    server.should_exit = True
    await serving


async def test_money_moves_once_though_everything_is_killed_at_each_wait(services, bank, store_url):
    settings = {"store": store_url if store_url.startswith("postgres") else "", "lease": 1}
    gateway = await services.gateway("--config", FOLDER / "moot.toml", **settings)
    agent = await services.agent(f"{FOLDER}/refunds.py:agent", join=gateway, **settings)
    manager = {"authorization": f"Bearer {services.token('max')}"}

    async def kill_and_restart():
        agent.kill()
        gateway.kill()
        await asyncio.gather(gateway.start(), agent.start())

    async with (
        gateway.client("refunds", token=services.token("ann")) as ann,
        httpx.AsyncClient(base_url=gateway.url, timeout=30) as http,
    ):

        async def waits_for(kind):
            return (await ann.get(task_id)).metadata.get("waiting", {}).get("kind") == kind

        async def inbox():
            return (await http.get("/inbox", headers=manager)).json().get("questions")

        task_id = (await ann.send(CLAIM, wait=False)).task_id
        await eventually(lambda: waits_for("approval"))
        await kill_and_restart()
        [question] = await eventually(inbox)
        answered = await http.post(
            f"/inbox/{question['id']}", headers=manager, json={"text": "Yes."}
        )
        assert answered.status_code == 200

        await eventually(lambda: bank.payments)  # The bank has paid, and has yet to say so.
        await kill_and_restart()
        bank.replies.set()
        await eventually(lambda: waits_for("callback"))

        [(url, _)] = bank.callbacks
        assert url.startswith(f"{gateway.url}/agents/refunds/callbacks/")
        agent.kill()
        down = await http.post(url, json={"receipt": "lost"})
        assert down.status_code == 503 and down.headers["retry-after"]
        await asyncio.gather(kill_and_restart(), bank.call_back())
        await eventually(lambda: has_ended(ann, task_id))
        assert (await http.post(url, json={"receipt": "again"})).json()["status"] == "repeated"
        task = await ann.get(task_id)

    assert (task.status.state, task.artifacts[0].text) == (TaskState.COMPLETED, "receipt-1")
    assert (bank.payments, bank.holds, bank.pay_requests) == ([CLAIM], {}, 2)
    assert url[-64:] not in f"{task}{agent.log}{gateway.log}"


async def has_ended(client, task_id):
    return (await client.get(task_id)).status.state is not TaskState.WORKING


async def test_a_refund_that_nobody_approves_releases_its_money(bank):
    agent = runpy.run_path(str(FOLDER / "refunds.py"))["agent"]
    async with serve(agent, user="ann", groups={"managers": ["ann", "max"]}) as client:
        first, second = [(await client.send(CLAIM, wait=False)).task_id for _ in range(2)]
        with pytest.raises(InvalidParams):
            await client.answer(first, "yse", user="max")
        await client.answer(first, "no", user="max")
        assert (await client.result(first)).text == "Refused by max"
        assert len(bank.holds) == 1
        await client.skip(timedelta(days=5))
        assert (await client.result(second)).text == "No manager answered in five days"
    assert (bank.holds, bank.payments) == ({}, [])
