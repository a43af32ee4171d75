from moot.testing import serve
from moot_cli import loader
from tests.support.services import ROOT


async def test_the_assistant_recalls_a_preference_after_a_restart_and_only_for_its_user(tmp_path):
    agent = loader.from_python("examples/assistant.py", ROOT)
    settings = {"state": str(tmp_path), "search_model": "none", "user": "ana"}
    async with serve(agent, **settings) as ana:
        await ana.send("I prefer a window seat")
        await ana.send("My dog is called Rex")
    async with serve(agent, **settings) as ana:
        assert (await ana.send("Which seat do I like?")).text.endswith("I prefer a window seat")
        bo = ana.as_user("bo")
        assert (await bo.send("Which seat do I like?")).text == "You have told me nothing yet."
        await bo.send("I am afraid of flying")
        assert (await bo.send("I prefer a window seat?")).text.endswith("I am afraid of flying")
