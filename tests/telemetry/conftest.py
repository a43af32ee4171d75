import os

import pytest

from tests.gateway.mesh import running_mesh
from tests.telemetry.office import clerk, manager


@pytest.fixture(scope="module", autouse=True)
def no_export_unless_asked():
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("OTEL_")]:
            patch.delenv(name)
        yield


@pytest.fixture(scope="module")
async def mesh(tmp_path_factory, no_export_unless_asked):
    """A closed mesh. `urls` has its agents' own addresses."""
    async with running_mesh(tmp_path_factory.mktemp("mesh"), auth=True) as started:
        started.urls = {each.name: (await started.add(each)).url for each in (manager(), clerk())}
        yield started
