"""Servers that misbehave, die, or never start."""

import asyncio
import json
import os
import signal
import sys
from pathlib import Path

import pytest

from moot.protocol.errors import UsageError
from moot.tools.types import ToolError
from tests.tools.servers import HERE, gone, opened, rough, until


async def pids(box):
    return (await box.call("pids", {})).data["pids"]


async def names(box):
    return [tool.name for tool in await box.tools()]


async def test_every_page_of_tools_is_read_and_changes_are_followed():
    async with opened({"s": rough()}) as box:
        assert len(await names(box)) == 7
        await box.call("grow", {})
        assert (await box.find("grown")).server == "s"


@pytest.mark.parametrize(
    ("keys", "offered"),
    [
        ({"tools": ["echo", "flood"]}, ["flood", "echo"]),
        ({"read_only": True}, ["pids", "echo"]),
        ({"read_only": True, "exclude": ["pids"]}, ["echo"]),
    ],
)
async def test_a_tool_that_is_not_offered_cannot_be_called(keys, offered):
    async with opened({"s": rough(**keys)}) as box:
        assert await names(box) == offered
        with pytest.raises(ToolError, match="unknown tool"):
            await box.call("s.die", {})


async def test_a_fixed_argument_is_hidden_and_cannot_be_overridden():
    async with opened({"s": rough(arguments={"folder": "."})}) as box:
        schema = (await box.find("echo")).input_schema
        assert (list(schema["properties"]), schema["required"]) == (["text"], ["text"])
        reply = await box.call("echo", {"text": "hi", "folder": "other"})
        assert reply.data == {"text": "hi", "folder": "."}
        assert (await box.call("grow", {})).data == {}


async def test_a_server_that_refuses_the_handshake_is_asked_for_its_version():
    async with opened({"s": rough("modern")}) as box:
        assert (await box.call("echo", {"text": "hi"})).data == {"text": "hi"}


async def test_a_name_that_two_servers_share_needs_the_servers():
    async with opened({"a": rough(), "b": rough()}) as box:
        with pytest.raises(ToolError, match=r"say a\.echo or b\.echo"):
            await box.find("echo")
        assert (await box.call("b.echo", {})).agent == "b"


async def test_a_server_gets_only_the_environment_it_is_given(monkeypatch, tmp_path):
    monkeypatch.setenv("GIVEN", "yes")
    monkeypatch.setenv("PATH", os.defpath)
    env = {"A": "${GIVEN}!", "B": "${ABSENT:-default}"}
    entry = rough(env=env, cwd=str(tmp_path), command=Path(sys.executable).name)
    async with opened({"s": entry}) as box:
        seen = (await box.call("environment", {})).data
    assert (seen["A"], seen["B"], seen["cwd"]) == ("yes!", "default", str(tmp_path.resolve()))
    assert "GIVEN" not in seen
    assert str(Path(sys.executable).parent) in seen["PATH"].split(os.pathsep)


async def test_a_server_that_dies_while_idle_is_restarted_unasked(caplog, tmp_path):
    starts = tmp_path / "starts"
    async with opened({"s": rough(env={"STARTS": str(starts)})}) as box:
        first = await pids(box)
        os.kill(first[0], signal.SIGKILL)
        await until(lambda: len(starts.read_text().split()) == 2)
        assert "killed by signal 9" in caplog.text
        assert set(await pids(box)).isdisjoint(first)
        await until(lambda: gone(*first))


async def test_a_server_that_hangs_is_restarted_and_one_that_was_only_slow_is_not(tmp_path):
    starts = tmp_path / "starts"
    async with opened({"s": rough(env={"STARTS": str(starts)})}, tool_timeout=0.5) as box:
        first = await pids(box)
        for recovers in (True, False):
            os.kill(first[0], signal.SIGSTOP)
            with pytest.raises(ToolError, match="tool_timeout"):
                await pids(box)
            if recovers:
                os.kill(first[0], signal.SIGCONT)
                assert await pids(box) == first
        await until(lambda: len(starts.read_text().split()) == 2)
        assert set(await pids(box)).isdisjoint(first)
        await until(lambda: gone(*first))


async def test_a_call_cut_off_gives_the_last_words_without_secrets(monkeypatch, caplog):
    caplog.set_level("DEBUG", "moot")
    monkeypatch.setenv("KEY", "hunter22")
    async with opened({"s": rough(env={"API_KEY": "${KEY}"})}) as box:
        with pytest.raises(ToolError, match=r"during die: it exited with code 1: .*with \*\*\*$"):
            await box.call("die", {})
        assert (await box.call("echo", {"text": "back"})).data == {"text": "back"}
    assert "out of luck" in caplog.text
    assert "hunter22" not in caplog.text


async def test_an_idempotent_call_that_was_cut_off_is_made_again(tmp_path):
    async with opened({"s": rough()}) as box:
        arguments = {"marker": str(tmp_path / "died")}
        assert (await box.call("die_once", arguments)).data == arguments


async def test_restarts_back_off_until_the_server_works_again(tmp_path, caplog):
    (needed := tmp_path / "database").touch()
    async with opened({"s": rough("only-if", str(needed))}) as box:
        needed.unlink()
        os.kill((await pids(box))[0], signal.SIGKILL)
        with pytest.raises(ToolError, match=r"is down: .*the database is missing"):
            await box.call("echo", {})
        await until(lambda: caplog.text.count("retrying") >= 3)
        needed.touch()
        await until(lambda: works(box))
    delays = [record.args[-1] for record in caplog.records if "retrying" in record.msg]
    assert delays[2] >= 2 * delays[0]


async def works(box):
    try:
        return await pids(box)
    except ToolError:
        return False


async def test_a_message_is_bounded():
    async with opened({"s": rough()}, max_body=50_000) as box:
        with pytest.raises(ToolError, match=r"more than max_body \(50000 bytes\)"):
            await box.call("flood", {})
        assert await pids(box)


@pytest.mark.parametrize(
    ("entry", "reason"),
    [
        ({"command": "no-such-server"}, "command 'no-such-server' not found; install it"),
        ({"command": "npx -y server"}, "put its arguments in a list"),
        ({"command": str(HERE / "rough.py")}, "is not executable"),
        (rough(cwd="no/such/folder"), "working directory no/such/folder does not exist"),
        (rough("only-if", "absent"), "exited with code 1: the database is missing$"),
        (rough(args=["-Sc", "import absent"]), "code 1: ModuleNotFoundError: .*'absent'$"),
        (rough(tools=["ecko"]), "tools: unknown tool 'ecko'; did you mean 'echo'"),
        (rough(arguments={"foldr": "."}), "unknown argument 'foldr'; did you mean 'folder'"),
        (rough(env={"A": "${NOT_SET_ANYWHERE}"}), "variable NOT_SET_ANYWHERE is not set"),
    ],
)
async def test_a_server_that_cannot_start_gets_one_line(entry, reason, caplog):
    with pytest.raises(UsageError, match=f"^MCP server 's'.*{reason}"):
        async with opened({"s": entry}):
            pass
    assert not caplog.records


async def test_a_server_that_never_answers_times_out():
    with pytest.raises(UsageError, match="no answer within idle_timeout"):
        async with opened({"s": rough(args=["-Sc", "input(); input()"])}, idle_timeout=0.1):
            pass


async def test_closing_ends_a_stubborn_server_and_its_child(monkeypatch):
    monkeypatch.setattr("moot.tools.process._GRACE", 0.2)
    async with opened({"s": rough("stubborn")}) as box:
        started = await pids(box)
    assert gone(started[0])
    await until(lambda: gone(*started))


OWNER = """
import json, sys, uvloop
from moot.settings import Settings
from moot.tools.toolbox import Toolbox

async def main():
    await Toolbox({}, Settings()).start()
    assert "mcp" not in sys.modules
    box = Toolbox({"s": json.loads(sys.argv[1])}, Settings())
    await box.start()
    print((await box.call("pids", {})).data["pids"], flush=True)
    input()

uvloop.run(main())
"""


async def test_no_child_outlives_an_owner_that_is_killed():
    command = [sys.executable, "-c", OWNER, json.dumps(rough("stubborn"))]
    pipe = asyncio.subprocess.PIPE
    owner = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe)
    started = json.loads(await owner.stdout.readline())
    assert not gone(started[0])
    owner.kill()
    await owner.wait()
    await until(lambda: gone(*started))
