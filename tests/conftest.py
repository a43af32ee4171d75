import gc
import os
import ssl
from pathlib import Path

import pytest

from tests.support import postgres as pg
from tests.support.services import Services


def pytest_configure(config):
    if config.option.markexpr == "not interop":  # Other languages' tools need the bundle.
        _look_up_authorities_lazily()


def _look_up_authorities_lazily():
    """Each HTTP client parses the whole CA bundle, but reads the same CAs' folder only on need."""
    paths = ssl.get_default_verify_paths()
    if not paths.capath or not any((folder := Path(paths.capath).resolve()).glob("*.0")):
        return
    if not paths.cafile or Path(paths.cafile).resolve().parent == folder:
        os.environ.update(SSL_CERT_FILE="", SSL_CERT_DIR=paths.capath)
        os.environ["HF_HUB_DISABLE_XET"] = "1"  # Python's TLS then fetches the search model.


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if {"browser", "network"} & set(item.fixturenames):
            item.add_marker(pytest.mark.interop)


@pytest.hookimpl(tryfirst=True)
def pytest_collection():
    gc.disable()


def pytest_collection_finish():
    """Collecting imports every library, and the garbage collector need not look at those again."""
    gc.freeze()
    gc.set_threshold(20_000, 10, 10)
    gc.enable()


@pytest.fixture
def services(tmp_path):
    with Services(tmp_path) as started:
        yield started


@pytest.fixture(scope="module")
def shared_services(tmp_path_factory):
    with Services(tmp_path_factory.mktemp("services")) as started:
        yield started


def _without_postgres(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(str(reason))


@pytest.fixture(scope="session")
def postgres_server():
    try:
        with pg.any_server() as url:
            yield url
    except pg.NoPostgres as reason:
        _without_postgres(reason)


@pytest.fixture
async def postgres(postgres_server):
    """The URL of an empty database."""
    name, url = await pg.new_database(postgres_server)
    yield url
    await pg.run_sql(postgres_server, f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture
def own_postgres():
    """A server that the test may crash and start again."""
    try:
        with pg.local_server() as server:
            yield server
    except pg.NoPostgres as reason:
        _without_postgres(reason)


@pytest.fixture(params=["sqlite", "postgres"])
def store_url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path / 'store.db'}"
    return request.getfixturevalue("postgres")
