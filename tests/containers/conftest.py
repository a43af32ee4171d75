import os
import shutil
import socket
from pathlib import Path

import pytest

from tests.containers.commands import run


@pytest.fixture(scope="session")
def image():
    """Moot's image, which `make containers` builds first."""
    return os.environ.get("MOOT_TEST_IMAGE") or pytest.skip("`make containers` runs this")


@pytest.fixture(scope="module")
def name(image):
    """A name for the module's project and its image, which is removed afterwards."""
    name = f"moot-test-{os.urandom(4).hex()}"
    yield name
    built = run("docker", "images", "-aq", f"--filter=label=moot-test={name}").split()
    if built:
        run("docker", "rmi", "--force", *dict.fromkeys(built), check=False)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A copy of the mesh, on ports that are free, with a secret that no image may have."""
    folder = shutil.copytree(Path(__file__).with_name("mesh"), tmp_path_factory.mktemp("a") / "m")
    with (
        socket.create_server(("127.0.0.1", 0)) as http,
        socket.create_server(("127.0.0.1", 0)) as grpc,
        (folder / "moot.toml").open("a") as file,
    ):
        ports = http.getsockname()[1], grpc.getsockname()[1]
        file.write("\n[settings]\nport = {}\ngrpc_port = {}\n".format(*ports))
    (folder / ".env").write_text("PASSWORD=secret\n")
    return folder
