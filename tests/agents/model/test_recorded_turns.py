"""Tasks that the first release left waiting for an approval, three turns into a tool loop."""

import json
from pathlib import Path

import pytest

from moot.testing import serve
from tests.agents.model import office
from tests.agents.model.cashier import cashier
from tests.agents.model.talking import result
from tests.store.test_format1 import insert, restore
from tests.support.model_server import results

SAMPLE = json.loads(Path(__file__).with_name("waiting.json").read_text())


@pytest.mark.parametrize(("skill", "answer"), [("chat", "Paid."), ("count", {"n": 3})])
async def test_no_recorded_turn_is_asked_for_again(server, office_url, tmp_path, skill, answer):
    store = f"sqlite:///{tmp_path}/store.db"
    await restore(store)
    for table, rows in SAMPLE["rows"].items():
        await insert(store, table, rows)
    server.script = [answer]
    async with serve(cashier(server.url, office_url), store=store) as client:
        reply = await client.send("yes", task_id=SAMPLE["tasks"][skill])
    if skill == "chat":
        assert result(reply).split() == ["Checking", "é.", "Paid."]
    else:
        assert reply.data == answer
    assert office.seen[f"old {skill}"] == ["paid"]
    (request,) = server.requests
    assert results(request)[::2] == ["3", f"paid old {skill}"]
    first = next(message for message in request["messages"] if message.get("tool_calls"))
    assert first["reasoning_content"] == "Hm."
    assert first["tool_calls"][0]["extra_content"] == {"google": {"thought_signature": "c2lnbmVk"}}
