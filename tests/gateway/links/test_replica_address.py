"""How one replica reaches another that holds a link."""

import asyncio
from contextlib import AsyncExitStack, suppress

from msgspec.structs import replace
from websockets.asyncio.client import connect

from moot import Client
from moot.protocol.errors import NotFound, Unavailable
from moot.server.agent_app import running_agent
from moot.server.link.connection import SUBPROTOCOL
from moot.settings import GATEWAY, Settings
from moot.trust import tls
from moot.trust.authority import Authority
from moot.trust.keyring import identity
from moot.trust.keys import rotate
from moot.trust.tokens import Signer
from moot_gateway.app import running_gateway
from tests.gateway.links.linked import Laptop, linked, wire_to
from tests.gateway.mesh import running_mesh
from tests.support.waiting import eventually


async def test_a_replica_is_reached_at_its_replica_url(tmp_path):
    async with (
        wire_to("") as between,
        running_mesh(tmp_path, replica_url=between.url) as near,
        running_mesh(tmp_path) as far,
        linked(near, Laptop().agent),
    ):
        between.target = near.url
        await eventually(far.find)
        assert (await far.send("hi", "laptop", skill="who")).text == "caller-a"
        assert between._writers


async def test_requests_follow_a_link_away_from_a_replica_that_freezes(tmp_path):
    laptop = Laptop()
    async with (
        wire_to("") as between,
        running_mesh(tmp_path, replica_url=between.url, keep_alive=0.3) as near,
        running_mesh(tmp_path, keep_alive=0.3) as far,
        linked(near, laptop.agent) as wire,
        far.client("laptop") as client,
        asyncio.timeout(60),  # This is less than `idle_timeout`.
    ):
        between.target, text = near.url, ""
        sending = asyncio.create_task(client.send("2", skill="count"))
        await eventually(lambda: laptop.runs)
        async for event in client.stream("2", skill="count"):
            if update := event.artifact_update:
                text += "".join(part.text or "" for part in update.artifact.parts)
            elif wire.target == near.url:
                between.freeze()
                between.target, wire.target = "http://127.0.0.1:0", far.url
                wire.cut()
                laptop.allow(4)
        assert (text, (await sending).text, len(laptop.runs)) == ("0 1 ", "0 1 ", 2)


async def test_a_replica_that_finds_an_abandoned_link_still_reaches_the_live_one(tmp_path):
    async with (
        running_mesh(tmp_path, keep_alive=0.3) as near,
        running_mesh(tmp_path, keep_alive=0.3) as far,
        linked(near, Laptop().agent) as wire,
    ):
        url = f"ws{far.url.removeprefix('http')}/registry/links/laptop/{wire.host.instance}"
        token = Signer("laptop", identity(tmp_path, "laptop")).header(GATEWAY)
        options = {"additional_headers": {"authorization": token}, "subprotocols": [SUBPROTOCOL]}
        async with connect(url, proxy=None, **options) as late:
            for _ in range(3):  # It shows enough life to be stored.
                await late.recv()
                await late.send(b"")

        async def answer():
            with suppress(Unavailable):
                return await far.send("hi", "laptop", skill="who")

        assert (await eventually(answer)).text == "caller-a"


async def test_a_replica_that_starts_with_a_new_key_is_known_at_once(tmp_path):
    async with (
        running_mesh(tmp_path, auth=True) as near,
        running_mesh(tmp_path, auth=True) as far,
        linked(near, Laptop().agent),
    ):
        rotate(tmp_path, GATEWAY)
        await far.restart()
        assert (await far.send("hi", "laptop", skill="who")).text == "caller-a"


async def test_replicas_with_a_certificate_for_their_public_name_alone(tmp_path):
    outside = tmp_path / "outside"
    tls.keep_ca(outside, Authority(outside).pem)
    issued = tls.Issued(outside, "front")
    issued.make(Authority(outside), ["localhost"])
    common = Settings(
        state=str(tmp_path), port=0, search_model="none", grace=0, tls_ca=str(tls.ca_path(outside))
    )
    async with AsyncExitStack() as stack:

        async def gateway(**more):
            settings = replace(common, tls_cert=str(issued.path), **more)
            host = await stack.enter_async_context(running_gateway(settings, {}))
            return f"https://localhost:{host.addresses.port}"

        near = await gateway(public_url="https://localhost")
        agent = replace(common, join=near, outbound=True)
        await stack.enter_async_context(running_agent(Laptop().agent, agent))
        far = await gateway()
        async with Client(f"{far}/agents/laptop", ca=common.tls_ca) as client:

            async def is_listed():
                with suppress(NotFound):
                    return await client.send("hi", skill="who")

            assert (await eventually(is_listed)).text == "anonymous"
