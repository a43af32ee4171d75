import pytest

from tests.support.model_server import ModelServer


@pytest.fixture
async def server():
    async with ModelServer() as started:
        yield started
