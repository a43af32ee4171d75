"""Large bodies wait for room, and nobody can hold all of it."""

import asyncio
from contextlib import AsyncExitStack
from urllib.parse import urlsplit

import httpx
import pytest

from moot import Agent, Client, Context
from moot.client.transports.in_flight import Capacity
from tests.gateway.mesh import running_mesh
from tests.support.waiting import eventually

LARGE = 400_000
LIMITS = {"max_in_flight": 1_000_000, "max_body": 500_000, "stall_timeout": 4}
STARTED, RELEASE = [], {}


@pytest.fixture(scope="module")
async def mesh(tmp_path_factory):
    agent = Agent("sizes", "Measures texts.")

    @agent.skill()
    async def measure(ctx: Context) -> str:
        """Give the text's length, after a wait or through a call to a URL."""
        match ctx.text.split():
            case ["wait", key, _]:
                STARTED.append(key)
                await RELEASE[key].wait()
            case ["via", url, token, *rest]:
                async with Client(url, token=token) as client:
                    return (await client.send(" ".join(rest))).text
        return str(len(ctx.text))

    async with running_mesh(tmp_path_factory.mktemp("mesh"), agent, **LIMITS) as running:
        yield running


async def agent_url(mesh, way):
    direct = (await mesh.find(name="sizes"))["sizes"]["instances"][0]["url"]
    return direct if way == "direct" else f"{mesh.url}/agents/sizes"


@pytest.mark.parametrize("way", ["direct", "gateway"])
async def test_slow_uploads_hold_up_only_their_callers_large_requests(mesh, way):
    url = await agent_url(mesh, way)
    where, token = urlsplit(url), mesh.token("slow")
    head = (
        f"POST {where.path}/rest/message:send HTTP/1.1\r\nhost: {where.netloc}\r\n"
        f"authorization: Bearer {token}\r\ncontent-length: {LARGE}\r\n\r\n"
    )
    async with AsyncExitStack() as stack:
        answers = []
        for _ in range(5):
            reader, writer = await asyncio.open_connection(where.hostname, where.port)
            stack.callback(writer.close)
            writer.write(head.encode() + b" " * 100_000)
            answers.append(asyncio.create_task(reader.readline()))
        for binding in ("jsonrpc", "grpc"):
            async with Client(url, token=token, binding=binding) as client:
                assert (await client.send("small")).text == "5"
            async with Client(url, token=mesh.token("other"), binding=binding) as client:
                assert (await client.send("x" * LARGE)).text == str(LARGE)
        statuses = sorted(line.split()[1] for line in await asyncio.gather(*answers))
    assert statuses == [b"400"] + [b"429"] * 4, "one is given room and stalls, and the rest wait"


@pytest.mark.parametrize(
    ("binding", "streams"), [("jsonrpc", False), ("rest", True), ("grpc", False)]
)
async def test_long_sends_do_not_keep_their_room(mesh, binding, streams):
    RELEASE[binding] = asyncio.Event()
    text = f"wait {binding} ".ljust(LARGE, "x")

    async def send(client):
        if not streams:
            task = await client.get((await client.send(text)).task_id)
            return task.history[0].text, task.artifacts[0].text
        events = [event async for event in client.stream(text)]
        return events[0].task.history[0].text, events[-2].artifact_update.artifact.text

    async with mesh.client("sizes", binding=binding) as client:
        sends = asyncio.gather(*(send(client) for _ in range(3)))
        await eventually(lambda: STARTED.count(binding) == 3)
        RELEASE[binding].set()
        assert await sends == [(text, str(LARGE))] * 3


async def test_a_chain_of_large_calls_by_one_caller_ends(mesh):
    hop = f"via {mesh.url}/agents/sizes {mesh.token('caller-a')} "
    assert (await mesh.send(hop * 3 + "x" * LARGE, "sizes")).text == str(LARGE)


async def test_a_body_of_unknown_length_is_taken(mesh):
    async def body():
        yield b'{"message": {"messageId": "chunked", "role": "ROLE_USER", "parts": [{"text": "'
        yield b"x" * LARGE
        yield b'"}]}}'

    async with httpx.AsyncClient() as http:
        response = await http.post(f"{mesh.url}/agents/sizes/rest/message:send", content=body())
    assert response.json()["task"]["artifacts"][0]["parts"][0]["text"] == str(LARGE)


async def test_holders_take_turns_and_never_exceed_the_limit():
    capacity, order, held = Capacity(20), [], []

    async def use(holder):
        reservation = await capacity.reserve(holder, 10, None)
        order.append(holder)
        held.append(holder)
        assert len(held) <= 2
        await asyncio.sleep(0)
        held.remove(holder)
        capacity.release(reservation)

    await asyncio.gather(*map(use, "aaaabbbbc"))
    assert order.index("c") < 5
