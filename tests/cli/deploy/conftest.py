import io
import os
from contextlib import redirect_stderr, redirect_stdout

import pytest

from moot_cli.main import build
from tests.cli.deploy.hosts import Network


@pytest.fixture
def network(tmp_path):
    with Network(tmp_path) as made:
        yield made.open()


@pytest.fixture
def deploy(monkeypatch):
    """`moot deploy` in this process. Gives all that it printed."""
    for name in [name for name in os.environ if name.startswith("MOOT_")]:
        if name != "MOOT_TEST_POSTGRES":
            monkeypatch.delenv(name)

    def run(*arguments):
        with redirect_stdout(io.StringIO()) as said, redirect_stderr(said):
            build("deploy").main(["deploy", *map(str, arguments)], standalone_mode=False)
        return said.getvalue()

    return run
