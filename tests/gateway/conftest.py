import pytest

from tests.gateway.mesh import payroll, running_mesh, travel, weather


@pytest.fixture(scope="package")
async def mesh(tmp_path_factory):
    """A closed mesh of three agents, for tests that add none."""
    folder = tmp_path_factory.mktemp("mesh")
    async with running_mesh(folder, weather(), travel(), payroll(), auth=True) as running:
        yield running
