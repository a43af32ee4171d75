"""How one replica reaches another that holds a link."""

from contextlib import AsyncExitStack, suppress

from msgspec.structs import replace

from moot import Client
from moot.protocol.errors import NotFound
from moot.server.agent_app import running_agent
from moot.settings import Settings
from moot.trust import tls
from moot.trust.authority import Authority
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
