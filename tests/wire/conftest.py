import pytest

from tests.wire.stub import serving


@pytest.fixture(scope="module")
async def served():
    async with serving(max_body=100_000, max_nesting=20) as front:
        yield front


@pytest.fixture
def front(served):
    served.reset()
    return served
