import asyncio
import gzip
import json
import logging
import re
from pathlib import Path

import pytest

from moot import Part, TaskState
from moot.protocol.errors import UsageError
from moot.protocol.extensions import BUDGET
from moot.testing import serve
from moot_agents import from_entry
from tests.agents.adapters.helpers import FAMILY, PROGRAM, all_end, ended, first_output

HERE = Path(PROGRAM[-1]).parent
SECRET = "sk-not-a-real-key"


def agent(command=PROGRAM, **entry):
    return from_entry("program", {"command": command, **entry}, HERE)


@pytest.fixture(scope="module")
async def text():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MOOT_TOKEN", "for-moot-alone")
        patch.setenv("SERVICE_KEY", SECRET)
        for name in ("PGPASSWORD", "PGUSER", "POSTGRES_PASSWORD", "APP_DATABASE_URL"):
            patch.setenv(name, "for-the-store")
        patch.setenv("LEDGER", "postgresql://moot:for-the-store@localhost/moot")
        built = agent(max_output=200_000, env={"PGHOST": "${SERVICE_KEY}", "MOOT_STORE": "x"})
    async with serve(built) as client:
        yield client


@pytest.fixture(scope="module")
async def lines():
    async with serve(agent([*PROGRAM, "jsonl"], format="jsonl"), max_tokens=100) as client:
        yield client


async def test_no_shell_reads_the_arguments_or_the_text():
    words = "$(echo no) ; * `x` ✓"
    async with serve(agent(["echo", "$HOME", "*", "; true"])) as echo, serve(agent(["cat"])) as cat:
        assert (await echo.send("x" * 2_000_000)).text == "$HOME * ; true\n"  # and never reads
        assert (await cat.send(words)).text == words
        assert (await cat.send("é" * 1_000_000)).text == "é" * 1_000_000  # fills both pipes
        mixed = [Part(text="a"), Part(data={"b": 1}), Part(bytes=b"c")]
        assert (await cat.send(mixed)).text == 'a\n{"b":1}\nc'


async def test_output_streams_and_a_character_may_be_split_between_reads(text, tmp_path):
    code = f"""
import os, time
os.write(1, b"caf\\xc3")
while not os.path.exists({str(tmp_path / "go")!r}): time.sleep(0.01)
os.write(1, b"\\xa9")
"""
    task_id, first = await first_output(text, code)
    assert first == "caf"
    (tmp_path / "go").touch()
    assert (await ended(text, task_id)).artifacts[0].text == "café"


async def test_output_that_is_not_utf_8_is_a_file_byte_for_byte(text, tmp_path):
    async with serve(agent(["gzip"])) as client:
        (file,) = (await client.send("pack me")).parts
    assert gzip.decompress(file.bytes) == b"pack me"
    for written in (r'b"\xef\xbb\xbf" + b"a" * 150_000 + b"\xe9"', r'b"cut \xe2\x82"'):
        (file,) = (await text.send(f"sys.stdout.buffer.write({written})")).parts
        assert (file.bytes, file.media_type) == (eval(written), "application/octet-stream")
    assert (await text.send(r"print('\ufeffmarked')")).text == "marked\n"

    code = f"""
import os, time
os.write(1, b"%PDF")
while not os.path.exists({str(tmp_path / "go")!r}): time.sleep(0.01)
os.write(1, b"\\xff")
"""
    task_id, _ = await first_output(text, code)
    (tmp_path / "go").touch()
    assert (await ended(text, task_id)).artifacts[-1].parts[0].bytes == b"%PDF\xff"


async def test_half_an_emoji_in_a_line_is_replaced(lines):
    reply = await lines.send(r"print(json.dumps({'text': 'a\ud83d', 'data': {'\udc00': '😀'}}))")
    assert (reply.text, reply.data) == ("a�", {"�": "😀"})


async def test_endless_output_is_cut_at_the_limit(text):
    reply = await text.send("while True: print('x' * 999)")
    assert (reply.state, reply.text) == (
        TaskState.FAILED,
        "The program wrote more than max_output (200000 bytes)",
    )
    assert len((await text.get(reply.task_id)).artifacts[0].text) == 200_000


async def test_a_failure_names_the_status_and_logs_the_rest_without_secrets(text, caplog):
    code = """
import os
print("so far")
print("noise\\n" * 100_000, "bad key", os.environ["SERVICE_KEY"], file=sys.stderr)
sys.exit(3)
"""
    with caplog.at_level(logging.ERROR, "moot"):
        reply = await text.send(code)
    found = re.fullmatch(r"The program exited with status 3 \((log id \w+)\)", reply.text)
    assert found and reply.state is TaskState.FAILED
    assert found[1] in caplog.text and "bad key ***" in caplog.text and SECRET not in caplog.text
    assert (await text.get(reply.task_id)).artifacts[0].text == "so far\n"
    killed = await text.send("import os; os.kill(os.getpid(), 9)")
    assert killed.text.startswith("The program was ended by signal SIGKILL")


async def test_moots_own_variables_and_database_credentials_are_withheld(text):
    env = json.loads((await text.send("import os; say(**os.environ)")).text)
    assert env["SERVICE_KEY"] == env["PGHOST"] == SECRET
    assert "for-the-store" not in json.dumps(env)
    assert not [name for name in env if name.startswith("MOOT_")]


async def test_cancel_and_the_deadline_end_the_whole_group(text, monkeypatch):
    monkeypatch.setattr("moot.tools.process._GRACE", 0.1)

    async def cancel():
        task_id, pids = await first_output(text, FAMILY)
        assert (await text.cancel(task_id)).status.state is TaskState.CANCELED
        await all_end(pids)

    async def outlast(seconds=0.5):
        slow = agent(["sh", "-c", "sleep 170 & echo $$ $!; wait"])
        async with serve(slow, deadline=seconds) as client:
            reply = await client.send("go")
            assert reply.text == f"The deadline ({seconds:g} s) was reached"
            printed = (await client.get(reply.task_id)).artifacts
            # On a busy machine the deadline can come before the program has started.
            await (all_end(printed[0].text) if printed else outlast(seconds * 4))

    await asyncio.gather(cancel(), outlast())


async def test_a_program_that_leaves_a_child_behind_still_finishes(text):
    reply = await text.send(
        "import os, time\nif pid := os.fork(): print(pid)\nelse: time.sleep(170)"
    )
    assert reply.state is TaskState.COMPLETED
    await all_end(reply.text)


async def test_json_lines(lines):
    code = """
print("a library's banner")
say(status="thinking")
say(text="one\\u2028")
sys.stdout.write('{"text": "two", "tokens": 7}\\r\\n\\n')
say(data={"n": 1}, name="figures")
sys.stdout.write(json.dumps({"parts": [{"raw": "AAE=", "filename": "a.bin"}]}))
"""
    events = [event async for event in lines.stream(code)]
    assert "thinking" in [e.status.message.text for e in events if e.status and e.status.message]
    task = await lines.get(events[0].task.id)
    result, figures, file = task.artifacts
    assert result.text == "one\u2028two"
    assert (figures.name, figures.parts[0].data) == ("figures", {"n": 1})
    assert (file.parts[0].filename, file.parts[0].bytes) == ("a.bin", b"\0\1")
    assert task.metadata[BUDGET]["tokens"] == 7


async def test_the_request_holds_the_conversation(lines):
    first = await lines.send("say(text='hello')")
    parts = [Part(text="say(data=request)"), Part(data=[1]), Part(bytes=b"\0", filename="f")]
    second = await lines.send(parts, context_id=first.context_id)
    request = second.data
    assert [(each["role"], each["text"]) for each in request["history"]] == [
        ("user", "say(text='hello')"),
        ("agent", "hello"),
    ]
    assert (request["data"], request["files"]) == ([1], [{"raw": "AA==", "filename": "f"}])
    assert (request["task_id"], request["user"]) == (second.task_id, "anonymous")


@pytest.mark.parametrize(
    ("code", "state", "reason"),
    [
        ("say(fail='no stock')", "failed", "no stock"),
        ("say(reject='not mine')", "rejected", "not mine"),
        ("say(text='a'); say(txet='b')", "failed", "Line 2 of the program's output is not valid"),
        ("print('{oops')", "failed", "Line 1 of the program's output is not valid"),
        ("say(ask='')", "failed", "Line 1 of the program's output is not valid"),
        ("print('just text')", "failed", "The program wrote no JSON line"),
        ("say(ask='a'); say(ask='b')", "failed", "The program asked twice"),
        ("say(ask='a'); sys.exit(1)", "failed", "The program exited with status 1"),
        ("say(ask='Sign in', auth=True)", "auth-required", "Sign in"),
        ("while True: say(tokens=30)", "failed", "The tokens limit (100) was reached"),
    ],
)
async def test_how_a_run_can_end(lines, code, state, reason):
    reply = await lines.send(code)
    assert reply.state.label == state and reply.text.startswith(reason)


@pytest.mark.parametrize(
    ("entry", "problem"),
    [
        ({"command": ["no-such-program"]}, "command 'no-such-program' not found"),
        ({"command": ["./program.py"]}, "is not executable"),
        ({"command": ["wc -w"]}, "put its arguments in a list"),
        ({"command": "wc -w"}, "no shell splits them"),
        ({"command": "wc", "args": ["-w"]}, "no shell splits them"),
        ({"command": []}, "command: expected"),
        ({"command": [""]}, "not found"),
        ({"command": ["cat", "a\0"]}, "NUL"),
        ({"command": ["cat", "${NOT_SET_ANYWHERE}"]}, "NOT_SET_ANYWHERE is not set"),
        ({"command": ["cat"], "cwd": "nowhere"}, "there is no folder"),
        ({"command": ["cat"], "format": "json"}, "did you mean 'jsonl'"),
        ({"command": ["cat"], "resum": True}, "did you mean 'resume'"),
    ],
)
def test_a_bad_entry_is_refused_at_start(entry, problem):
    with pytest.raises(UsageError, match=rf"^agents\.x: .*{re.escape(problem)}"):
        from_entry("x", entry, HERE)


async def test_a_card_files_skills_all_go_to_the_program(tmp_path):
    skills = [{"id": name, "name": name, "description": name, "tags": [name]} for name in "ab"]
    card = tmp_path / "card.json"
    card.write_text(json.dumps({"name": "two", "description": "Two skills.", "skills": skills}))
    async with serve(agent([*PROGRAM, "jsonl"], format="jsonl", card=str(card))) as client:
        assert (await client.send("say(text=request['skill'])", skill="b")).text == "b"
