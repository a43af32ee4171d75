"""`moot eval`, run in this process, which saves its imports."""

import json
import os
import re
import shutil
import sys
from pathlib import Path
from subprocess import CompletedProcess
from xml.etree import ElementTree

import pytest

from moot.testing import read_cases
from moot_cli.main import main
from tests.cli.command import background, refusal, up

GUIDE = (Path(__file__).parents[2] / "docs" / "guides" / "evaluation.md").read_text()
MESH = '[agents.shop]\nrun = "shop.py"\n[agents.till]\nrun = "shop.py:till"\n'
CASES = """\
# Ours.
cases:
- name: echoes
  send: echo these words back to me
  expect: {agent: shop, skill: echo, contains: words, rubric: echo}
- name: orders
  turns:
  - send: order a coffee
  - send: small
    expect: {data: {size: small}}
"""
STUCK = """\
import threading
from moot.testing import fake_agent
agent = fake_agent("stuck", lambda ctx: print("began", flush=True) or threading.Event().wait())
"""


@pytest.fixture
def moot(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("moot.runtime.skills._cut_off", {})  # The command would end this process.
    for name in [name for name in os.environ if name.startswith("MOOT_")]:
        monkeypatch.delenv(name)
    shutil.copy(Path(__file__).with_name("shop.py"), tmp_path)
    Path("moot.toml").write_text("settings.grace = 0\n" + MESH)
    Path("cases.yaml").write_text(CASES)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["moot", *arguments])
        with pytest.raises(SystemExit) as exit:
            main()
        return CompletedProcess(arguments, exit.value.code, *capsys.readouterr())

    return run


def test_the_guide(moot, tmp_path):
    moot("init", "new")
    cases = re.search(r"```yaml\n(.*?)```", GUIDE, re.DOTALL)[1]
    Path("cases.yaml").write_text(cases)
    done = moot("eval", "cases.yaml", "-a", "new/greeter.py")
    assert done.returncode == 0 and "[2/2] pass" in done.stderr
    assert done.stdout.splitlines()[-1].startswith("2 of 2 cases passed")


def test_a_regression_fails_the_run_and_keeps_the_baseline(moot, monkeypatch):
    command = ["eval", "cases.yaml", "-a", "moot.toml:shop", "-a", "shop.py:till"]
    command += ["--judge", "shop.py:judge"]
    first = moot(*command, "--save", "runs/base.json", "--repeat", "2", "-o", "json")
    saved = Path("runs/base.json").read_text()
    assert first.returncode == 0 and json.loads(first.stdout) == json.loads(saved)
    figures = [(each["passes"], each["tokens"]) for each in json.loads(saved)["cases"]]
    assert figures == [(2, 0), (2, 15)]
    monkeypatch.setenv("SHOP_BROKEN", "\x1b[2J<\x01")
    files = ["--baseline", "runs/base.json", "--save", "runs/base.json", "--junit", "out.xml"]
    second = moot(*command, *files)
    assert second.returncode == 1 and Path("runs/base.json").read_text() == saved
    assert re.search(r"fail \(regressed\) +0/1 +2/2 .* echoes", second.stdout)
    assert "cases.yaml, line 3: echoes" in second.stdout and "\x1b" not in second.stdout
    assert "The agents used 15 tokens and cost 0.012." in second.stdout
    assert "words" in ElementTree.parse("out.xml").find(".//failure").text


def test_mistakes_are_found_before_anything_is_sent(moot):
    assert "line 3: judge: a rubric needs" in refusal(moot("eval", "cases.yaml"))
    command = "eval", "cases.yaml", "--judge", "j"
    assert "no case in" in refusal(moot(*command, "--only", "zzz"))
    assert "is not a run" in refusal(moot(*command, "--baseline", "cases.yaml"))
    assert "another use" in refusal(moot(*command, "--junit", "cases.yaml"))
    assert "more than 0s" in refusal(moot(*command, "--timeout", "0"))
    assert "no mesh is running" in refusal(moot(*command), 3)


def test_sigterm_interrupts_a_run_even_if_its_handler_is_stuck(tmp_path):
    (tmp_path / "stuck.py").write_text(STUCK)
    (tmp_path / "cases.yaml").write_text("cases: [{name: a, send: a, expect: {text: a}}]")
    with background(tmp_path, "eval", "cases.yaml", "-a", "stuck.py") as command:
        command.wait_for("began")
        command.process.terminate()
        assert command.process.wait(60) == 130


@pytest.mark.interop  # It starts a mesh.
def test_real_tasks_become_cases_that_pass_in_the_mesh(moot, tmp_path):
    def send(*arguments):
        sent = json.loads(moot("send", *arguments, "-o", "json").stdout)
        return sent.get("task", sent)["id"]

    Path("a.bin").write_bytes(content := b"\0\xff" * 200_000)  # This is stored, and linked to.
    with up(tmp_path):
        routed = send("order a coffee")
        send("no", "--task", routed)
        token = moot("token", "ann").stdout.strip()
        direct = send("read", "-a", "shop", "--skill", "other", "--file", "a.bin", "--token", token)
        talk = "-a", "shop", "--context", "talk", "--skill"
        send("mine", *talk, "echo")
        send("1.10", *talk, "echo", "--token", token)
        recalling = send("recall", *talk, "other", "--token", token)
        send("later", *talk, "echo", "--token", token)
        for task_id in (routed, direct, direct, recalling):
            added = moot("eval", "add", task_id)
            assert added.returncode == 0, added.stderr
        assert "already has" in refusal(moot("eval", "add", direct, "--name", "read"))
        assert refusal(moot("eval", "add", "absent"), 1)
        done = moot("eval", "cases.yaml", "--judge", "shop.py:judge", "--token", token)
    assert Path("cases.yaml").read_text().startswith(CASES + "- name: order a coffee\n")
    *_, ordered, read, again, recalled = read_cases("cases.yaml")
    assert not ordered.to
    assert [turn.parts[0].text for turn in ordered.turns] == ["order a coffee", "no"]
    assert ordered.turns[1].expect.data == {"size": "no", "paid": True, "bill": [{"total": 3}]}
    assert (read.to, read.turns[0].expect.text, again.name) == ("shop", "a.bin", "read (2)")
    assert read.turns[0].parts[1].bytes == content
    assert [turn.parts[0].text for turn in recalled.turns] == ["1.10", "recall"]
    assert done.returncode == 0, done.stdout + done.stderr
    assert "30 tokens and cost 0.024. The judge used 7 tokens and cost 0.50." in done.stdout
