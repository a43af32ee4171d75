"""The services that other SDKs meet."""

from contextlib import asynccontextmanager
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from moot import Client
from moot.client.credentials import bearer
from moot.client.transports.pool import open_http
from moot.mesh.registry_client import RegistryClient
from moot.protocol.cards.model import JWKS_PATH
from moot.settings import load
from moot.trust.tokens import issue
from moot_gateway.app import running_gateway
from tests.support.services import Services


@pytest.fixture(scope="session")
async def mesh(tmp_path_factory):
    """A closed gateway and an agent, as processes. `ways` has the agent's URL, keys and tokens."""
    with Services(tmp_path_factory.mktemp("mesh")) as services:
        gateway = await services.gateway("--auth")
        agent = await services.agent(Path(__file__).with_name("echo_agent.py"), join=gateway)
        urls = {"direct": agent.url, "gateway": f"{gateway.url}/agents/{agent.name}"}
        async with httpx.AsyncClient(timeout=60) as http:
            ways = {
                way: SimpleNamespace(url=url, jwks=(await http.get(url + JWKS_PATH)).json())
                for way, url in urls.items()
            }
        for way, options in (("direct", {"audience": agent.name}), ("gateway", {})):
            ways[way].token = services.token("caller-a", **options)
            ways[way].other = services.token("caller-b", **options)
        yield SimpleNamespace(ways=ways)


@pytest.fixture(params=["direct", "gateway"])
def way(request, mesh):
    return mesh.ways[request.param]


@pytest.fixture
def gateway_with(tmp_path):
    """Runs a closed gateway. All those of one test share a state folder, and so a store."""

    @asynccontextmanager
    async def run(config=None, **given):
        defaults = {"port": 0, "grpc_port": 0, "auth": True, "search_model": "none", "grace": 0}
        settings = load(state=str(tmp_path), **{**defaults, **given})
        async with running_gateway(settings, config or {}) as host, open_http(settings) as http:
            url = host.addresses.local.url

            def token(name):
                return issue(tmp_path, name, operator=name == "operator", lifetime=3600)

            def directory(caller="operator"):
                return RegistryClient(http, url, bearer(token(caller)))

            async def register(card_url, caller="operator", **more):
                body = {"url": card_url, **more}
                return await directory(caller).request("POST", "/registry/foreign", dict, body)

            async def listed():
                return {each.name: each for each in (await directory().find(limit=100)).agents}

            def client(agent, caller="caller-a", **options):
                return Client(f"{url}/agents/{agent}", token=token(caller), **options)

            yield SimpleNamespace(
                url=url,
                http=http,
                token=token,
                directory=directory,
                register=register,
                listed=listed,
                client=client,
            )

    return run
