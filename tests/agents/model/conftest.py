import pytest

from tests.agents.model.office import over_http
from tests.support.model_server import ModelServer


@pytest.fixture
async def server():
    async with ModelServer() as started:
        yield started


@pytest.fixture(scope="session")
async def office_url():
    async with over_http() as url:
        yield url
