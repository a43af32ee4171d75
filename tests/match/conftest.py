import pytest

from moot.match.embedder import load
from moot.protocol.errors import UsageError
from moot.settings import LIGHT_MODEL


@pytest.fixture(scope="session")
def embedder(tmp_path_factory):
    try:
        return load(LIGHT_MODEL, tmp_path_factory.mktemp("vectors"))
    except UsageError as error:
        pytest.skip(str(error))
