import pytest

from tests.server.bindings.stub import serving


@pytest.fixture(scope="module")
async def served():
    async with serving(max_body=100_000, max_nesting=20) as pipeline:
        yield pipeline


@pytest.fixture
def pipeline(served):
    served.reset()
    return served
