"""A moot.toml's paths start at its folder, wherever the command is run."""

import pytest

from tests.cli.command import background, moot, up

MESH = """
[agents.teller]
command = ["sh", "-c", "echo $0 $WORD", "${file:word.txt}"]
env = { WORD = "${file:word.txt}" }
settings = { store = "sqlite:///teller.db" }
"""


@pytest.fixture
def mesh(tmp_path):
    (folder := tmp_path / "mesh").mkdir()
    (folder / "moot.toml").write_text(MESH)
    (folder / "word.txt").write_text("sesame")
    return folder


def stores(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*.db")}


def test_up(tmp_path, mesh):
    with up(tmp_path, "mesh/moot.toml"):
        assert moot(tmp_path, "send", "-a", "teller", "tell").stdout == "sesame sesame\n"
    assert stores(tmp_path) == {".moot/data/gateway.db", "mesh/teller.db"}


@pytest.mark.parametrize(
    ("flags", "store"), [((), "mesh/teller.db"), (("--store", "sqlite:///own.db"), "own.db")]
)
def test_serve(tmp_path, mesh, flags, store):
    with background(tmp_path, "serve", "mesh/moot.toml:teller", "--port", "0", *flags) as service:
        service.wait_for("is listening")
        assert moot(tmp_path, "send", "-a", "teller", "tell").stdout == "sesame sesame\n"
    assert stores(tmp_path) == {store}


def test_gateway(tmp_path, mesh):
    (mesh / "moot.toml").write_text('[settings]\nstore = "sqlite:///hub.db"')
    with background(tmp_path, "gateway", "--config", "mesh/moot.toml", "--port", "0") as service:
        service.wait_for("is listening")
        assert (tmp_path / ".moot/run/gateway.json").exists()
    assert stores(tmp_path) == {"mesh/hub.db"}


def test_deploy(tmp_path, mesh):
    done = moot(tmp_path, "deploy", "compose", "mesh")
    assert (done.returncode, done.stderr) == (0, "")
