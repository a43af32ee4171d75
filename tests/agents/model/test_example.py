import shutil

from moot.testing import serve
from moot_cli import config, loader
from tests.agents.model.talking import answer, question, result
from tests.support.model_server import Calls, results
from tests.support.services import ROOT


async def test_the_planner(server, tmp_path, monkeypatch):
    folder = shutil.copytree(ROOT / "examples" / "model", tmp_path / "model")
    monkeypatch.setenv("MODEL_URL", server.url)
    server.script = [
        Calls(("add_item", {"item": "milk"}), ("add_item", {"item": "tea"})),
        Calls(("remove_item", {"item": "milk"})),
        Calls(("list_items", {})),
        lambda body: f"Left: {results(body)[-1]}",
    ]
    async with serve(loader.from_config(config.read(folder / "moot.toml"), "planner")) as client:
        reply = await client.send("Add milk and tea. No, not milk.")
        assert question(reply).startswith('Allow remove_item with {"item":"milk"}?')
        assert result(await answer(client, reply, "yes")) == "Left: tea"
    assert server.requests[0]["model"] == "local"
