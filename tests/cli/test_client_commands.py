"""The client commands, against one mesh. They run in this process, which saves their imports."""

import io
import json
import os
import shutil
import socket
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from subprocess import CompletedProcess
from threading import Thread

import httpx
import pytest

from moot_cli.main import main
from tests.cli.command import background, refusal, until, up, url_of

MESH = 'settings.grace = 0\n[agents.helper]\nrun = "helper.py"\n'
MESH += 'env = { MOOD = "${UNSET_MOOD:-calm}" }\n'


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    folder = tmp_path_factory.mktemp("client")
    (folder / "project").mkdir()
    shutil.copy(Path(__file__).with_name("helper_agent.py"), folder / "project" / "helper.py")
    (folder / "project" / "moot.toml").write_text(MESH, encoding="utf-8-sig", newline="\r\n")
    with up(folder, "project/moot.toml") as running:
        yield running


@pytest.fixture
def moot(mesh, monkeypatch, capsys):
    monkeypatch.chdir(mesh.folder)
    for name in [name for name in os.environ if name.startswith("MOOT_")]:
        monkeypatch.delenv(name)

    def run(*arguments, stdin=""):
        monkeypatch.setattr(sys, "argv", ["moot", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        with pytest.raises(SystemExit) as exit:
            main()
        return CompletedProcess(arguments, exit.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def send(moot):
    return lambda skill, *rest, **more: moot(
        "send", "-a", "helper", "--skill", skill, *rest, **more
    )


@pytest.fixture
def gateway(moot):
    return json.loads(moot("status", "-o", "json").stdout)[0]["url"]


def test_agents_are_listed_under_their_entry_name_with_their_text_inert(moot):
    assert "Helps with \\x1b[31m[bold]anything[/bold]." in moot("agents").stdout
    [listed] = json.loads(moot("agents", "-o", "json").stdout)
    assert (listed["name"], listed["verified"]) == ("helper", True)


def test_search_names_the_agent_and_skill(moot):
    assert moot("search", "echo", "words").stdout.splitlines()[1].split()[:2] == ["helper", "echo"]


def test_the_result_goes_to_stdout_and_progress_to_stderr(send):
    done = send("echo", "-", stdin="héllo \x1b]0;title\x07 [red]世界\n")
    assert (done.returncode, done.stdout) == (0, "héllo \\x1b]0;title\\x07 [red]世界\n")
    assert done.stderr == "· echoing\n"


def test_with_no_agent_named_the_router_chooses(moot):
    assert moot("send", "echo these words back to me").stdout == "echo these words back to me\n"


def test_json_is_the_final_task_and_jsonl_each_event(send):
    text = "a\u2028b\x9b"
    task = json.loads(send("echo", text, "-o", "json").stdout)
    assert task["status"]["state"] == "TASK_STATE_COMPLETED"
    assert task["artifacts"][0]["parts"][0]["text"] == text
    events = [json.loads(line) for line in send("echo", text, "-o", "jsonl").stdout.splitlines()]
    assert list(events[0]) == ["task"]
    assert events[-1]["statusUpdate"]["status"]["state"] == "TASK_STATE_COMPLETED"


def test_options_are_variables_too(moot, monkeypatch):
    for name, value in {"AGENT": "helper", "SKILL": "echo", "OUTPUT": "json"}.items():
        monkeypatch.setenv(f"MOOT_{name}", value)
    assert json.loads(moot("send", "hi").stdout)["artifacts"][0]["parts"][0]["text"] == "hi"


def test_data_and_files_reach_an_agent_that_runs_in_its_own_folder(send, mesh, tmp_path):
    (tmp_path / "a.bin").write_bytes(b"\x00\r\n")
    done = send("inspect", "--data", '{"big": 9007199254740993}', "--file", tmp_path / "a.bin")
    assert json.loads(done.stdout) == {
        "data": {"big": 9007199254740993},
        "files": {"a.bin": "000d0a"},
        "cwd": str(mesh.folder / "project"),
        "mood": "calm",
    }


def test_a_question_comes_with_the_command_that_answers_it(moot, send):
    asked = send("order", "coffee")
    assert (asked.returncode, asked.stdout) == (0, "Welcome.\nWhich size?\n")
    command = asked.stderr.partition(": moot ")[2].split()[:-1]
    assert moot(*command, "large").stdout == "One large after 0 messages.\n"


def test_chat_answers_in_place_and_keeps_the_conversation(moot):
    lines = "coffee\nsmall\ntea\nlarge\n/new\nwater\ntiny\n"
    done = moot("chat", "-a", "helper", "--skill", "order", stdin=lines)
    first, second, third = (line.split() for line in done.stdout.splitlines() if "One" in line)
    assert [first[1], second[1], third[1]] == ["small", "large", "tiny"]
    assert int(second[3]) > int(first[3]) == int(third[3])


@pytest.mark.parametrize(("text", "code"), [("fail", 6), ("reject", 7)])
def test_a_bad_end_sets_the_exit_code(send, text, code):
    assert "not today" in refusal(send("refuse", text), code)


def test_saved_files_stay_in_the_folder_and_overwrite_nothing(send, tmp_path):
    assert "--save" in send("export", "go").stderr
    for _ in range(2):
        send("export", "go", "--save", tmp_path / "out")
    saved = {path.name: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    assert saved == {"profile": b"\x00\xff", "profile-2": b"\x00\xff"}
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_a_task_is_handed_over_listed_and_canceled(moot, send):
    task_id = send("linger", "never", "--no-wait").stdout.strip()
    assert "no result within 0.3 s" in moot("task", "subscribe", task_id, "--timeout", ".3").stderr
    assert task_id in moot("task", "list").stdout
    assert moot("task", "cancel", task_id).stdout == f"Task {task_id}: canceled\n"
    assert moot("task", "get", task_id).returncode == 8
    assert moot("task", "subscribe", task_id).returncode == 8


def test_a_time_out_exits_5(send):
    done = send("linger", "never", "--timeout", "0.3s")
    assert (done.returncode, done.stderr.splitlines()[-1]) == (5, "moot: no result within 0.3 s")


def test_output_is_streamed_before_the_task_ends(mesh, tmp_path):
    signal = tmp_path / "go"
    with background(mesh.folder, "send", "-a", "helper", "--skill", "linger", signal) as sending:
        sending.wait_for("first half")
        signal.touch()
        assert sending.process.wait(60) == 0
        assert sending.output == "first half, second half\n"


def test_the_mesh_wants_a_token_and_keeps_callers_apart(moot, send, gateway):
    request = {"jsonrpc": "2.0", "id": 1, "method": "ListTasks", "params": {}}
    for row in json.loads(moot("status", "-o", "json").stdout):
        reply = httpx.post(f"{row['url']}/rpc", json=request, headers={"a2a-version": "1.0"})
        assert reply.status_code == 401
    [token] = moot("token", "reader", "--expires", "5m").stdout.splitlines()
    task_id = json.loads(send("echo", "mine", "-o", "json").stdout)["id"]
    remote = ("--state", "elsewhere", "--gateway", gateway)
    assert send("echo", "hi", "--token", token, *remote).stdout == "hi\n"
    assert "not found" in refusal(moot("task", "get", task_id, "--token", token, *remote), 1)
    assert "--token" in refusal(send("echo", "hi", *remote), 1)
    # A token that the agent is hidden from must not make it seem stopped.
    narrow = moot("token", "reader", "--scope", "other").stdout.strip()
    assert "unknown agent" in refusal(send("echo", "hi", "--token", narrow), 1)


@pytest.mark.parametrize("option", ["-a", "--gateway"])
def test_the_operator_token_goes_to_no_other_address(moot, option):
    seen = []

    class Recorder(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(self.headers.get("authorization"))
            self.send_error(404)

    with HTTPServer(("127.0.0.1", 0), Recorder) as server:
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        moot("send", option, f"http://127.0.0.1:{server.server_port}", "hi")
        server.shutdown()
    assert set(seen) == {None}


def test_mistakes_get_one_line(moot, send):
    assert "did you mean 'helper'" in refusal(moot("send", "-a", "helpr", "hi"), 1)
    assert "nothing to send" in refusal(send("echo"))
    assert "--data, line 1, column 2" in refusal(send("echo", "--data", "{a: 1}"))
    assert "absent.txt" in refusal(send("echo", "--file", "absent.txt"))
    assert "moot up" in refusal(moot("agents", "--state", "elsewhere"), 3)
    assert "http://" in refusal(moot("agents", "--gateway", "localhost:1"))
    with socket.socket() as unheard:
        url = url_of(unheard)
        assert url in refusal(moot("send", "-a", url, "hi"), 3)


def test_beside_an_agent_with_no_gateway_the_advice_is_to_name_it(moot, mesh, tmp_path):
    (tmp_path / "run").mkdir()
    shutil.copy(mesh.folder / ".moot" / "run" / "helper.json", tmp_path / "run")
    assert "moot send -a helper" in refusal(moot("send", "hi", "--state", tmp_path), 3)


def test_logs_are_kept_by_service_and_can_be_followed(moot, send, mesh):
    with background(mesh.folder, "logs", "-f", "-n", "0", "helper") as following:
        until(lambda: send("inspect", "x") and "inspecting" in following.output)
    assert "helper | inspecting \\x1b[2J\n" in moot("logs", "helper").stdout
    assert "inspecting" not in moot("logs", "gateway").stdout
    assert "helper  | inspecting \\x1b[2J\n" in mesh.output
