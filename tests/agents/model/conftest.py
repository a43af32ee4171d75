import pytest

from tests.agents.model.office import over_http
from tests.agents.model.provider_server import ProviderServer


@pytest.fixture
async def server():
    async with ProviderServer() as started:
        yield started


@pytest.fixture(scope="session")
async def office_url():
    async with over_http() as url:
        yield url
